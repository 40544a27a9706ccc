"""Turns Scrapy's responses and exceptions into the policy's readings."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scrapy import Request
from scrapy.downloadermiddlewares.httpcompression import HttpCompressionMiddleware
from scrapy.exceptions import StopDownload
from scrapy.http import Headers, Response

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.errors import Throttled, TransferAbandoned
from scrapy_polite.hints import NO_HINTS, Hints, read_hints
from scrapy_polite.policy.answers import Kind, Reading, Verdict, read

logger = logging.getLogger("scrapy_polite.reader")


class Reader:
    """Reads each response once, so that the throttle, the retry and the journal agree on it."""

    def __init__(self, context: Context, engine: Engine, robots: Robots) -> None:
        self._context = context
        self._config = context.config
        self._robots = robots
        self._compression = engine.middleware(HttpCompressionMiddleware)
        self._judge: Callable[[Response], Any] | None
        self._judge = getattr(context.crawler.spider, "polite_verdict", None)
        self._has_judge_failed = False

    def hints(self, headers: Headers) -> Hints:
        return read_hints(dict(dict.items(headers)), self._context.clock.seconds())

    def decoded(self, request: Request, response: Response) -> Response:
        """The response as the spider's verdict needs it: at our position it is still compressed."""
        if self._judge and self._compression and b"Content-Encoding" in response.headers:
            # If this fails, it fails again in its own place, where Scrapy reports it.
            with suppress(Exception):
                decoded = self._compression.process_response(request, response.copy())
                return decoded if isinstance(decoded, Response) else response
        return response

    def of_response(self, trip: Trip, response: Response) -> Reading:
        # With another status, a middleware has put another response in the first one's place.
        if trip.reading is None or trip.reading.status != response.status:
            is_judged = self._judge and not self._robots.fetch_of(trip)
            verdict = self._verdict(trip.request, response) if is_judged else None
            hints, config = self.hints(response.headers), self._config
            if hints.unreadable and not is_cached(response):
                self._context.journal.unreadable(hints.unreadable)
            trip.reading = read(
                response.status, hints, config.overload_codes, config.retry_codes, verdict
            )
        return trip.reading

    def of_result(self, trip: Trip, result: Response | Exception) -> Reading:
        """What the site said counts even if the body was stopped, or never arrived."""
        if isinstance(result, StopDownload) and (partial := getattr(result, "response", None)):
            result = partial
        if isinstance(result, Response):
            return self.of_response(trip, result)
        hints = self.hints(trip.headers) if trip.headers else NO_HINTS
        return Reading(Kind.FAILED if self.is_retryable(result) else Kind.INCONCLUSIVE, 0, hints)

    def is_retryable(self, error: Exception) -> bool:
        is_ours = isinstance(error, Throttled | TransferAbandoned)
        return isinstance(error, self._config.retry_exceptions) and not is_ours

    def _verdict(self, request: Request, response: Response) -> Verdict | None:
        assert self._judge
        if response.request is None:
            response.request = request  # so that response.meta works
        try:
            verdict = self._judge(response)
            return verdict if verdict is None or isinstance(verdict, Verdict) else Verdict(verdict)
        except Exception:
            level = logging.DEBUG if self._has_judge_failed else logging.ERROR
            self._has_judge_failed = True
            message = "polite_verdict failed on %s, so its status decides (repeats are at DEBUG)"
            logger.log(level, message, response, exc_info=True)
            return None
