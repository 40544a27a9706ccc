"""A site's refusal locks the exit out of that key, unless it is the page that is forbidden."""

from collections import Counter

import pytest
from w3lib.http import basic_auth_header

from tests.support.fleet import KEY, answer

ONE_AT_A_TIME = {"POLITE_MAX_LOAD": 100}
POOL = ["p.test:1", "p.test:2", "p.test:3"]


def exit_of(visit):
    return visit.proxy.removeprefix("http://")


@pytest.mark.parametrize(
    ("status", "settings"),
    [
        (403, {"POLITE_PROXIES": POOL[:1]}),
        (429, {"POLITE_PROXIES": POOL[:1], "POLITE_OVERLOAD_PAUSE": 0.5}),
        (403, {}),
    ],
    ids=["403", "429", "direct"],
)
def test_lockouts_double_until_a_success(start_fleet, status, settings):
    """Five refusals lock the whole fleet out for 12, 24, 48, 60, 60; after a success, 12."""
    fleet = start_fleet(
        2,
        [0, 5000],
        POLITE_LOCK_BASE=12,
        POLITE_LOCK_MAX=60,
        RETRY_TIMES=0,
        **ONE_AT_A_TIME,
        **settings,
    )
    statuses = iter([status] * 5 + [200, status, 200])
    fleet.behave = lambda _: answer(next(statuses))
    fleet.send_each(4)
    fleet.run_until(lambda: len(fleet.flights) == 8)
    gaps = fleet.gaps
    del gaps[5]  # after the success
    assert gaps == pytest.approx([12, 24, 48, 60, 60, 12], abs=0.5)


def test_direct_is_not_locked_unless_asked(start_fleet):
    """With no pool and no lock_base, a 403 stops nothing."""
    fleet = start_fleet(1)
    fleet.behave = lambda _: answer(403)
    fleet[0].send_pages(3)
    fleet.run(1)
    assert len(fleet.flights) == 3


def test_refusals_in_flight_together_are_one_incident(start_fleet):
    """Four parallel 403s lock for 120 s, and not for 960."""
    fleet = start_fleet(1, POLITE_LOCK_BASE=120, POLITE_MAX_LOAD=400)
    fleet.behave = lambda visit: answer(200 if visit.page == 1 else 403)
    fleet[0].send_pages(5)
    fleet.run(1)
    assert fleet.most_in_flight == 4
    assert fleet.handle().locked_out() == {"direct": pytest.approx(119, abs=0.5)}


def test_a_pool_spreads_requests_and_never_multiplies_the_rate(start_fleet):
    """Every exit is used, and the interval spans them all."""
    fleet = start_fleet(2, POLITE_PROXIES=POOL, DOWNLOAD_DELAY=1)
    fleet.send_each(30)
    fleet.run(70)
    uses = Counter(exit_of(visit) for visit in fleet.flights)
    assert min(uses[exit] for exit in POOL) >= 10
    assert min(fleet.gaps) >= 1


def test_one_login_of_a_gateway_is_locked_alone(start_fleet):
    """The other logins go on, and the locked one still serves other keys."""
    logins = [f"gw.test:1:user{n}:pw" for n in range(3)]
    fleet, banned = (
        start_fleet(2, POLITE_PROXIES=logins, **ONE_AT_A_TIME),
        basic_auth_header("user0", "pw"),
    )
    fleet.behave = lambda visit: answer(403 if (visit.login, visit.key) == (banned, KEY) else 200)
    fleet.send_each(15)
    fleet.run(5)
    fleet[0].send_pages(45, key="b.test")
    fleet.run(5)
    uses = Counter(visit.key for visit in fleet.flights if visit.login == banned)
    assert len(fleet.flights) == 75 + 1  # the refused page goes again
    assert uses[KEY] == 1 < uses["b.test"]
    assert [fleet.handle().available(login) for login in logins] == [False, True, True]


def test_with_all_exits_locked_requests_wait_for_the_first(start_fleet):
    """Nothing falls back to direct. A page goes again only if another exit was free."""
    fleet = start_fleet(1, POLITE_PROXIES=POOL, DOWNLOAD_DELAY=10)
    fleet.behave = lambda visit: answer(403 if visit.start < 100 else 200)
    fleet[0].send_pages(4)
    fleet.run_until(lambda: len(fleet[0].endings) == 4)
    assert fleet.starts[:4] == pytest.approx([0, 10, 20, 120], abs=0.1)
    assert fleet.flights[3].proxy == fleet.flights[0].proxy
    failed = [ending.page for ending in fleet[0].endings if ending.status == 403]
    assert failed == [fleet.flights[2].page]


def test_an_exit_that_is_set_aside_is_no_reason_to_retry(start_fleet):
    """A 403 fails if the only other exit is dead, and the line goes on as soon as that is back."""
    fleet = start_fleet(1, POLITE_PROXIES=POOL[:2], **ONE_AT_A_TIME)
    fleet.behave = lambda visit: answer(407 if len(fleet.flights) == 1 else 200)
    fleet[0].send_pages()
    fleet.run(100)
    dead = fleet.flights[0].proxy
    fleet.behave = lambda visit: answer(200 if visit.proxy == dead else 403)
    fleet[0].send_pages(2)
    fleet.run(200)
    assert [ending.status for ending in fleet[0].endings] == [200, 403, 200]
    assert fleet.starts[2:] == pytest.approx([100, 120], abs=0.1)


@pytest.mark.parametrize(("is_one_page", "locked", "status"), [(True, 0, 403), (False, 2, 200)])
def test_a_page_refused_through_two_good_exits_is_forbidden(
    start_fleet, is_one_page, locked, status
):
    """It is not tried again and both lockouts are lifted, which two different pages do not earn."""
    fleet = start_fleet(2, POLITE_PROXIES=POOL)
    fleet.send_each(15)
    fleet.run(5)
    fleet.behave = lambda visit: answer(403 if is_one_page or not visit.tries else 200)
    senders = fleet.workers[: 1 if is_one_page else 2]
    for worker in senders:
        worker.send_pages()
        fleet.run(1)
    assert len(fleet.flights) == 30 + 2 * len(senders)
    assert len(fleet.handle().locked_out()) == locked
    assert {worker.endings[-1].status for worker in senders} == {status}
