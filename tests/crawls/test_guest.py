"""The package changes when a request leaves, and nothing else that a project can see."""

import logging
import marshal
from itertools import count, pairwise

import pytest
import scrapy
from pytest_twisted import ensureDeferred
from scrapy import Request, signals
from scrapy.exceptions import IgnoreRequest, StopDownload
from scrapy.utils.defer import deferred_from_coro, maybe_deferred_to_future
from scrapy.utils.test import get_crawler

from scrapy_polite import BackoffRetryMiddleware, get_retry_request
from scrapy_polite._scrapy.engine import READS_PER_NAP
from scrapy_polite.crawl.crawl import NAP
from tests.support.crawls import ADDON, PAIR, RETRY, THROTTLE, Component, Recorder
from tests.support.site import Reply, about, come_back_in, most_at_once, rests, script

either_set_up = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])


def with_middleware(set_up, kind, position):
    return {**set_up, "DOWNLOADER_MIDDLEWARES": {**({} if set_up else PAIR), kind: position}}


class OnceOnly:
    def __init__(self):
        self.seen = set()

    def process_request(self, request):
        if request.url in self.seen:
            raise IgnoreRequest
        self.seen.add(request.url)


@either_set_up
@ensureDeferred
async def test_a_middleware_sees_each_request_once(site, crawl, set_up):
    """One that drops what it has seen before drops nothing, however long the requests wait."""
    settings = with_middleware(set_up, OnceOnly, 543)
    spider = await crawl.run(site.pages("a", 10), **settings, DOWNLOAD_DELAY=60)
    assert sorted(spider.pages) == site.pages("a", 10)


@ensureDeferred
async def test_a_subclass_of_the_retry_sees_every_request(site, crawl):
    """Its process_request stays in Scrapy's chain."""
    seen = []

    class Watchful(BackoffRetryMiddleware):
        async def process_request(self, request):
            seen.append(request.url)
            return await super().process_request(request)

    await crawl.run(site.pages("a", 3), DOWNLOADER_MIDDLEWARES={**THROTTLE, Watchful: 550})
    assert sorted(seen) == site.pages("a", 3)


@ensureDeferred
async def test_a_slow_middleware_works_on_several_requests_at_once(site, crawl):
    """The add-on hands out more of a key while the first ones linger, and still keeps the limit."""
    arrived = []

    class Slow:
        async def process_request(self, request):
            arrived.append(request)
            while len(arrived) < 4:
                await maybe_deferred_to_future(crawl.sleep(0.01))

    site.behave = lambda _: Reply(latency=0.1)
    spider = await crawl.run(
        site.pages("a", 6), **with_middleware(ADDON, Slow, 543), POLITE_MAX_LOAD=100
    )
    assert (len(spider.pages), most_at_once(site.hits)) == (6, 1)


@either_set_up
@pytest.mark.parametrize("token_host", ["tokens", None], ids=["other key", "same key"])
@ensureDeferred
async def test_a_later_middleware_can_download(site, crawl, set_up, token_host):
    """Its download gets a place and a lane although every one is taken, within the limits."""

    class Tokens(Component):
        async def process_request(self, request):
            if not request.url.endswith("/token"):
                host = token_host or request.url.split("//")[1].split(".")[0]
                await self.crawler.engine.download_async(Request(site.url(host, "/token")))

    site.behave = lambda _: Reply(latency=0.1)
    urls = [url for host in "abcd" for url in site.pages(host, 2)]
    spider = await crawl.run(
        urls, **with_middleware(set_up, Tokens, 990), CONCURRENT_REQUESTS=4, POLITE_MAX_LOAD=100
    )
    assert sorted(spider.pages) == urls
    assert most_at_once([hit for hit in site.hits if hit.host == "a"]) == 1


@ensureDeferred
async def test_a_request_that_stood_aside_obeys_a_new_hold(site, crawl):
    """The download of a later middleware is told to wait, and so the page waits too."""

    class Tokens(Component):
        async def process_request(self, request):
            if not request.url.endswith("/token"):
                await self.crawler.engine.download_async(Request(site.url("a", "/token")))

    site.behave = script(come_back_in(30, 200))
    await crawl.run(site.pages("a", 1), **with_middleware({}, Tokens, 990))
    assert site.paths() == ["/token", "/page/0"]
    assert rests(site.hits) == about([30])


class Lazy(Recorder):
    """Reads an endless start() in the way that Scrapy's manual gives."""

    read = 0

    async def start(self):
        for self.read in count(1):
            if self.crawler.engine.needs_backout():
                await self.crawler.signals.wait_for(signals.scheduler_empty)
            yield Request(f"{self.requests}?{self.read}")


@pytest.mark.parametrize("set_up", ["pair", "addon", "fleet"])
@ensureDeferred
async def test_a_lazy_start_is_read_only_so_far_ahead(site, crawl, request, set_up):
    """It stays within POLITE_MAX_PARKED of what was fetched, and is read on as pages go."""
    settings = {} if set_up == "pair" else dict(ADDON)
    if set_up == "fleet":
        url = request.getfixturevalue("redis_server").url
        settings.update(SCHEDULER="scrapy_polite.RedisScheduler", REDIS_URL=url)
    settings.update(POLITE_MAX_PARKED=10, CONCURRENT_REQUESTS=2, DOWNLOAD_DELAY=1)
    crawler, done = crawl.start(site.url("a", "/"), Lazy, **settings)
    await crawl.until(lambda: len(site.hits) >= 20)
    ahead = crawler.spider.read - len(site.hits)
    await deferred_from_coro(crawler.stop_async())
    await done
    assert ahead <= 10 + 2 + 2


