"""The waiting rooms of parked coroutines, in front of the middlewares.

There are four, since their requests must never wait for each other's turn in the middlewares:

- A *robots.txt* or a canary is awaited by the requests of the other three rooms.
- *Direct downloads* go on while Scrapy brakes, or has all of its places taken by requests that are
  still in the middlewares. Such a request, or a callback, may be waiting for the download.
- *Continuations* are redirects, and copies that a middleware has returned. They may be signed and
  about to expire. So each counts against the fresh requests of its own key and of its source's.
- *Fresh* requests are all others. Under the add-on, they wait in its scheduler instead.
"""

from __future__ import annotations

from collections import deque
from math import inf

from scrapy import Request

from scrapy_polite._util.clock import Alarm
from scrapy_polite._util.key_heap import KeyHeap
from scrapy_polite.config import meta
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.line import UNTHROTTLED, pick_probe
from scrapy_polite.gate.outgoing import TIME_IN_MIDDLEWARES, Outgoing
from scrapy_polite.gate.prospects import Prospect
from scrapy_polite.gate.room import Room
from scrapy_polite.policy.answers import Source

# Scrapy does not say when it releases its brakes, so we look this often.
BRAKE_CHECK_EVERY = 0.05
# A request whose key is not free for longer than this no longer holds its source back.
LONG_WAIT, LOOK_EVERY = 10.0, 1.0
# A middleware after the throttle may be fetching the page by its own means, so its key waits. But
# a middleware that takes this long may be waiting for another request of that key.
TIME_AFTER_THROTTLE = 5.0


class Hall:
    """One room, with its queues of trips by priority and then by arrival."""

    def __init__(self, core: Core, pump_soon: Alarm, *, is_direct: bool) -> None:
        self.queues: dict[str, KeyHeap[Trip]] = {}
        self.outgoing = Outgoing(core.timers, core.gate, is_direct=is_direct)
        self.room = Room(
            core.context.clock,
            lambda key: self.queues[key].lowest_score() if key in self.queues else inf,
            self.outgoing.forecast,
            lambda: pump_soon.ring_within(0),
            self._note_wait,
        )
        self.causes: dict[str, str] = {}  # why each key last had to wait
        self._gate = core.gate
        core.gate.on_change.append(self.room.key_changed)
        self.outgoing.on_change.append(self.room.key_changed)

    def add(self, trip: Trip) -> None:
        if trip.key not in self.queues:
            self.queues[trip.key] = KeyHeap()
        self.queues[trip.key].put(trip, -trip.request.priority)
        self.room.queue_changed(trip.key)

    def remove(self, trip: Trip) -> None:
        queue = self.queues.get(trip.key)
        if queue and trip in queue:
            queue.discard(trip)
            if not queue:
                del self.queues[trip.key]
                self.causes.pop(trip.key, None)
            self.room.queue_changed(trip.key)

    def next_of(self, key: str) -> Trip:
        """The head of the key's queue, unless its breaker wants a probe from elsewhere."""
        queue = self.queues[key]
        head = queue.first()
        state = len(queue) > 1 and self._gate.prospects.probed(key)
        if state and (position := state.probe_position) is not None:
            return pick_probe(queue.in_order(), lambda trip: meta.tries(trip.request), position)
        if state and state.breaker.is_blocked:
            return max(reversed(queue.in_order()), key=lambda trip: trip.request.priority)
        return head

    def _note_wait(self, key: str, binding: str, prospect: Prospect) -> None:
        self.causes[key] = prospect.cause or "load"
        self._gate.watch.add_if_long(binding, prospect.free_in)


