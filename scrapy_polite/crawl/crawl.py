"""Joins the parts of one crawl, and takes the calls from our hooks in the engine."""

from __future__ import annotations

from collections.abc import Awaitable, Sized
from typing import cast

from scrapy import Request, signals
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import CancelledError

from scrapy_polite._scrapy.engine import Engine, Send
from scrapy_polite._util.clock import after
from scrapy_polite.config import meta
from scrapy_polite.crawl import redirects
from scrapy_polite.crawl.admission import Admission
from scrapy_polite.crawl.cache import Cache
from scrapy_polite.crawl.canaries import Canaries
from scrapy_polite.crawl.closing import Closing
from scrapy_polite.crawl.context import GAVE_UP, Context
from scrapy_polite.crawl.dawdlers import Dawdlers
from scrapy_polite.crawl.inheritance import Inheritance
from scrapy_polite.crawl.leftovers import Leftovers
from scrapy_polite.crawl.reader import Reader
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.snapshots import Snapshots
from scrapy_polite.crawl.stalls import Stalls
from scrapy_polite.crawl.start_urls import StartUrlFeed
from scrapy_polite.crawl.transfers import Transfers
from scrapy_polite.crawl.trips import Phase, Trip, Trips
from scrapy_polite.crawl.unsent import Unsent
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.gate import Gate
from scrapy_polite.policy.answers import Kind, Source
from scrapy_polite.reporting.failures.recorder import Failure
from scrapy_polite.stores.memory import MemoryStore

# No retry helps these statuses, but a replay with the right login does.
_NEEDS_LOGIN = (401, 407)
NAP = 0.001  # the shortest sleep that a loop can take


