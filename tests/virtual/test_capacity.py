"""max_load "auto" uses what a site can spare, and gets out of its visitors' way."""

from dataclasses import replace
from statistics import median

import pytest

from benchmarks.simulation.capacity import AUTO, Run, Site, short_job
from scrapy_polite.policy.answers import Timing
from scrapy_polite.policy.settling import settle
from scrapy_polite.policy.state import KeyState
from tests.support.fleet import KEY, Fleet
from tests.support.site import most_at_once
from tests.support.virtual import Outcome, World

EIGHT = replace(AUTO, concurrency=8)
ON = {"POLITE_MAX_LOAD": "auto"}
OK = Outcome(took=0.1)


def crawl(site, seconds=240, rule=EIGHT):
    """The rate, and how many times as long the visitors wait."""
    outcome = Run(site, rule, 0, seconds).outcome()
    return outcome.rate, outcome.wait / Run(site, None, 0, seconds).outcome().wait


def found(world):
    return world.crawl.gate.store.peek("a").capacity


def test_a_large_site_is_used():
    """Eight in flight would give 28 pages a second."""
    rate, slowdown = crawl(Site(24, 0.2))
    assert rate > 20
    assert slowdown < 1.02


@pytest.mark.parametrize("site", [Site(1, 0.3), Site(2, 0.4), Site(4, 0.6, shares=True)], ids=str)
def test_a_small_site_is_spared(site):
    """Its visitors wait little longer than at a fixed 50, and the crawl is no slower."""
    (rate, slowdown), at_fifty = (
        crawl(site, 1200),
        crawl(site, 1200, replace(EIGHT, finds_load=False)),
    )
    assert slowdown < at_fifty[1] + 0.12
    assert rate >= 0.95 * at_fifty[0]


@pytest.mark.parametrize("seed", range(4, 8))
def test_noise_is_not_taken_for_harm(seed):
    """Latencies that vary widely must not keep it near 50, which gives 2 pages a second here."""
    site = Site(16, 0.6, spread=1, shares=True)
    assert Run(site, EIGHT, seed).outcome().rate > 6


def test_it_gives_way_to_a_crowd_and_comes_back():
    """A fixed load that suits the quiet hours would double the visitors' wait."""
    site = Site(8, 0.2, rush=0.75, work=0.1)
    rate, slowdown = crawl(site, 120)
    assert rate > 12
    assert slowdown < 1.25 < 2 < crawl(site, 120, EIGHT.at_load(800))[1]


def test_lucky_answers_and_heavier_pages_do_not_pin_it():
    """Neither a remembered minimum nor an old average is what a spell is compared with."""

    def behave(flight):
        return Outcome(took=0.001 if flight.page == 30 else 0.1 if flight.page < 150 else 0.5)

    world = World(behave, **ON).send_many(900).run()
    assert (found(world).load, found(world).limit) == (800, "concurrency")


@pytest.mark.parametrize(("pages", "at_most"), [(200, 2), (1000, 1.35)])
def test_a_short_job_on_a_large_site_is_near_stocks_speed(pages, at_most):
    """The slow start reaches the project's concurrency within a few dozen pages."""
    assert median(short_job(Site(24, 0.2), pages, seed)[0] for seed in range(5)) < at_most


def test_a_short_job_spares_a_small_site():
    """Stock Scrapy makes its visitors wait five times as long."""
    assert median(short_job(Site(2, 0.4), 200, seed)[1] for seed in range(9)) < 1.5


def test_it_starts_with_one_in_flight_and_keeps_to_the_concurrency():
    """The first requests go one at a time, and the rule's ceiling is reached."""
    rules = {"a": {"max_load": "auto", "concurrency": 3}}
    world = World([OK], POLITE_KEYS=rules).send_many(300).run()
    assert world.starts[:5] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    assert most_at_once(world.flights) == 3


def test_it_does_not_rise_while_another_limit_binds():
    """The interval leaves nothing to measure, and is never broken."""
    world = World([OK], **ON, DOWNLOAD_DELAY=0.19).send_many(300).run()
    assert found(world).load <= 200
    assert world.starts[-1] >= 299 * 0.19


def test_a_hold_halves_it():
    """It grows back only to well under the load at which the site refused us."""
    world = World(lambda flight: Outcome(429, 0.1) if flight.page == 599 else OK, **ON)
    assert (found(world.send_many(600).run()).load, found(world).safe) == (400, 800 / 1.5)


def test_a_key_that_is_asked_a_few_times_gets_no_record():
    """A broad crawl has many such keys, which all share one empty value."""
    assert found(World([OK], **ON).send_many(4).run()) is KeyState().capacity


@pytest.mark.parametrize("timing", [Timing(lag=0.05), Timing(is_from_cdn=True)], ids=str)
def test_it_does_not_rise_on_times_that_are_not_the_sites(monkeypatch, timing):
    """Our own busy loop, or a CDN's cache, may hide how the site is doing."""

    def settle_with_timing(rule, state, answer, now):
        return settle(rule, state, replace(answer, timing=timing), now)

    monkeypatch.setattr("scrapy_polite.policy.settling.settle", settle_with_timing)
    run = Run(Site(24, 0.2, work=0.1), EIGHT, 0, 60)
    run.outcome()
    assert run.state.capacity.load <= 200


def test_a_fleet_finds_one_load(monkeypatch):
    """Three workers together keep to the ceiling, and get most of what it allows."""
    fleet = Fleet(monkeypatch, 3, POLITE_KEYS={KEY: {"max_load": "auto", "concurrency": 4}})
    fleet.latency = lambda _: 0.2
    fleet.send_each(300)
    fleet.run(45)
    assert fleet.most_in_flight() == 4
    assert sum(25 < start <= 45 for start in fleet.starts()) > 0.7 * 20 * 4 / 0.2
