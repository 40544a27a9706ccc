"""Keeps a request that is late for its turn from leaving too close to the next one.

A busy loop or a slow reply can pass between a lane's time and its transfer. The worker then tells
the store when the request really left. But on a key with several lanes, the next lane may have been
given already, or go to a peer before the news arrives. One of the two requests then asks again.
So does a request whose lane was asked for before one of its keys stated a wait.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from scrapy_polite._util.recent import Recent
from scrapy_polite.gate.line import Permit
from scrapy_polite.policy import turns
from scrapy_polite.stores.base import Store

# A gap may come out this much too short, as it may on any network. Asking again costs a whole turn.
TOLERANCE = 0.02
# If the store's reply took this much longer than usual, a peer may have set a hold meanwhile.
STALE_AFTER = 0.5
MAX_LATE_KEYS = 1000


class Lateness:
    """`Lanes` tells it of each late departure, and asks it just before each transfer."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # For each key, when a late request left, and when the gap after that request ends.
        self._late = Recent[str, tuple[float, float]](MAX_LATE_KEYS)
        self.waits_stated = 0  # a count and not a time, since a store's clock can be set back
        self._last_stated = Recent[str, int](MAX_LATE_KEYS)  # that count at each key's latest

    def note_stated_wait(self, permit: Permit) -> None:
        self.waits_stated += 1
        for key in permit.nest.keys:
            self._last_stated.put(key, self.waits_stated)

    def note(self, permit: Permit, left_at: float) -> None:
        for key, gap in self._gaps(permit):
            self._late.put(key, (left_at, left_at + gap))

    def must_ask_again(self, permit: Permit) -> bool:
        """A request that is too late gets more slack each time, so it leaves even a busy loop."""
        store, ticket, now = self._store, permit.ticket, self._store.now()
        late_by = now - permit.go.departed - permit.slack
        if store.is_shared and late_by > TOLERANCE and late_by > self._time_to_tell(permit):
            # One long stall says little about the next, so it must not set the slack by itself.
            ticket.slack = 2 * ticket.slack + min(2 * late_by, STALE_AFTER)
            return True
        if any(self._last_stated.get(key, 0) > permit.waits_stated for key in permit.nest.keys):
            return True
        if not self._late:
            return False
        late = filter(None, map(self._late.get, (*permit.nest.keys, *ticket.floors)))
        return any(permit.asked_at <= at and now < until - TOLERANCE for at, until in late)

    def _time_to_tell(self, permit: Permit) -> float:
        """How late a request may be, if the store is to hear of it before a peer books the next.

        Half of the time is left for the news to get there.
        """
        delay, gap = self._store.delay(), min((gap for _, gap in self._gaps(permit)), default=inf)
        return min((gap - turns.MAX_LEAD) / 2 - delay, STALE_AFTER + 2 * delay)

    def _gaps(self, permit: Permit) -> Iterator[tuple[str, float]]:
        """The keys whose next request waits only for a gap, and not for this request's lane."""
        rules = dict(zip(permit.nest.keys, permit.nest.rules, strict=True))
        for key in {**rules, **permit.ticket.floors}:
            if (state := self._store.peek(key)) and state.spacing.seconds:
                rule = rules.get(key)
                if rule is None or turns.current_rule(rule, state, self._store.now()).lanes > 1:
                    yield key, state.spacing.seconds
