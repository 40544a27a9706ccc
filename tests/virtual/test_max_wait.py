"""A request whose turn is too far away is refused at once, loudly, and uses up nothing."""

import pytest

from tests.support.fleet import KEY, Fleet
from tests.support.virtual import Outcome, World

RULE = {"POLITE_KEYS": {KEY: {"interval": 10, "max_wait": 15}}}


def test_the_third_of_three_is_refused_and_leaves_its_turn():
    """With interval 10 and max_wait 15 it is told 20, and a later request leaves at 20."""
    world = World(**RULE).send_many(3, KEY).send(3, KEY, at=6).run()
    ((refusal),) = world.refusals
    assert (refusal.page, refusal.at, refusal.error.reason) == (2, 0, "max_wait")
    assert refusal.error.retry_in == pytest.approx(20, abs=0.1)
    assert world.starts == pytest.approx([0, 10, 20], abs=0.1)


def test_the_turns_of_other_workers_count_too(monkeypatch):
    """Three workers each have one request, and the third is refused."""
    fleet = Fleet(monkeypatch, 4, **RULE)
    *_, third = [fleet[number].send()[0] for number in range(3)]
    fleet.run(0.1)
    refusal = fleet.errors[third]
    assert (refusal.key, refusal.reason) == (KEY, "max_wait")
    assert refusal.retry_in == pytest.approx(20, abs=0.1)
    fleet.run(6)
    fleet[3].send()
    fleet.run(30)
    assert fleet.starts() == pytest.approx([0, 10, 20], abs=0.1)


def test_a_hold_that_comes_later_refuses_those_that_wait():
    """A request that was within its deadline fails as soon as a hold puts its turn beyond it."""
    (refusal,) = World([Outcome(429, 1, 100)], **RULE).send_many(2, KEY).run().refusals
    assert (refusal.at, refusal.error.retry_in) == (1, pytest.approx(103, abs=1))


def test_it_is_a_deadline():
    """A wait that nobody could foresee ends at max_wait from the arrival, and nothing is sent."""
    world = World([Outcome(200, 25)], **RULE).send(0, KEY).send(1, KEY, at=1).run()
    assert ([(each.page, each.at) for each in world.refusals], len(world.flights)) == ([(1, 16)], 1)
