"""When a worker of a fleet next calls Redis unasked."""

import random
from types import SimpleNamespace

from scrapy_polite.frontier.messages import Reply
from scrapy_polite.frontier.poller import Poller
from scrapy_polite.frontier.spares import Overflow


def test_idle_workers_leave_the_watch_to_one_and_poll_less(monkeypatch):
    """The winner of a race wakes at the next free time; a loser skips it, and backs off."""
    monkeypatch.setattr(random, "uniform", lambda *_: 1)
    exchange = SimpleNamespace(want=1, has_left=False, is_leaving=False, is_behind=False)
    exchange.overflow = Overflow()
    poller = Poller(exchange, None, 30, lambda _: None)

    def rest(**told):
        exchange.sync = lambda: Reply(**{"peers": 7, **told})
        return poller.work()

    assert [rest(next_in=0.1, found_due=True) for _ in range(2)] == [0.1, 0.1]
    assert [rest(next_in=0.1) for _ in range(3)] == [0.8, 0.1, 1.6]
    assert [rest(), rest(had_news=True), rest(peers=0)] == [1.6, 0.4, 0.4]
