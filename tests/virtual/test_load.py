import pytest
from pytest import approx  # noqa: PT013

from tests.support.site import most_at_once, rests
from tests.support.virtual import Outcome, World


@pytest.mark.parametrize(
    ("settings", "rest"),
    [
        ({}, 0.2),
        ({"POLITE_EXTRA_REST": 0.5}, 0.7),
        ({"POLITE_MAX_LOAD": 20}, 0.8),
        ({"POLITE_MAX_LOAD": 100}, 0),
        ({"POLITE_MAX_LOAD": 1, "POLITE_MAX_DELAY": 3}, 3),
        ({"POLITE_MAX_LOAD": 1, "POLITE_MAX_DELAY": 3, "POLITE_EXTRA_REST": 10}, 13),
        ({"DOWNLOAD_DELAY": 500}, 499.8),
    ],
)
def test_the_rest_follows_the_response_time(settings, rest):
    """After 0.2 s the key rests by the formula, whose cap spares what the user states."""
    flights = World([Outcome(took=0.2)], **settings).send_many(3).run().flights
    assert flights[2].start - flights[1].end == approx(rest, abs=1e-6)


def test_the_rest_runs_from_the_end_of_the_response():
    """Time spent before the next request arrives counts toward the rest."""
    world = World([Outcome(took=1)]).send(0).send(1, at=1.5).send(2, at=9)
    assert world.run().starts == [0, 2, 9]


@pytest.mark.parametrize(
    ("max_load", "concurrency", "lanes", "share"),
    [(100, 8, 1, 1), (150, 8, 2, 1.5), (400, 8, 4, 4), (400, 2, 2, 2), (None, 5, 5, 5)],
)
def test_lanes_split_a_load_above_100(max_load, concurrency, lanes, share):
    """The load is reached with the fewest lanes, and never with more than the concurrency."""
    settings = {"POLITE_MAX_LOAD": max_load, "CONCURRENT_REQUESTS_PER_DOMAIN": concurrency}
    world = World([Outcome(took=1)], **settings).send_many(200).run()
    assert most_at_once(world.flights) == lanes
    assert 200 / world.flights[-1].end == approx(share, rel=0.03)


def test_the_first_request_goes_alone():
    """However many lanes there are, the rest wait for the first answer."""
    assert World([Outcome(took=1)], POLITE_MAX_LOAD=0).send_many(3).run().starts == [0, 1, 1]


def test_the_interval_has_no_jitter_unless_the_user_asks():
    """Scrapy's default jitter is not applied."""
    assert World(DOWNLOAD_DELAY=2).send_many(4).run().starts == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "jitter", [{"DOWNLOAD_DELAY_JITTER": 0.5}, {"RANDOMIZE_DOWNLOAD_DELAY": True}], ids=str
)
def test_jitter_goes_only_upward(jitter):
    """Jitter that the user set spreads the gaps above the interval, and none below it."""
    gaps = rests(World(DOWNLOAD_DELAY=2, **jitter).send_many(200).run().flights)
    assert 2 <= min(gaps) < 2.2
    assert 2.8 < max(gaps) <= 3


def test_a_line_keeps_priorities():
    """Higher priorities leave first, and equal ones in the order of arrival."""
    world = World(DOWNLOAD_DELAY=1)
    for page, priority in enumerate([0, -1, 5, 0, 5]):
        world.send(page, priority=priority)
    assert [flight.page for flight in world.run().flights] == [0, 2, 4, 3, 1]
