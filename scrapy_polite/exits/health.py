"""Sets a proxy aside, for all keys, while it is itself at fault.

Each worker keeps its own record, since a proxy can be out of reach from one machine alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from scrapy_polite._util.clock import Clock
from scrapy_polite._util.recent import Recent
from scrapy_polite.config.rules import LOCK_BASE_WITH_POOL, Terms
from scrapy_polite.policy.backoff import exponential
from scrapy_polite.policy.patience import MINUTE, give_up_limit
from scrapy_polite.policy.turns import GiveUp, Wait

# With the whole pool set aside nothing can be sent, so the first probe comes this soon.
FIRST_PROBE_AFTER = 1.0
MAX_KEYS = 10_000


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
        # For each key, the exits that have failed since its last success.
        self._suspects = Recent[str, set[str]](MAX_KEYS)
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
        pause = exponential(FIRST_PROBE_AFTER, 2, strikes - 1, MINUTE)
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
        if sent_at >= fault.last_at:  # a request that left earlier only repeats the known fault
            self._faults[exit] = Fault(fault.first_at, now, fault.strikes + 1)
            self._on_set_aside(exit, why, self._back_at(terms, exit) - now)

    def failed(self, terms: Terms, key: str, exit: str, *, is_fresh: bool) -> bool:
        """An error that could be the site's or the proxy's. Return whether the request is to go
        again through another exit, at no cost to it or to the key.
        """
        follows_success = self._suspects.get(key) == set()
        if is_fresh or exit not in self._working:
            self._suspects.put(key, self._suspects.get(key, set()) | {exit})
        # The key's next answer shows whose fault it was. Until then, one request is excused.
        would_be_at_fault = self._is_at_fault(exit, self._suspicions[exit] + 1)
        if not (follows_success and would_be_at_fault and exit in self._suspects[key]):
            return False
        return len(self.not_set_aside(terms, terms.exits)) > 1

    def trusted(self, key: str, exits: Sequence[str]) -> Sequence[str]:
        """The exits to choose from: those that have not failed since the key's last success."""
        suspects = self._suspects.get(key)
        return [exit for exit in exits if exit not in suspects] or exits if suspects else exits

    def answered(self, terms: Terms, key: str, exit: str) -> None:
        self._working.add(exit)
        self._faults.pop(exit, None)
        self._suspicions.pop(exit, None)
        suspects = self._suspects.get(key, set())
        if exit in suspects:  # this exit had failed too, so the site was down
            suspects = set()
        self._suspects.put(key, set())
        for suspect in self.not_set_aside(terms, sorted(suspects)):
            self._suspicions[suspect] += 1
            if self._is_at_fault(suspect, self._suspicions[suspect]):
                why = "it fails where other exits work"
                self.set_aside(terms, suspect, why, self._clock.seconds())

    def _is_at_fault(self, exit: str, suspicions: int) -> bool:
        """*suspicions* counts its failures where another exit succeeded. One may be chance."""
        return suspicions > (exit in self._working)

    def _back_at(self, terms: Terms, exit: str) -> float:
        if (fault := self._faults.get(exit)) is None:
            return 0.0
        base = terms.rule.lock_base or LOCK_BASE_WITH_POOL
        return fault.last_at + exponential(base, 2, fault.strikes - 1, terms.rule.lock_max)
