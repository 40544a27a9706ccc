"""When a key is next free, and what it would send, as far as this worker knows.

Nothing here asks the store, so an answer may be stale. The gate checks every departure itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from scrapy_polite.config.keys import Keys
from scrapy_polite.config.rules import Terms
from scrapy_polite.exits import ExitHealth
from scrapy_polite.gate.lanes import Lanes
from scrapy_polite.gate.line import UNTHROTTLED
from scrapy_polite.gate.visits import Visits
from scrapy_polite.policy import turns
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Hold, KeyState
from scrapy_polite.policy.turns import GiveUp, Wait
from scrapy_polite.stores.base import Store

_STOPS = ("quota", "lockout", "no exit")


class Prospect(NamedTuple):
    """When one key is next free, and what keeps it waiting until then."""

    free_in: float = 0.0  # infinite while that depends on an answer
    cause: str = ""
    is_given_up: bool = False
    room: int = 1  # how many requests could then leave together


# A key and each of the keys around it, with its prospect.
Forecast = list[tuple[str, Prospect]]

_FREE = Prospect()
_UNKNOWN = KeyState()


class Prospects:
    """Answers the questions of the gate, the schedulers and the reporting."""

    def __init__(
        self,
        keys: Keys,
        store: Store,
        exits: ExitHealth,
        lanes: Lanes,
        visits: Visits,
        uptime: Callable[[], float],
    ) -> None:
        self._keys = keys
        self._store = store
        self._exits = exits
        self._lanes = lanes
        self._visits = visits
        self._uptime = uptime

    def of(self, key: str) -> Prospect:
        """When the next request that waits under this name could leave."""
        return self.binding(key)[1]

    def binding(self, key: str) -> tuple[str, Prospect]:
        """The key that keeps this key's requests waiting, which may be an outer key, and why."""
        return max(self._of_each(key), key=self._rank)

    def forecast(self, key: str) -> Forecast:
        """When a room is to let the key's next request go."""
        if key == UNTHROTTLED:
            return [(key, _FREE)]
        forecast = self._of_each(key)
        if self._store.is_shared:
            forecast = [(name, self._in_shared_store(name, each)) for name, each in forecast]
        return forecast

    def turn_and_step(self, key: str) -> tuple[float, float]:
        """The least time until the key's next turn, and the time from one turn to the next."""
        if key == UNTHROTTLED:
            return 0.0, 0.0
        nest, prospect = self._keys.nest(self._keys.route_of_key(key)), self.of(key)
        states = filter(None, map(self._store.peek, nest.keys))
        steps = [max(state.pace, state.spacing).seconds for state in states]
        # The gate turns a given-up key's requests away, with the reason.
        is_known = prospect.free_in != inf and not prospect.is_given_up
        return prospect.free_in if is_known else 0.0, max(steps, default=0.0)

    def is_stopped(self, key: str) -> bool:
        """Whether the key waits for more than its steady pace."""
        return self.is_stop(*self.binding(key))

    def held_for(self, key: str) -> float:
        """The seconds until the key is back at its usual pace. A rule's quota is a pace."""
        if key == UNTHROTTLED:
            return 0.0
        name, prospect = self.binding(key)
        state = self._store.peek(name)
        is_own_quota = prospect.cause == "quota" and state and state.spent and not state.quota
        is_held = self.is_stop(name, prospect) and not (prospect.is_given_up or is_own_quota)
        return prospect.free_in if is_held else 0.0

    def is_stop(self, key: str, prospect: Prospect) -> bool:
        free_in, cause, is_given_up, _ = prospect
        # The state may have a hold from an earlier run that does not bind this one.
        is_held = free_in > 0 and self.hold_of(key).until > self._store.now()
        return is_given_up or (free_in != inf and (is_held or cause in _STOPS))

    def hold_of(self, key: str) -> Hold:
        """The key's own hold, which may have ended."""
        state = self._store.peek(key) or _UNKNOWN
        if not self._keys.rules.has_hours:
            return state.hold
        return turns.current_hold(self._keys.terms(key).rule, state, self._store.now())

    def probed(self, key: str) -> KeyState | None:
        """The state of the first of the key's nest whose next request is to be a probe."""
        for name in self._keys.nest(self._keys.route_of_key(key)).keys:
            if (state := self._store.peek(name)) and state.breaker.is_open:
                return None if self.of(key).is_given_up else state
        return None

    def probe_position(self, key: str) -> float | None:
        """None unless one of the key's waiting requests is to be sent as a probe."""
        return state.probe_position if (state := self.probed(key)) else None

    def _in_shared_store(self, key: str, prospect: Prospect) -> Prospect:
        if prospect.free_in == inf:
            # No one tells us of another worker's answer, so that wait is left to the gate.
            return prospect if self._lanes.holds_one_of(key) else _FREE
        if prospect.is_given_up:
            return prospect
        # The request is to be at the gate in time to book its departure.
        round_trip = self._store.round_trip()
        lead = turns.lead_for(round_trip) + round_trip
        return prospect._replace(free_in=max(prospect.free_in - lead, 0))

    def _of_each(self, key: str) -> Forecast:
        route = self._keys.route_of_key(key)
        terms, nest = route.terms, self._keys.nest(route)
        exits = self._exits.usable(terms, terms.exits) if terms.pool else terms.exits
        if isinstance(exits, GiveUp):
            return [(key, Prospect(exits.retry_in, exits.reason, True))]
        if isinstance(exits, Wait):
            return [(key, Prospect(exits.turn_in, exits.cause))]
        if len(nest.keys) == 1:  # the same as below, but quicker
            return [(key, self._alone(key, key, nest.rules[0], terms, exits))]
        return [
            (name, self._alone(key, name, rule, terms, exits if level == nest.owner else ()))
            for level, (name, rule) in enumerate(zip(nest.keys, nest.rules, strict=True))
        ]

    def _alone(
        self, key: str, name: str, rule: Rule, terms: Terms, exits: Sequence[str]
    ) -> Prospect:
        if (state := self._visits.state_for(key, name, rule)) is None and not rule.during:
            return _FREE
        now = self._store.now()
        state = turns.without_ended_terms(rule, state or _UNKNOWN, now)
        is_held = turns.current_hold(rule, state, now).until > now
        if is_held and (given_up := turns.given_up(rule, state, now, self._uptime())):
            return Prospect(given_up.retry_in, given_up.reason, True)
        free_at, cause, spare_lanes = turns.outlook(rule, state, now, exits)
        if not spare_lanes and not is_held:
            return Prospect(inf, cause)
        if cause == "quota" and not is_held:
            current = turns.current_rule(rule, state, now)
            if current.is_too_long(turns.quota_hold(current, state, now).stated):
                return _FREE  # so that a request comes to the gate, and the key is given up there
        if cause == "lockout":  # an exit that is set aside may be back before the lockout ends
            free_at = min(free_at, now + self._exits.first_back_in(terms, terms.exits))
        if free_at > now:
            return Prospect(free_at - now, cause)
        is_spaced = state.spacing.seconds or state.pace.cause == "bandwidth"
        return _FREE if is_spaced else Prospect(room=spare_lanes)

    def _rank(self, entry: tuple[str, Prospect]) -> tuple[bool, bool, float]:
        return entry[1].is_given_up, self.is_stop(*entry), entry[1].free_in
