"""How long a key is held after an answer that signals overload."""

import pytest

from tests.support.site import about, rests
from tests.support.world import Outcome, World

OK = Outcome()
CLASSIC = {"POLITE_OVERLOAD_PAUSE": 5}


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize(
    ("settings", "hold"),
    [({}, 5.4), ({"POLITE_MAX_LOAD": 50, "POLITE_EXTRA_REST": 0.5}, 6.1)],
    ids=["alone", "with a rest"],
)
def test_an_overload_adds_twice_the_response_and_the_pause(status, settings, hold):
    """The pause is a number. The response took 0.2 s, and the key's usual rest comes on top."""
    world = World([Outcome(status, 0.2), OK], **CLASSIC, **settings).send_many(2).run()
    assert rests(world.flights)[0] == about(hold)


@pytest.mark.parametrize(("status", "hold"), [(503, 0), (418, 5)])
def test_the_overload_statuses_can_be_chosen(status, hold):
    """Only the listed statuses hold the key."""
    world = (
        World([Outcome(status), OK], POLITE_OVERLOAD_HTTP_CODES="418", **CLASSIC).send_many(2).run()
    )
    assert rests(world.flights)[0] == about(hold)


@pytest.mark.parametrize(("stated", "hold"), [(1, 1.4), (600, 600.4), (0, 5.4)])
def test_a_stated_wait_replaces_the_flat_part(stated, hold):
    """A wait above 0 takes the pause's place, even if it is shorter, or past max_delay."""
    world = World([Outcome(429, 0.2, stated), OK], **CLASSIC).send_many(2).run()
    assert rests(world.flights)[0] == about(hold)


@pytest.mark.parametrize("status", [429, 500, 503, 502])
def test_one_stray_error_is_only_retried(status):
    """By default it holds nothing."""
    world = World([OK, Outcome(status), OK]).send_many(10).run()
    assert (world.starts[:10], world.events) == (about([0] * 10), [])


def test_each_further_incident_doubles_the_pause():
    """The third ends the alarm's doubt. The holds double up to max_delay, which caps them whole."""
    world = World([*[Outcome(429, 0.2)] * 12, OK], CONCURRENT_REQUESTS_PER_DOMAIN=1)
    doubling = [0.5 * 2**n + 0.4 for n in range(8)]
    assert rests(world.send_many(20).run().flights)[:12] == about([0, 0, *doubling, 120, 120])


def test_a_stated_wait_that_ends_in_another_refusal_is_doubled():
    """One page that always says "2 s" is asked for 15 times in a quarter of an hour, not 450."""
    world = World([OK, Outcome(429, retry_after=2)], POLITE_BACKOFF_BASE=0)
    waits = rests(world.send(0).send(1, at=1).run().flights[1:])
    assert waits == pytest.approx([2, 2, 4, 8, 16, 32, 64, *[120] * 6, 54], abs=0.1)
    assert world.stats["finish_reason"] == "polite_gave_up"


def test_max_delay_never_shortens_the_users_pause():
    """A pause that is longer than max_delay is kept whole."""
    world = World([Outcome(503), OK], POLITE_MAX_DELAY=1, POLITE_OVERLOAD_PAUSE=9)
    assert world.send_many(2).run().starts == about([0, 9, 9])


def test_a_success_resets_the_pause():
    """After a good answer, the next incident starts from the first hold."""
    outcomes = [*[Outcome(502)] * 4, OK, *[Outcome(502)] * 4, OK]
    world = World(outcomes, CONCURRENT_REQUESTS_PER_DOMAIN=1, POLITE_BACKOFF_BASE=60)
    holds = [rest for rest in rests(world.send_many(20).run().flights[:20]) if rest > 0.01]
    assert holds == about([0.5, 1, 0.5])


def test_answers_in_flight_are_one_incident():
    """Eight 503s to requests that left together make one hold, which is not doubled."""
    world = World([OK, *[Outcome(503, 0.1)] * 8, OK], POLITE_MAX_LOAD=0).send_many(10).run()
    assert world.starts[:10] == about([0] * 9 + [0.8])
    assert world.events == ["hold"]


def test_a_hold_binds_only_its_key():
    """Another key's requests leave while one is held."""
    world = World([Outcome(429, retry_after=100), OK]).send_many(2).send(0, "b", at=1).run()
    assert (world.starts_of("a"), world.starts_of("b")) == (about([0, 100, 100]), about([1]))
