"""Any number of workers look to the site like one polite client."""

import pytest

from scrapy_polite.hints import Hints, read_hints
from tests.support.fleet import KEY, Fleet

SKEWS = [0, -86400, 86400]
ONE_AT_A_TIME = {"POLITE_MAX_LOAD": 100, "POLITE_LEASE": 3}


def hints(**headers):
    lines = {name.replace("_", "-").encode(): [str(v).encode()] for name, v in headers.items()}
    return read_hints(lines, 0)


def test_turns_are_kept_whatever_the_clocks_say(monkeypatch):
    """Workers whose clocks are a day apart leave at 0, 10 and 20, in the order that they asked."""
    fleet = Fleet(monkeypatch, 3, SKEWS, DOWNLOAD_DELAY=10)
    fleet.send_each(1)
    fleet.run(30)
    assert [visit.worker for visit in fleet.visits] == [0, 1, 2]
    assert fleet.starts() == pytest.approx([0, 10, 20], abs=0.05)
    assert min(fleet.gaps()) >= 10


def test_the_load_binds_the_fleet(monkeypatch):
    """At max_load 25 a response that took 1 s is followed by 3 s of rest from every worker."""
    fleet = Fleet(monkeypatch, 3, SKEWS, POLITE_MAX_LOAD=25)
    fleet.latency = lambda _: 1
    fleet.send_each(3)
    fleet.run(40)
    assert fleet.gaps() == pytest.approx([4.01] * 8, abs=0.01)


def test_a_hold_binds_the_fleet(monkeypatch):
    """A Retry-After that one worker got stops the others for as long."""
    fleet = Fleet(monkeypatch, 3, SKEWS)
    fleet.answer = lambda _: (503, hints(Retry_After=60)) if len(fleet.visits) == 1 else 200
    fleet.send_each(1)
    fleet.run(200)
    assert len(fleet.visits) == 3
    assert 60 <= fleet.gaps()[0] < 61


def test_a_quota_binds_the_fleet(monkeypatch):
    """The fleet as a whole spends a stated quota to zero, and then waits for the reset."""
    fleet = Fleet(monkeypatch, 3, SKEWS, POLITE_MAX_LOAD=0)

    def answer(visit):
        left = max(4 - fleet.visits.index(visit), 0)
        return 200, hints(RateLimit_Remaining=left, RateLimit_Reset=60)

    fleet.answer = answer
    fleet.send_each(5)
    fleet.run(59)
    assert len(fleet.visits) == 5
    fleet.run(3)
    assert len(fleet.visits) == 6


def test_a_learned_rate_binds_a_newcomer(monkeypatch):
    """A worker that was never refused keeps to the rate that another one learned."""
    fleet = Fleet(monkeypatch, 2, POLITE_OVERLOAD_PAUSE=1)
    fleet.answer = lambda visit: (
        429 if sum(visit.start - v.start < 5 for v in fleet.visits[-11:]) > 10 else 200
    )
    fleet[0].send(100)
    fleet.run(600)
    fleet[1].send(5)
    fleet.run(600)
    assert len(fleet.visits) == 105
    assert min(fleet.gaps()[-4:]) > 0.2


def test_a_lease_is_renewed_while_the_transfer_runs(monkeypatch):
    """A transfer that outlasts many leases keeps its lane."""
    fleet = Fleet(monkeypatch, 2, **ONE_AT_A_TIME)
    fleet.latency = lambda _: 20
    fleet.send_each(1)
    fleet.run(50)
    assert fleet.starts() == pytest.approx([0, 20], abs=0.6)


def test_a_killed_workers_lane_frees_when_its_lease_ends(monkeypatch):
    """The next worker leaves one lease after the last renewal, and not before."""
    fleet = Fleet(monkeypatch, 2, **ONE_AT_A_TIME)
    fleet.latency = lambda _: 20
    fleet.send_each(1)
    fleet.run(5.5)
    fleet[0].is_killed = True
    fleet.run(10)
    assert 8 <= fleet.starts()[1] < 8.6


