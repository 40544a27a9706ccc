"""A request's pass through the downloader, and the phase that it is in.

A trip begins when a request enters Scrapy's downloader, and ends when the request leaves it: as a
response, an exception or another request. A retry or a redirect is a new trip. Only `Trips.move`
changes a phase, by the table `MOVES`. Every count of waiting requests is read from the phases.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import IntEnum
from math import inf
from typing import Any

from scrapy import Request
from scrapy.http import Headers, Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.clock import after
from scrapy_polite.config import meta
from scrapy_polite.crawl.context import Context
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.line import UNTHROTTLED, Permit, Ticket
from scrapy_polite.policy.answers import Kind, Reading, Source


class Phase(IntEnum):
    ENTERING = 0
    ASLEEP = 1  # parked for its backoff or its polite_delay, or while Scrapy brakes
    IN_ROOM = 2  # parked until its key and a place are free
    IN_MIDDLEWARES = 3
    ROBOTS = 4  # parked until its host's robots.txt has come
    IN_LINE = 5  # parked at the gate, since the room's forecast was wrong
    SENDING = 6
    RETURNING = 7  # on its way back, with a response, an error or a refusal of ours
    SHELVED = 8  # parked because its key is given up; it does not keep the spider open
    CUT_OFF = 9  # a direct download that closing has stopped, whose caller is yet to be told
    ENDED = 10


_TO_THE_GATE = {Phase.ASLEEP, Phase.IN_LINE, Phase.SENDING}
# Any phase can also lead to ENDED, since a middleware may answer or drop the request, and the
# caller of a direct download may cancel it.
MOVES = {
    Phase.ENTERING: {Phase.ASLEEP, Phase.IN_ROOM, Phase.IN_MIDDLEWARES, Phase.RETURNING},
    Phase.ASLEEP: {Phase.ENTERING, Phase.IN_MIDDLEWARES, Phase.RETURNING},
    Phase.IN_ROOM: {Phase.IN_MIDDLEWARES, Phase.RETURNING},
    Phase.IN_MIDDLEWARES: {Phase.ROBOTS, Phase.RETURNING, Phase.CUT_OFF, *_TO_THE_GATE},
    Phase.ROBOTS: {Phase.IN_MIDDLEWARES},
    Phase.IN_LINE: {Phase.SENDING, Phase.RETURNING},
    Phase.SENDING: {Phase.RETURNING},
    # It goes to the gate again after a late lane or a stale connection, or if Scrapy brakes.
    Phase.RETURNING: {Phase.SHELVED, Phase.CUT_OFF, *_TO_THE_GATE},
    Phase.SHELVED: {Phase.RETURNING},
    Phase.CUT_OFF: set(),
}
_PARKED = (Phase.ASLEEP, Phase.IN_ROOM, Phase.ROBOTS, Phase.IN_LINE, Phase.SHELVED)


@dataclass(slots=True, eq=False)
class Trip:
    """One request in the downloader. Only the modules of `crawl/` write to it."""

    request: Request
    is_scheduled: bool  # if not, it came by download_async, and cannot go back to the scheduler
    since: float  # when its phase began
    phase: Phase = Phase.ENTERING
    source: Source = Source.PAGE
    # Its key as far as is known before the middlewares. The ticket has the key after them.
    key: str = UNTHROTTLED
    keys: tuple[str, ...] = ()  # from the innermost
    host: str = ""
    deadline: float = inf  # by max_wait
    wakeup: Deferred[Any] | None = None  # while it is parked
    wakes_at: float = 0.0  # while it sleeps
    ticket: Ticket | None = None
    permit: Permit | None = None  # what the gate gave for that ticket
    continues: str | None = None  # the key of the request in whose place a middleware put it
    redirected_from: dict[str, Any] | None = None  # see `redirects`
    failures: meta.Failures = meta.Failures()  # noqa: RUF009  (it is immutable)
    exit_faults: int = 0  # how often a proxy has failed it
    was_deprioritized: bool = False  # it has come back from the end of a shared queue
    error: Throttled | None = None  # why it, or its robots.txt, was turned away
    untouched: dict[str, Any] | None = None  # its attributes before the middlewares
    passed_throttle_at: float = 0.0
    headers: Headers | None = None  # of the response, as soon as they have arrived
    headers_at: float = 0.0
    has_slow_body: bool = False
    received: int = 0  # the bytes of its body so far, counted only once a bandwidth needs them
    result: Response | Exception | None = None  # of the transfer, before any middleware saw it
    is_stale: bool = False  # it was too late for its lane, or found its kept connection closed
    needs_new_connection: bool = False  # since the pool's other kept ones may be closed too
    took: float = 0.0
    answered_at: float = 0.0
    reading: Reading | None = None
    has_verdict: bool = False  # the spider's polite_verdict gave that reading

    def read_notes(self) -> None:
        """Take our notes off the request, so that no middleware sees or copies them."""
        request = self.request
        if meta.has_notes(request) or "retry_times" in request.meta:
            self.failures = meta.failures(request)
            self.continues = meta.continued_key(request)
            self.redirected_from = meta.redirect_source(request)
            self.exit_faults = meta.exit_faults(request)
            self.was_deprioritized = meta.was_deprioritized(request)
            meta.take_notes(request, keeps_delay=True)

    def remember_request(self) -> None:
        request = self.request
        self.untouched = {
            "url": request.url,
            "body": request.body,
            "headers": request.headers.copy(),
            "meta": request.meta.copy(),
        }

    def copy_to_requeue(self, priority_adjust: int = 0) -> Request:
        """The request as it came, since it will go through the middlewares from the start."""
        request = self.request.replace(**self.untouched) if self.untouched else self.request
        copy = meta.copy_to_requeue(request, priority_adjust=priority_adjust)
        self.pass_notes_to(copy)
        return copy

    def pass_notes_to(self, again: Request) -> None:
        """*again* asks for the same page, as a retry or as a middleware's copy."""
        first_at, unlucky = self.failures
        was_served = self.reading and self.reading.kind is Kind.FINE and not self.reading.mark
        if (permit := self.permit) and permit.sent_at is not None and not was_served:
            first_at = min(first_at, permit.go.departed)
            unlucky += bool(permit.settlement and permit.settlement.was_unlucky)
        meta.note_failures(again, meta.Failures(first_at, unlucky))
        if self.redirected_from and again.url == self.request.url:
            meta.note_redirect_source(again, self.redirected_from)


