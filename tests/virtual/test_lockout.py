"""A site's refusal locks the exit out of that key, unless it is the page that is forbidden."""

from collections import Counter

import pytest

from tests.support.fleet import KEY, Fleet

POOL = ["p.test:1", "p.test:2", "p.test:3"]


@pytest.mark.parametrize(
    ("status", "settings"),
    [
        (403, {"POLITE_PROXIES": POOL[:1]}),
        (429, {"POLITE_PROXIES": POOL[:1], "POLITE_GIVE_UP_AFTER": None}),
        (403, {"POLITE_LOCK_BASE": 120}),
    ],
    ids=["403", "429", "direct"],
)
def test_lockouts_double_until_a_success(monkeypatch, status, settings):
    """Five refusals lock the whole fleet out for 120, 240, 480, 600, 600; after a success, 120."""
    fleet = Fleet(monkeypatch, 2, [0, 5000], POLITE_LOCK_MAX=600, **settings)
    statuses = iter([status] * 5 + [200, status, 200])
    fleet.answer = lambda _: next(statuses)
    fleet.send_each(4)
    fleet.run(2400)
    gaps = fleet.gaps()
    del gaps[5]  # after the success
    assert gaps == pytest.approx([120, 240, 480, 600, 600, 120], abs=0.5)


def test_direct_is_not_locked_unless_asked(monkeypatch):
    """With no pool and no lock_base, a 403 stops nothing."""
    fleet = Fleet(monkeypatch, 1)
    fleet.answer = lambda _: 403
    fleet[0].send(3)
    fleet.run(1)
    assert len(fleet.visits) == 3


def test_refusals_in_flight_together_are_one_incident(monkeypatch):
    """Four parallel 403s lock for 120 s, and not for 960."""
    fleet = Fleet(monkeypatch, 1, POLITE_LOCK_BASE=120, POLITE_MAX_LOAD=400)
    fleet.answer = lambda visit: 200 if visit.page == 1 else 403
    fleet[0].send(5)
    fleet.run(1)
    assert fleet.most_in_flight() == 4
    assert fleet.handle().locked_out() == {"direct": pytest.approx(119, abs=0.5)}


def test_a_pool_spreads_requests_and_never_multiplies_the_rate(monkeypatch):
    """Every exit is used, and the interval spans them all."""
    fleet = Fleet(monkeypatch, 2, POLITE_PROXIES=POOL, DOWNLOAD_DELAY=1)
    fleet.send_each(30)
    fleet.run(70)
    uses = Counter(visit.exit for visit in fleet.visits)
    assert min(uses[exit] for exit in POOL) >= 10
    assert min(fleet.gaps()) >= 1


def test_one_login_of_a_gateway_is_locked_alone(monkeypatch):
    """The other logins go on, and the locked one still serves other keys."""
    logins = [f"gw.test:1:user{n}:pw" for n in range(3)]
    fleet = Fleet(monkeypatch, 2, POLITE_PROXIES=logins)
    banned = fleet.config.keys.default.exits[0]
    fleet.answer = lambda visit: 403 if (visit.exit, visit.key) == (banned, KEY) else 200
    fleet.send_each(15)
    fleet.run(5)
    fleet[0].send(15, key="b.test")
    fleet.run(5)
    uses = Counter(visit.key for visit in fleet.visits if visit.exit == banned)
    assert len(fleet.visits) == 45
    assert uses[KEY] == 1 < uses["b.test"]
    assert [fleet.handle().available(login) for login in logins] == [False, True, True]


def test_with_all_exits_locked_requests_wait_for_the_first(monkeypatch):
    """Nothing falls back to direct, and the first exit to be free carries on."""
    fleet = Fleet(monkeypatch, 1, POLITE_PROXIES=POOL, DOWNLOAD_DELAY=10)
    fleet.answer = lambda visit: 403 if visit.start < 100 else 200
    tickets = fleet[0].send(4)
    fleet.run(200)
    assert fleet.starts() == pytest.approx([0, 10, 20, 120], abs=0.1)
    assert fleet.visits[3].exit == fleet.visits[0].exit
    assert [fleet.permits[ticket].settlement.try_another_exit for ticket in tickets[:3]] == [
        True,
        True,
        False,
    ]


def test_an_exit_that_is_set_aside_is_no_reason_to_retry(monkeypatch):
    """A 403 fails if the only other exit is dead, and the line goes on as soon as that is back."""
    fleet = Fleet(monkeypatch, 1, POLITE_PROXIES=POOL[:2])
    fleet[0].gate.exits.set_aside(fleet.config.keys.default, POOL[0], "refused", 0)
    fleet.answer = lambda visit: 403 if visit.exit == POOL[1] else 200
    fleet.run(100)
    refused, _ = fleet[0].send(2)
    fleet.run(200)
    assert fleet.permits[refused].settlement.try_another_exit is False
    assert fleet.starts() == pytest.approx([100, 120], abs=0.1)
