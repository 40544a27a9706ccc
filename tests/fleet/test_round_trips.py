"""A shared store costs few round trips, and its distance costs little speed."""

import pytest

from tests.support.world import Outcome


@pytest.mark.parametrize(("size", "delay", "most"), [(1, 0, 2.1), (1, 0.5, 3.1), (8, 1, 14)])
def test_a_request_costs_few_round_trips(start_fleet, size, delay, most):
    """An answer shares a round trip with the next departure, and waiting adds only a few."""
    fleet = start_fleet(size, DOWNLOAD_DELAY=delay, POLITE_MAX_LOAD=100)
    fleet.send_each(48 // size)
    fleet.run_until(lambda: len(fleet.flights) == 48)
    assert 1 <= sum(worker.cable.key_calls for worker in fleet.workers) / 48 <= most


@pytest.mark.parametrize("trips", [[0.02], [0.02, 0.02, 0.02], [0.001, 0.02, 0.005]], ids=str)
@pytest.mark.parametrize("path", ["", "/inner"])
def test_a_distant_store_adds_little_to_the_interval(start_fleet, trips, path):
    """Departures are booked ahead, and none is early, whichever workers are near or far."""
    rules = {"a.test/inner": {"interval": 0.09}}
    fleet = start_fleet(len(trips), trips=trips, DOWNLOAD_DELAY=0.1, POLITE_KEYS=rules)
    for worker in fleet.workers:
        worker.send_pages(60 // len(trips), f"a.test{path}")
    fleet.run(20)
    assert len(fleet.flights) == 60
    # Until a worker has measured its round trip, it may leave up to 5 ms after its time.
    assert min(fleet.gaps) >= 0.095
    assert min(fleet.gaps[20:]) >= 0.1 - 1e-4
    assert 5.9 / (fleet.starts[-1] - fleet.starts[0]) >= 0.9


def test_a_hold_cancels_a_departure_that_was_booked_ahead(start_fleet):
    """The worker's own refusal comes in between the booking and its time."""
    fleet = start_fleet(1, trips=[0.04], DOWNLOAD_DELAY=0.5, POLITE_MAX_LOAD=0)
    refusal = Outcome(429, 0.44, retry_after=30)
    fleet.behave = lambda _: refusal if len(fleet.flights) == 2 else Outcome(took=0.44)
    fleet[0].send_pages(3)
    fleet.run(60)
    assert fleet.flights[2].start >= fleet.flights[1].end + 30


def test_a_booked_departure_keeps_the_last_of_a_quota(start_fleet):
    """An answer that comes meanwhile finds the quota spent, but by that very request."""
    rules = {"a.test": {"quota": "3/h", "interval": 0.5, "max_load": 0}}
    fleet = start_fleet(1, trips=[0.04], POLITE_KEYS=rules)
    fleet.behave = lambda _: Outcome(took=0.44)
    fleet[0].send_pages(4)
    fleet.run(60)
    assert len(fleet.flights) == 3


def test_a_slow_store_still_lets_requests_go(start_fleet):
    """Its lanes always come late, and are not all taken for stale."""
    fleet = start_fleet(1, trips=[2.0])
    fleet[0].send_pages(3)
    fleet.run(60)
    assert len(fleet.flights) == 3
