"""The downloader middleware that gives each key its load-aware delay."""

from __future__ import annotations

from functools import partial

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured
from scrapy.http import Response

from scrapy_polite._scrapy.slots import spider_download_delay
from scrapy_polite.config import mode
from scrapy_polite.config.set_up import refuse_stranded_jobdir
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.context import STORE_LOST
from scrapy_polite.crawl.observer import Observer
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.crawl.trips import Phase
from scrapy_polite.stores import open_store


class ThrottleMiddleware:
    """Has each request wait until its key's limits allow it. Its place is 950, after the cache."""

    def __init__(self, crawler: Crawler) -> None:
        self._runtime = runtime = Runtime.of(crawler)
        on_lost = partial(runtime.stop, STORE_LOST)
        runtime.take_store(open_store(crawler.settings, runtime.config, runtime.clock, on_lost))
        runtime.throttle = self
        # Read now, since AutoThrottle overwrites the attribute when the spider opens.
        self.spider_delay = spider_download_delay(crawler)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> ThrottleMiddleware | Observer:
        settings = crawler.settings
        if mode.is_in_charge(settings):
            return cls(crawler)
        refuse_stranded_jobdir(settings)
        if not mode.is_observing(settings):
            raise NotConfigured(f"{mode.ENABLED} is off")
        return Observer(crawler)

    async def process_request(self, request: Request) -> None:
        """The waiting is done by our hooks, before the first middleware and after the last."""
        crawl = self._runtime.attach()
        crawl.require_hooks(request)
        if crawl.has_later_middlewares and (trip := crawl.trips.get(request)):
            trip.passed_throttle_at = self._runtime.clock.seconds()
            crawl.lobby.passed_throttle(trip)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        crawl = self._runtime.attach()
        trip = crawl.trips.of(request)
        if (
            trip.passed_throttle_at
            and trip.phase is Phase.IN_MIDDLEWARES
            and not is_cached(response)
        ):
            await crawl.admission.count_own_fetch(trip)
        if trip.permit is None:
            return response
        response = crawl.reader.decoded(request, response)
        return crawl.transfers.release(trip, response) or response

    async def process_exception(self, request: Request, exception: Exception) -> Request | None:
        crawl = self._runtime.attach()
        trip = crawl.trips.of(request)
        return crawl.transfers.release(trip, exception) or await crawl.unsent.failed(
            trip, exception
        )
