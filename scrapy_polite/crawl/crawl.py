"""Joins the parts of one crawl, and takes the calls from our hooks in the engine."""

from __future__ import annotations

from collections.abc import Awaitable, Sized
from typing import Any, cast

from scrapy import Request, signals
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import CancelledError

from scrapy_polite._scrapy.engine import Download, Engine, Send
from scrapy_polite._util.clock import after
from scrapy_polite.config import meta
from scrapy_polite.crawl import redirects
from scrapy_polite.crawl.admission import Admission
from scrapy_polite.crawl.backoffs import ProjectRetries
from scrapy_polite.crawl.cache import Cache
from scrapy_polite.crawl.closing import Closing
from scrapy_polite.crawl.context import GAVE_UP, Context
from scrapy_polite.crawl.deadlines import Deadlines
from scrapy_polite.crawl.inheritance import Inheritance
from scrapy_polite.crawl.leftovers import Leftovers
from scrapy_polite.crawl.lobby import Lobby
from scrapy_polite.crawl.reader import Reader
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.snapshots import Snapshots
from scrapy_polite.crawl.stalls import Stalls
from scrapy_polite.crawl.start_urls import StartUrlFeed
from scrapy_polite.crawl.transfers import Transfers
from scrapy_polite.crawl.trips import Phase, Trip, Trips
from scrapy_polite.crawl.unsent import Unsent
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
        self.gate = gate = Gate(
            config, context.store or MemoryStore(clock), clock, journal, engine.concurrency
        )
        self.robots = robots = Robots(context, engine, trips)
        self.reader = Reader(context, engine, robots)
        self.cache = Cache(context, engine)
        self.closing = closing = Closing(context, engine, trips, gate, robots)
        self.leftovers = Leftovers(context, engine, gate)
        self.unsent = Unsent(context, trips, gate, robots, closing, self.leftovers)
        self._inheritance = Inheritance()
        self._project_retries = ProjectRetries(context)
        self.lobby = lobby = Lobby(context, engine, trips, gate)
        self._deadlines = Deadlines(context, trips, gate, lobby, closing)
        self.transfers = Transfers(
            context,
            engine,
            trips,
            gate,
            lobby,
            self.reader,
            robots,
            closing,
            self._inheritance,
            self.unsent,
        )
        self.admission = Admission(
            context,
            engine,
            trips,
            gate,
            lobby,
            robots,
            closing,
            self.cache,
            self.reader,
            self.transfers,
            self.unsent,
        )
        self.has_later_middlewares = bool(engine.after(context.throttle, "process_request"))
        self._stalls = Stalls(clock, trips, gate)
        self.snapshots = Snapshots(context, engine, trips, gate, lobby)
        self.start_url_feed = StartUrlFeed(context, engine, trips, gate, lobby)
        context.crawler.signals.connect(self._spider_idle, signals.spider_idle)
        context.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def is_full(self) -> bool:
        """Whether CONCURRENT_REQUESTS is used up, not counting the requests that are parked."""
        return self.trips.spare_places() <= 0

    def is_any_waiting(self) -> bool:
        """Whether a request waits in the lobby, or in our scheduler besides the one just added."""
        return self.lobby.is_any_waiting() or (
            self._frontier is not None and len(self._frontier) > 1
        )

    def nap(self) -> Awaitable[None]:
        return maybe_deferred_to_future(after(self._context.clock, NAP))

    def is_handed_back(self, request: Request) -> bool:
        """Called for each request that is about to be scheduled."""
        self._inheritance.drop_inherited(request)
        self._project_retries.delay(request)
        if self._context.pops_blindly:
            meta.make_delay_relative(request, self._context.clock.seconds())
        return meta.is_requeued(request)

    def entered(self, request: Request, is_scheduled: bool) -> None:
        if not is_scheduled:
            self._inheritance.drop_inherited(request)
            self._project_retries.delay(request)
        self.trips.begin(request, is_scheduled)

    def require_hooks(self, request: Request) -> None:
        """Raises UnsupportedScrapy if the downloader no longer calls our hook."""
        if not self.trips.get(request) and self.engine.should_have_met_hooks(request):
            raise self._context.stop_as_unsupported(
                "a call of downloader.middleware.download_async"
            )

    async def download(self, middlewares: Download, to_slot: Send, request: Request) -> Any:
        """Take the request through its room, the middlewares and the gate."""
        trip = self.trips.of(request)
        if requeued := await self.admission.admit(trip):
            return requeued
        result = await middlewares(lambda _: self.admission.send(trip, to_slot), request)
        return await self._continued(trip, result) if isinstance(result, Request) else result

    async def transfer(self, send: Send, request: Request) -> Response:
        """Scrapy's slot is about to give the request to its download handler."""
        if trip := self.trips.get(request):
            return await self.transfers.send(trip, send)
        # A pipeline can download before we are hooked in, and a plugin can call a handler itself.
        self.require_hooks(request)
        trip = self.trips.begin(request, is_scheduled=False)
        try:
            await self.admission.admit(trip)
            await self.admission.take_lane(trip)
            return await self.transfers.send(trip, send)
        finally:
            self.left(request)

    async def _continued(self, trip: Trip, onward: Request) -> Request:
        """A middleware has put *onward* in the request's place. Return what is to go on.

        Scrapy follows a redirect before the retry middleware sees it, so a redirect that is a
        refusal gets its retry here.
        """
        request, retry = trip.request, self._context.retry
        if redirects.is_redirect(request, onward):
            is_sent = retry and isinstance(trip.result, Response)
            if is_sent and (again := await retry.instead_of_redirect(request, trip.result)):
                return cast(Request, again)
            redirects.pass_on_source(trip, onward)
        elif trip.redirected_from and onward.url == request.url:
            meta.note_redirect_source(onward, trip.redirected_from)
        if not (meta.is_requeued(onward) or meta.tries(onward) > meta.tries(request)):
            meta.note_continued_key(onward, trip.ticket.key if trip.ticket else trip.key)
        return onward

    def downloaded(self, request: Request, result: Response | Request | Exception) -> None:
        """The last middleware has made *result* of the request."""
        if (trip := self.trips.get(request)) is None:
            return
        if result is not request:
            meta.take_notes(request)
        self._inheritance.note(request, result)
        self._project_retries.note(request, trip.answered_at or self._context.clock.seconds())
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
        if trip.source is Source.PAGE:
            key = self._context.key_of(request)
            self._context.journal.given_up(key, request, failure, is_direct=not trip.is_scheduled)

    def left(self, request: Request) -> None:
        """Every request comes by here, even one that skipped both of our response hooks."""
        trip = self.trips.of(request)
        try:
            self.transfers.release(trip, None)
        finally:
            self.trips.move(trip, Phase.ENDED)
        if trip.ticket:
            self.gate.turn_away(trip.ticket, "cancelled", 0)

    def done(self, request: Request) -> None:
        """All that the request's callback or errback returned has been handled."""
        self._inheritance.forget(request)
        if self._frontier is not None:
            self._frontier.done(request)

    def closing_began(self) -> None:
        self.closing.begin()
        self._deadlines.begin_closing()

    def closing_drained(self) -> None:
        self._context.journal.advice.name_unused_rules()
        self.leftovers.account()

    def _spider_idle(self) -> None:
        if self.shelved or self.leftovers.has_left_a_working_site:
            raise CloseSpider(GAVE_UP)

    async def _spider_closed(self) -> None:
        self.closing.end()
        self._deadlines.close()
        self.lobby.close()
        self._stalls.close()
        self.transfers.close()
        await self.start_url_feed.close()
        await self.gate.close()
