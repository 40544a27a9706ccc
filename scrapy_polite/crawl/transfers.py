"""A request from its permit to its answer: the slot, the exit, the transfer and the settling."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

from scrapy import Request, signals
from scrapy.http import Headers, Response
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy.engine import Send
from scrapy_polite._scrapy.slots import Slots
from scrapy_polite.config import meta
from scrapy_polite.config.keys import Route
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.canaries import Canaries
from scrapy_polite.crawl.closing import Closing
from scrapy_polite.crawl.connections import wait_until_closed, was_closed_unused
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.inheritance import Inheritance
from scrapy_polite.crawl.leftovers import Leftovers
from scrapy_polite.crawl.lobby import Lobby
from scrapy_polite.crawl.loop_lag import LoopLag
from scrapy_polite.crawl.reader import Reader
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.stalls import Stalls
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.crawl.unsent import Unsent
from scrapy_polite.exits import is_exit_fault
from scrapy_polite.gate.line import Permit
from scrapy_polite.gate.outgoing import TIME_IN_MIDDLEWARES
from scrapy_polite.hints import is_from_cache
from scrapy_polite.policy.answers import FAILURES, Answer, Kind, Reading, Source, Timing, read
from scrapy_polite.policy.lockout import DIRECT

_STATUS_LINE = len("HTTP/1.1 200 OK\r\n\r\n")


class _TooLate(Exception):
    """Takes a request out of Scrapy's slot unsent."""


