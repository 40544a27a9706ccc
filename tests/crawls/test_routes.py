"""Every way into the downloader keeps the limits."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.linkextractors import LinkExtractor
from scrapy.spiders import CrawlSpider, Rule
from scrapy.utils.defer import deferred_from_coro
from twisted.internet.defer import gatherResults

from tests.support.crawls import PAIR, RETRY, Component, FileSpider, Recorder, files_settings
from tests.support.site import Reply, about, come_back_in, rests, script
from tests.support.world import Outcome, World


@ensureDeferred
async def test_robots_txt_is_retried_and_then_obeyed(site, crawl):
    """A refused robots.txt waits as asked, and no page slips by in the meantime."""
    site.behave = script(come_back_in(20, 503), Reply(body="User-agent: *\nDisallow: /page/1"))
    await crawl.run(site.pages("a", 3)[::-1], ROBOTSTXT_OBEY=True)
    assert sorted(site.paths()) == ["/page/0", "/page/2", "/robots.txt", "/robots.txt"]
    assert rests(site.hits) == about([20, 0, 0])


@ensureDeferred
async def test_files_are_paced_and_retried(site, crawl, tmp_path):
    """A media pipeline's downloads keep the interval and wait out a hold."""
    site.behave = script(come_back_in(20))
    await crawl.run(site.pages("a", 4), FileSpider, DOWNLOAD_DELAY=2, **files_settings(tmp_path))
    assert len(list(tmp_path.glob("full/*"))) == 4
    assert site.gaps() == about([20, 2, 2, 2])


@pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])
@ensureDeferred
async def test_a_download_from_a_callback_backs_off(site, crawl, middlewares):
    """engine.download_async returns the good answer, after the wait that the site asked for."""

    class Spider(Recorder):
        async def parse(self, response):
            self.responses.append(await self.crawler.engine.download_async(Request(response.url)))

    site.behave = script(200, come_back_in(20))
    spider = await crawl.run(site.pages("a", 1), Spider, DOWNLOADER_MIDDLEWARES=middlewares)
    assert [response.status for response in spider.responses] == [200]
    assert rests(site.hits) == about([0, 20])


@ensureDeferred
async def test_a_download_from_open_spider_keeps_the_limits(site, crawl):
    """Before the spider has opened, robots.txt is retried, and its Crawl-delay is kept."""

    class Login(Component):
        async def open_spider(self):
            await self.crawler.engine.download_async(Request(site.url("a", "/login")))

    site.behave = script(come_back_in(10), Reply(body="User-agent: *\nCrawl-delay: 2"))
    # Scrapy 2.14's offsite filter cannot work this early.
    middlewares = {**PAIR, "scrapy.downloadermiddlewares.offsite.OffsiteMiddleware": None}
    await crawl.run(
        site.pages("a", 2),
        ITEM_PIPELINES={Login: 1},
        ROBOTSTXT_OBEY=True,
        DOWNLOADER_MIDDLEWARES=middlewares,
    )
    assert site.paths()[:3] == ["/robots.txt", "/robots.txt", "/login"]
    assert site.gaps() == about([10, 2, 2, 2])


@ensureDeferred
async def test_a_middleware_can_fetch_a_token_from_the_same_key(site, crawl):
    """A token that expired during the wait is renewed with no deadlock, and within the pace."""

    class Tokens(Component):
        fetched_after = None

        async def process_request(self, request):
            if request.url.endswith("/token"):
                return
            pages = sum(path != "/token" for path in site.paths())
            if pages and self.fetched_after != pages:
                self.fetched_after = pages
                await self.crawler.engine.download_async(Request(site.url("a", "/token")))

    spider = await crawl.run(
        site.pages("a", 3),
        DOWNLOADER_MIDDLEWARES={**PAIR, Tokens: 310},
        DOWNLOAD_DELAY=2,
        CONCURRENT_REQUESTS=1,
    )
    assert len(spider.pages) == 3
    assert [path == "/token" for path in site.paths()] == [False, True, False, True, False]
    assert site.gaps() == about([2] * 4)


@ensureDeferred
async def test_a_cancelled_wait_sends_nothing(site, crawl):
    """A download that its caller cancels while it sleeps or stands in line never leaves."""
    crawler, done = crawl.start(site.pages("a", 2), DOWNLOAD_DELAY=3000)
    await crawl.until(lambda: crawler.spider.pages)
    requests = [
        Request(site.url("a", "/x")),
        Request(site.url("b", "/"), meta={"polite_delay": 99}),
    ]
    downloads = [crawler.engine.downloader.fetch(request) for request in requests]
    await crawl.until(lambda: crawl.parked(crawler) == 3)
    for download in downloads:
        download.addErrback(lambda _: None).cancel()
    await crawl.until(lambda: crawl.in_downloader(crawler) == 1)
    crawl.close(crawler)
    await done
    assert len(site.hits) == 1


@ensureDeferred
async def test_a_cancelled_transfer_still_counts(site, crawl):
    """Its lane stays taken until the site answers, and that answer's Retry-After holds the key."""
    site.behave = script(Reply(429, {"Retry-After": "20"}, latency=3))
    crawler, done = crawl.start([Request(site.url("idle", "/"), meta={"polite_delay": 3000})])
    await crawl.until(lambda: crawler.engine and crawl.in_downloader(crawler))
    download = crawler.engine.downloader.fetch(Request(site.url("a", "/slow")))
    await crawl.until(lambda: site.hits)
    download.addErrback(lambda _: None).cancel()
    await deferred_from_coro(crawler.engine.download_async(Request(site.url("a", "/next"))))
    crawl.close(crawler)
    await done
    assert site.gaps()[0] == about(3 + 2 * 3 + 20)


@ensureDeferred
async def test_a_crawl_spider_follows_its_rules(site, crawl):
    """Links that a CrawlSpider follows are paced, and a retried one keeps its rule."""

    class Spider(CrawlSpider):
        name = "rules"
        start_urls = [site.url("a", "/")]
        rules = [Rule(LinkExtractor(), callback="page")]

        def page(self, response):
            yield {"url": response.url}

    links = "".join(f'<a href="/{n}">link</a>' for n in range(3))
    site.behave = script(
        Reply(headers={"Content-Type": "text/html; charset=utf-8"}, body=links), 503
    )
    spider = await crawl.run(spider=Spider, DOWNLOAD_DELAY=2)
    assert crawl.stat(spider.crawler, "item_scraped_count") == 3
    assert site.gaps() == about([2, 2, 2, 2])


@ensureDeferred
async def test_two_crawlers_in_one_process_share_nothing(site, crawl):
    """One crawler's hold and closing leave the other to finish at its own pace."""
    site.behave = lambda hit: come_back_in(3000) if hit.path == "/held" else Reply()
    held, closed = crawl.start([site.url("a", "/held")])
    await crawl.until(lambda: crawl.stat(held, "retry/count"))
    free, finished = crawl.start(site.pages("a", 4), DOWNLOAD_DELAY=2)
    await crawl.until(lambda: free.spider.pages)
    crawl.close(held)
    await gatherResults([closed, finished])
    assert len(free.spider.pages) == 4
    assert site.gaps()[1:] == about([2] * 3)


def test_endless_direct_downloads_do_not_starve_the_pages():
    """The two take turns at their key."""
    world = World([Outcome(200, 1)]).send_many(30, is_direct=True).send(1000, at=1.5).run()
    assert [flight.start for flight in world.flights if flight.page == 1000] == about([2])
