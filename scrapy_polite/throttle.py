"""The downloader middleware that gives each key its load-aware delay."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Response
from scrapy.utils.job import job_dir

from scrapy_polite import meta
from scrapy_polite._scrapy import spider_download_delay
from scrapy_polite.cache import is_cached
from scrapy_polite.errors import TransferAbandoned
from scrapy_polite.runtime import Runtime
from scrapy_polite.stores import open_backend
from scrapy_polite.stores.base import Store
from scrapy_polite.stores.memory import MemoryStore
from scrapy_polite.stores.shared import SharedStore
from scrapy_polite.trips import Trips

STORE_LOST = "polite_store_unreachable"


class ThrottleMiddleware:
    """Holds each request until its key's limits allow it. Its place is 950, after the cache."""

    def __init__(self, crawler: Crawler) -> None:
        self._runtime = runtime = Runtime.of(crawler)
        runtime.store = _open_store(runtime)
        runtime.throttle = self
        # Read now, since AutoThrottle overwrites the attribute when the spider opens.
        self.spider_delay = spider_download_delay(crawler)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> ThrottleMiddleware:
        return cls(crawler)

    @property
    def _trips(self) -> Trips:
        trips = self._runtime.crawl.trips
        assert trips
        return trips

    async def process_request(self, request: Request) -> Request | Response | None:
        return await self._trips.admit(request)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        trips = self._trips
        if trips.get(request):
            response = self._runtime.crawl.reader.decoded(request, response)
        elif is_cached(response):
            meta.take_notes(request)  # it never reached us, and may now be redirected
        return trips.settle(request, response) or response

    async def process_exception(self, request: Request, exception: Exception) -> Request | None:
        another_try = self._trips.settle(request, exception)
        if isinstance(exception, TransferAbandoned):
            return self._runtime.crawl.after_abandoning(request)
        return another_try


def _open_store(runtime: Runtime) -> Store:
    settings, config = runtime.crawler.settings, runtime.config
    if backend := open_backend(settings, config):
        patience = config.keys.default.rule.give_up_after
        return SharedStore(backend, runtime.clock, patience, partial(runtime.stop, STORE_LOST))
    folder = job_dir(settings)
    return MemoryStore(runtime.clock, Path(folder) if folder else None)
