"""Any number of workers look to the site like one polite client."""

import random
from collections import Counter

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.policy import turns
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState
from tests.support.fleet import KEY, OK, answer
from tests.support.site import Reply
from tests.support.world import Outcome

SKEWS = [0, -86400, 86400]
ONE_AT_A_TIME = {"POLITE_MAX_LOAD": 100, "POLITE_LEASE": 3}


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
def test_a_busy_key_is_shared_fairly_and_fully(start_fleet, settings, per_second, lanes):
    """Eight workers get equal shares and use 90% of the budget, although latency varies."""
    fleet, random_draw = start_fleet(8, **settings), random.Random(1)
    latencies = [latency for _ in range(60) for latency in random_draw.sample([0.05, 0.2, 0.35], 3)]
    fleet.behave = lambda _: Outcome(took=latencies.pop())
    fleet.send_each(25)
    fleet.run(120 / per_second)
    shares = Counter(visit.worker for visit in fleet.flights)
    assert 108 <= len(fleet.flights) <= 121 + lanes
    assert max(shares.values()) - min(shares[worker] for worker in range(8)) <= max(lanes, 2)
    assert fleet.most_in_flight == lanes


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


def test_turns_are_kept_whatever_the_clocks_say(start_fleet):
    """Workers whose clocks are a day apart leave at 0, 10 and 20, in the order that they asked."""
    fleet = start_fleet(3, SKEWS, DOWNLOAD_DELAY=10)
    fleet.send_each(1)
    fleet.run(30)
    assert [visit.worker for visit in fleet.flights] == [0, 1, 2]
    assert fleet.starts == pytest.approx([0, 10, 20], abs=0.05)
    assert min(fleet.gaps) >= 10


def test_the_load_binds_the_fleet(start_fleet):
    """At max_load 25 a response that took 1 s is followed by 3 s of rest from every worker."""
    fleet = start_fleet(3, SKEWS, POLITE_MAX_LOAD=25)
    fleet.behave = lambda _: Outcome(took=1)
    fleet.send_each(3)
    fleet.run(40)
    assert fleet.gaps == pytest.approx([4.01] * 8, abs=0.01)


def test_a_hold_binds_the_fleet(start_fleet):
    """A Retry-After that one worker got stops the others for as long."""
    fleet = start_fleet(3, SKEWS)
    fleet.behave = lambda _: answer(503, retry_after=60) if len(fleet.flights) == 1 else OK
    fleet.send_each(1)
    fleet.run(200)
    assert len(fleet.flights) == 3 + 1  # the refused page goes again
    assert 60 <= fleet.gaps[0] < 61


def test_a_quota_binds_the_fleet(start_fleet):
    """The fleet as a whole spends a stated quota to zero, and then waits for the reset."""
    fleet = start_fleet(3, SKEWS, POLITE_MAX_LOAD=0)

    fleet.behave = lambda _: answer(200, quota=(max(5 - len(fleet.flights), 0), 60))
    fleet.send_each(5)
    fleet.run(59)
    assert len(fleet.flights) == 5
    fleet.run(3)
    assert len(fleet.flights) == 6


def test_a_learned_rate_binds_a_newcomer(start_fleet):
    """A worker that was never refused keeps to the rate that another one learned."""
    fleet = start_fleet(2)
    fleet.behave = lambda visit: answer(
        429 if sum(visit.start - v.start < 5 for v in fleet.flights[-11:]) > 10 else 200
    )
    fleet[0].send_pages(100)
    fleet.run(600)
    fleet[1].send_pages(5)
    fleet.run(600)
    assert sum(visit.outcome.status == 200 for visit in fleet.flights) == 105
    assert min(fleet.gaps[-4:]) > 0.2


def test_a_lease_is_renewed_while_the_transfer_runs(start_fleet):
    """A transfer that outlasts many leases keeps its lane."""
    fleet = start_fleet(2, **ONE_AT_A_TIME)
    fleet.behave = lambda _: Outcome(took=20)
    fleet.send_each(1)
    fleet.run(50)
    assert fleet.starts == pytest.approx([0, 20], abs=0.6)


def test_a_killed_workers_lane_frees_when_its_lease_ends(start_fleet):
    """The next worker leaves one lease after the last renewal, and not before."""
    fleet = start_fleet(2, **ONE_AT_A_TIME)
    fleet.behave = lambda _: Outcome(took=20)
    fleet.send_each(1)
    fleet.run(5.5)
    fleet[0].kill()
    fleet.run(10)
    assert 8 <= fleet.starts[1] < 8.6


def test_a_killed_workers_turn_costs_one_step_at_most(start_fleet):
    """Workers behind a dead one go on, and its reservation does not slow them for good."""
    fleet = start_fleet(2, DOWNLOAD_DELAY=10)
    fleet[1].send_pages()
    fleet.run(1)
    fleet[0].send_pages()
    fleet.run(1)
    fleet[0].kill()
    fleet[1].send_pages(3)
    fleet.run(50)
    assert fleet.starts == pytest.approx([0, 20, 30, 40], abs=0.05)


def test_keys_do_not_wait_for_each_other(start_fleet):
    """One key's interval leaves another key free."""
    fleet = start_fleet(2, DOWNLOAD_DELAY=10)
    fleet[0].send_pages(2)
    fleet[1].send_pages(key="b.test")
    fleet.run(1)
    assert [visit.key for visit in fleet.flights] == [KEY, "b.test"]


def test_a_rate_binds_the_fleet(start_fleet):
    """A rate of 100/min is one departure every 0.6 s, from all workers together."""
    fleet = start_fleet(3, POLITE_KEYS={"*.test": {"rate": "100/min"}})
    fleet.send_each(4)
    fleet.run(10)
    assert len(fleet.gaps) == 11
    assert all(0.6 <= gap <= 0.62 for gap in fleet.gaps)


def test_a_fleet_finds_one_load(start_fleet):
    """Three workers together keep to the ceiling, and get most of what it allows."""
    fleet = start_fleet(3, POLITE_KEYS={KEY: {"concurrency": 4}})
    fleet.behave = lambda _: Outcome(took=0.2)
    fleet.send_each(130)
    fleet.run(20)
    assert fleet.most_in_flight == 4
    assert sum(10 < start <= 20 for start in fleet.starts) > 0.7 * 10 * 4 / 0.2