def test_a_killed_workers_turn_costs_one_step_at_most(monkeypatch):
    """Workers behind a dead one go on, and its reservation does not slow them for good."""
    fleet = Fleet(monkeypatch, 2, DOWNLOAD_DELAY=10)
    fleet[0].send(2)
    fleet.run(1)
    fleet[0].is_killed = True
    fleet[1].send(3)
    fleet.run(50)
    assert fleet.starts() == pytest.approx([0, 20, 30, 40], abs=0.05)


@pytest.mark.parametrize(("size", "delay", "most"), [(1, 0, 2.1), (1, 1, 3.1), (8, 1, 14)])
def test_a_request_costs_few_round_trips(monkeypatch, size, delay, most):
    """An answer shares a round trip with the next departure, and waiting adds only a few."""
    fleet = Fleet(monkeypatch, size, DOWNLOAD_DELAY=delay, POLITE_MAX_LOAD=100)
    fleet.send_each(48 // size)
    fleet.run(60)
    assert len(fleet.visits) == 48
    assert fleet.backend.calls / 48 <= most


def test_keys_do_not_wait_for_each_other(monkeypatch):
    """One key's interval leaves another key free."""
    fleet = Fleet(monkeypatch, 2, DOWNLOAD_DELAY=10)
    fleet[0].send(2)
    fleet[1].send(key="b.test")
    fleet.run(1)
    assert [visit.key for visit in fleet.visits] == [KEY, "b.test"]


@pytest.mark.parametrize("trips", [[0.02], [0.02, 0.02, 0.02], [0.001, 0.02, 0.005]], ids=str)
@pytest.mark.parametrize("path", ["", "/inner"])
def test_a_distant_store_adds_nothing_to_the_interval(monkeypatch, trips, path):
    """Departures are booked ahead, and none is early, whichever workers are near or far."""
    rules = {"a.test/inner": {"interval": 0.09}}
    fleet = Fleet(monkeypatch, len(trips), trips=trips, DOWNLOAD_DELAY=0.1, POLITE_KEYS=rules)
    for worker in fleet.workers:
        worker.send(60 // len(trips), f"a.test{path}")
    fleet.run(20)
    assert len(fleet.visits) == 60
    assert min(fleet.gaps()) >= 0.1 - 1e-4
    assert 5.9 / (fleet.starts()[-1] - fleet.starts()[0]) >= 0.95


def test_a_hold_cancels_a_departure_that_was_booked_ahead(monkeypatch):
    """The worker's own refusal comes in between the booking and its time."""
    fleet = Fleet(monkeypatch, 1, trips=[0.04], DOWNLOAD_DELAY=0.5, POLITE_MAX_LOAD=0)
    fleet.latency = lambda _: 0.44
    fleet.answer = lambda _: (429, Hints(30)) if len(fleet.visits) == 2 else 200
    fleet[0].send(3)
    fleet.run(60)
    assert fleet.visits[2].start >= fleet.visits[1].end + 30


def test_a_booked_departure_keeps_the_last_of_a_quota(monkeypatch):
    """An answer that comes meanwhile finds the quota spent, but by that very request."""
    rules = {"a.test": {"quota": "3/h", "interval": 0.5, "max_load": 0}}
    fleet = Fleet(monkeypatch, 1, trips=[0.04], POLITE_KEYS=rules)
    fleet.latency = lambda _: 0.44
    fleet[0].send(4)
    fleet.run(60)
    assert len(fleet.visits) == 3


def test_a_slow_store_still_lets_requests_go(monkeypatch):
    """Its lanes always come late, and are not all taken for stale."""
    fleet = Fleet(monkeypatch, 1, trips=[2.0])
    fleet[0].send(3)
    fleet.run(60)
    assert len(fleet.visits) == 3
