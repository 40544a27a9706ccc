"""A request's pass through the downloader, and the phase that it is in.

A trip begins when a request enters Scrapy's downloader, and ends when the request leaves it: as a
response, an exception or another request. A retry or a redirect is a new trip. Only `Trips.move`
changes a phase, and every count of requests in the downloader is read from the phases.

    APPROACHING -> ASLEEP -> IN_LINE -> REFRESHING -> CLEARED -> SENDING -> RETURNING -> ENDED
      |      ^                ^   |         |           |
      v      |                |   |         +-> ASIDE <-+
    DAWDLING, ROBOTS          +---|---------------+
                                  +-> SHELVED, CUT_OFF -> RETURNING

Any phase can be skipped. Any can also lead straight to ENDED, since another middleware may answer
or drop the request, and the caller of a direct download may cancel it.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from scrapy import Request
from scrapy.http import Headers, Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.clock import Clock, after
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.line import Permit, Ticket
from scrapy_polite.policy.answers import Reading


class Phase(IntEnum):
    APPROACHING = 0  # in the middlewares before ours
    DAWDLING = 1  # still there after a while, so a frontier no longer counts on it
    ROBOTS = 2  # parked until its host's robots.txt has come
    ASLEEP = 3  # parked for its backoff or its polite_delay
    IN_LINE = 4  # parked at the gate
    REFRESHING = 5  # it has a permit, and the earlier middlewares are running again
    CLEARED = 6  # it has a permit, and is in the later middlewares
    ASIDE = 7  # a middleware kept it too long, so it gave its permit back
    SENDING = 8
    RETURNING = 9  # on its way back through the middlewares
    SHELVED = 10  # parked because its key is given up; it does not keep the spider open
    CUT_OFF = 11  # a direct download that closing has stopped, whose caller is yet to be told
    ENDED = 12


_PARKED = (Phase.ROBOTS, Phase.ASLEEP, Phase.IN_LINE, Phase.SHELVED)


@dataclass(slots=True, eq=False)
class Trip:
    """One request in the downloader. Only the modules of `crawl/` write to it."""

    request: Request
    is_scheduled: bool  # if not, it came by download_async, and cannot go back to the scheduler
    since: float  # when its phase began
    phase: Phase = Phase.APPROACHING
    wakeup: Deferred[Any] | None = None  # while it is parked
    wakes_at: float = 0.0  # while it sleeps
    ticket: Ticket | None = None
    permit: Permit | None = None  # what the gate gave for that ticket
    exit_faults: int = 0  # how often a proxy has failed it
    was_deprioritized: bool = False  # it has come back from the end of a shared queue
    redirected_from: dict[str, Any] | None = None  # see `redirects`
    robots_error: Throttled | None = None  # why that robots.txt was not sent
    own_slot: tuple[Any] | None = None  # its download_slot, while ours stands in meta
    own_validators: tuple[bytes, ...] = ()  # its conditional headers before the cache added any
    headers: Headers | None = None  # of the response, as soon as they have arrived
    headers_at: float = 0.0
    result: Response | Exception | None = None  # of the transfer, before any middleware saw it
    took: float = 0.0
    reading: Reading | None = None
    has_verdict: bool = False  # the spider's polite_verdict gave that reading


class Trips:
    """Owns every trip of one crawl, moves it, and parks it while it waits."""

    def __init__(self, engine: Engine, clock: Clock, max_parked: float, caps_shelf: bool) -> None:
        self._by_request: dict[Request, Trip] = {}
        self.get = self._by_request.get
        self._listeners: list[list[Callable[[Trip], None]]] = [[] for _ in Phase]
        self._engine = engine
        self._clock = clock
        self._max_parked = max_parked
        self._caps_shelf = caps_shelf
        self._by_phase: list[dict[Trip, None]] = [{} for _ in Phase]
        self.shelved = self._by_phase[Phase.SHELVED].keys()
        self._parked = [self._by_phase[phase] for phase in _PARKED]

    def __len__(self) -> int:
        return len(self._by_request)

    def listen(self, listener: Callable[[Trip], None], *phases: Phase) -> None:
        """Have *listener* called with each trip that enters one of these phases."""
        for phase in phases:
            self._listeners[phase].append(listener)

    def of(self, request: Request) -> Trip:
        """The request's trip. One that is not in the downloader gets a trip that has ended."""
        return self.get(request) or Trip(request, False, 0.0, Phase.ENDED)

    def begin(self, request: Request, is_scheduled: bool) -> Trip:
        trip = self._by_request[request] = Trip(request, is_scheduled, self._clock.seconds())
        self._by_phase[trip.phase][trip] = None
        for listener in self._listeners[trip.phase]:
            listener(trip)
        return trip

    def move(self, trip: Trip, phase: Phase) -> None:
        if trip.phase is Phase.ENDED:
            return  # a cancelled download's coroutine can outlive its trip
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

    def count(self, *phases: Phase) -> int:
        return sum([len(self._by_phase[phase]) for phase in phases])

    def parked(self) -> int:
        return sum(map(len, self._parked))

    def can_park_more(self) -> bool:
        return self.parked() + self.count(Phase.APPROACHING) < self._max_parked

    def spare_places(self) -> float:
        """How many more requests the engine may start. A parked request gives its place back."""
        uncapped = 0 if self._caps_shelf else len(self.shelved)
        given_back = min(self.parked() - uncapped, self._max_parked) + uncapped
        return self._engine.concurrency() - len(self) + given_back

    def park(self, trip: Trip, phase: Phase, seconds: float | None = None) -> Awaitable[Any]:
        """Wait in *phase* until `wake` is called, or for at most *seconds*."""
        wakeup = trip.wakeup = Deferred[Any]()
        if seconds is not None:
            trip.wakes_at = self._clock.seconds() + seconds
            timer = after(self._clock, seconds)
            timer.addCallbacks(lambda _: self.wake(trip), lambda _cancelled: None)
            wakeup.addBoth(_cancel, timer)
        self.move(trip, phase)
        self._engine.wake()
        return maybe_deferred_to_future(wakeup)

    def wake(self, trip: Trip, phase: Phase = Phase.APPROACHING, result: Any = None) -> None:
        """The phase changes now, or the engine could fill the place before asyncio resumes us."""
        wakeup, trip.wakeup = trip.wakeup, None
        self.move(trip, phase)
        if wakeup and not wakeup.called:
            wakeup.callback(result)


def _cancel(result: Any, timer: Deferred[None]) -> Any:
    if not timer.called:
        timer.cancel()
    return result
