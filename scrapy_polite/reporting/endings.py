"""Logs the end of each hold and lockout whose beginning was logged."""

from __future__ import annotations

import logging
from collections.abc import Callable

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.reporting.text import duration, printable

logger = logging.getLogger("scrapy_polite")

MAX_AWAITED = 1000


class Endings:
    """An entry is a key with None for its hold, or with the name of an exit for a lockout."""

    def __init__(self, clock: Clock, on_release: Callable[[str], None]) -> None:
        # The store has the last word, since an operator or another worker can move an end.
        self.seconds_left: Callable[[str, str | None], float] = lambda *_: 0.0
        self._clock = clock
        self._on_release = on_release
        self._spans: dict[tuple[str, str | None], tuple[float, float]] = {}
        self._alarm = Alarm(clock, self.review)
        self._is_closed = False

    def keys(self) -> set[str]:
        return {key for key, _ in self._spans}

    def awaits(self, key: str, exit: str | None = None) -> bool:
        return (key, exit) in self._spans

    def end_if_due(self, key: str, exit: str | None) -> None:
        """The next hold can begin before the timer of the last has rung."""
        if self.awaits(key, exit) and self._spans[key, exit][1] <= self._clock.seconds():
            self._end(key, exit)

    def expect(self, key: str, exit: str | None, seconds: float) -> None:
        if not self._is_closed and len(self._spans) < MAX_AWAITED:
            now = self._clock.seconds()
            began, _ = self._spans.get((key, exit), (now, now))
            self._spans[key, exit] = began, now + seconds
            self._alarm.ring_within(seconds)

    def review(self) -> None:
        for key, exit in list(self._spans):
            if (left := self.seconds_left(key, exit)) > 0:
                self._alarm.ring_within(left)
            else:
                self._end(key, exit)

    def close(self) -> None:
        self.review()
        self._is_closed = True
        self._alarm.cancel()

    def _end(self, key: str, exit: str | None) -> None:
        lasted = duration(self._clock.seconds() - self._spans.pop((key, exit))[0])
        if exit is None:
            logger.info("The hold on %s is over after %s", printable(key), lasted)
            self._on_release(key)
        else:
            logger.info("The lockout of %s from %s is over after %s", exit, printable(key), lasted)
