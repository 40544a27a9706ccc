"""What happens below the gate must not bring two requests closer than their limits allow."""

import time

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.crawl.trips import Phase, Trips
from tests.support.crawls import PAIR
from tests.support.site import Reply, script


class DelaysTheSecond:
    """Stands for a loop that is busy between a request's turn and its transfer."""

    def __init__(self):
        self.count = 0

    def process_request(self, request):
        self.count += 1
        if self.count == 2:
            time.sleep(0.25)


@ensureDeferred
async def test_a_dropped_connection_is_not_resent_below_the_gate(site, crawl):
    """It comes back as one counted retry, which waits its turn."""
    site.behave = script(Reply(), Reply(hang_up=True))
    spider = await crawl.run(site.pages("a", 2))
    assert (len(site.hits), spider.stats.get("retry/count")) == (3, 1)


@pytest.mark.parametrize("max_load", [50, 0])
@ensureDeferred
async def test_the_interval_counts_from_a_late_departure(site, crawl, max_load):
    """With one lane or several, the third request is a whole interval behind the late second."""
    await crawl.run(
        site.pages("a", 3),
        DOWNLOADER_MIDDLEWARES={**PAIR, DelaysTheSecond: 990},
        DOWNLOAD_DELAY=0.3,
        POLITE_MAX_LOAD=max_load,
    )
    assert sum(site.gaps()) > 0.8


@ensureDeferred
async def test_a_crawl_delay_binds_a_worker_that_could_not_read_it(site, crawl, tmp_path):
    """Its own robots.txt fails, and it keeps the delay that an earlier worker stored."""
    settings = {"ROBOTSTXT_OBEY": True, "POLITE_STORE": f"sqlite:///{tmp_path}/polite.db"}
    site.behave = script(Reply(body="User-agent: *\nCrawl-delay: 0.3"), Reply(), Reply(502))
    await crawl.run(site.pages("a", 1), **settings)
    await crawl.run(site.pages("a", 3), **settings, RETRY_TIMES=0)
    assert [hit.status for hit in site.hits] == [200, 200, 502, 200, 200, 200]
    assert sum(site.gaps()[2:]) > 0.7


@ensureDeferred
async def test_a_permit_that_is_taken_back_at_once_is_asked_for_again(site, crawl, monkeypatch):
    """A stalled loop can cause that. The request must not then leave with no lane."""
    wake = Trips.wake

    def wake_and_lose_the_permit(trips, trip, *args, **kwargs):
        wake(trips, trip, *args, **kwargs)
        if trip.phase is Phase.CLEARED and trip.ticket.has_waited and not taken:
            taken.append(trip)
            trips.move(trip, Phase.ASIDE)
            Runtime.of(crawler).crawl.transfers.release(trip, None)

    taken = []
    monkeypatch.setattr(Trips, "wake", wake_and_lose_the_permit)
    crawler, done = crawl.start(site.pages("a", 3), DOWNLOAD_DELAY=0.2)
    assert (await done).stats["polite/answers"] == len(site.hits) == 3
