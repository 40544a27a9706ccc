"""A frozen, restarted or emptied store loses no request and causes no burst."""

import pytest

from tests.support.fleet import Fleet


@pytest.fixture(params=["emptied", "older snapshot"])
def lose(request):
    """Makes a backend lose all that it took since the snapshot, or all that it has."""

    def lose(backend, snapshot):
        backend.texts = {} if request.param == "emptied" else snapshot

    return lose


def test_a_loss_causes_no_burst(monkeypatch, lose):
    """The interval holds across the loss, and every request still leaves."""
    fleet = Fleet(monkeypatch, 4, DOWNLOAD_DELAY=1)
    fleet.send_each(4)
    fleet.run(1.5)
    snapshot = dict(fleet.backend.texts)
    fleet.run(4.6)
    lose(fleet.backend, snapshot)
    fleet.run(25)
    assert len(fleet.visits) == 16
    assert min(fleet.gaps()) >= 1


def test_a_hold_survives_a_loss(monkeypatch, lose):
    """Workers put back a hold that the store has lost, so that it binds a newcomer too."""
    fleet = Fleet(monkeypatch, 2, DOWNLOAD_DELAY=1)
    fleet[0].send(2)
    fleet.run(0.5)
    snapshot = dict(fleet.backend.texts)
    fleet.handle().hold(60)
    fleet.run(5)
    lose(fleet.backend, snapshot)
    fleet.run(2)
    fleet[1].send()
    fleet.run(60)
    assert len(fleet.visits) == 3
    assert fleet.starts()[1] >= 60


def test_a_lane_that_was_lost_counts_again(monkeypatch):
    """A transfer that a newcomer found no trace of is back in the store at its next renewal."""
    fleet = Fleet(monkeypatch, 2, POLITE_MAX_LOAD=100, POLITE_LEASE=3)
    fleet.latency = lambda visit: 0.1 if visit.worker else 20
    fleet[0].send()
    fleet.run(0.1)
    fleet.backend.texts.clear()
    fleet[1].send()
    fleet.run(2)
    fleet[1].send()
    fleet.run(30)
    assert fleet.starts()[2] >= 20


def test_a_lane_that_was_given_back_does_not_return(monkeypatch):
    """A worker frees its own lane if another one put it back from an older memory."""
    fleet = Fleet(monkeypatch, 2, POLITE_MAX_LOAD=100)
    fleet.latency = lambda _: 1
    fleet[0].send()
    fleet.run(0.5)
    fleet[1].gate.watch.look("a.test", lambda: None)
    fleet.run(1)
    fleet.backend.texts.clear()
    fleet[1].gate.watch.look("a.test", lambda: None)
    fleet.run(0.5)
    fleet[0].send()
    fleet.run(1)
    assert len(fleet.visits) == 2


def test_turns_that_passed_in_a_freeze_are_not_made_up(monkeypatch):
    """Nothing leaves while the store is frozen, and the interval holds once it thaws."""
    fleet = Fleet(monkeypatch, 4, DOWNLOAD_DELAY=1)
    fleet.send_each(3)
    fleet.run(2.5)
    fleet.backend.is_frozen = True
    fleet.run(100)
    assert len(fleet.visits) == 3
    fleet.backend.is_frozen = False
    fleet.run(20)
    assert len(fleet.visits) == 12
    assert min(fleet.gaps()) >= 1
