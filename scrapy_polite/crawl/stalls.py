"""Stops counting a transfer as load on its site while it hangs, or while its body trickles in.

Otherwise one such page would stop the rest of its site until it ends.
"""

from collections.abc import Callable
from functools import partial

from scrapy_polite.config import meta
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.reader import Reader
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.gate.line import Permit
from scrapy_polite.hints import NO_HINTS
from scrapy_polite.policy import turns
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState

LOOK_EVERY = 1.0
# A body that is still arriving this long after its headers stops counting as load under "auto".
SLOW_BODY = 0.05


class Stalls(Part):
    """`Transfers` tells it when a request has left, and when its headers have come.

    Each of the two alarms looks at all running transfers, and stops when there are none.
    """

    def __init__(self, core: Core, reader: Reader) -> None:
        super().__init__(core)
        self._reader = reader
        self._headers_alarm = core.timers.alarm(self._look_for_missing_headers)
        self._body_alarm = core.timers.alarm(self._look_for_slow_bodies)

    def expect_headers(self) -> None:
        self._headers_alarm.ring_within(LOOK_EVERY)

    def expect_body(self) -> None:
        self._body_alarm.ring_within(SLOW_BODY)

    def _look_for_missing_headers(self) -> None:
        for trip in self._trips.in_phase(Phase.SENDING):
            if trip.headers is None and trip.permit and not trip.permit.is_released:
                self._check_headers(trip, trip.permit)

    def _check_headers(self, trip: Trip, permit: Permit) -> None:
        state = self._gate.store.peek(permit.ticket.key)
        if state and any(lane.id == permit.lane and not lane.is_stalled for lane in state.lanes):
            self.expect_headers()
            if self._clock.seconds() - trip.since > turns.stalls_after(state):
                is_retry = meta.tries(trip.request) > 0
                self._edit(permit, lambda _, state, __: turns.stall(state, permit.lane, is_retry))

    def _look_for_slow_bodies(self) -> None:
        for trip in self._trips.in_phase(Phase.SENDING):
            if trip.permit and trip.permit.finds_load and not trip.has_slow_body:
                self._check_body(trip, trip.permit)

    def _check_body(self, trip: Trip, permit: Permit) -> None:
        if trip.headers is None or permit.sent_at is None:
            return
        trip.has_slow_body = self._clock.seconds() - trip.headers_at >= SLOW_BODY
        if not trip.has_slow_body:
            self.expect_body()
        # A wait or a quota in the headers is taken in only at the end, so such a lane still counts.
        elif self._reader.hints(trip, trip.headers) is NO_HINTS:
            first_byte = trip.headers_at - permit.sent_at
            self._edit(
                permit,
                lambda rule, state, now: turns.stream(rule, state, permit.lane, first_byte, now),
            )

    def _edit(self, permit: Permit, edit: Callable[[Rule, KeyState, float], KeyState]) -> None:
        """Apply *edit* to each of the permit's keys, and then wake what waits for that key."""
        gate = self._gate
        for key, rule in zip(permit.nest.keys, permit.nest.rules, strict=True):
            gate.store.edit(key, partial(edit, rule), lambda _, key=key: gate.changed(key))  # type: ignore[misc]
