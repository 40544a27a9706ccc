"""Notices when our own network connection is down, so that no host is blamed for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from scrapy_polite._util.clock import Clock
from scrapy_polite.policy import breaker, nesting
from scrapy_polite.policy.answers import ERRORS, Answer, Kind, Reading, Source
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.settling import Notice
from scrapy_polite.policy.state import KeyState
from scrapy_polite.policy.turns import Wait

# The key that requests wait for while the network is down. No real key can have this name.
UPLINK = "\0uplink"
# Probes go by the clock, since one that gets no answer may hang for minutes. Each goes to another
# host, so they need not slow down.
PROBE_EVERY = 1.0


class Uplink:
    """A circuit breaker around all of this worker's keys. The gate shows it every answer.

    While it is open, only keys that have never served us wait for it. The others have breakers of
    their own that keep their pages, and are the likeliest to show that the network is back.
    """

    def __init__(self, rule: Rule, clock: Clock, tell: Callable[[str, Notice], None]) -> None:
        self._rule = rule
        self._clock = clock
        self._tell = tell
        self._breaker = breaker.HEALTHY
        self._born = clock.seconds()
        self._next_probe_at = 0.0

    @property
    def is_down(self) -> bool:
        return self._breaker.is_open

    def free_in(self, state: KeyState | None) -> float | None:
        """None if the key with this state does not wait for the uplink at all."""
        if not self.is_down or (state and state.breaker.has_served):
            return None
        return max(self._next_probe_at - self._clock.seconds(), 0)

    def take_turn(self, state: KeyState | None) -> Wait | None:
        """None if a request of the key with this state may leave now."""
        if wait := self.free_in(state):
            return Wait(wait, "outage", wait, PROBE_EVERY)
        if wait is not None:
            self._next_probe_at = self._clock.seconds() + min(
                PROBE_EVERY, self._rule.overload_pause
            )
        return None

    def observe(self, key: str, state: KeyState, answer: Answer, waiting: int) -> bool:
        """Return whether the uplink is to blame, in which case the request keeps its last try."""
        kind, status, *_ = answer.reading
        if status and self._breaker != breaker.HEALTHY:
            answer = replace(answer, reading=Reading(Kind.FINE, status), source=Source.KEY)
        elif not status and kind in ERRORS:
            answer = nesting.of_inner_key(answer, key, state)
            answer = replace(answer, reading=Reading(kind), source=Source.NEW_KEY, is_saved=False)
        else:
            return False
        was_down, now = self.is_down, self._clock.seconds()
        answer = replace(answer, departed=now, waiting=waiting)
        self._breaker, ruling = breaker.observe(
            self._rule, self._breaker, answer, self._born, 0, now
        )
        if self.is_down and not was_down:
            self._tell("", Notice("finding", "uplink"))
        return ruling.keeps_try
