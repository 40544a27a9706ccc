"""A request whose turn is too far away is refused at once, loudly, and uses up nothing."""

import pytest

from tests.support.fleet import KEY, Fleet

RULE = {"POLITE_KEYS": {KEY: {"interval": 10, "max_wait": 15}}}


@pytest.mark.parametrize("workers", [[0, 0, 0], [0, 1, 2]], ids=["one worker", "three"])
def test_the_third_of_three_is_refused_and_leaves_its_turn(monkeypatch, workers):
    """With interval 10 and max_wait 15 it is told 20, and a later request leaves at 20."""
    fleet = Fleet(monkeypatch, 4, **RULE)
    *_, third = [fleet[number].send()[0] for number in workers]
    fleet.run(0.1)
    refusal = third.error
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
    assert second.error.retry_in == pytest.approx(99, abs=1)


@pytest.mark.parametrize("cause", ["slow transfer", "frozen store"])
def test_it_is_a_deadline(monkeypatch, cause):
    """A wait that nobody could foresee ends at max_wait from the arrival, and nothing is sent."""
    fleet = Fleet(monkeypatch, 1, **RULE)
    fleet.latency = lambda _: 60 if cause == "slow transfer" else 0.1
    fleet[0].send()
    fleet.run(1)
    fleet.backend.is_frozen = cause == "frozen store"
    (ticket,) = fleet[0].send()
    fleet.run(15.01)
    assert ticket.error.reason == "max_wait"
    fleet.backend.is_frozen = False
    fleet.run(200)
    assert len(fleet.visits) == 1
