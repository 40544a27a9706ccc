"""The lanes that this worker holds: it renews their leases, and settles each with its answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.gate.line import Permit
from scrapy_polite.policy import turns
from scrapy_polite.policy.answers import Answer, Kind
from scrapy_polite.policy.settling import Notice, Settlement, settle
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

    def lease(self, key: str, lane: str, worker: str, departed: float) -> None:
        if self._store.is_shared:
            leased = self._leased.setdefault(key, {})
            leased[lane] = Lane(lane, worker, departed, departed + self._lease)
            self._renewal.ring_within(self._lease / 3)

    def leased(self, key: str) -> Sequence[Lane] | None:
        """None if the store is private: only a shared store can lose track of our lanes."""
        return tuple(self._leased.get(key, {}).values()) if self._store.is_shared else None

    def note_sending(self, permit: Permit) -> None:
        ticket, go, now = permit.ticket, permit.go, self._store.now()
        permit.sent_at = self._clock.seconds()
        # A robots.txt has a floor and no spacing yet, but its Crawl-delay will count from now.
        if not (go and (go.spacing or ticket.floors)) or now - go.departed <= NOTABLE_LATENESS:
            return
        if ticket.route and ticket.route.terms.rule.most_lanes == 1 and not ticket.floors:
            permit.left_late_at = now  # nothing can leave before its answer, which will tell
        else:
            for key in {ticket.key, *ticket.floors}:
                self._store.edit(key, lambda state, _: turns.note_departure(state, now))

    def note_stall(self, permit: Permit, then: Callable[[str], None]) -> None:
        """Stop counting a transfer as load, if the policy allows it."""
        ticket = permit.ticket
        self._store.edit(
            ticket.key,
            lambda state, _: turns.stall(state, permit.lane, ticket.tries > 0),
            lambda _: then(ticket.key),
        )

    def settle(self, permit: Permit, answer: Answer, exits: Sequence[str]) -> None:
        assert permit.ticket.route
        key, rule = permit.ticket.key, permit.ticket.route.terms.rule

        def change(states: Sequence[KeyState], now: float) -> tuple[Sequence[KeyState], Settlement]:
            state = turns.note_departure(states[0], permit.left_late_at)
            state, settlement = settle(rule, state, answer, now, exits)
            return (state,), settlement

        if leased := self._leased.get(key):
            leased.pop(permit.lane, None)
            if not leased:
                del self._leased[key]
        self._unsettled.add(permit)
        if self._is_closing and self._store.is_shared:
            permit.settlement = Settlement()
        self._store.update((key,), change, partial(self._settled, permit, answer))

    def stop_waiting(self) -> None:
        """From now on no request waits for its answer to be settled: the store may be away."""
        self._is_closing = True
        for permit in list(self._unsettled):
            _conclude(permit, Settlement())

    def close(self) -> None:
        self._renewal.cancel()

    def _settled(self, permit: Permit, answer: Answer, settlement: Settlement) -> None:
        key = permit.ticket.key
        if answer.reading.kind is not Kind.UNSENT:
            self._events.answered(key, answer, self._store.peek(key))
        for notice in settlement.notices:
            self._events.notice(key, notice)
        self._on_settled(key)
        self._unsettled.discard(permit)
        _conclude(permit, settlement)

    def _renew(self) -> None:
        for key, lanes in self._leased.items():
            self._store.edit(key, partial(self._renewed, tuple(lanes.values())))
        if self._leased:
            self._renewal.ring_within(self._lease / 3)

    def _renewed(self, lanes: Sequence[Lane], state: KeyState, now: float) -> KeyState:
        return turns.renew(state, lanes, now + self._lease)


def _conclude(permit: Permit, settlement: Settlement) -> None:
    permit.settlement = settlement
    tell, permit.on_settled = permit.on_settled, None
    if tell:
        tell()
