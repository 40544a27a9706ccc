"""A request's two waits: in a room before the middlewares, and for its lane after them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from scrapy import Request
from scrapy.http import Response

from scrapy_polite._scrapy.components import has_own_proxy
from scrapy_polite._scrapy.engine import Send
from scrapy_polite.config import meta
from scrapy_polite.config.keys import Route
from scrapy_polite.crawl.cache import Cache
from scrapy_polite.crawl.closing import Closing
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.lobby import BRAKE_CHECK_EVERY, Lobby
from scrapy_polite.crawl.reader import Reader
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.transfers import Transfers
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.crawl.unsent import Unsent
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.line import UNTHROTTLED, Permit, Ticket
from scrapy_polite.policy.answers import Source
from scrapy_polite.policy.state import Pace


class Admission(Part):
    """Our hook around the middlewares calls `admit`, and then `send` in the place of the slot."""

    def __init__(
        self,
        core: Core,
        lobby: Lobby,
        robots: Robots,
        closing: Closing,
        cache: Cache,
        reader: Reader,
        transfers: Transfers,
        unsent: Unsent,
    ) -> None:
        super().__init__(core)
        self._lobby = lobby
        self._robots = robots
        self._closing = closing
        self._cache = cache
        self._reader = reader
        self._transfers = transfers
        self._unsent = unsent
        self._enter = core.context.guard.wrap(core.gate.enter)

    async def admit(self, trip: Trip) -> Request | None:
        """Return None once the request may enter the middlewares, or else a copy to requeue."""
        request = trip.request
        trip.read_notes()
        trip.source = self._reader.source_of(trip)
        self._robots.prepare(trip)
        route = self._context.route(request) if self._context.throttle else None
        is_handed_out = request in self._lobby.fresh.outgoing  # it has waited in our scheduler
        try:
            if self._has_delay(trip) and self._cache.will_answer(request):
                meta.take_delay(request, 0)
            await self._sleep(trip)
            if route and (is_handed_out or not self._cache.will_answer(request)):
                self._forecast_by(trip, route)
            if is_handed_out and trip.phase is Phase.ENTERING:
                self._trips.move(trip, Phase.IN_MIDDLEWARES)
            else:
                await self._lobby.wait(trip)
                self._keep_if_given_up(trip)
        except Throttled as error:
            return await self._unsent.turned_away(trip, error)
        self._cache.forget_guess(request)
        trip.remember_request()
        return None

    async def send(self, trip: Trip, to_slot: Send) -> Response | Request:
        """Every middleware has had its say. Take a lane, and send the request through its slot."""
        request = trip.request
        if meta.lacks_secrets(request):
            self._context.journal.throttled(request, error := Throttled(trip.key, "no_secret", 0))
            raise error
        while True:
            try:
                if trip.error:  # its robots.txt was turned away
                    raise trip.error
                await self._sleep(trip)  # a middleware may have given it a delay
                await self._wait_while_braked(trip)
                await self.take_lane(trip, may_be_signed=partial(self._may_be_signed, trip))
            except Throttled as error:
                return await self._unsent.turned_away(trip, error)
            if trip.permit and trip.is_scheduled and self._engine.is_braking():
                self._gate.release(trip.permit)  # Scrapy began to brake while it was in line
                self._trips.move(trip, Phase.RETURNING)
            elif response := await self._transfers.send_through_slot(trip, to_slot):
                return response

    async def take_lane(self, trip: Trip, may_be_signed: Callable[[], bool] | None = None) -> None:
        """Wait in the line of the key that the request has now. Raises Throttled."""
        route = self._context.route(trip.request) if self._context.throttle else None
        trip.permit = None
        if route:
            ticket = trip.ticket = self._ticket(trip, route)
            ticket.may_be_signed = may_be_signed
            self._enter(ticket, partial(self._decided, trip))
            if ticket in self._gate.undecided:
                await self._trips.park(trip, Phase.IN_LINE)
            if trip.permit is None:
                raise trip.error or Throttled(ticket.key, "closing", 0)
        else:
            self._trips.move(trip, Phase.SENDING)

    async def count_own_fetch(self, trip: Trip) -> None:
        """A middleware after the throttle has fetched the page itself, which uses up a turn."""
        trip.took = self._clock.seconds() - trip.passed_throttle_at
        with suppress(Throttled):
            await self.take_lane(trip)
        self._trips.move(trip, Phase.RETURNING)

    def _may_be_signed(self, trip: Trip) -> bool:
        """Whether a middleware has put more on the page than what Scrapy puts on every request."""
        request, before = trip.request, trip.untouched
        if trip.source is not Source.PAGE or before is None:
            return False
        settings = self._context.crawler.settings
        usual = {*settings["DEFAULT_REQUEST_HEADERS"], "User-Agent", "Accept-Encoding"}
        changed = {
            name
            for name, lines in request.headers.items()
            if lines != before["headers"].getlist(name)
        }
        is_a_copy = trip.continues is not None and "redirect_urls" not in request.meta
        is_rewritten = (request.url, request.body) != (before["url"], before["body"])
        return is_a_copy or is_rewritten or bool(changed - {*map(request.headers.normkey, usual)})

    def _forecast_by(self, trip: Trip, route: Route) -> None:
        trip.key, trip.host = route.key, route.host
        self._gate.visits.note(route.key, meta.port_of(trip.request))
        trip.keys = self._context.config.keys.nest(route).keys
        self._start_max_wait(trip, route)

    def _keep_if_given_up(self, trip: Trip) -> None:
        """A request that is saved for later must not have been through the middlewares."""
        if self._context.is_queue_saved and trip.key != UNTHROTTLED:
            free_in, reason, is_given_up, _ = self._gate.prospects.of(trip.key)
            if is_given_up and self._unsent.can_keep(trip):
                raise Throttled(trip.key, reason, free_in)

    def _has_delay(self, trip: Trip) -> bool:
        """Also gives the request any wait that the site has stated for its URL."""
        waits = self._reader.url_waits
        if waits and (until := waits.get(meta.page_id(trip.request))):
            meta.delay_until(trip.request, until)
        return meta.has_delay(trip.request)

    async def _sleep(self, trip: Trip) -> None:
        """Wait out the request's own delay, if it has one."""
        request, now = trip.request, self._clock.seconds()
        if not self._has_delay(trip) or (delay := meta.take_delay(request, now)) <= 0:
            return
        key, due = self._context.key_of(request), now + delay
        if due < self._closing.last_moment_after_sleep(trip, delay):
            await self._trips.sleep(trip, delay)
            self._context.journal.waited(key, "backoff", min(self._clock.seconds() - now, delay))
        left = max(due - self._clock.seconds(), 0)
        if due >= self._closing.last_moment_after_sleep(trip, left):
            meta.delay_until(request, due)
            raise Throttled(key, "closing", left)

    async def _wait_while_braked(self, trip: Trip) -> None:
        """No scheduled request leaves while the engine is paused, or the scraper is full."""
        while trip.is_scheduled and self._engine.is_braking():
            if self._context.is_closing:
                raise Throttled(trip.key, "closing", 0)
            await self._trips.sleep(trip, BRAKE_CHECK_EVERY)

    def _decided(self, trip: Trip, outcome: Permit | Throttled) -> None:
        if isinstance(outcome, Permit):
            trip.permit = outcome
            self._trips.wake(trip, Phase.SENDING)
        else:
            trip.error = outcome
            self._trips.wake(trip, Phase.RETURNING)

    def _start_max_wait(self, trip: Trip, route: Route) -> None:
        """The time runs from the request's first wait, in the room or else at the gate."""
        if route.terms.rule.max_wait and trip.source is not Source.ROBOTS:
            trip.deadline = min(trip.deadline, self._clock.seconds() + route.terms.rule.max_wait)

    def _ticket(self, trip: Trip, route: Route) -> Ticket:
        request, terms = trip.request, route.terms
        self._gate.visits.note(route.key, meta.port_of(request))
        self._start_max_wait(trip, route)
        ticket = Ticket(
            route,
            route.key,
            is_direct=not trip.is_scheduled,
            # It waits for a probe, unless a saved queue keeps it anyway or a caller waits for it.
            waits_for_probe=trip.is_scheduled and not self._context.is_queue_saved,
            deadline=trip.deadline,
            slack=trip.ticket.slack if trip.ticket else 0.0,
        )
        floors, spider_delay = ticket.floors, self._context.throttle.spider_delay
        if route.slot_delay and route.slot != route.key:
            floors[route.slot] = Pace(route.slot_delay, "interval")
        elif spider_delay and not route.slot_delay:
            floors[route.nest.keys[-1]] = Pace(spider_delay, "interval")
        if pace := self._robots.floor(trip):
            floors[route.host] = max(floors.get(route.host, pace), pace)
        if terms.exits and not has_own_proxy(request):
            ticket.exits = terms.exits
            if terms.pool:
                self._context.exit_sender.check_request(request)
        return ticket
