"""What a row starts from: a spider that walks a small site, and the site itself."""

from dataclasses import dataclass, field
from pathlib import Path

import scrapy
from scrapy.exceptions import DropItem
from scrapy.utils.defer import maybe_deferred_to_future

from tests.support import crawls
from tests.support.site import Reply, Site

PAGES = [f"/page/{n}" for n in range(6)]
# Positions among the downloader middlewares: ahead of both of ours, and behind both.
BEFORE, AFTER = 543, 960


@dataclass
class World:
    """What outlives one run of a project."""

    site: Site
    folder: Path
    run: int = 0
    database: set = field(default_factory=set)
    items: list = field(default_factory=list)
    errbacks: list = field(default_factory=list)


class Project(scrapy.Spider):
    """Fetches an index, follows its ``links``, and yields an item for each page.

    It is also the site: ``serve`` answers every host.
    """

    name = "project"
    world: World
    links = PAGES
    middlewares = {}
    config = {}
    echoes = ()  # the request headers that a page repeats in its body

    @classmethod
    def configure(cls):
        """Return the project's settings for this run."""
        return cls.config

    def serve(self, hit):
        match hit.path.split("/")[1:]:
            case [""]:
                return self.index()
            case ["always", status]:
                return Reply(int(status))
            case ["once", status] if self.visits(hit) == 1:
                return Reply(int(status))
            case ["redirect", status, host, *path]:
                return Reply(int(status), {"Location": self.url(f"{host}:/{'/'.join(path)}")})
        echoed = [hit.headers.get(name, "-") for name in self.echoes]
        return Reply(body=" ".join([hit.path, *echoed]))

    def index(self):
        return html("".join(f'<a href="{self.url(link)}">link</a>' for link in self.links))

    def visits(self, hit):
        """How often the site was asked for this page, in all runs, counting this time."""
        return sum((h.host, h.path) == (hit.host, hit.path) for h in self.world.site.hits)

    def url(self, link):
        """``/path`` is on the host ``a``, and ``b:/path`` on the host ``b``."""
        if link.startswith("/"):
            link = f"a:{link}"
        host, _, path = link.partition(":")
        return link if path.startswith("//") else self.world.site.url(host, path)

    def request(self, link, callback=None, kind=scrapy.Request, **options):
        options.setdefault("errback", self.failed)
        return kind(self.url(link), callback=callback or self.page, **options)

    async def download(self, link, **options):
        return await self.crawler.engine.download_async(scrapy.Request(self.url(link), **options))

    async def start(self):
        yield self.request("/", self.parse)

    def parse(self, response):
        for link in response.css("a::attr(href)").getall():
            yield self.follow(link)

    def follow(self, link):
        return self.request(link)

    def page(self, response):
        yield self.item(response)

    def item(self, response, **more):
        return {"url": response.url, "status": response.status, "body": response.body, **more}

    def failed(self, failure):
        self.world.errbacks.append((failure.request.url, failure.type.__name__))

    def left_behind(self):
        """Return what the ended run left elsewhere, such as in a feed, to be compared as items."""
        return []


class RequireFiles:
    """Drops an item that has no files, and keeps only what does not depend on the site's port."""

    def process_item(self, item):
        if not item["files"]:
            raise DropItem("no files")
        return {"url": item["url"], "files": [(f["url"], f["checksum"]) for f in item["files"]]}


class WithFiles(Project):
    @classmethod
    def configure(cls):
        pipelines = {"scrapy.pipelines.files.FilesPipeline": 1, RequireFiles: 2}
        store = str(cls.world.folder / "files")
        return {"ITEM_PIPELINES": pipelines, "FILES_STORE": store, **cls.config}

    def files(self, n):
        return [f"files:/{n}.pdf"]

    def item(self, response):
        return {"url": response.url, "file_urls": [*map(self.url, self.files(response.url[-1]))]}


class Middleware(crawls.Component):
    @property
    def spider(self):
        return self.crawler.spider


def html(body):
    return Reply(headers={"Content-Type": "text/html; charset=utf-8"}, body=f"<html>{body}</html>")


def is_page(request):
    return "/page/" in request.url


def on_hosts(count, path="/page/0"):
    return [f"host{n}:{path}" for n in range(count)]


async def work(seconds=0.01):
    """Stands for a project's call to a database or a service, on either reactor."""
    await maybe_deferred_to_future(crawls.sleep(seconds))
