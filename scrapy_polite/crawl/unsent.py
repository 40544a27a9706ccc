"""What becomes of a request that cannot go: the scheduler, a shelf or its errback gets it."""

from __future__ import annotations

from scrapy import Request
from scrapy.exceptions import IgnoreRequest

from scrapy_polite.config import meta
from scrapy_polite.crawl.closing import Closing
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.leftovers import Leftovers
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.errors import Throttled, TransferAbandoned
from scrapy_polite.gate.line import RECALLED

# Sends a given-up key's requests to the end of a queue that other workers read too.
_TO_THE_END = -1_000_000


class Unsent(Part):
    """`Admission` and the middlewares call it. A request that it returns goes to the scheduler."""

    def __init__(self, core: Core, robots: Robots, closing: Closing, leftovers: Leftovers) -> None:
        super().__init__(core)
        self._robots = robots
        self._closing = closing
        self._leftovers = leftovers
        self._shelves: dict[str, dict[Trip, None]] = {}  # each in the order of arrival
        core.gate.on_change.append(self._key_changed)

    async def turned_away(self, trip: Trip, error: Throttled, *, may_keep: bool = True) -> Request:
        """Raises what the errback is to get, unless the request can wait in the scheduler."""
        self._trips.move(trip, Phase.RETURNING)
        if fetch := self._robots.fetch_of(trip):
            fetch.error = error
            raise IgnoreRequest(str(error))  # its pages report it
        if meta.CANARY in trip.request.meta:
            raise IgnoreRequest(str(error))  # nobody waits for it
        if error.reason == RECALLED:
            return trip.copy_to_requeue()
        if error.reason not in ("max_wait", "closing"):
            self._leftovers.given_up.put(error.key, None)
        if error.reason != "max_wait" and trip.is_scheduled and may_keep:
            if self._context.is_closing:
                return trip.copy_to_requeue()
            if self.can_keep(trip):
                return await self._keep(trip, error)
        if error.reason == "closing":
            await self._closing.cut_off(trip)
        elif error.reason != "max_wait":
            self._leftovers.note_turned_away(error)
        error.was_tried = meta.tries(trip.request) > 0 or trip.exit_faults > 0
        self._context.journal.throttled(trip.request, error)
        raise error

    async def failed(self, trip: Trip, error: Exception) -> Request | None:
        """Look at an exception on its way back through the middlewares, in case it is ours."""
        if trip.phase is Phase.ENDED or not isinstance(error, Throttled | TransferAbandoned):
            return None
        if not self._context.is_closing or getattr(error, "reason", "closing") != "closing":
            return None
        # Closing has ended the request's own transfer, or a download that a middleware awaited.
        if fetch := self._robots.fetch_of(trip):
            fetch.error = Throttled(self._context.key_of(trip.request), "closing", 0)
            raise IgnoreRequest(str(fetch.error))
        was_sent = trip.result is not None
        if not trip.is_scheduled and meta.CANARY not in trip.request.meta:
            await self._closing.cut_off(trip)
        elif trip.is_scheduled and (not was_sent or self._context.is_idempotent(trip.request)):
            return trip.copy_to_requeue()
        return None

    def can_keep(self, trip: Trip) -> bool:
        """Whether the request would still be in the queue after the crawl has closed."""
        if not (self._context.is_queue_saved and trip.is_scheduled):
            return False
        try:
            self._context.serialize(trip.request.to_dict(spider=self._context.crawler.spider))
        except Exception:
            return False
        return True

    async def _keep(self, trip: Trip, error: Throttled) -> Request:
        """Keep a given-up key's request out of the way until the key is worth a probe."""
        request, frontier = trip.request, self._context.frontier
        if frontier is not None and frontier.keeps(request):
            return trip.copy_to_requeue()
        if self._context.pops_blindly and not trip.was_deprioritized:
            return trip.copy_to_requeue(_TO_THE_END)
        # Scrapy's own scheduler would hand it straight out again, ahead of other hosts' work.
        shelf = self._shelves.setdefault(error.key, {})
        shelf[trip] = None
        try:
            await self._trips.sleep(trip, error.retry_in, Phase.SHELVED)
        finally:
            del shelf[trip]
            if not shelf:
                self._shelves.pop(error.key, None)
        return trip.copy_to_requeue()

    def _key_changed(self, key: str) -> None:
        if key in self._shelves and not self._gate.prospects.of(key).is_given_up:
            for trip in list(self._shelves[key]):
                self._trips.wake(trip, trip.phase)
