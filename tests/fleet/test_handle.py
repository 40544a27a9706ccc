"""The Throttle handle looks at one key, and steers it."""

import pytest

from scrapy_polite.crawl.runtime import Runtime
from tests.support.fleet import KEY, answer
from tests.support.world import Outcome


def test_it_shows_what_the_workers_did(start_fleet, clock):
    """Lockouts, the next free time and the hold are as the store has them, until a forget."""
    fleet = start_fleet(1, POLITE_LOCK_BASE=120, DOWNLOAD_DELAY=30)
    throttle = fleet.handle()
    assert (throttle.locked_out(), throttle.available(), throttle.next_free_in()) == ({}, True, 0)
    fleet.behave = lambda _: answer(403)
    fleet[0].send_pages()
    fleet.run(20)
    assert throttle.locked_out() == {"direct": pytest.approx(100, abs=0.1)}
    assert not throttle.available("direct")
    assert throttle.next_free_in() == pytest.approx(100, abs=0.1)
    assert throttle.will_pause_till() is None
    throttle.hold(500)
    throttle.hold(5)
    assert throttle.will_pause_till() == pytest.approx(clock.time() + 500, abs=0.1)
    throttle.forget()
    assert (throttle.locked_out(), throttle.will_pause_till()) == ({}, None)
    assert throttle.next_free_in() == pytest.approx(10, abs=0.1)


def test_workers_notice_a_hold_and_a_forget(start_fleet):
    """Nothing leaves after the hold, and all go on within two seconds of the forget."""
    fleet = start_fleet(3, DOWNLOAD_DELAY=1)
    fleet.send_each(3)
    fleet.run(2.5)
    fleet.handle().hold(3600)
    fleet.run(100)
    assert len(fleet.flights) == 3
    fleet.handle().forget()
    fleet.run(2)
    assert len(fleet.flights) > 3
    fleet.run(8)
    assert len(fleet.flights) == 9
    assert min(fleet.gaps) >= 1


def test_a_forget_is_noticed_although_a_renewal_saw_it_first(start_fleet):
    """A line wakes, whichever of the worker's calls to the store brought the news."""
    fleet = start_fleet(1, POLITE_MAX_LOAD=0, POLITE_LEASE=0.3)
    fleet.behave = lambda visit: Outcome(took=60 if visit.page == 2 else 0.01)
    fleet[0].send_pages(2)
    fleet.run(1)
    fleet.handle().hold(600)
    fleet[0].send_pages()
    fleet.run(3.5)
    assert len(fleet.flights) == 2
    fleet.handle().forget()
    fleet.run(2)
    # A key that is forgotten sends one request at a time, so this one now waits for page 2.
    assert Runtime.of(fleet[0].crawler).crawl.gate.lines[KEY].cause == "load"
