"""Turns Scrapy's responses and exceptions into the policy's readings."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scrapy import Request
from scrapy.downloadermiddlewares.httpcompression import HttpCompressionMiddleware
from scrapy.exceptions import StopDownload
from scrapy.http import Headers, Response

from scrapy_polite._scrapy.components import lines_of
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.redirects import Redirects
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.site_clocks import SiteClocks
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.errors import Throttled, TransferAbandoned
from scrapy_polite.exits import is_unreachable
from scrapy_polite.hints import NO_HINTS, Hints, read_hints
from scrapy_polite.policy.answers import (
    ABOUT_THE_REQUEST,
    Kind,
    Reading,
    Source,
    Verdict,
    read,
    without_response,
)
from scrapy_polite.policy.rule import Rule

logger = logging.getLogger("scrapy_polite")

MAX_URL_WAITS = 10_000
# By name, since the classes differ between Scrapy's versions and download handlers.
_TIMEOUT = re.compile("Timeout|TimedOut")


class Reader(Part):
    """Reads each response once, so that the throttle, the retry and the journal agree on it."""

    def __init__(self, core: Core, robots: Robots, redirects: Redirects) -> None:
        super().__init__(core)
        self._config = core.context.config
        self._robots = robots
        self.redirects = redirects
        self._compression = core.engine.middleware(HttpCompressionMiddleware)
        spider = core.context.crawler.spider
        self._judge: Callable[[Response], Any] | None = getattr(spider, "polite_verdict", None)
        self._has_judge_failed = False
        self._clocks = SiteClocks()
        # Until when the site has asked us to leave one URL alone, by page id.
        self.url_waits = Recent[int, float](MAX_URL_WAITS)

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
            trip.reading = self._read(trip, response)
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
        if status in self._config.added_retry_codes and not self._context.is_idempotent(request):
            return False
        return status in self._config.retry_codes

    def hints(self, trip: Trip, headers: Headers) -> Hints:
        """What the headers state of waits and quotas, allowing for a server with a wrong clock."""
        lines, now = lines_of(headers), self._clock.seconds()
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

    def stated_wait(self, trip: Trip, headers: Headers) -> float | None:
        """What the headers may ask of the whole key. Their status is not known yet."""
        if (hints := self.hints(trip, headers)) is NO_HINTS:
            return None
        return without_response(Kind.INCONCLUSIVE, hints).hints.wait

    def rule_of(self, trip: Trip) -> Rule:
        route = trip.ticket.route if trip.ticket else self._context.route(trip.request)
        return (route.terms if route else self._config.keys.default).rule

    def is_retryable(self, error: Exception) -> bool:
        is_ours = isinstance(error, Throttled | TransferAbandoned)
        return isinstance(error, self._config.retry_exceptions) and not is_ours

    def _mark(self, trip: Trip, response: Response, reading: Reading) -> int:
        """What this answer would share with the others of a block, or 0 if it can be of none."""
        status = response.status
        if reading.kind is Kind.REFUSED:
            return status
        if reading.kind is not Kind.FINE or trip.has_verdict or self._robots.fetch_of(trip):
            return 0
        if status >= 400:
            return 0 if status in ABOUT_THE_REQUEST else status
        return self.redirects.mark_of(trip, response)

    def _read(self, trip: Trip, response: Response) -> Reading:
        request, status, config = trip.request, response.status, self._config
        verdict = self._verdict(trip, response)
        trip.has_verdict = verdict is not None
        if is_cached(response):  # its Date is old, and it has been counted before
            hints = read_hints(lines_of(response.headers), self._clock.seconds())
        else:
            hints = self.hints(trip, response.headers)
        reading = read(status, hints, config.overload_codes, config.retry_codes, verdict)
        if hints is not NO_HINTS and not is_cached(response):
            self._context.journal.unreadable(hints.unreadable)
            if reading.url_wait and not self.rule_of(trip).is_too_long(reading.url_wait):
                self.url_waits.put(meta.page_id(request), self._clock.seconds() + reading.url_wait)
        if trip.redirected_from and not 300 <= status < 400:
            self.redirects.note_end(trip, response)
        if status < 300 and verdict is None:
            return reading
        is_retried = self.is_listed(request, status) and self._context.most_retries(request) > 0
        if self.is_accepted(trip, status) and not (verdict or is_retried):
            return reading._replace(is_handled=True)
        return reading._replace(mark=self._mark(trip, response, reading))

    def _verdict(self, trip: Trip, response: Response) -> Verdict | None:
        if not self._judge or self._robots.fetch_of(trip):
            return None
        if response.request is None:
            response.request = trip.request  # so that response.meta works
        try:
            verdict = self._judge(response)
            return verdict if verdict is None or isinstance(verdict, Verdict) else Verdict(verdict)
        except Exception:
            level = logging.DEBUG if self._has_judge_failed else logging.ERROR
            self._has_judge_failed = True
            message = "polite_verdict failed on %s, so its status decides (repeats are at DEBUG)"
            logger.log(level, message, response, exc_info=True)
            return None