class Trips:
    """Owns every trip of one crawl, moves it, and parks it while it waits."""

    def __init__(self, context: Context, engine: Engine) -> None:
        self._engine = engine
        self._clock = context.clock
        # Under scrapy-redis's own scheduler, a worker that parked many requests would hoard them.
        self._caps_shelf = context.pops_blindly
        most = engine.concurrency() if context.pops_blindly else inf
        self._max_parked = min(context.config.max_parked, most)
        self._by_request: dict[Request, Trip] = {}
        self.get = self._by_request.get
        self._listeners: list[list[Callable[[Trip], None]]] = [[] for _ in Phase]
        self._by_phase: list[dict[Trip, None]] = [{} for _ in Phase]
        self.in_rooms = self._by_phase[Phase.IN_ROOM].keys()
        self.shelved = self._by_phase[Phase.SHELVED].keys()
        self._parked = [self._by_phase[phase] for phase in _PARKED]

    def __len__(self) -> int:
        return len(self._by_request)

    def listen(self, listener: Callable[[Trip], None], *phases: Phase) -> None:
        """Have *listener* called with each trip that enters one of these phases."""
        for phase in phases:
            self._listeners[phase].append(listener)

    def of(self, request: Request, phase: Phase | None = None) -> Trip:
        """The request's trip. If it has none, or none in *phase*, a stand-in that has ended."""
        trip = self.get(request)
        return (
            trip if trip and phase in (None, trip.phase) else Trip(request, False, 0, Phase.ENDED)
        )

    def begin(self, request: Request, is_scheduled: bool) -> Trip:
        trip = self._by_request[request] = Trip(request, is_scheduled, self._clock.seconds())
        self._by_phase[trip.phase][trip] = None
        return trip

    def move(self, trip: Trip, phase: Phase) -> None:
        if trip.phase is phase or trip.phase is Phase.ENDED:
            return  # the transfer of a cancelled download outlives its trip
        if phase is not Phase.ENDED and phase not in MOVES[trip.phase]:
            raise RuntimeError(f"A trip cannot go from {trip.phase.name} to {phase.name}")
        del self._by_phase[trip.phase][trip]
        trip.phase, trip.since = phase, self._clock.seconds()
        if phase is Phase.ENDED:
            del self._by_request[trip.request]
        else:
            self._by_phase[phase][trip] = None
        for listener in self._listeners[phase]:
            listener(trip)

    def in_phase(self, *phases: Phase) -> list[Trip]:
        return [trip for phase in phases for trip in self._by_phase[phase]]

    def parked(self) -> int:
        return sum(map(len, self._parked))

    def can_park_more(self) -> bool:
        return self.parked() + len(self._by_phase[Phase.ENTERING]) < self._max_parked

    def has_room_for_one(self) -> bool:
        """Whether the downloader holds fewer requests than can have a place or be parked."""
        return self._engine.in_downloader() < self._engine.concurrency() + self._max_parked

    def spare_places(self) -> float:
        """How many more requests the engine may start. A parked request gives its place back."""
        uncapped = 0 if self._caps_shelf else len(self.shelved)
        given_back = min(self.parked() - uncapped, self._max_parked) + uncapped
        return self._engine.concurrency() - self._engine.in_downloader() + given_back

    async def sleep(self, trip: Trip, seconds: float, phase: Phase = Phase.ASLEEP) -> None:
        """Park for that long, or until `wake` is called, and then go back to the same phase."""
        before, trip.wakes_at = trip.phase, self._clock.seconds() + seconds
        timer = after(self._clock, seconds)
        timer.addCallbacks(lambda _: self.wake(trip, phase), lambda _cancelled: None)
        try:
            await self.park(trip, phase)
        finally:
            timer.cancel()
        self.move(trip, before)

    def park(self, trip: Trip, phase: Phase) -> Awaitable[Any]:
        """Wait in *phase* until `wake` is called."""
        wakeup = trip.wakeup = Deferred[Any]()
        self.move(trip, phase)
        self._engine.wake()
        return maybe_deferred_to_future(wakeup)

    def wake(self, trip: Trip, phase: Phase, result: Any = None) -> None:
        """End the trip's `park`, which then returns *result*.

        The phase changes at once, or the engine could fill the place before asyncio resumes us.
        """
        wakeup, trip.wakeup = trip.wakeup, None
        self.move(trip, phase)
        if wakeup and not wakeup.called:
            wakeup.callback(result)
