"""Projects with item pipelines and feeds."""

import json
import marshal
import pickle
from contextlib import suppress

import scrapy

from tests.differential.project import PAGES, Middleware, Project, WithFiles, work
from tests.differential.table import SET_UPS, Table

table = Table()


@table.row(items=6, shows="/once/503")
class Files(WithFiles):
    """Files are on the page's host or another, shared by items, redirected, retried or gone."""

    config = {"MEDIA_ALLOW_REDIRECTS": True}

    def files(self, n):
        return [f"/{n}.pdf", "b:/once/503", f"/redirect/302/b/{n}.pdf", "b:/always/404"]


@table.row(items=6, shows="files.test/5.pdf")
class FilesWithAFullScraper(WithFiles):
    """One item that waits for its file is enough to fill the scraper."""

    config = {"SCRAPER_SLOT_MAX_ACTIVE_SIZE": 1, "CONCURRENT_REQUESTS": 2, "ROBOTSTXT_OBEY": True}


class Slow:
    async def process_item(self, item):
        await work(0.02)
        return item


@table.row(items=6)
class SlowPipeline(Project):
    """A slow pipeline keeps the scraper full."""

    config = {"ITEM_PIPELINES": {Slow: 1}, "SCRAPER_SLOT_MAX_ACTIVE_SIZE": 1}


class Enrich(Middleware):
    async def process_item(self, item):
        if item["url"].endswith(PAGES[0]):
            self.crawler.engine.crawl(self.spider.request("/related"))
        return {**item, "place": (await self.spider.download("/geocode")).body}


@table.row(items=7, shows="/geocode")
class PipelineDownloads(Project):
    """A pipeline awaits a download for each item, and schedules one more page."""

    config = {"ITEM_PIPELINES": {Enrich: 1}}


class LogIn(Middleware):
    async def open_spider(self):
        self.token = (await self.spider.download("/token")).body

    def process_item(self, item):
        return {**item, "token": self.token}


# Stock Scrapy 2.14 cannot download this early.
@table.row(items=6, shows="/token", set_ups=SET_UPS if scrapy.version_info >= (2, 19) else ())
class PipelineDownloadsOnOpening(Project):
    """A pipeline awaits a download before the crawl has begun."""

    config = {"ITEM_PIPELINES": {LogIn: 1}}


@table.row(items=7 + 4 * 7 + 1, shows="'tries': 1")
class Feeds(Project):
    """Items that hold retry_times are written as JSON, CSV, marshal and pickle."""

    links = [*PAGES, "/once/503"]

    @classmethod
    def configure(cls):
        formats = ("json", "csv", "marshal", "pickle")
        return {"FEEDS": {(cls.world.folder / name).as_uri(): {"format": name} for name in formats}}

    def item(self, response):
        return {"url": response.url, "tries": response.meta.get("retry_times", 0)}

    def left_behind(self):
        yield from json.loads((self.world.folder / "json").read_text())
        yield from (self.world.folder / "csv").read_text().splitlines()
        for module in (marshal, pickle):
            with (self.world.folder / module.__name__).open("rb") as feed, suppress(EOFError):
                while item := module.load(feed):
                    yield module.__name__, item, type(item["tries"])


test_same_as_stock = table.as_test()
