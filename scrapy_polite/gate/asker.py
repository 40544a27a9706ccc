"""Asks the store for a lane, as one worker among those that share it."""

from __future__ import annotations

import random
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from math import inf

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.gate.lanes import NOTABLE_LATENESS, Lanes
from scrapy_polite.gate.line import Permit, Ticket
from scrapy_polite.policy import nesting, turns
from scrapy_polite.policy.nesting import Nest
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import Ask, GiveUp, Go, Wait
from scrapy_polite.stores.base import Store

# A lane whose news took this much longer than usual may predate a hold, so it is asked for again.
STALE_AFTER = 0.5
CLOCK_ROUNDING = 1e-5

Reply = Permit | Wait | GiveUp


class Asker:
    """The gate chooses the ticket that asks, and gives it a place. This gets it a lane."""

    def __init__(self, store: Store, clock: Clock, lanes: Lanes, lease: float) -> None:
        self.worker = secrets.token_hex(4)
        self._store = store
        self._clock = clock
        self._lanes = lanes
        self._lease = lease if store.is_shared else inf
        self._lane_numbers = count()
        self._lanes_asked_for: set[str] = set()
        self._bookings: dict[str, Alarm] = {}  # by lane, each ringing when its lane is due

    def ask(
        self,
        ticket: Ticket,
        nest: Nest,
        exits: Sequence[str],
        uptime: float,
        then: Callable[[Reply], None],
    ) -> None:
        """Call *then* with the store's reply, perhaps before returning."""
        floors = dict.fromkeys(nest.keys, Pace()) | ticket.floors if ticket.floors else None
        ask = Ask(
            f"{self.worker}.{next(self._lane_numbers)}",
            self.worker,
            random.random(),
            self._lease,
            uptime,
            tuple(floors.values()) if floors else (),
            exits,
            asked=tuple(self._lanes_asked_for),
            round_trip=self._store.round_trip(),
        )
        self._lanes_asked_for.add(ask.lane)
        held = self._lanes.leased(nest)
        self._store.update(
            tuple(floors) if floors else nest.keys,
            lambda states, now: nesting.depart(nest, states, ask, held, now),
            partial(self._on_reply, ticket, nest, ask, then),
        )

    def is_outdated(self, permit: Permit) -> bool:
        """Whether a hold may have come since a shared store gave the lane."""
        departed, store = permit.go.departed, self._store
        states = filter(None, map(store.peek, permit.nest.keys))
        # A rule's quota that is spent has already counted this very request.
        holds = (state.hold for state in states if not state.hold.is_own_quota)
        return store.now() - departed > STALE_AFTER + 2 * store.delay() or any(
            hold.until > departed + CLOCK_ROUNDING for hold in holds
        )

    def withdraw(self, key: str) -> None:
        """Give up this worker's turn on the key, if it has one."""
        state = self._store.peek(key)
        if state and any(turn.worker == self.worker for turn in state.turns):
            self._store.edit(key, lambda state, _: turns.withdraw(state, self.worker))

    def close(self, keys_asked: Iterable[str]) -> None:
        """The store may yet grant a lane of these keys, with no one left to return it."""
        for booking in self._bookings.values():
            booking.cancel()
        for key in keys_asked:
            self._store.edit(key, lambda state, _: turns.leave(state, self.worker))

    def _on_reply(
        self,
        ticket: Ticket,
        nest: Nest,
        ask: Ask,
        then: Callable[[Reply], None],
        reply: Go | Wait | GiveUp,
    ) -> None:
        """Pass the reply on, but a lane that a distant store booked ahead only once it is due."""

        def pass_on() -> None:
            self._bookings.pop(ask.lane, None)
            self._lanes_asked_for.discard(ask.lane)
            then(self._permit(ticket, nest, ask.lane, reply) if isinstance(reply, Go) else reply)

        is_booked = ask.round_trip and not self._store.is_closed
        early_by = reply.departed - self._store.now() if is_booked and isinstance(reply, Go) else 0
        if early_by <= 0:
            pass_on()
            return
        ticket.has_waited |= early_by > NOTABLE_LATENESS
        booking = self._bookings[ask.lane] = Alarm(self._clock, pass_on)
        booking.ring_within(early_by)

    def _permit(self, ticket: Ticket, nest: Nest, lane: str, go: Go) -> Permit:
        if go.is_overridden:
            nest = nest.overridden([*map(self._store.peek, nest.keys)], self._store.now())
        return Permit(ticket, lane, go, nest)
