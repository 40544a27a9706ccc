"""Keeps the log readable, however many keys or requests are in trouble."""

from __future__ import annotations

import logging
from collections import Counter

from scrapy_polite._util.clock import Clock
from scrapy_polite._util.guard import Guard

logger = logging.getLogger("scrapy_polite")

WINDOW = 60.0
# The most lines of one kind in a window. A site that is held every second still gets all its lines.
MAX_LINES = 100


class LimitedLog:
    """Logs only so many lines of each kind in a minute, and counts the rest.

    The journal and the findings log through it every line that a broad crawl could repeat.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._began = clock.seconds()
        self._logged: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()

    def write(
        self, kind: str, level: int, message: str, *args: object, most: int = MAX_LINES
    ) -> bool:
        """Return whether the line was logged."""
        self.flush_if_due()
        if self._logged[kind] < most:
            self._logged[kind] += 1
            logger.log(level, message, *args)
            return True
        if not self._left_out[kind]:
            logger.warning("Too many %s lines: for up to a minute, more are only counted", kind)
        self._left_out[kind] += 1
        return False

    def flush_if_due(self) -> None:
        if self._clock.seconds() - self._began >= WINDOW:
            self.flush()

    def flush(self) -> None:
        """Say how many lines were left out, and begin a new window."""
        if self._left_out:
            counts = ", ".join(f"{count} {kind}" for kind, count in self._left_out.items())
            logger.warning("Lines left out of the log: %s. The polite/ stats count all.", counts)
        self._began = self._clock.seconds()
        self._logged.clear()
        self._left_out.clear()


def forgiving_guard(message: str) -> Guard:
    """A guard for work that no promise rests on, so that an error does not close the crawl.

    The first error is likely to repeat, so later ones are logged only at DEBUG.
    """
    levels = iter([logging.ERROR])
    return Guard(lambda error: logger.log(next(levels, logging.DEBUG), message, exc_info=error))
