"""A request whose turn is too far away is refused at once, loudly, and uses up nothing."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttled
from tests.support.crawls import Recorder
from tests.support.fleet import KEY, Fleet

RULE = {"POLITE_KEYS": {KEY: {"interval": 10, "max_wait": 15}}}


@pytest.mark.parametrize("workers", [[0, 0, 0], [0, 1, 2]], ids=["one worker", "three"])
def test_the_third_of_three_is_refused_and_leaves_its_turn(monkeypatch, workers):
    """With interval 10 and max_wait 15 it is told 20, and a later request leaves at 20."""
    fleet = Fleet(monkeypatch, 4, **RULE)
    *_, third = [fleet[number].send()[0] for number in workers]
    fleet.run(0.1)
    refusal = third.outcome
    assert (refusal.key, refusal.reason) == (KEY, "max_wait")
    assert refusal.retry_in == pytest.approx(20, abs=0.1)
    fleet.run(6)
    fleet[3].send()
    fleet.run(30)
    assert fleet.starts() == pytest.approx([0, 10, 20], abs=0.1)


def test_a_hold_that_comes_later_refuses_those_in_line(monkeypatch):
    """A request that was within its deadline fails as soon as a hold puts its turn beyond it."""
    fleet = Fleet(monkeypatch, 1, **RULE)
    _, second = fleet[0].send(2)
    fleet.run(1)
    fleet.handle().hold(100)
    fleet.run(2)
    assert second.outcome.retry_in == pytest.approx(99, abs=1)


@pytest.mark.parametrize("cause", ["slow transfer", "frozen store"])
def test_it_is_a_deadline(monkeypatch, cause):
    """A wait that nobody could foresee ends at max_wait from the arrival, and nothing is sent."""
    fleet = Fleet(monkeypatch, 1, **RULE)
    fleet.latency = lambda _: 60 if cause == "slow transfer" else 0.1
    fleet[0].send()
    fleet.run(1)
    fleet.backend.is_frozen = cause == "frozen store"
    (trip,) = fleet[0].send()
    fleet.run(15.01)
    assert trip.outcome.reason == "max_wait"
    fleet.backend.is_frozen = False
    fleet.run(200)
    assert len(fleet.visits) == 1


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
