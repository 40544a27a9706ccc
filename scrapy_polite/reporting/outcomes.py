"""Tells which requests were given up: by how each left the middlewares, or never reached them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from scrapy import Request
from scrapy.exceptions import IgnoreRequest
from scrapy.http import Response
from twisted.internet.defer import CancelledError

from scrapy_polite import meta
from scrapy_polite.hints import NO_HINTS
from scrapy_polite.policy.answers import Kind, read
from scrapy_polite.reporting.failures.recorder import Failure

if TYPE_CHECKING:
    from scrapy_polite.crawl import Crawl

# No retry helps these, but a replay with the right login does.
_NEEDS_LOGIN = (401, 407)
_LEFT = Failure("unsent", "closing", None, "it was still in the queue, which is not saved")


class Outcomes:
    def __init__(self, crawl: Crawl, *, is_queue_shared: bool) -> None:
        self._crawl = crawl
        self._journal = crawl.runtime.journal
        self._is_queue_shared = is_queue_shared
        crawl.engine.when_downloaded(self._downloaded)
        if self._journal.recorder and not (crawl.is_queue_saved or is_queue_shared):
            crawl.engine.track_queue()

    def closing_drained(self, unsaved: int) -> None:
        self._journal.batched.close()  # before any handler of spider_closed reads the stats
        left = self._crawl.engine.queued() if unsaved else []
        for request in left:
            self._journal.given_up(self._crawl.key_of(request), request, _LEFT, is_direct=False)
        if len(left) >= unsaved and not self._is_queue_shared:
            self._crawl.runtime.reporter.all_accounted_for()

    def _downloaded(self, request: Request, result: Response | Exception) -> None:
        crawl = self._crawl
        if isinstance(result, Response):
            if not self._is_refusal(request, result):
                return
            failure = Failure.of_status(result.status)
        elif isinstance(result, IgnoreRequest | CancelledError):
            return  # the project's own choice
        else:
            failure = Failure.of_error(result)
        if not crawl.robots.fetch_of(request):
            is_direct = not crawl.engine.is_scheduled(request)
            self._journal.given_up(crawl.key_of(request), request, failure, is_direct=is_direct)

    def _is_refusal(self, request: Request, response: Response) -> bool:
        crawl, config = self._crawl, self._crawl.runtime.config
        trip = crawl.trips.get(request) if crawl.trips else None
        if trip and trip.reading and trip.reading.status == response.status:
            reading = trip.reading
        elif self._journal.recorder and meta.tries(request):  # a verdict may have spent them
            is_page = not crawl.robots.fetch_of(request)
            reading = crawl.reader.of_response(request, response, is_page=is_page)
        else:
            reading = read(response.status, NO_HINTS, config.overload_codes, config.retry_codes)
        return reading.kind is not Kind.FINE or response.status in _NEEDS_LOGIN
