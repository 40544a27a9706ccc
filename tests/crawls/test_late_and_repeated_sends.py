"""What happens below the gate must not bring two requests closer than their limits allow."""

import random
from itertools import pairwise

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request, signals
from scrapy.core.downloader.handlers.http11 import HTTP11DownloadHandler
from scrapy.exceptions import StopDownload
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future

from scrapy_polite.gate.lanes import NOTABLE_LATENESS
from tests.support.crawls import ADDON, PAIR, Recorder, sleep
from tests.support.site import Reply, about, script
from tests.support.world import Outcome, World


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


@ensureDeferred
async def test_a_stale_connection_costs_a_turn_and_no_try(site, crawl):
    """The request goes again within its limits, and is no failure of the site."""
    site.behave = script(Reply(), Reply(hang_up=True))
    spider = await crawl.run(site.pages("a", 2), DOWNLOAD_DELAY=2, RETRY_ENABLED=False)
    assert len(spider.pages) == spider.stats["downloader/request_count"] == 2
    assert site.gaps() == about([2, 2])


@pytest.mark.parametrize(
    ("method", "body", "hits"),
    [("GET", "", 2), ("DELETE", "", 2), ("GET", "x", 1), ("PUT", "", 1), ("POST", "", 1)],
)
@ensureDeferred
async def test_only_what_twisted_would_send_again_is(site, crawl, method, body, hits):
    """It goes once more, on a new connection, however many others the pool has kept."""
    site.behave = lambda hit: Reply(hang_up=hit.path == "/drop", latency=0.1)
    drop = Request(site.url("a", "/drop"), method=method, body=body, meta={"polite_delay": 5})
    spider = await crawl.run([*site.pages("a", 9), drop], RETRY_ENABLED=False)
    assert (len(spider.failures), site.paths().count("/drop")) == (1, hits)


@ensureDeferred
async def test_a_request_on_a_new_connection_is_sent_once(site, crawl):
    """The connection of the first page has timed out of the pool by then."""
    site.behave = lambda hit: Reply(hang_up=hit.path == "/drop")
    drop = Request(site.url("a", "/drop"), meta={"polite_delay": 300, "dont_retry": True})
    await crawl.run([site.url("a", "/"), drop])
    assert site.paths() == ["/", "/drop"]


@pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_signed_request_that_a_hold_catches_is_signed_again(clock, set_up, is_direct):
    """That costs no try. The refusal comes while the middleware is still signing."""
    ages = []

    class Signs:
        async def process_request(self, request):
            await maybe_deferred_to_future(sleep(0.2))
            request.headers["X-Signed"] = str(clock.now)

    class Watches:
        def process_response(self, request, response):
            ages.append(clock.now - float(request.headers["X-Signed"]))
            return response

    middlewares = {**({} if set_up else PAIR), Signs: 600, Watches: 960}
    outcomes = [Outcome(), Outcome(429, retry_after=12), Outcome()]
    world = World(outcomes, **set_up, DOWNLOADER_MIDDLEWARES=middlewares, RETRY_TIMES=0)
    world.send(0).send(1, at=1).send(2, at=1.1, is_direct=is_direct).run()
    assert [(ending.page, ending.status) for ending in world.endings] == [
        (0, 200),
        (1, 429),
        (2, 200),
    ]
    assert max(ages) < 1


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
