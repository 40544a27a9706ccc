"""Turns Scrapy's responses and exceptions into the policy's readings."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from scrapy import Request
from scrapy.downloadermiddlewares.httpcompression import HttpCompressionMiddleware
from scrapy.exceptions import StopDownload
from scrapy.http import Headers, Response

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.site_clocks import SiteClocks
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.errors import Throttled, TransferAbandoned
from scrapy_polite.hints import NO_HINTS, Hints, read_hints
from scrapy_polite.policy.answers import Kind, Reading, Verdict, read, without_response
from scrapy_polite.policy.rule import Rule

logger = logging.getLogger("scrapy_polite.reader")

MAX_URL_WAITS = 10_000
# By name, since the classes differ between Scrapy's versions and download handlers.
_TIMEOUT = re.compile("Timeout|TimedOut")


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
        self._clocks = SiteClocks()
        # Until when the site has asked us to leave one URL alone, by page id.
        self.url_waits = Recent[int, float](MAX_URL_WAITS)
        # Most responses say nothing but their status.
        self._plain_reading = lru_cache(self._read)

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
            if is_cached(response):  # its Date is old, and it has been counted before
                hints = read_hints(
                    dict(dict.items(response.headers)), self._context.clock.seconds()
                )
            else:
                hints = self.hints(trip, response.headers)
            if hints is NO_HINTS and verdict is None:
                trip.reading = self._plain_reading(response.status)
            else:
                trip.reading = self._reading(trip, response, hints, verdict)
        return trip.reading

    def of_result(self, trip: Trip, result: Response | Exception) -> Reading:
        """What the site said counts even if the body was stopped, or never arrived."""
        if isinstance(result, StopDownload) and (partial := getattr(result, "response", None)):
            result = partial
        if isinstance(result, Response):
            return self.of_response(trip, result)
        kind = Kind.FAILED if self.is_retryable(result) else Kind.INCONCLUSIVE
        if trip.headers is not None:
            return without_response(kind, self.hints(trip, trip.headers))
        is_timeout = kind is Kind.FAILED and _TIMEOUT.search(type(result).__name__)
        return Reading(Kind.TIMED_OUT if is_timeout else kind)

    def hints(self, trip: Trip, headers: Headers) -> Hints:
        lines, now = dict(dict.items(headers)), self._context.clock.seconds()
        hints = read_hints(lines, now)
        if date := lines.get(b"Date"):
            key = (
                trip.ticket.key
                if trip.ticket and trip.ticket.route
                else self._context.key_of(trip.request)
            )
            if hints is not NO_HINTS and (site_now := self._clocks.correction(key, date, now)):
                corrected = read_hints(lines, now, site_now)
                # One answer with a wrong clock gives no key up.
                if not self.rule_of(trip).is_too_long(corrected.wait or 0):
                    hints = corrected
                elif corrected != hints and self.rule_of(trip).is_too_long(hints.wait or 0):
                    hints = NO_HINTS
            self._clocks.note(key, date, now)
        return hints

    def rule_of(self, trip: Trip) -> Rule:
        route = (trip.ticket and trip.ticket.route) or self._context.route(trip.request)
        return (route.terms if route else self._config.keys.default).rule

    def is_retryable(self, error: Exception) -> bool:
        is_ours = isinstance(error, Throttled | TransferAbandoned)
        return isinstance(error, self._config.retry_exceptions) and not is_ours

    def _read(
        self, status: int, hints: Hints = NO_HINTS, verdict: Verdict | None = None
    ) -> Reading:
        return read(status, hints, self._config.overload_codes, self._config.retry_codes, verdict)

    def _reading(
        self, trip: Trip, response: Response, hints: Hints, verdict: Verdict | None
    ) -> Reading:
        reading = self._read(response.status, hints, verdict)
        if not is_cached(response):
            self._context.journal.unreadable(hints.unreadable)
            if reading.url_wait and not self.rule_of(trip).is_too_long(reading.url_wait):
                until = self._context.clock.seconds() + reading.url_wait
                self.url_waits.put(meta.page_id(trip.request), until)
        return reading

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
