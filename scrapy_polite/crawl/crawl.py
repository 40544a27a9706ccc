"""Joins the parts of one crawl, and takes the calls from our hooks in the engine."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sized
from typing import Any, cast

from scrapy import Request, signals
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import CancelledError

from scrapy_polite._scrapy.engine import Download, Engine, Send
from scrapy_polite._util.clock import after
from scrapy_polite.config import meta
from scrapy_polite.crawl.admission import Admission
from scrapy_polite.crawl.backoffs import ProjectRetries
from scrapy_polite.crawl.cache import Cache
from scrapy_polite.crawl.closing import HOLD_TIME, Closing
from scrapy_polite.crawl.context import GAVE_UP, Context
from scrapy_polite.crawl.core import Core
from scrapy_polite.crawl.deadlines import Deadlines
from scrapy_polite.crawl.inheritance import Inheritance
from scrapy_polite.crawl.leftovers import Leftovers
from scrapy_polite.crawl.lobby import Lobby
from scrapy_polite.crawl.reader import Reader
from scrapy_polite.crawl.redirects import Redirects, is_redirect
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.snapshots import Snapshots
from scrapy_polite.crawl.start_urls import StartUrlFeed
from scrapy_polite.crawl.transfers import Transfers
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.crawl.unsent import Unsent
from scrapy_polite.errors import Throttled
from scrapy_polite.policy.answers import UNSUPPORTED, Kind, Source
from scrapy_polite.reporting.failures.recorder import Failure

# No retry helps these statuses, but a replay with the right login does.
_NEEDS_LOGIN = (401, 407)
NAP = 0.001  # the shortest sleep that a loop can take


class Crawl(Core):
    """Built by `Runtime.attach`. The middlewares and the schedulers use its parts."""

    def __init__(
        self, context: Context, engine: Engine, close_records: Callable[[str], Awaitable[None]]
    ) -> None:
        super().__init__(context, engine)
        self._close_records = close_records
        self.is_backlogged = None if context.frontier is None else context.frontier.is_backlogged
        self.shelved: Sized = self.trips.shelved
        self.has_later_middlewares = engine.has_middleware_after(
            context.throttle, "process_request"
        )
        robots = Robots(self)
        self.cache = Cache(context, engine)
        self.redirects = Redirects(self)
        self.reader = reader = Reader(self, robots, self.redirects)
        self.leftovers = Leftovers(self)
        self._closing = closing = Closing(self, robots)
        self.unsent = unsent = Unsent(self, robots, closing, self.leftovers)
        self.lobby = lobby = Lobby(self)
        self._deadlines = Deadlines(self, lobby, closing)
        self._inheritance = Inheritance()
        self._project_retries = ProjectRetries(context)
        self.transfers = Transfers(
            self, lobby, reader, robots, closing, self._inheritance, unsent, self.leftovers
        )
        self.admission = Admission(
            self, lobby, robots, closing, self.cache, reader, self.transfers, unsent
        )
        self.snapshots = Snapshots(context, engine, self.trips, self.gate, lobby)
        self.start_url_feed = StartUrlFeed(context, engine, self.trips, self.gate, lobby)
        context.crawler.signals.connect(self._spider_idle, signals.spider_idle)
        context.crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def is_full(self, *, is_urgent: bool = False) -> bool:
        """Whether CONCURRENT_REQUESTS is used up, not counting the requests that are parked.

        An urgent request is one that must go before the parked requests. It may enter without a
        place, as long as it can be parked too.
        """
        return self.trips.spare_places() <= 0 and not (is_urgent and self.trips.has_room_for_one())

    def is_any_waiting(self) -> bool:
        """Whether a request waits in the lobby, or in our scheduler besides the one just added."""
        frontier = self.context.frontier
        return self.lobby.is_any_waiting() or (frontier is not None and len(frontier) > 1)

    def nap(self) -> Awaitable[None]:
        return maybe_deferred_to_future(after(self.context.clock, NAP))

    def is_handed_back(self, request: Request) -> bool:
        """Prepare a request for the scheduler, and return whether it is a copy that we requeue."""
        self._inheritance.drop_inherited(request)
        self._project_retries.delay(request)
        if self.context.pops_blindly:
            meta.make_delay_relative(request, self.context.clock.seconds())
        if self.context.frontier is None and self.lobby.would_put_first(request):
            # Otherwise parked requests would take each free place, and this one would go last.
            self.engine.take_one_more()
        if replay := self.context.journal.replay:
            replay.note_scheduled(request)
        return meta.is_requeued(request)

    def entered(self, request: Request, is_scheduled: bool) -> None:
        """The request has come into the downloader."""
        if not is_scheduled:
            self._inheritance.drop_inherited(request)
            self._project_retries.delay(request)
        self.trips.begin(request, is_scheduled)

    def require_hooks(self, request: Request) -> None:
        """Raises UnsupportedScrapy if the downloader no longer calls our hook."""
        if not self.trips.get(request) and self.engine.should_have_met_hooks(request):
            raise self.context.stop_as_unsupported("a call of downloader.middleware.download_async")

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
            return await self.transfers.send_from_slot(trip, send)
        # A pipeline can download before we are hooked in, and a plugin can call a handler itself.
        self.require_hooks(request)
        trip = self.trips.begin(request, is_scheduled=False)
        try:
            await self.admission.admit(trip)
            await self.admission.take_lane(trip)
            while self.transfers.give_back_if_late(trip):
                await self.admission.take_lane(trip)
            return await self.transfers.send(trip, send)
        finally:
            self.left(request)

    async def _continued(self, trip: Trip, onward: Request) -> Request:
        """A middleware has put *onward* in the request's place. Return what is to go on.

        Scrapy follows a redirect before the retry middleware sees it, so a redirect that is a
        refusal gets its retry here.
        """
        request, retry = trip.request, self.context.retry
        if is_redirect(request, onward):
            is_sent = retry and isinstance(trip.result, Response)
            if is_sent and (again := await retry.instead_of_redirect(request, trip.result)):
                trip.pass_notes_to(again)
                return cast(Request, again)
            wait = trip.reading.url_wait if trip.reading else 0.0
            is_too_long = self.reader.rule_of(trip).is_too_long(wait)
            if is_too_long or (self.context.is_by_hand and wait > HOLD_TIME):
                reason = "max_hold" if is_too_long else "max_wait"
                # Its key is not held, so no queue could keep the page back for that long.
                error = Throttled(self.context.key_of(request), reason, wait)
                return await self.unsent.turned_away(trip, error, may_keep=False)
            onward = await self.redirects.follow(trip, onward)
            if request.cookies and self.context.config.failures_file:
                onward.meta[meta.HAD_COOKIES] = True
        elif not meta.has_failures(onward):
            trip.pass_notes_to(onward)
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
        self._project_retries.note(request, trip.answered_at or self.context.clock.seconds())
        if isinstance(result, Request):
            self.cache.undo_validators(trip, result)
        else:
            self._report_any_failure(trip, result)
            if trip.source is Source.PAGE and not self.context.journal.has_good_page:
                self._report_whether_good(trip, result)
            request.meta.pop(meta.HAD_COOKIES, None)
            request.meta.pop(meta.IDEMPOTENT, None)  # or meta=response.meta would pass it on

    def _report_any_failure(self, trip: Trip, result: Response | Exception) -> None:
        request = trip.request
        if isinstance(result, Response):
            reading, status = self.reader.of_response(trip, result), result.status
            is_refused = status in _NEEDS_LOGIN or (reading.mark > 0 and status not in UNSUPPORTED)
            if reading.kind is Kind.FINE and not is_refused:
                self.leftovers.has_crawl_succeeded |= trip.source is Source.PAGE
                return
            if reading.is_handled or (status == 429 and self.reader.is_accepted(trip, status)):
                return  # the spider deals with it
            failure = Failure.of_status(result.status)
        elif isinstance(result, IgnoreRequest | CancelledError):
            return  # the project's own choice
        else:
            failure = Failure.of_error(result)
        if trip.source is Source.PAGE:
            key = self.context.key_of(request)
            self.context.journal.given_up(key, request, failure, is_direct=not trip.is_scheduled)

    def _report_whether_good(self, trip: Trip, result: Response | Exception) -> None:
        """A run with no good page at all is incomplete, whatever its reason for closing."""
        journal, key = self.context.journal, self.context.key_of(trip.request)
        if isinstance(result, Response):
            reading = self.reader.of_response(trip, result)
            is_usable = result.status < 400 or reading.is_handled or trip.has_verdict
            if reading.kind is Kind.FINE and is_usable:
                journal.has_good_page = True
            else:
                journal.page_unusable(key, Failure.of_status(result.status).reason)
        # A run that has sent nothing, since the project dropped each request, has not failed.
        elif trip.result is not None or journal.tallies:
            journal.page_unusable(key, type(result).__name__)

    def left(self, request: Request) -> None:
        """The request is leaving the downloader, even if it skipped both of our middlewares."""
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
        if self.context.frontier is not None:
            self.context.frontier.done(request)

    def closing_began(self) -> None:
        self._closing.begin()
        self._deadlines.begin_closing()

    def closing_drained(self) -> None:
        """Nothing is in progress any more, and the scheduler is about to close."""
        self.context.journal.advice.name_unused_rules()
        self.leftovers.account()

    def _spider_idle(self) -> None:
        if self.shelved or self.leftovers.has_left_a_working_site():
            raise CloseSpider(GAVE_UP)

    async def _spider_closed(self, reason: str) -> None:
        self.lobby.close()
        await self.start_url_feed.close()
        await self.gate.close()
        self.timers.cancel_all()
        # Only now has a shared store told the journal of the last answers.
        await self._close_records(reason)
