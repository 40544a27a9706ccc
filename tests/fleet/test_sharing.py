"""Any number of workers look to the site like one polite client."""

import random
from collections import Counter

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.policy import turns
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState
from tests.support.fleet import Fleet
from tests.support.site import Reply


def test_turns_are_reserved():
    """Three workers that ask at one instant, with interval 10, are told 0, 10 and 20."""
    states, verdicts = [KeyState()], []
    for worker in "abc":
        states, verdict = turns.depart(
            Rule(interval=10), states, turns.Ask(worker, worker, lease=30), 99
        )
        verdicts.append(verdict)
    assert verdicts[0].departed == 99
    assert [verdict.turn_in for verdict in verdicts[1:]] == [10, 20]


@pytest.mark.parametrize(
    ("settings", "per_second", "lanes"),
    [
        ({"DOWNLOAD_DELAY": 0.4, "POLITE_MAX_LOAD": 0}, 2.5, 1),
        ({"POLITE_MAX_LOAD": 50}, 2.5, 1),
        ({"POLITE_MAX_LOAD": 100}, 5, 1),
        ({"POLITE_MAX_LOAD": 0, "CONCURRENT_REQUESTS_PER_DOMAIN": 3}, 15, 3),
    ],
    ids=["interval", "load", "load-without-rest", "concurrency"],
)
def test_a_busy_key_is_shared_fairly_and_fully(monkeypatch, settings, per_second, lanes):
    """Eight workers get equal shares and use 90% of the budget, although latency varies."""
    fleet, random_draw = Fleet(monkeypatch, 8, **settings), random.Random(1)
    latencies = [latency for _ in range(60) for latency in random_draw.sample([0.05, 0.2, 0.35], 3)]
    fleet.latency = lambda _: latencies.pop()
    fleet.send_each(25)
    fleet.run(120 / per_second)
    shares = Counter(visit.worker for visit in fleet.visits)
    assert 108 <= len(fleet.visits) <= 121 + lanes
    assert max(shares.values()) - min(shares[worker] for worker in range(8)) <= 2
    assert fleet.most_in_flight() == lanes


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite:///{tmp_path}/polite.db"


@ensureDeferred
async def test_real_crawlers_share_one_budget(site, crawl, store_url):
    """Three crawlers on one store never overlap at the site, and rest after each other's pages."""
    site.behave = lambda _: Reply(latency=0.03)
    settings = {"POLITE_STORE": store_url, "POLITE_MAX_LOAD": 50}
    crawls = [crawl.run(site.pages("a", 4), **settings) for _ in range(3)]
    assert [len((await done).pages) for done in crawls] == [4, 4, 4]
    assert min(site.gaps()) >= 0.05


@ensureDeferred
async def test_a_hold_outlives_the_run(site, crawl, store_url):
    """A later run on the same store still obeys the wait that the site asked of an earlier one."""
    site.behave = lambda _: Reply(503, {"Retry-After": "9999"})
    await crawl.run(site.pages("a", 1), POLITE_STORE=store_url, RETRY_TIMES=0)
    later = await crawl.run(site.pages("a", 1), POLITE_STORE=store_url)
    assert [error.reason for error in later.errors] == ["max_hold"]
    assert len(site.hits) == 1
