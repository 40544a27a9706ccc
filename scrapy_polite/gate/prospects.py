"""When a key is next free, and what it would send, as far as this worker knows.

Nothing here asks the store, so an answer may be stale. The gate checks every departure itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

from scrapy_polite.config.keys import Keys, Route
from scrapy_polite.exits import ExitHealth
from scrapy_polite.gate.siblings import Siblings
from scrapy_polite.policy import turns
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState
from scrapy_polite.policy.turns import GiveUp, Wait
from scrapy_polite.stores.base import Store

# With this many lines waiting for one key, a frontier keeps the others, or they could take up all
# of POLITE_MAX_PARKED. It looks at them again when about half of those have had a turn.
CROWD, MIN_CROWD_WAIT = 64, 0.1
_STOPS = ("quota", "lockout", "no exit")


class Prospect(NamedTuple):
    free_in: float = 0.0  # infinite while that depends on an answer
    cause: str = ""
    is_given_up: bool = False
    room: int = 1  # how many requests could then leave together


_FREE = Prospect()


@cache
def _free_for(room: int) -> Prospect:
    """Most pages find their key free, and a lookup costs them less than a new record."""
    return Prospect(room=room)


class Prospects:
    """Answers the questions of the gate, the schedulers and the reporting."""

    def __init__(
        self,
        keys: Keys,
        store: Store,
        exits: ExitHealth,
        siblings: Siblings,
        uptime: Callable[[], float],
    ) -> None:
        self.on_stopped_by: Callable[[str, str], None] = lambda _key, _outer: None
        self._keys = keys
        self._store = store
        self._exits = exits
        self._siblings = siblings
        self._uptime = uptime

    def of(self, key: str) -> Prospect:
        """When the next request that waits under this name could leave."""
        return self.binding(key)[1]

    def binding(self, key: str) -> tuple[str, Prospect]:
        """Also says which key that depends on: this one, or one around it."""
        return max(self._of_each(key), key=self._rank)

    def for_frontier(self, key: str) -> Prospect:
        """When to send the key's next request to the gate.

        Where several lines share a key's pace, they take their turns at the gate. A queue that
        waited for that key to be free would always find it taken.
        """
        each = self._of_each(key)
        own = each[0][1]
        if len(each) == 1 and key not in self._siblings.by_key:
            return own
        if key in self._siblings.by_key and not self._is_stop(key, own):
            own = _FREE
        stops = [(name, prospect) for name, prospect in each if self._is_stop(name, prospect)]
        if not stops:
            return self.wait_in_crowd(key) or own
        name, stop = max(stops, key=self._rank)
        if name != key:
            self.on_stopped_by(key, name)
        return stop

    def wait_in_crowd(self, key: str) -> Prospect | None:
        """None unless a crowd of lines already waits for one of the keys around this one."""
        if len(self._siblings.awaited) < CROWD or key in self._siblings.awaited:
            return None
        for outer in self._keys.nest(self._keys.route_of_key(key)).keys[1:]:
            if len(self._siblings.by_key.get(outer, ())) >= CROWD:
                seconds, cause = state.pace if (state := self._store.peek(outer)) else (0.0, "")
                return Prospect(max(seconds * CROWD / 2, MIN_CROWD_WAIT), cause or "load")
        return None

    def is_stopped(self, key: str) -> bool:
        """Whether the key waits for more than its steady pace."""
        return self._is_stop(*self.binding(key))

    def probed_state(self, route: Route) -> KeyState | None:
        """The state of the first of the route's keys whose next request is to be a probe."""
        for key in self._keys.nest(route).keys:
            if (state := self._store.peek(key)) and state.breaker.is_open:
                return state
        return None

    def probe_position(self, key: str) -> float | None:
        """None unless one of the key's waiting requests is to be sent as a probe."""
        state = self.probed_state(self._keys.route_of_key(key))
        return state.probe_position if state and not self.of(key).is_given_up else None

    def _of_each(self, key: str) -> list[tuple[str, Prospect]]:
        route = self._keys.route_of_key(key)
        terms, nest = route.terms, self._keys.nest(route)
        exits = self._exits.usable(terms, terms.exits) if terms.pool else terms.exits
        if isinstance(exits, GiveUp):
            return [(key, Prospect(exits.retry_in, exits.reason, True))]
        if isinstance(exits, Wait):
            return [(key, Prospect(exits.turn_in, exits.cause))]
        if len(nest.keys) == 1:
            return [(key, self._alone(key, nest.rules[0], exits))]
        return [
            (name, self._alone(name, rule, exits if level == nest.owner else ()))
            for level, (name, rule) in enumerate(zip(nest.keys, nest.rules, strict=True))
        ]

    def _alone(self, key: str, rule: Rule, exits: Sequence[str]) -> Prospect:
        if (state := self._store.peek(key)) is None:
            return _FREE
        now = self._store.now()
        state = turns.without_ended_overrides(rule, state, now) if state.overrides else state
        is_held = state.hold.until > now
        if is_held and (given_up := turns.given_up(rule, state, now, self._uptime())):
            return Prospect(given_up.retry_in, given_up.reason, True)
        free_at, cause, spare_lanes = turns.outlook(rule, state, now, exits)
        if not spare_lanes and not is_held:
            return Prospect(inf, cause)
        if (
            cause == "quota"
            and not is_held
            and turns.current_rule(rule, state, now).is_too_long(free_at - now)
        ):
            return _FREE  # so that a request comes to the gate, and the key is given up there
        if free_at > now:
            return Prospect(free_at - now, cause)
        return _FREE if state.spacing.seconds else _free_for(spare_lanes)

    def _is_stop(self, key: str, prospect: Prospect) -> bool:
        state, (free_in, cause, is_given_up, _) = self._store.peek(key), prospect
        is_held = state is not None and state.hold.until > self._store.now()
        return is_given_up or (free_in != inf and (is_held or cause in _STOPS))

    def _rank(self, entry: tuple[str, Prospect]) -> tuple[bool, bool, float]:
        return entry[1].is_given_up, self._is_stop(*entry), entry[1].free_in
