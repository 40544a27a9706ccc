import pytest
from pytest import approx  # noqa: PT013

from tests.support.site import rests
from tests.support.virtual import Outcome, World

OK = Outcome()


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_overload_adds_twice_the_response_and_the_pause(status):
    """With r = 0.2, max_load 50 and extra_rest 0.5, the key is held for 6.1 s."""
    world = World([Outcome(status, 0.2), OK], POLITE_EXTRA_REST=0.5).send_many(2).run()
    assert rests(world.flights) == approx([6.1])


def test_the_overload_statuses_can_be_chosen():
    """Only the listed statuses hold the key."""
    outcomes = [Outcome(503), OK, Outcome(418), OK]
    world = World(outcomes, POLITE_OVERLOAD_HTTP_CODES="418").send_many(4).run()
    assert rests(world.flights) == approx([0, 0, 5])


@pytest.mark.parametrize(("stated", "hold"), [(1, 1.6), (600, 600.6), (0, 5.6)])
def test_a_stated_wait_replaces_the_flat_part(stated, hold):
    """A wait above 0 takes the pause's place, even if it is shorter, or past max_delay."""
    world = World([Outcome(429, 0.2, stated), OK]).send_many(2).run()
    assert rests(world.flights) == approx([hold])


def test_each_further_incident_doubles_the_pause():
    """The flat part doubles up to max_delay, which caps the whole hold."""
    world = World([Outcome(429, 0.2)], POLITE_MAX_DELAY=30).send_many(6).run()
    assert rests(world.flights) == approx([5.6, 10.6, 20.6, 30, 30])


def test_max_delay_never_shortens_the_users_pause():
    """A pause that is longer than max_delay is kept whole."""
    world = World([Outcome(503), OK], POLITE_MAX_DELAY=1, POLITE_OVERLOAD_PAUSE=9)
    assert world.send_many(2).run().starts == [0, 9]


def test_a_success_resets_the_pause():
    """After a good answer, the next incident starts from the plain pause."""
    outcomes = [Outcome(418), Outcome(418), OK, Outcome(418), OK]
    world = World(outcomes, POLITE_OVERLOAD_HTTP_CODES=[418]).send_many(5).run()
    assert rests(world.flights) == approx([5, 10, 0, 5])


def test_answers_in_flight_are_one_incident():
    """Eight 503s to requests that left together make one hold, which is not doubled."""
    world = World([OK, *[Outcome(503, 0.1)] * 8, OK], POLITE_MAX_LOAD=0).send_many(10).run()
    assert world.starts[-1] == approx(5.3)
    assert [notice.event for notice in world.notices] == ["hold"]


def test_a_hold_binds_only_its_key():
    """Another key's requests leave while one is held."""
    world = World([Outcome(429, retry_after=100), OK]).send_many(2).send(0, "b", at=1).run()
    assert [(flight.key, flight.start) for flight in world.flights[1:]] == [("b", 1), ("a", 100)]
