"""The downloader middleware that retries with jittered exponential backoff."""

from __future__ import annotations

import logging
import random
from math import inf
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares import retry as stock
from scrapy.exceptions import NotConfigured
from scrapy.http import Response
from scrapy.utils.response import response_status_message

from scrapy_polite import meta
from scrapy_polite._scrapy import HAS_GIVE_UP_LOG_LEVEL
from scrapy_polite.cache import is_cached
from scrapy_polite.config import values
from scrapy_polite.errors import TransferAbandoned
from scrapy_polite.policy.answers import Kind, Reading
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.reporting.text import printable
from scrapy_polite.runtime import Runtime

logger = logging.getLogger(__name__)

Reason = str | Exception | type[Exception]


def get_retry_request(
    request: Request,
    *,
    spider: Spider,
    reason: Reason = "unspecified",
    wait: float | None = None,
    **options: Any,
) -> Request | None:
    """Return a retry that waits out its backoff, or None if the request has no tries left.

    It is Scrapy's function of the same name, for callbacks and errbacks, and takes its *options*,
    such as ``max_retry_times``. The retry waits for *wait* seconds instead if that is longer.
    """
    at_least = values.seconds("wait", wait or 0)
    runtime = Runtime.of(spider.crawler)
    if not (runtime.retry or runtime.throttle):
        logger.warning("Neither middleware of scrapy-polite is on, so the retry will not wait")
    retry = _count_try(runtime, request, reason, **options)
    return retry and _back_off(runtime, retry, at_least)


class BackoffRetryMiddleware:
    """Replaces Scrapy's RetryMiddleware, in its place at 550."""

    def __init__(self, crawler: Crawler) -> None:
        settings = crawler.settings
        if not settings.getbool("RETRY_ENABLED"):
            raise NotConfigured
        values.whole_number("RETRY_TIMES", settings["RETRY_TIMES"])
        values.whole_number("RETRY_PRIORITY_ADJUST", settings["RETRY_PRIORITY_ADJUST"], -inf)
        if isinstance(level := settings["RETRY_GIVE_UP_LOG_LEVEL"], str):
            values.one_of("RETRY_GIVE_UP_LOG_LEVEL", level, _LOG_LEVELS)
        self._runtime = Runtime.of(crawler)
        self._runtime.retry = self

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> BackoffRetryMiddleware:
        return cls(crawler)

    async def process_request(self, request: Request) -> Request | None:
        crawl = self._runtime.crawl
        # The throttle does the waiting if there is one, because a cache hit never gets that far.
        return None if crawl.trips else await crawl.admit_without_throttle(request)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        if request.meta.get("dont_retry"):
            return response
        kind, status, hints = self._read(request, response)
        config = self._runtime.config
        is_listed = status in config.retry_codes
        # A 403 with a wait, or a spider's verdict: the status alone would not have said so.
        is_rate_limit = kind is Kind.OVERLOADED and status not in config.overload_codes
        if kind is Kind.FINE or not (is_listed or is_rate_limit or kind is Kind.REFUSED):
            return response
        reason = response_status_message(status) if status >= 400 else kind.name.lower()
        if is_cached(response):
            is_final = kind is Kind.REFUSED and not is_listed
            return (not is_final and self._next_try(request, reason)) or response

        settlement = await self._settlement(request)
        if settlement and settlement.try_another_exit is not None:
            return (settlement.try_another_exit and self._next_try(request, reason)) or response
        if kind is Kind.REFUSED and not is_listed:
            return response
        # A throttle holds the whole key for as long as the site asked, unless an operator ends it.
        stated = 0.0 if settlement else hints.wait or 0.0
        key = self._runtime.crawl.key_of(request)
        if config.keys.terms(key).rule.is_too_long(stated):
            why = f"{reason}, with a wait past max_hold"
            return self._next_try(request, why, max_retry_times=0) or response
        return self._delayed_try(request, reason, settlement, stated) or response

    async def process_exception(self, request: Request, exception: Exception) -> Request | None:
        crawl = self._runtime.crawl
        if isinstance(exception, TransferAbandoned):
            return crawl.after_abandoning(request)
        if (
            request.meta.get("dont_retry")
            or crawl.reader.of_error(exception).kind is not Kind.FAILED
        ):
            return None
        return self._delayed_try(request, exception, await self._settlement(request))

    def _read(self, request: Request, response: Response) -> Reading:
        crawl = self._runtime.crawl
        trip = crawl.trips.get(request) if crawl.trips else None
        # A middleware in between may have put another response in its place.
        if trip and trip.reading and trip.reading.status == response.status:
            return trip.reading
        is_page = not crawl.robots.fetch_of(request)
        reading = crawl.reader.of_response(request, response, is_page=is_page)
        if not trip and not is_cached(response):
            self._runtime.journal.unreadable(crawl.key_of(request), reading.hints.unreadable)
        return reading

    async def _settlement(self, request: Request) -> Settlement | None:
        trips = self._runtime.crawl.trips
        trip = trips.get(request) if trips else None
        return await trips.settlement(trip) if trips and trip else None

    def _delayed_try(
        self, request: Request, reason: Reason, settlement: Settlement | None, stated: float = 0.0
    ) -> Request | None:
        if settlement and settlement.is_site_at_fault and self._runtime.crawl.can_keep(request):
            return meta.copy_to_requeue(request)  # at no cost, or probes would drain the queue
        retry = self._next_try(request, reason)
        return retry and _back_off(self._runtime, retry, stated)

    def _next_try(
        self, request: Request, reason: Reason, max_retry_times: int | None = None
    ) -> Request | None:
        return _count_try(self._runtime, request, reason, max_retry_times=max_retry_times)


_LOG_LEVELS = ("CRITICAL", "FATAL", "ERROR", "WARNING", "WARN", "INFO", "DEBUG", "NOTSET")
_META_OPTIONS = ["priority_adjust"] + ["give_up_log_level"] * HAS_GIVE_UP_LOG_LEVEL


def _count_try(
    runtime: Runtime, request: Request, reason: Reason, **options: Any
) -> Request | None:
    """Scrapy does the counting, so its limits, log lines and retry/* stats stay as they are."""
    for name in _META_OPTIONS:
        if options.get(name) is None and name in request.meta:
            options[name] = request.meta[name]
    spider = runtime.crawler.spider
    assert spider
    return stock.get_retry_request(request, spider=spider, reason=reason, **options)


def _back_off(runtime: Runtime, retry: Request, at_least: float) -> Request:
    wait = max(runtime.config.backoff.wait(meta.tries(retry) - 1, random.random()), at_least)
    meta.delay_until(retry, runtime.clock.seconds() + wait)
    logger.debug("Backing off: %s waits %.2f s", printable(retry), wait)
    return retry
