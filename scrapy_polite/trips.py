"""Takes each request through the gate, to the site and back."""

from __future__ import annotations

from contextlib import nullcontext
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.defer import ensure_awaitable, maybe_deferred_to_future
from scrapy.utils.httpobj import urlparse_cached
from twisted.internet.defer import Deferred

from scrapy_polite import _scrapy, meta
from scrapy_polite.cache import is_cached
from scrapy_polite.clock import Alarm
from scrapy_polite.config.keys import Route
from scrapy_polite.errors import Throttled
from scrapy_polite.exits import is_exit_fault
from scrapy_polite.gate import Gate
from scrapy_polite.line import Trip
from scrapy_polite.policy.answers import Kind, Reading
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import UNREAD_DELAY, Go
from scrapy_polite.stores.base import Store

if TYPE_CHECKING:
    from scrapy_polite.crawl import Crawl

_SLOT = "download_slot"
_UNSENT = Reading(Kind.UNSENT)
# A hook that takes longer may be downloading something from the same key, such as a new token.
MOST_HOOK_TIME = 0.05


class Trips:
    def __init__(self, crawl: Crawl, store: Store) -> None:
        runtime, engine = crawl.runtime, crawl.engine
        self._crawl = crawl
        self._runtime = runtime
        self._clock = runtime.clock
        self._slots = _scrapy.Slots(runtime.crawler)
        self._sender = runtime.exit_sender
        earlier = engine.middlewares[: engine.middlewares.index(runtime.throttle)]
        self._hooks = _scrapy.earlier_request_hooks(
            runtime.crawler, [other for other in earlier if other is not runtime.retry]
        )
        self._trips: dict[Request, Trip] = {}
        self._results: dict[Request, Response | Exception] = {}
        self._chosen_slots: dict[Request, Any] = {}
        self._unthrottled: set[Request] = set()
        self._spider_delay: float = runtime.throttle.spider_delay
        self.gate = Gate(runtime.config, store, self._clock, runtime.journal, self._places)
        self.gate.on_change.append(self._key_changed)
        engine.stop_silent_resends()

    def get(self, request: Request) -> Trip | None:
        return self._trips.get(request)

    async def admit(self, request: Request) -> Request | Response | None:
        """Return None when the request may leave, or else what is to take its place."""
        was_sunk, exit_faults = meta.was_sunk(request), meta.exit_faults(request)
        try:
            has_slept = await self._crawl.wait_out_delay(request)
            meta.take_notes(request)
            if (route := self._runtime.route(request)) is None:
                return await self._admit_unthrottled(request, has_slept)
            trip = self._new_trip(request, route, exit_faults)
            if not await self._take_lane(trip):
                return meta.copy_to_requeue(request)
            if self._hooks and (has_slept or trip.has_waited):
                if (instead := await self._refresh(request, trip)) is not None:
                    self._give_lane_back(trip)
                    return instead
                if trip.reading:  # the hooks were slow, and the lane went to another
                    trip = self._new_trip(request, route, exit_faults)
                    if not await self._take_lane(trip, at_front=True):
                        return meta.copy_to_requeue(request)
        except Throttled as refusal:
            return await self._crawl.turn_away(request, refusal, was_sunk)
        assert isinstance(trip.outcome, Go)
        self._open_slot(request, route.key, trip.outcome.pace, route.terms.rule.lanes)
        self._crawl.on_passed(request)
        return None

    async def transfer(self, request: Request, send: _scrapy.Send) -> Response:
        trip = self._trips.get(request)
        if trip is None or not isinstance(trip.outcome, Go):
            return await self._crawl.closing.transfer(request, send)
        exit = trip.route.terms.pool.get(trip.outcome.exit or "")
        self.gate.note_sending(trip)
        began = self._clock.seconds()
        try:
            with self._sender.through(exit, request) if exit else nullcontext():
                response = await self._crawl.closing.transfer(request, send)
        except Exception as error:
            self._transferred(trip, error, began)
            raise
        self._transferred(trip, response, began)
        return response

    def settle(self, request: Request, result: Response | Exception | None) -> Request | None:
        """Give the request's lane back, once. Return a new try if its exit was at fault."""
        self._restore_slot(request)
        trip = self._trips.get(request)
        if trip is None or trip.reading or not isinstance(trip.outcome, Go):
            return None
        # What a later middleware made of a response counts, but not what it made up for an error.
        real = self._results.pop(request, None)
        if isinstance(real, Exception) or not isinstance(result, Response) or is_cached(result):
            result = real
        if result is not None:
            return self._settle(trip, result)
        if trip.sent_at is None:  # or else its transfer is still running, and will settle it
            self._give_lane_back(trip)
        return None

    def _transferred(self, trip: Trip, result: Response | Exception, began: float) -> None:
        trip.took = self._clock.seconds() - began
        if self._trips.get(trip.request) is trip:
            self._results[trip.request] = result
        elif not trip.reading:  # its caller cancelled the download, but the site still got it
            self._settle(trip, result)

    def _settle(self, trip: Trip, result: Response | Exception) -> Request | None:
        assert isinstance(trip.outcome, Go)
        request = trip.request
        if trip.took is None:  # a later middleware fetched it by its own means
            trip.took = max(self.gate.store.now() - trip.outcome.departed, 0)
        if self._blames_exit(trip, trip.outcome.exit, result):
            self._give_lane_back(trip)
            faults = trip.exit_faults + 1
            is_hopeless = faults > len(trip.exits) + 1
            return None if is_hopeless else meta.copy_to_requeue(request, exit_faults=faults)
        self.gate.settle(trip, self._read(trip, result), meta.page_id(request))
        return None

    async def settlement(self, trip: Trip) -> Settlement:
        if trip.settlement is None and trip.reading:
            trip.settled = Deferred()
            await maybe_deferred_to_future(trip.settled)
        return trip.settlement or Settlement()

    def end(self, request: Request) -> None:
        """The backstop: another middleware can make a request skip both of our response hooks."""
        self.settle(request, None)
        if trip := self._trips.pop(request, None):
            self.gate.recall(trip)
        elif request in self._unthrottled:
            self._unthrottled.remove(request)
            self.gate.changed(self._crawl.key_of(request))  # a line may be waiting for its place

    def _places(self) -> float:
        return self._crawl.engine.concurrency - len(self._unthrottled)

    def _new_trip(self, request: Request, route: Route, exit_faults: int) -> Trip:
        crawl, terms = self._crawl, route.terms
        floors, is_robots = {}, bool(crawl.robots.fetch_of(request))
        if route.slot_delay and route.slot != route.key:
            floors[route.slot] = Pace(route.slot_delay, "interval")
        elif self._spider_delay and not route.slot_delay:
            floors[route.key] = Pace(self._spider_delay, "interval")
        host = urlparse_cached(request).hostname or ""
        # A Crawl-delay counts from the robots.txt that states it, whichever key that draws on.
        is_unread = is_robots or host in crawl.robots.unread_hosts
        if (crawl_delay := crawl.robots.crawl_delay(host, request)) or is_unread:
            pace = Pace(crawl_delay, "crawl-delay") if crawl_delay else UNREAD_DELAY
            floors[host] = max(floors.get(host, pace), pace)
        exits = () if terms.exits and _scrapy.has_own_proxy(request) else terms.exits
        if exits and terms.pool:
            self._sender.check_request(request)
        trip = Trip(request, route, meta.tries(request), floors, exits, exit_faults)
        if terms.rule.max_wait and not is_robots:
            trip.deadline = self._clock.seconds() + terms.rule.max_wait
            crawl.on_passed(request)
        if crawl.closing.has_begun and crawl.last_moment(request) < trip.deadline:
            trip.deadline, trip.deadline_reason = crawl.last_moment(request), "closing"
        self._trips[request] = trip
        return trip

    async def _take_lane(self, trip: Trip, *, at_front: bool = False) -> bool:
        """Return False if the trip was recalled."""
        if trip.deadline <= 0:
            raise Throttled(trip.route.key, trip.deadline_reason, 0)
        self.gate.enter(trip, at_front=at_front)
        if trip.is_in_line:
            trip.has_waited |= self.gate.spare_places() < 0
            trip.decided = Deferred()
            await self._crawl.room.park(trip.request, trip.decided)
        if isinstance(trip.outcome, Throttled):
            raise trip.outcome
        return trip.outcome is not None

    def _give_lane_back(self, trip: Trip) -> None:
        if not trip.reading:
            self.gate.settle(trip, _UNSENT)

    async def _admit_unthrottled(
        self, request: Request, has_slept: bool
    ) -> Request | Response | None:
        if has_slept:
            await self._crawl.regain_place(request)
            if (instead := await self._refresh(request, None)) is not None:
                return instead
        self._unthrottled.add(request)
        # A slot of its own, since the key's slot holds the key's pace.
        self._open_slot(request, f"{self._crawl.key_of(request)} (unthrottled)", 0.0, 1)
        return None

    async def _refresh(self, request: Request, trip: Trip | None) -> Request | Response | None:
        """Run the earlier hooks again, so that cookies and credentials are those of this moment."""
        alarm = None
        try:
            for hook in self._hooks:
                result: Any = hook(request)
                if isawaitable(result):
                    if trip and alarm is None:
                        alarm = Alarm(self._clock, lambda: self._give_lane_back(trip))
                        alarm.ring_within(MOST_HOOK_TIME)
                    result = await ensure_awaitable(result)
                if isinstance(result, Request | Response):
                    return result
        finally:
            if alarm:
                alarm.cancel()
        return None

    def _open_slot(self, request: Request, name: str, pace: float, lanes: int) -> None:
        self._chosen_slots[request] = request.meta.get(_SLOT)
        request.meta[_SLOT] = name
        self._slots.open_for(request, pace, lanes)

    def _restore_slot(self, request: Request) -> None:
        """Left in meta, our slot would look like the user's choice after a redirect."""
        if request in self._chosen_slots:
            if (chosen := self._chosen_slots.pop(request)) is None:
                request.meta.pop(_SLOT, None)
            else:
                request.meta[_SLOT] = chosen

    def _read(self, trip: Trip, result: Response | Exception) -> Reading:
        crawl, request, key = self._crawl, trip.request, trip.route.key
        if isinstance(result, Exception):
            return crawl.reader.of_error(result)
        is_page = not crawl.robots.fetch_of(request)
        reading = crawl.reader.of_response(request, result, is_page=is_page)
        self._runtime.journal.unreadable(key, reading.hints.unreadable)
        if reading.status == 403 and reading.kind is Kind.REFUSED:
            state = self.gate.store.peek(key)
            if not (state and state.health.answered):
                self._runtime.journal.first_answer_refused(key, request)
        return reading

    def _blames_exit(self, trip: Trip, name: str | None, result: Response | Exception) -> bool:
        terms, key, health = trip.route.terms, trip.route.key, self.gate.exits
        if name is None or name not in terms.pool or terms.pool[name].url is None:
            return False
        if isinstance(result, Exception):
            if not is_exit_fault(result):
                if self._crawl.reader.of_error(result).kind is Kind.FAILED:
                    health.failed(key, name)
                return False
            why = f"{type(result).__name__}: {result}"
        elif result.status == 407 and urlparse_cached(trip.request).scheme == "http":
            why = "it does not accept its login (407)"  # inside a tunnel, a 407 is the site's
        else:
            health.answered(terms, key, name)
            return False
        health.set_aside(terms, name, why, trip.sent_at or 0.0)
        return True

    def _key_changed(self, key: str) -> None:
        if state := self.gate.store.peek(key):
            self._slots.show(key, state.pace.seconds)
        room = self._crawl.room
        if room.has_shelf(key) and not self.gate.prospect(key).is_given_up:
            room.clear_shelf(key)