class Transfers(Part):
    """`Admission` and the engine's hook send each request, and the throttle calls `release`."""

    def __init__(
        self,
        core: Core,
        lobby: Lobby,
        reader: Reader,
        robots: Robots,
        closing: Closing,
        inheritance: Inheritance,
        unsent: Unsent,
        leftovers: Leftovers,
    ) -> None:
        super().__init__(core)
        context = core.context
        self._lobby = lobby
        self._reader = reader
        self._robots = robots
        self._closing = closing
        self._inheritance = inheritance
        self._unsent = unsent
        self._leftovers = leftovers
        self._canaries = Canaries(core)
        self._loop_lag = LoopLag(core)
        self._slots = Slots(context.crawler)
        self._stalls = Stalls(core, reader)
        self._has_later_middlewares = core.engine.has_middleware_after(
            context.throttle, "process_response", "process_exception"
        )
        self._slow_returns = core.timers.alarm(self._release_slow_returns)
        self._counts_bytes = False
        core.gate.on_change.append(self._show_pace)
        context.crawler.signals.connect(self._headers_received, signals.headers_received)

    async def send_through_slot(self, trip: Trip, to_slot: Send) -> Response | None:
        """Use the slot of the request's key, which then adds no wait of its own.

        Return None if the request is to go again, after a late lane or a stale connection.
        """
        request, permit = trip.request, trip.permit
        own_slot = request.meta.get(meta.SLOT)
        if permit:
            name, pace, lanes = permit.ticket.key, permit.go.pace, permit.nest.rules[0].most_lanes
        else:  # a slot of its own, since the key's slot holds the key's pace
            name, pace, lanes = f"{self._context.key_of(request)} (unthrottled)", 0.0, 0
        if self._context.throttle:
            request.meta[meta.SLOT] = name
            self._slots.open_for(request, name, pace, lanes)
        try:
            response = await to_slot(request)
            if trip.phase is Phase.SENDING:  # so it has gone without its exit, and was not timed
                self._context.stop_as_unsupported("a call of handlers.download_request_async")
            return response
        except Exception:
            if not trip.is_stale:
                raise
        finally:
            self._inheritance.restore_slot(request, own_slot)
        if permit:
            answer = self._answer(trip, permit, Reading(Kind.INCONCLUSIVE), Timing())
            self._gate.release(permit, answer)
        trip.result, trip.is_stale = None, False
        self._inheritance.unstamp(request, request)
        return None

    async def send_from_slot(self, trip: Trip, send: Send) -> Response:
        """Scrapy's slot is giving the request to its download handler."""
        if self.give_back_if_late(trip):
            trip.is_stale = True
            raise _TooLate
        return await self.send(trip, send)

    def give_back_if_late(self, trip: Trip) -> bool:
        """Return whether the request was too late for its lane, and so needs another."""
        permit = trip.permit if trip.phase is Phase.SENDING else None
        if not (permit and self._gate.lanes.lateness.must_ask_again(permit)):
            return False
        self._gate.release(permit)
        self._trips.move(trip, Phase.RETURNING)
        return True

    async def send(self, trip: Trip, send: Send) -> Response:
        request, exit = trip.request, None
        connection = self._context.throttle and self._engine.watch_next_connection(
            must_be_new=trip.needs_new_connection
        )
        if permit := trip.permit:
            self._gate.lanes.note_sending(permit)
            self._stalls.expect_headers()
            if permit.finds_load:
                self._loop_lag.start()
            if not self._counts_bytes and _may_have_bandwidth(permit):
                self._counts_bytes = True  # a signal for each chunk costs too much to have always
                self._context.crawler.signals.connect(self._bytes_received, signals.bytes_received)
            exit = permit.ticket.route.terms.pool.get(permit.go.exit or "")
            if trip.source is Source.CANARY:
                self._context.journal.canary_sent()
        try:
            with self._context.exit_sender.through(exit, request) if exit else nullcontext():
                response = await self._closing.transfer(request, send)
            if "download_stopped" in response.flags:
                await wait_until_closed(self._clock)
        except Exception as error:
            if connection and connection.is_reused and was_closed_unused(trip, error):
                trip.is_stale = trip.needs_new_connection = True
            self._transferred(trip, error)
            raise
        self._transferred(trip, response)
        if 300 <= response.status < 400:
            self._delay_redirect(trip, response)
        return response

    def release(self, trip: Trip, result: Response | Exception | None) -> Request | None:
        """Give the request's permit back, once, with *result* or what its transfer gave.

        Return a copy for the scheduler if the request's proxy was at fault.
        """
        permit = trip.permit
        if permit is None or permit.is_released:
            return None
        # What a later middleware made of a response counts, but not what it made up for an error.
        is_real = isinstance(result, Response) and not is_cached(result)
        if isinstance(trip.result, Exception) or not is_real:
            result = trip.result
        if result is None:
            if permit.sent_at is None:  # or else its transfer will settle it
                self._gate.release(permit)
            return None
        reading = self._reader.of_result(trip, result)
        if permit.go.exit and self._blames_exit(trip, permit, result, reading):
            self._gate.release(permit)
            faults = trip.exit_faults + 1
            is_hopeless = faults > len(permit.ticket.exits) + 1
            return None if is_hopeless else meta.copy_to_requeue(trip.request, exit_faults=faults)
        if isinstance(result, Response):
            self._note_response(trip, permit.ticket.route, result, reading)
        if fetch := self._robots.fetch_of(trip):
            fetch.has_failed = reading.kind in FAILURES
        answer = self._answer(trip, permit, reading, self._timing(trip, permit, result))
        if trip.is_scheduled:
            self._leftovers.note_answer(permit.ticket.key, answer)
        if reading.kind is Kind.FINE and not reading.mark:
            self._gate.release(permit, answer)
        else:
            self._release_failure(trip, permit, answer)
        return None

    def _answer(self, trip: Trip, permit: Permit, reading: Reading, timing: Timing) -> Answer:
        return Answer(
            reading,
            permit.lane,
            permit.go.departed,
            trip.took,
            tries=meta.tries(trip.request),
            failed_at=trip.failures.first_at,
            unlucky=trip.failures.unlucky,
            port=_port_of(trip.request),
            exit=permit.go.exit,
            source=trip.source,
            came_from=self._reader.redirects.came_from(trip),
            waiting=len(self._gate.lines.get(permit.ticket.key, ())),
            uptime=self._gate.uptime(),
            timing=timing,
            size=_size_on_the_wire(trip) if self._counts_bytes else 0,
            was_sent=permit.sent_at is not None,
            is_vital=not (self._leftovers.has_crawl_succeeded or meta.takes_errors(trip.request)),
        )

    def _timing(self, trip: Trip, permit: Permit, result: Response | Exception) -> Timing:
        if permit.sent_at is None or not permit.finds_load:
            return Timing()
        return Timing(
            trip.headers_at - permit.sent_at if trip.headers_at else trip.took,
            self._loop_lag.lag(),
            isinstance(result, Response) and is_from_cache(result.headers),
            self._loop_lag.has_stood_still_since(permit.sent_at),
        )

    def _release_failure(self, trip: Trip, permit: Permit, answer: Answer) -> None:
        """The breaker also needs to know which page has failed, and how many pages are at stake."""
        key, frontier = permit.ticket.key, self._context.frontier
        waiting = answer.waiting + self._lobby.count_waiting(key)
        if fetch := self._robots.fetch_of(trip):
            waiting += len(fetch.pages)
        if frontier is not None:
            waiting += frontier.queue_length(key)
        page = trip.redirected_from["page"] if trip.redirected_from else meta.page_id(trip.request)
        self._gate.release(
            permit,
            replace(answer, page=page, waiting=waiting, is_saved=self._unsent.can_keep(trip)),
        )
        if permit.ticket.route.terms.rule.canary:
            deferred_from_coro(self._canaries.fetch_if_wanted(trip.request, permit))

    def _note_response(
        self, trip: Trip, route: Route, response: Response, reading: Reading
    ) -> None:
        """Learn the host's address, and tell the journal what may call for advice to the user."""
        journal, keys = self._context.journal, self._context.config.keys
        if reading.hints.quotas:
            journal.advice.quota_seen(route, trip.request, response, reading.hints)
        if reading.status == 403 and reading.kind is Kind.REFUSED:
            state = self._gate.store.peek(route.nest.keys[-1])
            if not (state and state.breaker.has_answered):
                journal.first_answer_refused(route.key, trip.request)
        if keys.group_by == "ip":
            if address := _address_of(trip, response):
                keys.note_address(route.host, address)
        elif reading.kind in (Kind.OVERLOADED, Kind.REFUSED):
            journal.advice.refused(route, _address_of(trip, response))

    def _headers_received(self, request: Request, headers: Headers, **_: object) -> None:
        """Accepting the signal's other arguments saves Scrapy from filtering them for each page."""
        if trip := self._trips.get(request):
            trip.headers, trip.headers_at = headers, self._clock.seconds()
            if trip.permit and trip.permit.finds_load:
                self._stalls.expect_body()
            if trip.permit and (wait := self._reader.stated_wait(trip, headers)):
                self._gate.lanes.note_stated_wait(trip.permit, wait)

    def _bytes_received(self, request: Request, data: bytes, **_: object) -> None:
        if trip := self._trips.get(request):
            trip.received += len(data)

    def _transferred(self, trip: Trip, result: Response | Exception) -> None:
        permit, trip.result, trip.answered_at = trip.permit, result, self._clock.seconds()
        if permit and permit.sent_at is not None:
            trip.took = trip.answered_at - permit.sent_at
        self._trips.move(trip, Phase.RETURNING)
        # An ended trip's caller has cancelled the download, but the site still got the request.
        if trip.phase is Phase.ENDED:
            self.release(trip, result)
        elif self._has_later_middlewares:
            self._slow_returns.ring_within(TIME_IN_MIDDLEWARES)

    def _delay_redirect(self, trip: Trip, response: Response) -> None:
        """Retry-After delays the redirected request (RFC 9110, 10.2.3), which inherits the meta."""
        hints = self._reader.hints(trip, response.headers)
        wait = read(response.status, hints, (), ()).url_wait
        if wait and not self._reader.rule_of(trip).is_too_long(wait):
            meta.delay_until(trip.request, self._clock.seconds() + wait)

    def _release_slow_returns(self) -> None:
        """A middleware that keeps a response may be waiting for another request of its key."""
        for trip in self._trips.in_phase(Phase.RETURNING):
            if self._clock.seconds() - trip.since < TIME_IN_MIDDLEWARES:
                self._slow_returns.ring_within(TIME_IN_MIDDLEWARES)
            elif not trip.is_stale:
                self.release(trip, None)

    def _blames_exit(
        self, trip: Trip, permit: Permit, result: Response | Exception, reading: Reading
    ) -> bool:
        """Keep the record of the proxy's health, and return whether the proxy was at fault."""
        key, terms, name = permit.ticket.key, permit.ticket.route.terms, permit.go.exit
        exits = self._gate.exits
        if name is None or name not in terms.pool:
            return False
        is_proxy = terms.pool[name].url is not None
        if is_proxy and isinstance(result, Exception) and is_exit_fault(result):
            why = f"{type(result).__name__}: {result}"
        elif is_proxy and reading.status == 407 and urlparse_cached(trip.request).scheme == "http":
            why = "it does not accept its login (407)"  # inside a tunnel, a 407 is the site's
        elif reading.kind in FAILURES and not (reading.is_rate_limit or reading.hints.wait):
            # A page that fails again, or through a second exit, is more likely at fault itself.
            is_fresh = not (meta.tries(trip.request) or trip.exit_faults)
            is_excused = is_proxy and exits.failed(terms, key, name, is_fresh=is_fresh)
            # The site may have acted on the request, so it must be safe to repeat.
            return is_excused and self._context.is_idempotent(trip.request)
        else:
            if reading.status:
                exits.answered(terms, key, name)
            return False
        exits.set_aside(terms, name, why, permit.sent_at or 0.0)
        return True

    def _show_pace(self, key: str) -> None:
        if state := self._gate.store.peek(key):
            self._slots.show(key, state.pace.seconds)


def _may_have_bandwidth(permit: Permit) -> bool:
    """Hours with a bandwidth may begin while the request is in flight."""
    return any((r.within(r.during) if r.during else r).bandwidth for r in permit.nest.rules)


def _size_on_the_wire(trip: Trip) -> int:
    """The bytes received before any decompression, even if the transfer then failed.

    The body's length is used for a download handler that does not send `bytes_received`.
    """
    response = trip.result if isinstance(trip.result, Response) else None
    headers = response.headers if response is not None else trip.headers
    body = trip.received or (len(response.body) if response is not None else 0)
    return 0 if headers is None else _STATUS_LINE + len(headers.to_string()) + body


def _port_of(request: Request) -> str:
    return f"{urlparse_cached(request).scheme}:{meta.port_of(request)}".removesuffix(":")


def _address_of(trip: Trip, response: Response) -> str | None:
    """The host's address. Through a proxy it is unknown, since the response has the proxy's."""
    exit = trip.permit and trip.permit.go.exit
    is_direct = exit in (None, DIRECT) and not trip.request.meta.get("proxy")
    return str(response.ip_address) if is_direct and response.ip_address else None
