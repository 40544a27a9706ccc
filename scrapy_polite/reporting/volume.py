"""Keeps the log readable however many keys or requests are in trouble."""

from __future__ import annotations

import logging
from collections import Counter

from scrapy_polite._util.clock import Clock

logger = logging.getLogger("scrapy_polite")

WINDOW = 60.0
# Of each kind, in one window. A site that is held every second still gets all its lines.
MAX_LINES = 100
# These come by the thousand when a key is given up, and all say the same.
MAX_THROTTLED_LINES = 20


class Volume:
    """Counts the lines of each kind. The journal asks it before it logs one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._began = clock.seconds()
        self._lines: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()

    def allows(self, kind: str, most: int = MAX_LINES) -> bool:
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
