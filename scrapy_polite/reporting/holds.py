"""Follows each hold and lockout to its end, to log that end and to tally the time on hold."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from scrapy_polite._util.clock import Clock
from scrapy_polite.policy.state import Hold
from scrapy_polite.reporting.tally import Tallies
from scrapy_polite.reporting.text import duration, printable
from scrapy_polite.stores.base import Store

logger = logging.getLogger("scrapy_polite")


@dataclass(slots=True)
class _Span:
    began: float
    until: float
    is_logged: bool  # its beginning had a log line, so its end gets one too


class Holds:
    """The running holds and lockouts. The journal adds them, and the monitor has them reviewed.

    A lockout is listed under its key and its exit, and a hold under its key and None.
    """

    def __init__(self, clock: Clock, tallies: Tallies) -> None:
        self._clock = clock
        self._tallies = tallies
        self._spans: dict[tuple[str, str | None], _Span] = {}

    def logged_keys(self) -> list[str]:
        return [key for (key, _), span in self._spans.items() if span.is_logged]

    def seconds_left(self, key: str) -> float:
        span = self._spans.get((key, None))
        return span.until - self._clock.seconds() if span else 0.0

    def seconds_so_far(self, key: str) -> float:
        """How long the key's running hold has lasted. A tally gets a hold only once it ends."""
        span = self._spans.get((key, None))
        return min(span.until, self._clock.seconds()) - span.began if span else 0.0

    def begin(
        self, key: str, exit: str | None, seconds: float, why: str, *, is_logged: bool
    ) -> None:
        """One that begins while another runs only makes that one longer."""
        now = self._clock.seconds()
        span = self._spans.setdefault((key, exit), _Span(now, now, is_logged))
        span.until = now + seconds
        span.is_logged |= is_logged
        if exit is None:
            tally = self._tallies.of(key, now)
            tally.holds += 1
            tally.longest_hold = max(tally.longest_hold, (seconds, why))
            if timeline := self._tallies.timeline_of(key, now):
                timeline.hold(now, seconds)

    def end_if_due(self, key: str, exit: str | None) -> None:
        if (span := self._spans.get((key, exit))) and span.until <= self._clock.seconds():
            self._end(key, exit)

    def review(self, store: Store, hold_of: Callable[[str], Hold]) -> None:
        """The store has the last word, since an operator or another worker can move an end."""
        now = self._clock.seconds()
        for (key, exit), span in list(self._spans.items()):
            if span.is_logged:
                ends = hold_of(key).until if exit is None else _lockout_ends(store, key, exit)
                left = ends - store.now()
                span.until = now + left if left > 0 else min(span.until, now)
            self.end_if_due(key, exit)

    def close(self) -> None:
        """Tally the holds that outlast the crawl. They are not over, so they get no line."""
        for (key, exit), span in list(self._spans.items()):
            span.until = min(span.until, self._clock.seconds())
            span.is_logged = False
            self._end(key, exit)

    def _end(self, key: str, exit: str | None) -> None:
        span = self._spans.pop((key, exit))
        lasted = span.until - span.began
        if exit is None:
            self._tallies.of(key, span.began).held_for += lasted
            if self._tallies.timelines and key in self._tallies.timelines:
                self._tallies.timelines[key].hold(span.until, 0)
        if span.is_logged:
            what = "hold on" if exit is None else f"lockout of {exit} from"
            logger.info("The %s %s is over after %s", what, printable(key), duration(lasted))


def _lockout_ends(store: Store, key: str, exit: str) -> float:
    state = store.peek(key)
    return state.exits.locked(store.now()).get(exit, 0) if state else 0.0
