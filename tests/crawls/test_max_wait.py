"""A request whose turn is too far away is refused at once, loudly, and uses up nothing."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttled
from tests.support.crawls import Recorder
from tests.support.fleet import KEY
from tests.support.site import about
from tests.support.world import Outcome, World

RULE = {"POLITE_KEYS": {KEY: {"interval": 10, "max_wait": 15}}}


@pytest.mark.parametrize("has_errback", [True, False])
@ensureDeferred
async def test_a_refusal_is_loud(site, crawl, caplog, has_errback):
    """It reaches any errback, is logged and counted even with none, and is never retried."""

    class Bare(Recorder):
        async def start(self):
            for url in self.requests:
                yield Request(url, errback=self.failed if has_errback else None)

    keys = {KEY: {"interval": 600, "max_wait": 300}}
    spider = await crawl.run(site.pages("a", 2), Bare, POLITE_KEYS=keys)
    assert len(site.hits) == 1
    assert [type(error) for error in spider.errors] == [Throttled] * has_errback
    assert any(r.levelname == "WARNING" and "max_wait" in r.getMessage() for r in caplog.records)
    assert spider.stats["polite/throttled/count"] == 1
    assert "retry/count" not in spider.stats


def test_the_third_of_three_is_refused_and_leaves_its_turn():
    """With interval 10 and max_wait 15 it is told 20, and a later request leaves at 20."""
    world = World(**RULE).send_many(3, KEY).send(3, KEY, at=6).run()
    (refusal,) = world.refusals
    assert (refusal.page, refusal.at, refusal.error.reason) == (2, about(0), "max_wait")
    assert refusal.error.retry_in == pytest.approx(20, abs=0.1)
    assert world.starts == pytest.approx([0, 10, 20], abs=0.1)


def test_a_hold_that_comes_later_refuses_those_that_wait():
    """A request that was within its deadline fails as soon as a hold puts its turn beyond it."""
    refusal, retry = World([Outcome(429, 1, 100)], **RULE).send_many(2, KEY).run().refusals
    assert (refusal.page, retry.page) == (1, 0)
    assert (refusal.at, refusal.error.retry_in) == (about(1), pytest.approx(103, abs=1))


def test_it_is_a_deadline():
    """A wait that nobody could foresee ends at max_wait from the arrival, and nothing is sent."""
    world = World([Outcome(200, 25)], **RULE).send(0, KEY).send(1, KEY, at=1).run()
    assert ([(each.page, each.at) for each in world.refusals], len(world.flights)) == (
        [(1, about(16))],
        1,
    )


def test_the_turns_of_other_workers_count_too(start_fleet):
    """Three workers each have one request, and the third is refused."""
    fleet = start_fleet(4, **RULE)
    for worker in fleet.workers[:3]:
        worker.send_pages()
        fleet.run(0.02)
    fleet.run(6)
    (refusal,) = (ending.error for ending in fleet[2].refusals)
    assert (refusal.key, refusal.reason) == (KEY, "max_wait")
    assert refusal.retry_in == pytest.approx(20, abs=0.1)
    fleet[3].send_pages()
    fleet.run(30)
    assert fleet.starts == pytest.approx([0, 10, 20], abs=0.1)