class Crawl:
    """Built by `Runtime.attach`. The middlewares and the schedulers use its parts."""

    def __init__(self, context: Context, engine: Engine) -> None:
        config, clock, journal = context.config, context.clock, context.journal
        self._context = context
        self._frontier = context.frontier
        self.is_backlogged = None if context.frontier is None else context.frontier.is_backlogged
        self.engine = engine
        max_parked: float = config.max_parked
        if context.pops_blindly:
            max_parked = min(max_parked, engine.concurrency())  # or one worker would hoard them
        self.trips = trips = Trips(engine, clock, max_parked, caps_shelf=context.pops_blindly)
        self.shelved: Sized = trips.shelved
        self.gate = gate = Gate(config, context.store or MemoryStore(clock), clock, journal, engine)
        self.robots = robots = Robots(context, engine, trips)
        self.reader = Reader(context, engine, robots)
        self.cache = Cache(context, engine)
        self.closing = closing = Closing(context, engine, trips, gate, robots)
        self.leftovers = Leftovers(context, engine, gate)
        self.unsent = Unsent(context, trips, gate, robots, closing, self.leftovers)
        self._inheritance = Inheritance()
        self.transfers = Transfers(
            context,
            trips,
            gate,
            self.reader,
            robots,
            closing,
            self._inheritance,
            self.unsent,
            Canaries(context, engine),
        )
        self.admission = Admission(
            context,
            engine,
            trips,
            gate,
            robots,
            closing,
            self.cache,
            self.reader,
            self.transfers,
            self.unsent,
        )
        self._stalls = Stalls(clock, trips, gate)
        self.snapshots = Snapshots(context, engine, trips, gate)
        self.start_url_feed = StartUrlFeed(context, engine, trips, gate)
        self._dawdlers = Dawdlers(clock, trips, gate, self.transfers)

        if context.throttle:
            self._dawdlers.start()
            self._stalls.start()
            engine.stop_silent_resends()
        if journal.recorder and not (context.is_queue_saved or context.is_queue_shared):
            engine.track_queue()
        context.crawler.signals.connect(self._spider_idle, signals.spider_idle)
        context.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def is_full(self) -> bool:
        """Whether CONCURRENT_REQUESTS is used up, not counting the requests that are parked."""
        return self.trips.spare_places() <= 0

    def is_any_waiting(self) -> bool:
        """Whether a request waits at the gate, or in our scheduler besides the one just added."""
        return bool(self.gate.lines) or (self._frontier is not None and len(self._frontier) > 1)

    def nap(self) -> Awaitable[None]:
        return maybe_deferred_to_future(after(self._context.clock, NAP))

    def is_handed_back(self, request: Request) -> bool:
        """Called for each request that is about to be scheduled."""
        self._inheritance.drop_inherited(request)
        return meta.has_passed(request)

    def entered(self, request: Request, is_scheduled: bool) -> None:
        if not is_scheduled:
            self._inheritance.drop_inherited(request)
        trip = self.trips.begin(request, is_scheduled)
        trip.redirected_from = meta.redirect_source(request)
        self.cache.note_validators(trip)

    def transfer(self, send: Send, request: Request) -> Awaitable[Response]:
        """Scrapy's slot is about to give the request to its download handler."""
        trip = self.trips.of(request)
        if meta.lacks_headers(request):  # only by now has every middleware had its say
            key = trip.ticket.key if trip.ticket else ""
            self._context.journal.throttled(request, error := Throttled(key, "no_secret", 0))
            raise error
        if trip.phase is Phase.ASIDE:
            return self._readmit_and_send(trip, send)
        return self.transfers.send(trip, send)

    async def continued(self, request: Request, onward: Request) -> Request:
        """A middleware has put *onward* in the request's place. Return what is to go on.

        Scrapy follows a redirect before the retry middleware sees it, so a redirect that is a
        refusal gets its retry here.
        """
        trip, retry = self.trips.of(request), self._context.retry
        if redirects.is_redirect(request, onward):
            is_sent = retry and isinstance(trip.result, Response)
            if is_sent and (again := await retry.instead_of_redirect(request, trip.result)):
                return cast(Request, again)
            redirects.pass_on_source(trip, onward)
        elif trip.redirected_from and onward.url == request.url:
            meta.note_redirect_source(onward, trip.redirected_from)
        return onward

    def downloaded(self, request: Request, result: Response | Request | Exception) -> None:
        """The last middleware has made *result* of the request."""
        if (trip := self.trips.get(request)) is None:
            return
        self._inheritance.note(request, result)
        if isinstance(result, Request):
            self.cache.undo_validators(trip, result)
            return
        if isinstance(result, Response):
            reading, status = self.reader.of_response(trip, result), result.status
            if reading.kind is Kind.FINE and status not in _NEEDS_LOGIN:
                return
            if reading.is_handled or (status == 429 and self.reader.is_accepted(trip, status)):
                return  # the spider deals with it
            failure = Failure.of_status(result.status)
        elif isinstance(result, IgnoreRequest | CancelledError):
            return  # the project's own choice
        else:
            failure = Failure.of_error(result)
        if self.reader.source_of(trip) not in (Source.ROBOTS, Source.CANARY):
            key = self._context.key_of(request)
            self._context.journal.given_up(key, request, failure, is_direct=not trip.is_scheduled)

    def left(self, request: Request) -> None:
        """Every request comes by here, even one that skipped both of our response hooks."""
        trip = self.trips.of(request)
        try:
            if trip.own_slot or not (trip.permit and trip.permit.reading):  # it is not settled yet
                self.transfers.settle(trip, None)
        finally:
            self.trips.move(trip, Phase.ENDED)
        if trip.ticket and trip.ticket.is_in_line:
            self.gate.turn_away(trip.ticket, "cancelled")
        meta.take_notes(request)

    def done(self, request: Request) -> None:
        """All that the request's callback or errback returned has been handled."""
        self._inheritance.forget(request)
        if self._frontier is not None:
            self._frontier.done(request)

    def closing_began(self) -> None:
        self.closing.begin()

    def closing_drained(self) -> None:
        self._context.journal.advice.name_unused_rules()
        self.leftovers.account()

    async def _readmit_and_send(self, trip: Trip, send: Send) -> Response:
        try:
            await self.admission.readmit(trip)
        except Throttled:
            self.trips.move(trip, Phase.ASIDE)  # `Unsent.failed` takes it from here
            raise
        return await self.transfers.send(trip, send)

    def _spider_idle(self) -> None:
        if self.shelved or self.leftovers.has_left_a_working_site:
            raise CloseSpider(GAVE_UP)

    async def _spider_closed(self) -> None:
        self.closing.end()
        self._dawdlers.close()
        self._stalls.close()
        self.transfers.loop_lag.close()
        await self.start_url_feed.close()
        await self.gate.close()
