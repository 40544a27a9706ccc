"""How long a key is held after an answer that signals overload."""

import pytest

from tests.support.site import about, rests
from tests.support.world import Outcome, World

OK = Outcome()


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize(
    ("settings", "hold"),
    [({}, 5.4), ({"POLITE_MAX_LOAD": 50, "POLITE_EXTRA_REST": 0.5}, 6.1)],
    ids=["defaults", "with a rest"],
)
def test_an_overload_adds_twice_the_response_and_the_pause(status, settings, hold):
    """The response took 0.2 s, and the key's usual rest comes on top."""
    world = World([Outcome(status, 0.2), OK], **settings).send_many(2).run()
    assert rests(world.flights)[0] == about(hold)


@pytest.mark.parametrize(("status", "hold"), [(503, 0), (418, 5)])
def test_the_overload_statuses_can_be_chosen(status, hold):
    """Only the listed statuses hold the key."""
    world = World([Outcome(status), OK], POLITE_OVERLOAD_HTTP_CODES="418").send_many(2).run()
    assert rests(world.flights)[0] == about(hold)


@pytest.mark.parametrize(("stated", "hold"), [(1, 1.4), (600, 600.4), (0, 5.4)])
def test_a_stated_wait_replaces_the_flat_part(stated, hold):
    """A wait above 0 takes the pause's place, even if it is shorter, or past max_delay."""
    world = World([Outcome(429, 0.2, stated), OK]).send_many(2).run()
    assert rests(world.flights)[0] == about(hold)


def test_each_further_incident_doubles_the_pause():
    """The flat part doubles up to max_delay, which caps the whole hold."""
    world = World([*[Outcome(429, 0.2)] * 7, OK]).send_many(8).run()
    assert rests(world.flights)[:7] == about([5.4, 10.4, 20.4, 40.4, 80.4, 120, 120])


def test_max_delay_never_shortens_the_users_pause():
    """A pause that is longer than max_delay is kept whole."""
    world = World([Outcome(503), OK], POLITE_MAX_DELAY=1, POLITE_OVERLOAD_PAUSE=9)
    assert world.send_many(2).run().starts == about([0, 9, 9])


def test_a_success_resets_the_pause():
    """After a good answer, the next incident starts from the plain pause."""
    outcomes = [Outcome(418), Outcome(418), OK, Outcome(418), OK]
    world = World(outcomes, POLITE_OVERLOAD_HTTP_CODES=[418]).send_many(5).run()
    assert rests(world.flights)[:4] == about([5, 10, 0, 5])


def test_answers_in_flight_are_one_incident():
    """Eight 503s to requests that left together make one hold, which is not doubled."""
    world = World([OK, *[Outcome(503, 0.1)] * 8, OK], POLITE_MAX_LOAD=0).send_many(10).run()
    assert world.starts[:10] == about([0] * 9 + [5.3])
    assert world.events == ["hold"]


def test_a_hold_binds_only_its_key():
    """Another key's requests leave while one is held."""
    world = World([Outcome(429, retry_after=100), OK]).send_many(2).send(0, "b", at=1).run()
    assert (world.starts_of("a"), world.starts_of("b")) == (about([0, 100, 100]), about([1]))
