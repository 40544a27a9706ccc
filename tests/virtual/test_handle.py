"""The Throttle handle looks at one key, and steers it."""

import pytest

from tests.support.fleet import EPOCH, KEY, Fleet


def test_it_shows_what_the_workers_did(monkeypatch):
    """Lockouts, the next free time and the hold are as the store has them, until a forget."""
    fleet = Fleet(monkeypatch, 1, POLITE_LOCK_BASE=120, DOWNLOAD_DELAY=30)
    throttle = fleet.handle()
    assert (throttle.locked_out(), throttle.available(), throttle.next_free_in()) == ({}, True, 0)
    fleet.answer = lambda _: 403
    fleet[0].send()
    fleet.run(20)
    assert throttle.locked_out() == {"direct": pytest.approx(100, abs=0.1)}
    assert not throttle.available("direct")
    assert throttle.next_free_in() == pytest.approx(100, abs=0.1)
    assert throttle.will_pause_till() is None
    throttle.hold(500)
    throttle.hold(5)
    assert throttle.will_pause_till() == pytest.approx(EPOCH + 520, abs=0.1)
    throttle.forget()
    assert (throttle.locked_out(), throttle.will_pause_till()) == ({}, None)
    assert throttle.next_free_in() == pytest.approx(10, abs=0.1)


def test_workers_notice_a_hold_and_a_forget(monkeypatch):
    """Nothing leaves after the hold, and all go on within two seconds of the forget."""
    fleet = Fleet(monkeypatch, 3, DOWNLOAD_DELAY=1)
    fleet.send_each(3)
    fleet.run(2.5)
    fleet.handle().hold(3600)
    fleet.run(100)
    assert len(fleet.visits) == 3
    fleet.handle().forget()
    fleet.run(2)
    assert len(fleet.visits) > 3
    fleet.run(8)
    assert len(fleet.visits) == 9
    assert min(fleet.gaps()) >= 1


def test_a_forget_is_noticed_although_a_renewal_saw_it_first(monkeypatch):
    """A line wakes, whichever of the worker's calls to the store brought the news."""
    fleet = Fleet(monkeypatch, 1, POLITE_MAX_LOAD=200, POLITE_LEASE=0.3)
    fleet.latency = lambda visit: 900 if visit.page == 2 else 0.01
    fleet[0].send(2)
    fleet.run(1)
    fleet.handle().hold(600)
    fleet[0].send()
    fleet.run(3.5)
    states = fleet.backend.texts
    assert "operator" in states[KEY]
    fleet.handle().forget()
    fleet.run(2)
    assert fleet[0].gate.lines[KEY].cause != "operator"
