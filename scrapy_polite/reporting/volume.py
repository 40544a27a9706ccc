"""Keeps the log readable however many keys or requests are in trouble."""

from __future__ import annotations

import logging
from collections import Counter
from weakref import WeakSet

from scrapy_polite.clock import Clock

logger = logging.getLogger("scrapy_polite")

WINDOW = 60.0
# Of each kind, in one window. A site that is held every second still gets all its lines.
MOST_LINES = 100
# These come by the thousand when a key is given up, and all say the same.
MOST_THROTTLED_LINES = 20


class Volume:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._began = clock.seconds()
        self._lines: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()

    def allows(self, kind: str, most: int = MOST_LINES) -> bool:
        self.tick()
        if self._lines[kind] < most:
            self._lines[kind] += 1
            return True
        if not self._left_out[kind]:
            logger.warning("Too many %s lines: for up to a minute, more are only counted", kind)
        self._left_out[kind] += 1
        return False

    def tick(self) -> None:
        if self._clock.seconds() - self._began >= WINDOW:
            self.flush()

    def flush(self) -> None:
        if self._left_out:
            counts = ", ".join(f"{count} {kind}" for kind, count in self._left_out.items())
            logger.warning("Lines left out of the log: %s. The polite/ stats count all.", counts)
        self._began = self._clock.seconds()
        self._lines.clear()
        self._left_out.clear()


class _Hushed(logging.Filter):
    """Scrapy logs a traceback for each failed request that has no errback."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: WeakSet[BaseException] = WeakSet()

    def filter(self, record: logging.LogRecord) -> bool:
        is_hushed = bool(record.exc_info and record.exc_info[1] in self.errors)
        return not (is_hushed and str(record.msg).startswith("Error downloading"))


_hushed = _Hushed()


def hush(error: BaseException) -> None:
    """Leave out Scrapy's line on an error whose own line was left out."""
    _hushed.errors.add(error)
    logging.getLogger("scrapy.core.scraper").addFilter(_hushed)
