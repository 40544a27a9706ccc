"""Sets a proxy aside, for all keys, while it is itself at fault.

Each worker keeps its own record, since a proxy can be out of reach from one machine alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from scrapy_polite._util.clock import Clock
from scrapy_polite.config.keys import LOCK_BASE_WITH_POOL, Terms
from scrapy_polite.policy.backoff import exponential
from scrapy_polite.policy.health import GIVEN_UP_PROBE_EVERY, give_up_limit
from scrapy_polite.policy.turns import GiveUp, Wait

# With the whole pool set aside nothing else can be sent, so it is probed sooner.
FIRST_PROBE_AFTER = 1.0
# Timeouts and resets that a working proxy may have while the same sites answer through others.
MAX_SUSPICIONS = 2
MAX_SUSPECTS = 10_000


class Fault(NamedTuple):
    first_at: float
    last_at: float
    strikes: int


class ExitHealth:
    """The gate asks which exits are usable, and each transfer says how its exit did."""

    def __init__(self, clock: Clock, on_set_aside: Callable[[str, str, float], None]) -> None:
        self._clock = clock
        self._on_set_aside = on_set_aside
        self._faults: dict[str, Fault] = {}
        self._working: set[str] = set()
        self._suspects: dict[str, set[str]] = {}
        self._suspicions: Counter[str] = Counter()

    def usable(self, terms: Terms, exits: Sequence[str]) -> Sequence[str] | Wait | GiveUp:
        if not self._faults or not exits:
            return exits
        if usable := self.not_set_aside(terms, exits):
            return usable
        now = self._clock.seconds()
        faults = [self._faults[exit] for exit in exits]
        last_at = max(fault.last_at for fault in faults)
        strikes = min(fault.strikes for fault in faults)
        pause = exponential(FIRST_PROBE_AFTER, 2, strikes - 1, GIVEN_UP_PROBE_EVERY)
        probe_in = last_at + pause - now
        if probe_in <= 0:
            return [min(exits, key=lambda exit: self._faults[exit].last_at)]
        has_worked = not self._working.isdisjoint(exits)
        if last_at - max(fault.first_at for fault in faults) >= give_up_limit(
            terms.rule, has_worked
        ):
            return GiveUp("no_exit", probe_in)
        return Wait(probe_in, "no exit", probe_in, 0.0)

    def not_set_aside(self, terms: Terms, exits: Sequence[str]) -> tuple[str, ...]:
        now = self._clock.seconds()
        return tuple(exit for exit in exits if self._back_at(terms, exit) <= now)

    def first_back_in(self, terms: Terms, exits: Sequence[str]) -> float:
        now = self._clock.seconds()
        waits = (self._back_at(terms, exit) - now for exit in exits)
        return min((wait for wait in waits if wait > 0), default=inf)

    def set_aside(self, terms: Terms, exit: str, why: str, sent_at: float) -> None:
        now = self._clock.seconds()
        fault = self._faults.get(exit, Fault(now, 0.0, 0))
        if sent_at >= fault.last_at:  # otherwise it was in flight, and this is the same fault
            self._faults[exit] = Fault(fault.first_at, now, fault.strikes + 1)
            self._on_set_aside(exit, why, self._back_at(terms, exit) - now)

    def failed(self, key: str, exit: str) -> None:
        """A timeout or a reset could be the site's or the proxy's. The key's next answer tells."""
        if len(self._suspects) > MAX_SUSPECTS:
            self._suspects.clear()
        self._suspects.setdefault(key, set()).add(exit)

    def answered(self, terms: Terms, key: str, exit: str) -> None:
        self._working.add(exit)
        self._faults.pop(exit, None)
        self._suspicions.pop(exit, None)
        for suspect in self._suspects.pop(key, set()) - {exit}:
            self._suspicions[suspect] += 1
            if suspect not in self._working or self._suspicions[suspect] >= MAX_SUSPICIONS:
                why = "it fails where other exits work"
                self.set_aside(terms, suspect, why, self._clock.seconds())

    def _back_at(self, terms: Terms, exit: str) -> float:
        if (fault := self._faults.get(exit)) is None:
            return 0.0
        base = terms.rule.lock_base or LOCK_BASE_WITH_POOL
        return fault.last_at + exponential(base, 2, fault.strikes - 1, terms.rule.lock_max)
