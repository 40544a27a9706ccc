"""The lanes that this worker holds: it renews their leases, and settles each with its answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.gate.line import Permit
from scrapy_polite.policy import nesting, turns
from scrapy_polite.policy.answers import Answer, Kind
from scrapy_polite.policy.nesting import Nest
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.settling import Notice, Settlement
from scrapy_polite.policy.state import KeyState, Lane
from scrapy_polite.stores.base import Store

# A request that leaves later than this after getting its lane, perhaps because the loop was busy,
# would shorten the next gap at the site.
NOTABLE_LATENESS = 0.005


class Events(Protocol):
    """What the gate tells. `reporting.Journal` listens."""

    def answered(self, key: str, answer: Answer, state: KeyState | None) -> None: ...
    def notice(self, key: str, notice: Notice) -> None: ...
    def waited(self, key: str, cause: str, seconds: float) -> None: ...
    def exit_set_aside(self, exit: str, why: str, seconds: float) -> None: ...


class Lanes:
    """The gate's helper for a throttled request, from the moment that it gets its permit."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        events: Events,
        lease: float,
        on_settled: Callable[[str], None],
    ) -> None:
        self._store = store
        self._clock = clock
        self._events = events
        self._lease = lease
        self._on_settled = on_settled
        self._leased: dict[str, dict[str, Lane]] = {}  # by key, then by id
        self._unsettled: set[Permit] = set()
        self._is_closing = False
        self._renewal = Alarm(clock, self._renew)

    def lease(self, permit: Permit, worker: str) -> None:
        lane = Lane(permit.lane, worker, permit.go.departed, permit.go.departed + self._lease)
        for key in permit.nest.keys:
            self._leased.setdefault(key, {})[lane.id] = lane
        self._renewal.ring_within(self._lease / 3)

    def leased(self, nest: Nest) -> Sequence[Sequence[Lane]] | None:
        """None if the store is private: only a shared store can lose track of our lanes."""
        if not self._store.is_shared:
            return None
        return [tuple(self._leased.get(key, {}).values()) for key in nest.keys]

    def holds_one_of(self, key: str) -> bool:
        return key in self._leased

    def note_sending(self, permit: Permit) -> None:
        go, nest, floors = permit.go, permit.nest, permit.ticket.floors
        permit.sent_at = self._clock.seconds()
        # A robots.txt has a floor and no spacing yet, but its Crawl-delay will count from now.
        if not (go.spacing or floors or go.spends_quota):
            return
        if (now := self._store.now()) - go.departed <= NOTABLE_LATENESS:
            return
        counted = {key for key, rule in zip(nest.keys, nest.rules, strict=True) if rule.quota}
        if len(nest.keys) == nest.rules[0].most_lanes == 1 and not (floors or counted):
            permit.left_late_at = now  # nothing can leave before its answer, which will tell
            return
        for key in counted:
            self._store.edit(key, lambda state, _: turns.count_later(state, go.departed, now))
        for key in {*nest.keys, *floors} - counted:
            self._store.edit(key, lambda state, _: turns.note_departure(state, now))

    def note_stall(self, permit: Permit, then: Callable[[str], None]) -> None:
        """Stop counting a transfer as load, if the policy allows it."""
        is_retry = permit.ticket.tries > 0
        self._edit(permit, lambda _, state, __: turns.stall(state, permit.lane, is_retry), then)

    def note_slow_body(
        self, permit: Permit, first_byte: float, then: Callable[[str], None]
    ) -> None:
        self._edit(
            permit,
            lambda rule, state, now: turns.stream(rule, state, permit.lane, first_byte, now),
            then,
        )

    def settle(self, permit: Permit, nest: Nest, answer: Answer, exits: Sequence[str]) -> None:
        def change(
            states: Sequence[KeyState], now: float
        ) -> tuple[Sequence[KeyState], Sequence[Settlement]]:
            if permit.left_late_at:
                states = [turns.note_departure(state, permit.left_late_at) for state in states]
            return nesting.settle(nest, states, answer, now, exits)

        for key in nest.keys if self._leased else ():
            if leased := self._leased.get(key):
                leased.pop(permit.lane, None)
                if not leased:
                    del self._leased[key]
        if self._store.is_shared:  # a private store replies before this returns
            self._unsettled.add(permit)
            if self._is_closing:
                permit.settlement = Settlement()
        self._store.update(nest.keys, change, partial(self._settled, permit, nest, answer))

    def stop_waiting(self) -> None:
        """From now on no request waits for its answer to be settled: the store may be away."""
        self._is_closing = True
        for permit in list(self._unsettled):
            _conclude(permit, Settlement())

    def close(self) -> None:
        self._renewal.cancel()

    def _edit(
        self,
        permit: Permit,
        edit: Callable[[Rule, KeyState, float], KeyState],
        then: Callable[[str], None],
    ) -> None:
        for key, rule in zip(permit.nest.keys, permit.nest.rules, strict=True):
            self._store.edit(key, partial(edit, rule), lambda _, key=key: then(key))  # type: ignore[misc]

    def _settled(
        self, permit: Permit, nest: Nest, answer: Answer, settlements: Sequence[Settlement]
    ) -> None:
        is_nested = len(nest.keys) > 1
        if answer.reading.kind is not Kind.UNSENT:
            state = self._slowest(nest) if is_nested else self._store.peek(nest.keys[0])
            self._events.answered(nest.keys[0], answer, state)
        for level, key in enumerate(nest.keys):
            for notice in settlements[level].notices:
                self._events.notice(key, notice)
            self._on_settled(key)
        self._unsettled.discard(permit)
        _conclude(
            permit, nesting.joint_settlement(nest, settlements) if is_nested else settlements[0]
        )

    def _slowest(self, nest: Nest) -> KeyState | None:
        states = filter(None, map(self._store.peek, nest.keys))
        return max(states, key=lambda state: state.pace, default=None)

    def _renew(self) -> None:
        for key, lanes in self._leased.items():
            self._store.edit(key, partial(self._renewed, tuple(lanes.values())))
        if self._leased:
            self._renewal.ring_within(self._lease / 3)

    def _renewed(self, lanes: Sequence[Lane], state: KeyState, now: float) -> KeyState:
        return turns.renew(state, lanes, now + self._lease)


def _conclude(permit: Permit, settlement: Settlement) -> None:
    if permit.is_uplink_at_fault:
        settlement = settlement._replace(keeps_try=True)
    permit.settlement = settlement
    listeners, permit.on_settled = permit.on_settled, ()
    for tell in listeners:
        tell(None)
