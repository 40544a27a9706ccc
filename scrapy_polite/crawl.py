"""Our side of a running engine: what happens to a request that cannot go, and to closing."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING

from scrapy import Request, signals
from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.downloadermiddlewares.httpcompression import HttpCompressionMiddleware
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite import cache, meta
from scrapy_polite._scrapy import Engine, Send
from scrapy_polite.closing import IDEMPOTENT_METHODS, Closing
from scrapy_polite.errors import Throttled
from scrapy_polite.reader import Reader
from scrapy_polite.reporting import opening
from scrapy_polite.reporting.outcomes import Outcomes
from scrapy_polite.robots import Robots
from scrapy_polite.stores import has_redis_scheduler
from scrapy_polite.trips import Trips
from scrapy_polite.waiting import WaitingRoom

if TYPE_CHECKING:
    from scrapy_polite.runtime import Runtime

logger = logging.getLogger("scrapy_polite")

GAVE_UP = "polite_gave_up"
# Sends a given-up key's requests to the back of a queue that other workers read too.
_TO_THE_BACK = -1_000_000


class Crawl:
    def __init__(self, runtime: Runtime) -> None:
        crawler, clock, config = runtime.crawler, runtime.clock, runtime.config
        settings = crawler.settings
        self.runtime = runtime
        self.engine = engine = Engine(crawler, self)
        self._is_queue_shared = has_redis_scheduler(settings)
        self.is_queue_saved = (
            settings.getbool("SCHEDULER_PERSIST")
            if self._is_queue_shared
            else bool(settings["JOBDIR"])
        )
        # scrapy-redis's own scheduler hands out a shared queue whether or not a key is free.
        self._pops_blindly = self._is_queue_shared and runtime.frontier is None
        most_parked: float = config.max_parked
        if self._pops_blindly:
            most_parked = min(most_parked, engine.concurrency)  # or one worker would hoard it
        self.room = WaitingRoom(engine, clock, most_parked)
        self.closing = Closing(clock, config.shutdown_grace)
        self.cache = engine.middleware(HttpCacheMiddleware)
        self.reader = Reader(crawler, config, clock, engine.middleware(HttpCompressionMiddleware))
        robots_middleware = engine.middleware(RobotsTxtMiddleware)
        self.robots = Robots(crawler, robots_middleware, engine, self.room, runtime.journal)
        self.trips = Trips(self, runtime.store) if runtime.store else None
        # A frontier sets these: it keeps given-up keys' requests itself, and tracks each one's way.
        self.frontier_keeps: Callable[[Request], bool] = lambda _: False
        self.on_passed: Callable[[Request], None] = lambda _: None
        self._is_watching_tries = False
        self._outcomes = Outcomes(self, is_queue_shared=self._is_queue_shared)

        if self.cache:
            cache.hide_from_retries(self.cache)
        if robots_middleware and self.trips:
            crawler.signals.connect(self.robots.response_received, signals.response_received)
        crawler.signals.connect(self._spider_idle, signals.spider_idle)
        crawler.signals.connect(self._spider_closed, signals.spider_closed)

    def announce(self) -> None:
        runtime, middlewares = self.runtime, self.engine.middlewares
        store = runtime.store.name if runtime.store else None
        opening.announce(runtime.config, retries=bool(runtime.retry), store=store)
        opening.check_retry(middlewares)
        if runtime.throttle in middlewares:
            later = middlewares[middlewares.index(runtime.throttle) + 1 :]
            opening.check_throttle(runtime.crawler.settings, runtime.config, later)

    def key_of(self, request: Request) -> str:
        route = self.runtime.route(request)
        return route.key if route else urlparse_cached(request).hostname or ""

    def last_moment(self, request: Request) -> float:
        """When a request can no longer leave, once closing has begun."""
        fetch = self.robots.fetch_of(request)
        can_go_back = not fetch.has_direct_page if fetch else self.engine.is_scheduled(request)
        return 0.0 if can_go_back else self.closing.grace_ends

    async def wait_out_delay(self, request: Request) -> bool:
        """Return whether the request slept. Raises Throttled if it cannot go at all."""
        clock = self.runtime.clock
        meta.drop_inherited_tries(request)
        if refusal := self.robots.take_refusal(request):
            raise refusal
        left = delay = meta.take_delay(request, clock.seconds())
        if delay > 0 and not self._is_too_late(request, delay):
            left = await self.room.sleep(request, delay)
            self.runtime.journal.waited(self.key_of(request), "backoff", delay - left)
        if self._is_too_late(request, left):
            if left > 0:
                meta.delay_until(request, clock.seconds() + left)
            raise Throttled(self.key_of(request), "closing", left)
        return delay > 0

    async def regain_place(self, request: Request) -> None:
        """For a request that has slept, and that no gate will count. May raise Throttled."""
        if self.engine.is_scheduled(request):
            await self.room.regain_place(request)
            if self.closing.has_begun:
                raise Throttled(self.key_of(request), "closing", 0)

    async def admit_without_throttle(self, request: Request) -> Request | None:
        spider = self.runtime.crawler.spider
        assert spider
        # The retry middleware comes before the cache, whose hits are not to wait.
        if (
            self.cache
            and meta.has_delay(request)
            and cache.will_answer(self.cache, spider, request)
        ):
            meta.take_notes(request)
        try:
            if await self.wait_out_delay(request):
                await self.regain_place(request)
        except Throttled as refusal:
            return await self.turn_away(request, refusal)
        meta.take_notes(request)
        return None

    async def turn_away(
        self, request: Request, refusal: Throttled, was_sunk: bool = False
    ) -> Request:
        """Return the request for the scheduler, or raise what its errback is to get."""
        if fetch := self.robots.fetch_of(request):
            fetch.refusal = refusal
            raise IgnoreRequest(str(refusal))  # its pages report it
        if refusal.reason != "max_wait" and self.engine.is_scheduled(request):
            if self.closing.has_begun:
                return meta.copy_to_requeue(request)
            if self.can_keep(request):
                return await self._keep(request, refusal, was_sunk)
        self.runtime.journal.throttled(request, refusal)
        raise refusal

    def can_keep(self, request: Request) -> bool:
        """Whether the request would still be in the queue after the crawl has closed."""
        if not (self.is_queue_saved and self.engine.is_scheduled(request)):
            return False
        try:
            pickle.dumps(request.to_dict(spider=self.runtime.crawler.spider))
        except Exception:
            return False
        return True

    def after_abandoning(self, request: Request) -> Request | None:
        if fetch := self.robots.fetch_of(request):
            fetch.refusal = Throttled(self.key_of(request), "closing", 0)
            raise IgnoreRequest(str(fetch.refusal))
        if self.engine.is_scheduled(request) and request.method in IDEMPOTENT_METHODS:
            return meta.copy_to_requeue(request)
        return None

    async def _keep(self, request: Request, refusal: Throttled, was_sunk: bool) -> Request:
        """Keep a given-up key's request out of the way until the key is worth a probe."""
        if self.frontier_keeps(request):
            return meta.copy_to_requeue(request)
        if self._pops_blindly and not was_sunk:
            return meta.copy_to_requeue(request, priority_adjust=_TO_THE_BACK)
        # Scrapy's own scheduler would hand it straight out again, ahead of other hosts' work.
        await self.room.shelve(request, refusal.key, refusal.retry_in, is_capped=was_sunk)
        return meta.copy_to_requeue(request)

    def _is_too_late(self, request: Request, wait: float) -> bool:
        if not self.closing.has_begun:
            return False
        return self.runtime.clock.seconds() + wait >= self.last_moment(request)

    # The engine calls the rest.

    def freed_places(self) -> int:
        return self.room.freed_places()

    def shelved(self) -> int:
        return self.room.shelved

    async def transfer(self, request: Request, send: Send) -> Response:
        if self.trips:
            response = await self.trips.transfer(request, send)
        else:
            response = await self.closing.transfer(request, send)
        if 300 <= response.status < 400 and (wait := self.reader.hints(response).retry_after):
            # It delays the redirected request (RFC 9110, 10.2.3), which inherits this meta.
            rule = self.runtime.config.keys.terms(self.key_of(request)).rule
            if not rule.is_too_long(wait):
                meta.delay_until(request, self.runtime.clock.seconds() + wait)
        return response

    def left_downloader(self, request: Request) -> None:
        if self.trips:
            self.trips.end(request)
        self.robots.take_refusal(request)
        meta.take_notes(request)
        if meta.label_tries(request) and not self._is_watching_tries:
            # Connected only now, so that a crawl with no retries does not pay for the signal.
            self._is_watching_tries = True
            self.runtime.crawler.signals.connect(
                meta.drop_inherited_tries, signals.request_scheduled
            )
        self.room.place_freed()
        self.on_passed(request)

    def closing_began(self) -> None:
        self.closing.begin()
        self.room.cut_short(self.last_moment)
        if self.trips:
            self.trips.gate.cut_short(self.last_moment)

    def closing_drained(self) -> None:
        if (frontier := self.runtime.frontier) is None:
            left = self.engine.unsaved_requests(self.is_queue_saved)
        else:
            left = frontier.unsaved_count()
        if left:
            advice = "they cannot be serialized"
            if not self.is_queue_saved:
                setting = "SCHEDULER_PERSIST" if self._is_queue_shared else "JOBDIR"
                advice = f"set {setting} to keep them for another run"
            logger.warning("%d requests were left unsent, and are not saved: %s", left, advice)
        self._outcomes.closing_drained(left)

    def _spider_idle(self) -> None:
        if self.room.shelved:
            raise CloseSpider(GAVE_UP)

    async def _spider_closed(self) -> None:
        self.closing.end()
        self.room.close()
        if self.trips:
            await self.trips.gate.close()
