"""Notices when our own network connection is down, so that no host is blamed for it."""

from __future__ import annotations

from collections.abc import Callable

from scrapy_polite._util.clock import Clock
from scrapy_polite.gate.notices import Notice
from scrapy_polite.policy import patience
from scrapy_polite.policy.answers import ERRORS, Answer
from scrapy_polite.policy.rule import Rule

# Dead names are common, so it takes this many silent keys in a row to suspect our own line.
SILENT_KEYS = 16


class Uplink:
    """Counts the keys that have been silent since any key last answered.

    The gate shows it every answer. Nothing waits for the uplink, since a request that never leaves
    our network harms nobody. Pages only keep their tries, for as long as the patience lasts.
    """

    def __init__(self, rule: Rule, clock: Clock, tell: Callable[[str, Notice], None]) -> None:
        self._rule = rule
        self._clock = clock
        self._tell = tell
        self._born = clock.seconds()
        self._heard = 0.0  # the latest departure that got an answer, on the store's clock
        self._silent: set[str] = set()
        self._down_since: float | None = None
        self._patience = 0.0

    def observe(self, key: str, answer: Answer, waiting: int) -> float | None:
        """If the uplink is to blame, return the least seconds until the request's next try.

        No hold spaces these tries, so each waits as long as the line has been down.
        """
        reading = answer.reading
        if reading.is_heard and answer.departed >= self._heard:
            self._heard, self._down_since = answer.departed, None
            self._silent.clear()
        # A name that fails on both sides of another key's answer is dead itself.
        if reading.is_heard or reading.kind not in ERRORS or answer.failed_at < self._heard:
            return None
        now = self._clock.seconds()
        if self._down_since is None:
            self._silent.add(key)
            if len(self._silent) < SILENT_KEYS:
                return None
            self._down_since = now
            self._patience = patience.seconds_worth_waiting(
                self._rule, True, now - self._born, waiting
            )
            self._tell("", Notice("finding", "uplink"))
        down_for = now - self._down_since
        return min(down_for, self._patience - down_for) if down_for < self._patience else None
