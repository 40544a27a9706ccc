"""The one way by which a request gets leave to go, with the throttle or without it."""

from __future__ import annotations

from functools import partial

from scrapy import Request

from scrapy_polite._scrapy.components import has_own_proxy
from scrapy_polite._scrapy.engine import Engine
from scrapy_polite.config import meta
from scrapy_polite.config.keys import Route
from scrapy_polite.crawl.cache import Cache
from scrapy_polite.crawl.closing import Closing
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.reader import Reader
from scrapy_polite.crawl.refresh import Refresher
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.transfers import Transfers
from scrapy_polite.crawl.trips import Phase, Trip, Trips
from scrapy_polite.crawl.unsent import Unsent
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.gate import Gate
from scrapy_polite.gate.line import UNTHROTTLED, Permit, Ticket
from scrapy_polite.policy.state import Pace


class Admission:
    """Takes a request through its delay, the gate's line and the earlier middlewares again."""

    def __init__(
        self,
        context: Context,
        engine: Engine,
        trips: Trips,
        gate: Gate,
        robots: Robots,
        closing: Closing,
        cache: Cache,
        reader: Reader,
        transfers: Transfers,
        unsent: Unsent,
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._trips = trips
        self._gate = gate
        self._robots = robots
        self._closing = closing
        self._cache = cache
        self._reader = reader
        self._transfers = transfers
        self._unsent = unsent
        self._engine = engine
        self._permit_at_once = context.guard.wrap(gate.permit_at_once)
        self._enter = context.guard.wrap(gate.enter)
        self._refresher = Refresher(context, engine)

    async def admit(self, request: Request) -> Request | None:
        """Return None when the request may leave, or else a request for the scheduler."""
        trip = self._trips.get(request) or self._trips.begin(request, is_scheduled=False)
        try:
            has_slept = False
            if trip.robots_error or self._reader.url_waits or meta.has_notes(request):
                has_slept = await self._heed_notes(trip)
            permit = self._join_line(trip) or await self._wait_in_line(trip)
            if has_slept or permit.ticket.has_waited:
                await self._refresh(trip)
                if self._context.config.keys.rules.splits:
                    await self._follow_new_value(trip)
                self._trips.move(trip, Phase.CLEARED)
        except Throttled as error:
            return await self._unsent.turned_away(trip, error)
        if self._context.throttle:
            self._transfers.open_slot(trip)
        return None

    async def readmit(self, trip: Trip, route: Route | None = None) -> Permit:
        """Get a new permit for a request that has given one back. Raises Throttled."""
        return self._join_line(trip, at_front=True, route=route) or await self._wait_in_line(trip)

    async def _heed_notes(self, trip: Trip) -> bool:
        """Act on what is known of this one request, and return whether it has slept for it."""
        request = trip.request
        trip.was_deprioritized = meta.was_deprioritized(request)
        if trip.robots_error:
            raise trip.robots_error
        if until := self._reader.url_waits.get(meta.page_id(request)):
            meta.delay_until(request, until)
        has_slept = meta.has_delay(request) and await self._sleep(trip)
        trip.exit_faults = meta.exit_faults(request)
        meta.take_notes(request)
        return has_slept

    async def _refresh(self, trip: Trip) -> None:
        """Run the earlier middlewares again. If that costs the trip its permit, get a new one."""
        self._trips.move(trip, Phase.REFRESHING)
        await self._refresher.run(trip.request)
        if trip.phase is Phase.ASIDE:
            await self.readmit(trip)

    async def _follow_new_value(self, trip: Trip) -> None:
        """A refresh may have put another credential on the request, which has a key of its own."""
        assert trip.ticket
        assert trip.permit
        route = self._context.route(trip.request)
        if route and trip.ticket.route and route.key != trip.ticket.key:
            self._gate.release(trip.permit)
            await self.readmit(trip, route)

    async def _sleep(self, trip: Trip) -> bool:
        """Wait out the request's own delay, and return whether there was any."""
        request, key = trip.request, self._context.key_of(trip.request)
        delay = meta.take_delay(request, now := self._clock.seconds())
        # Only the retry middleware comes before the cache, whose hits are not to wait.
        if delay <= 0 or (not self._context.throttle and self._cache.will_answer(request)):
            return False
        due = now + delay
        if due < self._closing.last_moment(trip):
            await self._trips.park(trip, Phase.ASLEEP, delay)
            self._context.journal.waited(key, "backoff", min(self._clock.seconds() - now, delay))
        if due >= self._closing.last_moment(trip):
            meta.delay_until(request, due)
            raise Throttled(key, "closing", max(due - self._clock.seconds(), 0))
        return True

    def _join_line(
        self, trip: Trip, *, at_front: bool = False, route: Route | None = None
    ) -> Permit | None:
        """Give the gate a ticket for the request, and return the permit if it comes at once."""
        request, earlier = trip.request, trip.ticket
        if earlier:
            route = route or earlier.route  # its meta may name our own slot by now
        elif self._context.throttle:
            route = self._context.route(request)
        trip.permit = None
        ticket = trip.ticket = Ticket(
            route,
            route.key if route else UNTHROTTLED,
            request.priority,
            meta.tries(request),
            not trip.is_scheduled,
            # It waits for a probe, unless a saved queue keeps it anyway or a caller waits for it.
            trip.is_scheduled and not self._context.is_queue_saved,
            self._reader.source_of(trip),
            trip.redirected_from["place"] if trip.redirected_from else 0,
        )
        if route:
            self._add_limits(trip, ticket, route)
        if earlier:
            ticket.deadline, ticket.deadline_reason = earlier.deadline, earlier.deadline_reason
        if (last_moment := self._closing.last_moment(trip)) < ticket.deadline:
            if last_moment <= self._clock.seconds():
                raise Throttled(self._context.key_of(request), "closing", 0)
            ticket.deadline, ticket.deadline_reason = last_moment, "closing"
        if permit := self._permit_at_once(ticket):
            trip.permit = permit
            self._trips.move(trip, Phase.CLEARED)
        else:
            ticket.on_decided = partial(self._decided, trip)
            self._enter(ticket, at_front)
        return trip.permit

    async def _wait_in_line(self, trip: Trip) -> Permit:
        ticket = trip.ticket
        assert ticket
        if ticket.is_in_line:
            await self._trips.park(trip, Phase.IN_LINE)
            if trip.phase is Phase.ASIDE:  # the permit was taken back before this task resumed
                return await self.readmit(trip)
        if trip.permit is None:
            raise ticket.error or Throttled(ticket.key, "closing", 0)
        return trip.permit

    def _decided(self, trip: Trip, permit: Permit | None) -> None:
        trip.permit = permit
        self._trips.wake(trip, Phase.CLEARED if permit else Phase.RETURNING)

    def _add_limits(self, trip: Trip, ticket: Ticket, route: Route) -> None:
        request, terms, floors = trip.request, route.terms, ticket.floors
        spider_delay = self._context.throttle.spider_delay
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
        if terms.rule.max_wait and not self._robots.fetch_of(trip):
            ticket.deadline = self._clock.seconds() + terms.rule.max_wait
