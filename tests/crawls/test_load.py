"""The steady pace of a key: its rests, its lanes and its interval."""

import pytest
from pytest_twisted import ensureDeferred

from tests.support.crawls import THROTTLE
from tests.support.site import Reply, about, most_at_once, rests
from tests.support.world import Outcome, World


@ensureDeferred
async def test_a_real_site_gets_its_rest(site, crawl):
    """The throttle alone sends one at a time, and rests three times the response at 25%."""
    site.behave = lambda _: Reply(latency=0.4)
    await crawl.run(site.pages("a", 4), DOWNLOADER_MIDDLEWARES=THROTTLE, POLITE_MAX_LOAD=25)
    assert rests(site.hits) == about([1.2] * 3)


@pytest.mark.parametrize(
    ("settings", "rest"),
    [
        ({"POLITE_EXTRA_REST": 0.5}, 0.5),
        ({"POLITE_MAX_LOAD": 50}, 0.2),
        ({"POLITE_MAX_LOAD": 50, "POLITE_EXTRA_REST": 0.5}, 0.7),
        ({"POLITE_MAX_LOAD": 20}, 0.8),
        ({"POLITE_MAX_LOAD": 100}, 0),
        ({"POLITE_MAX_LOAD": 1, "POLITE_MAX_DELAY": 3}, 3),
        ({"POLITE_MAX_LOAD": 1, "POLITE_MAX_DELAY": 3, "POLITE_EXTRA_REST": 10}, 13),
        ({"DOWNLOAD_DELAY": 500}, 499.8),
    ],
    ids=str,
)
def test_the_rest_follows_the_response_time(settings, rest):
    """After 0.2 s the key rests by the formula, whose cap spares what the user states."""
    flights = World([Outcome(took=0.2)], **settings).send_many(3).run().flights
    assert rests(flights)[1] == about(rest)


def test_the_rest_runs_from_the_end_of_the_response():
    """Time spent before the next request arrives counts toward the rest."""
    world = World([Outcome(took=1)], POLITE_MAX_LOAD=50).send(0).send(1, at=1.5).send(2, at=9)
    assert world.run().starts == about([0, 2, 9])


@pytest.mark.parametrize(
    ("max_load", "concurrency", "lanes", "share"),
    [(100, 8, 1, 1), (150, 8, 2, 1.5), (400, 8, 4, 4), (400, 2, 2, 2), (None, 5, 5, 5)],
)
def test_lanes_split_a_load_above_100(max_load, concurrency, lanes, share):
    """The load is reached with the fewest lanes, and never with more than the concurrency."""
    settings = {"POLITE_MAX_LOAD": max_load, "CONCURRENT_REQUESTS_PER_DOMAIN": concurrency}
    world = World([Outcome(took=1)], **settings).send_many(1 + 4 * lanes).run()
    assert most_at_once(world.flights) == lanes
    assert world.starts[-1] - world.starts[-1 - 2 * lanes] == about(2 * lanes / share)


def test_the_first_request_goes_alone():
    """However many lanes there are, the rest wait for the first answer."""
    world = World([Outcome(took=1)], POLITE_MAX_LOAD=0)
    assert world.send_many(3).run().starts == about([0, 1, 1])


@pytest.mark.parametrize(
    "settings",
    [
        {"DOWNLOAD_DELAY": 2},
        {"DOWNLOAD_SLOTS": {"a.test": {"delay": 2}}},
        {"DOWNLOAD_SLOTS": '{"a.test": {"delay": 2}}', "AUTOTHROTTLE_ENABLED": True},
    ],
    ids=str,
)
@ensureDeferred
async def test_scrapys_delays_are_floors(site, crawl, settings):
    """Free lanes, AutoThrottle and Scrapy's default jitter do not change the user's delay."""
    await crawl.run(site.pages("a", 6), POLITE_MAX_LOAD=0, AUTOTHROTTLE_START_DELAY=0, **settings)
    assert site.gaps() == about([2] * 5)


@pytest.mark.filterwarnings("ignore:.*download_delay")
@ensureDeferred
async def test_the_spiders_download_delay_is_a_floor(site, crawl):
    """The old spider attribute still binds, although the throttle overwrites the slot's delay."""
    await crawl.run(site.pages("a", 5), type("Slow", (crawl.Recorder,), {"download_delay": 2}))
    assert site.gaps() == about([2] * 4)


def test_the_interval_has_no_jitter_unless_the_user_asks():
    """Scrapy's default jitter is not applied."""
    assert World(DOWNLOAD_DELAY=2).send_many(4).run().starts == about([0, 2, 4, 6])


@pytest.mark.filterwarnings("ignore:.*RANDOMIZE_DOWNLOAD_DELAY")
@pytest.mark.parametrize(
    "jitter", [{"DOWNLOAD_DELAY_JITTER": 0.5}, {"RANDOMIZE_DOWNLOAD_DELAY": True}], ids=str
)
def test_jitter_goes_only_upward(jitter):
    """Jitter that the user set spreads the gaps above the interval, and none below it."""
    gaps = rests(World(DOWNLOAD_DELAY=2, **jitter).send_many(40).run().flights)
    assert 2 <= min(gaps) < 2.2
    assert 2.8 < max(gaps) <= 3


def test_a_line_keeps_priorities():
    """Higher priorities leave first, and equal ones in the order of arrival."""
    world = World(DOWNLOAD_DELAY=1)
    for page, priority in enumerate([0, -1, 5, 0, 5]):
        world.send(page, priority=priority, at=page / 10)
    assert [flight.page for flight in world.run().flights] == [0, 2, 4, 3, 1]
