"""What happens below the gate must not bring two requests closer than their limits allow."""

import random
from itertools import pairwise

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request, signals
from scrapy.core.downloader.handlers.http11 import HTTP11DownloadHandler
from scrapy.exceptions import StopDownload
from scrapy.http import Response

from scrapy_polite.gate.lanes import NOTABLE_LATENESS
from tests.support.crawls import PAIR, Recorder
from tests.support.site import Reply, about, script


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


@ensureDeferred
async def test_a_stale_connection_costs_a_turn_and_no_try(site, crawl):
    """The request goes again within its limits, and is no failure of the site."""
    site.behave = script(Reply(), Reply(hang_up=True))
    spider = await crawl.run(site.pages("a", 2), DOWNLOAD_DELAY=2, RETRY_ENABLED=False)
    assert len(spider.pages) == spider.stats["downloader/request_count"] == 2
    assert site.gaps() == about([2, 2])


@pytest.mark.parametrize(("method", "hits"), [("GET", 3), ("POST", 2)])
@ensureDeferred
async def test_only_a_kept_connection_earns_that(site, crawl, method, hits):
    """A new connection that is dropped is a failure, and a POST may have been acted on."""
    site.behave = lambda hit: Reply(hang_up=hit.path != "/")
    requests = [site.url("a", "/"), Request(site.url("a", "/drop"), method=method, priority=-1)]
    spider = await crawl.run(requests, RETRY_ENABLED=False)
    assert (len(spider.failures), len(site.hits)) == (1, hits)


@ensureDeferred
async def test_a_middleware_that_fetches_by_its_own_means_is_paced(site, crawl, clock):
    """If it comes after the throttle, each of its answers uses up a turn."""
    times = []

    class Browser:
        def process_request(self, request):
            times.append(clock.now)
            return Response(request.url)

    middlewares = {**PAIR, Browser: 990}
    await crawl.run(site.pages("a", 3), DOWNLOADER_MIDDLEWARES=middlewares, DOWNLOAD_DELAY=2)
    assert gaps(times) == about([2, 2])


@ensureDeferred
async def test_no_page_goes_out_on_the_connection_of_a_stopped_download(site, crawl):
    class HeadersOnly(Recorder):
        @classmethod
        def from_crawler(cls, crawler, **arguments):
            spider = super().from_crawler(crawler, **arguments)
            crawler.signals.connect(spider.stop, signals.headers_received)
            return spider

        def stop(self):
            raise StopDownload(fail=False)

    settings = {"CONCURRENT_REQUESTS_PER_DOMAIN": 1, "POLITE_MAX_LOAD": 0}
    spider = await crawl.run(site.pages("a", 6), HeadersOnly, **settings)
    assert len(spider.pages) == len(site.hits) == 6


@pytest.mark.parametrize("max_load", ["auto", 0])
@ensureDeferred
async def test_the_interval_counts_from_a_late_departure(site, crawl, clock, max_load):
    """With one lane or several, the third request is a whole interval behind the late second."""

    class KeepsTheLoopBusy:
        def process_request(self, request):
            if len(site.hits) == 1:
                clock.sleep(2.5)

    await crawl.run(
        site.pages("a", 3),
        DOWNLOADER_MIDDLEWARES={**PAIR, KeepsTheLoopBusy: 990},
        DOWNLOAD_DELAY=3,
        POLITE_MAX_LOAD=max_load,
    )
    assert site.gaps() == about([5.5, 3])


@ensureDeferred
async def test_a_crawl_delay_binds_a_worker_that_could_not_read_it(site, crawl, tmp_path):
    """Its own robots.txt fails, and it keeps the delay that an earlier worker stored."""
    settings = {"ROBOTSTXT_OBEY": True, "POLITE_STORE": f"sqlite:///{tmp_path}/polite.db"}
    site.behave = script(Reply(body="User-agent: *\nCrawl-delay: 3"), Reply(), Reply(502))
    await crawl.run(site.pages("a", 1), **settings)
    await crawl.run(site.pages("a", 3), **settings, RETRY_TIMES=0)
    assert [hit.status for hit in site.hits] == [200, 200, 502, 200, 200, 200]
    assert site.gaps() == about([3] * 5)


@pytest.mark.parametrize("seed", range(5))
@ensureDeferred
async def test_a_machine_that_stalls_sends_nothing_early(site, crawl, clock, tmp_path, seed):
    """The loop stands still at random moments, while a store's replies are on their way too."""
    draws, departures = random.Random(seed), []

    class Handler(HTTP11DownloadHandler):
        async def download_request(self, request):
            departures.append(clock.now)
            return await super().download_request(request)

    def stall_and_turn(*args, turn=clock.turn):
        clock.sleep(draws.random() / 2 if draws.random() < 0.05 else 0)
        turn(*args)

    clock.turn = stall_and_turn
    site.behave = script(Reply(body="User-agent: *\nCrawl-delay: 0.3"))
    await crawl.run(
        site.pages("a", 8),
        ROBOTSTXT_OBEY=True,
        POLITE_STORE=f"sqlite:///{tmp_path}/polite.db",
        DOWNLOAD_HANDLERS={"http": Handler},
    )
    assert len(departures) == 9
    assert min(gaps(departures)) > 0.3 - NOTABLE_LATENESS
