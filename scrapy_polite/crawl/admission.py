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
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.gate import Gate
from scrapy_polite.gate.line import RECALLED, UNTHROTTLED, Permit, Ticket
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
        self._engine = engine
        self._enter = context.guard.wrap(gate.enter)
        self._refresher = Refresher(context, engine)

    async def admit(self, trip: Trip) -> None:
        """Return when the request may leave. Raises Throttled if it cannot be sent."""
        request = trip.request
        trip.was_deprioritized = meta.was_deprioritized(request)
        if error := self._robots.take_error(trip):
            raise error
        if (url_wait := self._reader.url_wait(request)) > 0:
            meta.delay_until(request, self._clock.seconds() + url_wait)
        has_slept = meta.has_delay(request) and await self._sleep(trip)
        trip.exit_faults = meta.exit_faults(request)
        meta.take_notes(request)
        ticket = await self._stand_in_line(trip)
        while ticket.route and self._gate.prospects.is_canary_due(ticket.route, ticket.tries):
            canary = self._transfers.canaries.copy(ticket.key)
            # It needs fresh cookies like any request, or an old session would look like a block.
            await self._refresh(trip, canary)
            await self._transfers.send_canary(trip, canary, self._engine.send_unseen)
            ticket, has_slept = await self._stand_in_line(trip, at_front=True), True
        if has_slept or ticket.has_waited:
            await self._refresh(trip, request)
            if self._context.config.keys.rules.splits:
                await self._follow_new_value(trip)
            self._trips.move(trip, Phase.CLEARED)

    async def readmit(self, trip: Trip) -> None:
        """Get a new permit for a request that has stood aside. Raises Throttled."""
        await self._stand_in_line(trip, at_front=True)

    async def _refresh(self, trip: Trip, request: Request) -> None:
        """Run the earlier middlewares again. If that costs the trip its permit, get a new one."""
        self._trips.move(trip, Phase.REFRESHING)
        await self._refresher.run(request)
        if trip.phase is Phase.ASIDE:
            await self.readmit(trip)

    async def _follow_new_value(self, trip: Trip) -> None:
        """A refresh may have put another credential on the request, which has a key of its own."""
        assert trip.ticket
        assert trip.permit
        route = self._context.route(trip.request)
        if route and trip.ticket.route and route.key != trip.ticket.key:
            self._gate.release(trip.permit)
            await self._stand_in_line(trip, at_front=True, route=route)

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

    async def _stand_in_line(
        self, trip: Trip, *, at_front: bool = False, route: Route | None = None
    ) -> Ticket:
        request, now, earlier = trip.request, self._clock.seconds(), trip.ticket
        if self._robots.must_check_again(trip):
            raise Throttled(self._context.key_of(request), RECALLED, 0)
        if earlier:
            route = route or earlier.route  # its meta may name our own slot by now
        elif self._context.throttle:
            route = self._context.route(request)
        trip.permit = None
        ticket = trip.ticket = Ticket(
            route,
            route.key if route else UNTHROTTLED,
            partial(self._decided, trip),
            request.priority,
            meta.tries(request),
            not trip.is_scheduled,
            # A saved queue keeps it anyway, and a direct download holds up its caller.
            waits_for_probe=trip.is_scheduled and not self._context.is_queue_saved,
        )
        if route:
            self._add_limits(trip, ticket, route)
        if earlier:
            ticket.deadline, ticket.deadline_reason = earlier.deadline, earlier.deadline_reason
        if (last_moment := self._closing.last_moment(trip)) < ticket.deadline:
            if last_moment <= now:
                raise Throttled(self._context.key_of(request), "closing", 0)
            ticket.deadline, ticket.deadline_reason = last_moment, "closing"
        self._enter(ticket, at_front)
        if ticket.is_in_line:
            await self._trips.park(trip, Phase.IN_LINE)
            if trip.phase is Phase.ASIDE:  # the permit was taken back before this task resumed
                return await self._stand_in_line(trip, at_front=True)
        if trip.permit is None:
            raise ticket.error or Throttled(ticket.key, "closing", 0)
        return ticket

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
        is_robots = self._robots.fetch_of(trip)
        if pace := self._robots.floor(trip):
            floors[route.host] = max(floors.get(route.host, pace), pace)
        if terms.exits and not has_own_proxy(request):
            ticket.exits = terms.exits
            if terms.pool:
                self._context.exit_sender.check_request(request)
        if terms.rule.max_wait and not is_robots:
            ticket.deadline = self._clock.seconds() + terms.rule.max_wait