class Lobby(Part):
    """`Admission` has each request wait here until its key and a place are free."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._pump_soon = core.timers.alarm(self._pump)
        self._pump_safely = core.context.guard.wrap(self._pump)
        self._halls = deque(Hall(core, self._pump_soon, is_direct=n < 2) for n in range(4))
        self._awaited, self._direct, self._continued, self.fresh = self._halls
        self._holding_back: dict[Trip, None] = {}  # the requests that count against their sources
        self._long_waits = core.timers.alarm(self._let_sources_go)
        self._is_pumping = False
        self._last_priority = 0  # the priority of the last fresh request that was let go
        core.trips.listen(self._follow, *Phase)
        for source in (core.gate, self._awaited.outgoing, self._direct.outgoing):
            source.on_change.append(self._place_may_be_free)

    async def wait(self, trip: Trip) -> None:
        """Raises Throttled if the request is turned away instead."""
        self._hall_of(trip).add(trip)
        self._trips.move(trip, Phase.IN_ROOM)
        self._pump_safely()
        if trip.phase is Phase.IN_ROOM and (error := await self._trips.park(trip, Phase.IN_ROOM)):
            raise error

    def turn_away(self, trip: Trip, reason: str, retry_in: float) -> None:
        """End the wait of a request that is in a room, or in its line at the gate."""
        if trip.phase is Phase.IN_ROOM:
            self._hall_of(trip).remove(trip)
            self._trips.wake(trip, Phase.RETURNING, Throttled(trip.key, reason, retry_in))
        elif trip.ticket:
            self._gate.turn_away(trip.ticket, reason, retry_in)

    def count_waiting(self, key: str) -> int:
        return sum(len(hall.queues.get(key, ())) for hall in self._halls)

    def lengths(self) -> list[tuple[str, int]]:
        """The length of each queue here and of each line at the gate. A key may have several."""
        lengths = [(key, len(queue)) for hall in self._halls for key, queue in hall.queues.items()]
        return lengths + [(key, len(line)) for key, line in self._gate.lines.items()]

    def is_any_waiting(self) -> bool:
        return bool(self._gate.lines or self._trips.in_rooms)

    def would_put_first(self, request: Request) -> bool:
        """Whether a request that is being scheduled is to go before those that are parked."""
        is_ahead = request.priority > self._last_priority or meta.continued_key(request) is not None
        return is_ahead and bool(self._trips.in_rooms)

    def passed_throttle(self, trip: Trip) -> None:
        if trip.is_scheduled:
            self._hall_of(trip).outgoing.claim(trip.request, trip.keys, TIME_AFTER_THROTTLE)

    def close(self) -> None:
        for hall in self._halls:
            hall.room.close()

    def _hall_of(self, trip: Trip) -> Hall:
        if not trip.is_scheduled:
            return self._direct if trip.source is Source.PAGE else self._awaited
        return self.fresh if trip.continues is None else self._continued

    def _pump(self) -> None:
        """Let requests go, from each hall in turn so that none starves the others."""
        if self._is_pumping:
            return
        self._is_pumping = True
        try:
            while served := next(filter(self._serve, tuple(self._halls)), None):
                self._halls.remove(served)
                self._halls.append(served)
        finally:
            self._is_pumping = False

    def _serve(self, hall: Hall) -> bool:
        """Let one request of the hall go, if its key and a place are free."""
        if not hall.queues or not self._has_place(hall):
            return False
        if (key := hall.room.next_key()) is None:
            return False
        trip = hall.next_of(key)
        if trip.wakeup and key != UNTHROTTLED:
            waited = self._clock.seconds() - trip.since
            self._context.journal.waited(key, hall.causes.get(key, "concurrency"), waited)
        if hall is self.fresh:
            self._last_priority = trip.request.priority
        hall.remove(trip)
        hall.room.served(key)
        self._trips.wake(trip, Phase.IN_MIDDLEWARES)
        return True

    def _has_place(self, hall: Hall) -> bool:
        if hall.outgoing.is_direct:
            return len(hall.outgoing.expiring) < self._gate.spare_places()
        if self._engine.is_braking():
            self._pump_soon.ring_within(BRAKE_CHECK_EVERY)
            return False
        if hall is self.fresh and self._engine.is_about_to_take():
            # A request that must go first is still in the scheduler, so wait until it is here.
            self._engine.wake()
            self._pump_soon.ring_within(0)
            return False
        return len(self._trips) - self._trips.parked() < self._engine.concurrency()

    def _follow(self, trip: Trip) -> None:
        """Count the request against its keys for as long as it is on its way to the gate."""
        hall, phase = self._hall_of(trip), trip.phase
        if hall is self._continued:  # our scheduler may have handed it out as a fresh request
            self.fresh.outgoing.claim(trip.request, ())
        if phase is Phase.IN_MIDDLEWARES:
            hall.outgoing.claim(trip.request, trip.keys, TIME_IN_MIDDLEWARES)
        elif phase is Phase.ROBOTS:
            # Only the keys within its host wait for that host's robots.txt.
            within = trip.keys.index(trip.host) if trip.host in trip.keys else 0
            hall.outgoing.claim(trip.request, trip.keys[: within + 1])
        elif phase is not Phase.ENTERING:
            hall.outgoing.claim(trip.request, ())
        self._hold_back_sources(trip)
        if phase is Phase.ENDED:
            hall.remove(trip)
        self._place_may_be_free()

    def _place_may_be_free(self, _key: str = "") -> None:
        if self._trips.in_rooms:
            self._pump_soon.ring_within(0)

    def _hold_back_sources(self, trip: Trip) -> None:
        """Count a waiting request against its sources, so that no more requests pile up here.

        Its sources are the key that it continues, and the key that it had before the middlewares.
        """
        outgoing = (self.fresh if trip.is_scheduled else self._hall_of(trip)).outgoing
        sources: set[str] = set()
        if trip.is_scheduled and trip.continues is not None:
            sources = {trip.continues, trip.key}
        elif trip.ticket and trip.ticket.key != trip.key:
            sources = {trip.key}
        sources.discard(UNTHROTTLED)
        if sources and trip.phase in (Phase.IN_ROOM, Phase.IN_LINE) and not self._waits_long(trip):
            outgoing.claim(trip, tuple(sorted(sources)))
            self._holding_back[trip] = None
            self._long_waits.ring_within(LOOK_EVERY)
        elif trip in outgoing:
            is_going = trip.phase is Phase.IN_MIDDLEWARES
            outgoing.claim(trip, tuple(sorted(sources)) if is_going else (), TIME_IN_MIDDLEWARES)
            self._holding_back.pop(trip, None)

    def _waits_long(self, trip: Trip) -> bool:
        key = trip.ticket.key if trip.ticket else trip.key
        free_in = 0.0 if key == UNTHROTTLED else self._gate.prospects.of(key).free_in
        return (self._clock.seconds() - trip.since if free_in == inf else free_in) > LONG_WAIT

    def _let_sources_go(self) -> None:
        for trip in list(self._holding_back):
            self._hold_back_sources(trip)
