"""Stats that every request touches. Scrapy takes microseconds for each, so they go in batches."""

from __future__ import annotations

from collections.abc import Callable

from scrapy_polite._util.clock import Alarm, Clock

MAX_DELAY = 0.1


class Batched:
    """The journal adds counts here, and a timer passes them on to Scrapy's stats."""

    def __init__(self, clock: Clock, count: Callable[[str, int], None]) -> None:
        self._count = count
        self._pending: dict[str, int] = {}
        self._alarm = Alarm(clock, self.flush)
        self._is_closed = False

    def add(self, name: str, count: int) -> None:
        pending = self._pending
        if name in pending:
            pending[name] += count
        elif self._is_closed:
            self._count(name, count)
        else:
            pending[name] = count
            self._alarm.ring_within(MAX_DELAY)

    def flush(self) -> None:
        while self._pending:
            self._count(*self._pending.popitem())

    def close(self) -> None:
        """From now on each count goes straight through."""
        self._is_closed = True
        self._alarm.cancel()
        self.flush()
