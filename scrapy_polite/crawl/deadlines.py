"""Ends a request's wait when its time is up, or when its turn would come too late."""

from __future__ import annotations

from math import inf

from scrapy_polite.crawl.closing import HOLD_TIME, Closing
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.lobby import Lobby
from scrapy_polite.crawl.trips import Phase, Trip

# A review walks all the requests that have a deadline. To bound its cost, a review of more than FEW
# requests is followed by a pause of REST_PER_REQUEST seconds for each of them.
FEW, REST_PER_REQUEST = 32, 0.0002
_WAITING = (Phase.IN_LINE, Phase.IN_ROOM)


class Deadlines(Part):
    """Watches the requests with a max_wait, and all that wait at closing or for a person."""

    def __init__(self, core: Core, lobby: Lobby, closing: Closing) -> None:
        super().__init__(core)
        self._lobby = lobby
        self._closing = closing
        self._watched: dict[Trip, None] = {}
        self._rests_until = 0.0
        self._alarm = core.timers.alarm(self._review)
        core.trips.listen(self._watch, *_WAITING)
        core.gate.on_change.append(self._review_soon)

    def begin_closing(self) -> None:
        self._watched.update(dict.fromkeys(self._trips.in_phase(*_WAITING)))
        self._review()

    def _watch(self, trip: Trip) -> None:
        if trip.deadline != inf or self._context.is_closing or self._context.is_by_hand:
            self._watched[trip] = None
            self._review_soon()

    def _review_soon(self, _key: str = "") -> None:
        if self._watched:
            self._alarm.ring_within(self._rests_until - self._clock.seconds())

    def _review(self) -> None:
        """Estimate each request's turn from its position, and turn away those that are late."""
        now, closing = self._clock.seconds(), self._closing
        waiting = [trip for trip in self._watched if trip.phase in _WAITING]
        self._watched = dict.fromkeys(waiting)
        self._rests_until = now + len(waiting) * REST_PER_REQUEST * (len(waiting) > FEW)
        waiting.sort(key=lambda trip: (trip.phase is Phase.IN_ROOM, -trip.request.priority))
        # By key: when it is free, when the next request's turn comes, and the time between turns.
        next_turns: dict[str, tuple[float, float, float]] = {}
        held_for: dict[str, float] = {}  # by key, and only at closing
        for trip in waiting:
            key = trip.ticket.key if trip.ticket else trip.key
            if key not in next_turns:
                free_in, step = self._gate.prospects.turn_and_step(key)
                next_turns[key] = free_in, free_in, step
                if self._context.is_closing:
                    held_for[key] = self._gate.prospects.held_for(key)
            free_in, turn_in, step = next_turns[key]
            last_moment = closing.last_moment(trip, free_in, held_for.get(key, 0.0))
            is_too_long = self._context.is_by_hand and free_in > HOLD_TIME
            if is_too_long and self._gate.prospects.is_stopped(key):
                trip.deadline = now
            deadline, reason = min((trip.deadline, "max_wait"), (last_moment, "closing"))
            if now + turn_in > deadline or now >= deadline:
                self._lobby.turn_away(trip, reason, turn_in)
            else:
                next_turns[key] = free_in, turn_in + step, step
                if deadline != inf:
                    self._alarm.ring_within(max(deadline, self._rests_until) - now)
