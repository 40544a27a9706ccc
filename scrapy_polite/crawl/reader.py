"""Turns Scrapy's responses and exceptions into the policy's readings."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any
from zlib import crc32

from scrapy import Request
from scrapy.downloadermiddlewares.httpcompression import HttpCompressionMiddleware
from scrapy.exceptions import StopDownload
from scrapy.http import Headers, Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.site_clocks import SiteClocks
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.errors import Throttled, TransferAbandoned
from scrapy_polite.exits import is_unreachable
from scrapy_polite.hints import NO_HINTS, Hints, read_hints
from scrapy_polite.policy.answers import Kind, Reading, Source, Verdict, read, without_response
from scrapy_polite.policy.rule import Rule

logger = logging.getLogger("scrapy_polite")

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
            trip.has_verdict = verdict is not None
            if response.status >= 300:
                is_handled = self.is_accepted(trip, response.status) and not (
                    trip.has_verdict or self._is_retried(trip.request, response.status)
                )
                place = self._place(trip, response)
                trip.reading = trip.reading._replace(place=place, is_handled=is_handled)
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
        if kind is Kind.FAILED and _TIMEOUT.search(type(result).__name__):
            return Reading(Kind.TIMED_OUT)
        return Reading(Kind.UNREACHABLE if kind is Kind.FAILED and is_unreachable(result) else kind)

    def source_of(self, trip: Trip) -> Source:
        if meta.CANARY in trip.request.meta:
            return Source.CANARY
        return Source.ROBOTS if self._robots.fetch_of(trip) else Source.PAGE

    def is_accepted(self, trip: Trip, status: int) -> bool:
        """Whether the request has a callback to which HttpErrorMiddleware would pass the status."""
        crawler, request_meta = self._context.crawler, trip.request.meta
        if not trip.is_scheduled:
            return False
        if request_meta.get("handle_httpstatus_all"):
            return True
        if "handle_httpstatus_list" in request_meta:
            return status in request_meta["handle_httpstatus_list"]
        allowed = crawler.settings.getlist("HTTPERROR_ALLOWED_CODES")
        allowed = getattr(crawler.spider, "handle_httpstatus_list", allowed)
        return crawler.settings.getbool("HTTPERROR_ALLOW_ALL") or status in allowed

    def is_listed(self, request: Request, status: int) -> bool:
        """Whether the status is among those that are retried, for a request like this one."""
        may_add = meta.is_idempotent(request) or status not in self._config.added_retry_codes
        return status in self._config.retry_codes and may_add

    def most_retries(self, request: Request) -> int:
        settings = self._context.crawler.settings
        if request.meta.get("dont_retry") or not settings.getbool("RETRY_ENABLED"):
            return 0
        own = request.meta.get("max_retry_times")
        return settings.getint("RETRY_TIMES") if own is None else int(own)

    def hints(self, trip: Trip, headers: Headers) -> Hints:
        lines, now = dict(dict.items(headers)), self._context.clock.seconds()
        hints = read_hints(lines, now)
        if date := lines.get(b"Date"):
            key = trip.ticket.key if trip.ticket else self._context.key_of(trip.request)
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
        route = trip.ticket.route if trip.ticket else self._context.route(trip.request)
        return (route.terms if route else self._config.keys.default).rule

    def is_retryable(self, error: Exception) -> bool:
        is_ours = isinstance(error, Throttled | TransferAbandoned)
        return isinstance(error, self._config.retry_exceptions) and not is_ours

    def _is_retried(self, request: Request, status: int) -> bool:
        return self.is_listed(request, status) and self.most_retries(request) > 0

    def _place(self, trip: Trip, response: Response) -> int:
        """A redirect can be part of a streak only if it may mean "not now". A 303 means "done"."""
        location = response.headers.get(b"Location")
        is_page = not (trip.redirected_from or self._robots.fetch_of(trip))
        is_read = trip.request.method in ("GET", "HEAD")
        if not (location and is_page and is_read and response.status in (302, 307)):
            return 0
        return crc32(urlparse_cached(trip.request).netloc.encode() + location)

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