@either_set_up
@ensureDeferred
async def test_the_loop_naps_while_it_reads_start_past_waiting_requests(site, crawl, clock, set_up):
    """A loop that never sleeps would keep the resolver's thread from running."""
    read_at = []

    class Spider(Recorder):
        async def start(self):
            for url in site.pages("a", 3 * READS_PER_NAP + 1):
                read_at.append(clock.now)
                yield Request(url)

    crawler, done = crawl.start([], Spider, **set_up, DOWNLOAD_DELAY=60)
    await crawl.until(lambda: len(read_at) > 3 * READS_PER_NAP)
    await crawl.close(crawler)
    await done
    assert sum(later - earlier >= NAP for earlier, later in pairwise(read_at)) == 3


@ensureDeferred
async def test_a_backlog_does_not_keep_start_from_other_hosts(site, crawl):
    """A start() that does not ask is read to its end, past a held key's long queue."""
    site.behave = lambda hit: come_back_in(3000) if hit.host == "held" else Reply()
    urls = site.pages("held", 30) + site.pages("well", 2)
    crawler, done = crawl.start(urls, **ADDON, POLITE_MAX_PARKED=3)
    await crawl.until(lambda: len(crawler.spider.pages) == 2)
    await crawl.close(crawler)
    assert (await done).pages == site.pages("well", 2)


@ensureDeferred
async def test_a_full_scraper_stops_all_but_direct_downloads(site, crawl):
    """Parked pages stay while a callback fills the scraper, and that callback's download goes."""

    class Spider(Recorder):
        async def parse(self, response):
            self.responses.append(response)
            if len(self.responses) == 1:
                for _ in range(3):
                    await self.crawler.engine.download_async(Request(site.url("a", "/inline")))

    site.behave = lambda _: Reply(latency=0.2)
    settings = {"SCRAPER_SLOT_MAX_ACTIVE_SIZE": 1, "DOWNLOAD_DELAY": 2}
    assert len((await crawl.run(site.pages("a", 3), Spider, **settings)).pages) == 3
    assert site.paths()[1:4] == ["/inline"] * 3


class StopsRefusals(Recorder):
    async def start(self):
        self.crawler.signals.connect(self.stop, signals.headers_received)
        async for request in super().start():
            yield request

    def stop(self, headers):
        if b"Retry-After" in headers:
            raise StopDownload(fail=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Recorder, {}),
        (Recorder, {"DOWNLOAD_MAXSIZE": 10}),
        (Recorder, {"DOWNLOADER_MIDDLEWARES": RETRY, "CONCURRENT_REQUESTS": 1}),
        (StopsRefusals, {}),
    ],
    ids=["cut short", "too large", "retry alone", "stopped"],
)
@ensureDeferred
async def test_a_wait_counts_although_its_body_never_came(site, crawl, kind, settings):
    """The next request keeps to a Retry-After whose response ended in an exception."""
    site.behave = script(Reply(429, {"Retry-After": "40"}, body="x" * 50, cut_short=True))
    pages = 1 if "DOWNLOADER_MIDDLEWARES" in settings else 2
    await crawl.run(site.pages("a", pages), kind, **settings)
    assert rests(site.hits)[0] == about(40)


@ensureDeferred
async def test_retry_times_is_a_plain_number(site, crawl):
    """An item that holds it can be written by any feed exporter."""
    site.behave = script(502)
    (response,) = (await crawl.run(site.pages("a", 1))).responses
    assert marshal.loads(marshal.dumps(response.meta))["retry_times"] == 1


def test_the_retry_helper_works_in_a_unit_test(caplog):
    """With no running crawl it does what Scrapy's own does, and says nothing more."""
    crawler = get_crawler(scrapy.Spider, {"TWISTED_REACTOR": None})
    spider = scrapy.Spider.from_crawler(crawler, "unit")
    retry = get_retry_request(Request("http://a.test/"), spider=spider, max_retry_times=1)
    assert (retry.meta, crawler.stats.get_value("retry/count")) == ({"retry_times": 1}, 1)
    assert not [record for record in caplog.records if record.name.startswith("scrapy_polite")]
    assert get_retry_request(retry, spider=spider, max_retry_times=1) is None


@ensureDeferred
async def test_nothing_process_wide_is_left_behind(site, crawl, tmp_path):
    """No logger keeps a filter or a level of ours, after many errors and a report."""

    def loggers():
        found = map(logging.getLogger, ("scrapy.core.scraper", "matplotlib"))
        return [(logger.level, list(logger.filters)) for logger in found]

    before, site.behave = loggers(), script(come_back_in(99999))
    await crawl.run(site.pages("a", 30), POLITE_REPORT_FILE=tmp_path / "report.html")
    assert loggers() == before


@either_set_up
@ensureDeferred
async def test_a_redirect_that_has_to_wait_does_not_stop_its_host(site, crawl, set_up):
    """The page that its callback yields is fetched too."""
    moved = Reply(302, {"Location": "/target", "Retry-After": "5"})
    site.behave = script(moved, Reply(body=site.url("a", "/next")))
    await crawl.run([site.url("a", "/")], **set_up)
    assert site.paths() == ["/", "/target", "/next"]


@ensureDeferred
async def test_a_later_middleware_can_download_in_place_of_an_error(site, crawl):
    """The request that failed does not keep the lane from it."""

    class Fallback(Component):
        async def process_exception(self, request, exception):
            return await self.crawler.engine.download_async(Request(site.url("a", "/spare")))

    site.behave = script(Reply(hang_up=True))
    spider = await crawl.run(site.pages("a", 1), **with_middleware({}, Fallback, 960))
    assert spider.pages == [site.url("a", "/spare")]
