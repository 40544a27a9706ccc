"""The downloader middleware that retries with jittered exponential backoff."""

from __future__ import annotations

import logging
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares import retry as stock
from scrapy.exceptions import NotConfigured
from scrapy.http import Response
from scrapy.utils.misc import build_from_crawler
from scrapy.utils.response import response_status_message

from scrapy_polite._scrapy.components import HAS_GIVE_UP_LOG_LEVEL
from scrapy_polite.config import meta, mode, set_up, values
from scrapy_polite.crawl import redirects
from scrapy_polite.crawl.backoffs import back_off
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.closing import HOLD_TIME
from scrapy_polite.crawl.crawl import Crawl
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.policy.answers import Kind, Reading, heeding
from scrapy_polite.policy.settling import Settlement

logger = logging.getLogger("scrapy_polite")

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
    retry = _count_try(spider, request, reason, **options)
    runtime = Runtime.find(spider.crawler)
    if runtime and (runtime.retry or runtime.throttle):
        return retry and back_off(runtime, retry, at_least)
    # A project's unit test has no running crawl, and needs no warning.
    if spider.crawler.crawling and mode.is_in_charge(spider.crawler.settings):
        logger.warning("Neither middleware of scrapy-polite is on, so the retry will not wait")
    return retry


class BackoffRetryMiddleware:
    """Replaces Scrapy's RetryMiddleware, in its place at 550."""

    def __init__(self, crawler: Crawler) -> None:
        if not crawler.settings.getbool("RETRY_ENABLED"):
            raise NotConfigured
        self._runtime = Runtime.of(crawler)
        self._runtime.retry = self

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> BackoffRetryMiddleware | stock.RetryMiddleware:
        if mode.is_in_charge(crawler.settings):
            return cls(crawler)
        # The project has set Scrapy's own to None for our sake, so it gets that one back here.
        if set_up.SetUp(crawler.settings).other_retries:
            raise NotConfigured
        return build_from_crawler(stock.RetryMiddleware, crawler)

    async def process_request(self, request: Request) -> None:
        self._runtime.attach().require_hooks(request)

    async def process_response(self, request: Request, response: Response) -> Request | Response:
        crawl, status = self._runtime.attach(), response.status
        is_listed = crawl.reader.is_listed(request, status)
        retry = await self._retry_for(request, response, is_asked_for=is_listed)
        return retry or self._source_again(crawl, crawl.trips.of(request), status) or response

    async def instead_of_redirect(self, request: Request, response: Response) -> Request | None:
        """A retry, if the redirect is a refusal. Scrapy would follow it, whatever is listed."""
        if retry := await self._retry_for(request, response, is_asked_for=False):
            meta.restore_filter(retry, request.dont_filter)
        return retry

    async def _retry_for(
        self, request: Request, response: Response, *, is_asked_for: bool
    ) -> Request | None:
        crawl = self._runtime.attach()
        trip = crawl.trips.of(request)
        reading = crawl.reader.of_response(trip, response)
        kind, status = reading.kind, reading.status
        if (kind is Kind.FINE and reading.mark <= 0) or request.meta.get("dont_retry"):
            return None
        reason = response_status_message(status) if status >= 300 else kind.name.lower()
        settlement = await crawl.gate.lanes.settlement(trip.permit) if trip.permit else None
        # Unless the site says that it has not acted on a POST, only the project may ask again.
        is_judged_busy = trip.has_verdict and kind is Kind.OVERLOADED
        is_untouched = status == 429 or reading.hints.is_put_off
        may_repeat = is_untouched or is_judged_busy or self._runtime.is_idempotent(request)
        if settlement and settlement.try_another_exit is not None:
            goes_again = settlement.try_another_exit and (
                may_repeat or is_asked_for or trip.has_verdict
            )
            return self._next_try(request, reason) if goes_again else None
        is_asked_for |= is_judged_busy
        if not (
            is_asked_for or (may_repeat and self._is_refusal(crawl, trip, reading, settlement))
        ):
            return None
        if is_cached(response):
            return self._next_try(request, reason)
        wait = heeding(reading, was_refused=meta.tries(request) > 0).hints.wait
        return self._delayed_try(crawl, trip, reason, settlement, wait, may_repeat=may_repeat)

    def _source_again(self, crawl: Crawl, trip: Trip, status: int = 0) -> Request | None:
        """The request that the redirects began with, in the two cases that `redirects` names."""
        source, request = trip.redirected_from, trip.request
        if not (source and self._runtime.most_retries(request)):
            return None
        state = trip.ticket and crawl.gate.store.peek(trip.ticket.key)
        is_closed = state and state.breaker.phase in ("closed", "recovering")
        is_refused = status >= 400 and not crawl.reader.is_accepted(trip, status)
        may_have_expired = source.get("was_held") and source.get("is_first_try")
        if (is_refused and is_closed and may_have_expired) or crawl.redirects.ends_in_block(trip):
            # The dupefilter has seen the target, and must let a redirect to it through again.
            again = redirects.source_again(request, source).replace(dont_filter=True)
            return meta.copy_to_requeue(again)
        return None

    async def process_exception(self, request: Request, exception: Exception) -> Request | None:
        crawl = self._runtime.attach()
        trip = crawl.trips.of(request)
        if not self._runtime.throttle and (requeued := await crawl.unsent.failed(trip, exception)):
            return requeued
        if again := self._source_again(crawl, trip):  # a block's notice may be out of our reach
            return again
        if request.meta.get("dont_retry") or not crawl.reader.is_retryable(exception):
            return None
        reading = crawl.reader.of_result(trip, exception)
        settlement = await crawl.gate.lanes.settlement(trip.permit) if trip.permit else None
        may_repeat = self._runtime.is_idempotent(request) or reading.kind is Kind.UNREACHABLE
        return self._delayed_try(
            crawl, trip, exception, settlement, reading.hints.wait, may_repeat=may_repeat
        )

    def _is_refusal(
        self, crawl: Crawl, trip: Trip, reading: Reading, settlement: Settlement | None
    ) -> bool:
        """Whether the answer calls for a retry although RETRY_HTTP_CODES leaves its status out."""
        kind, status, hints, *_ = reading
        if settlement and settlement.finding == "challenge":
            return False
        if kind is not Kind.OVERLOADED:  # it may have met a block or an outage
            return bool(settlement and settlement.keeps_try)
        if status == 429:
            return not crawl.reader.is_accepted(trip, status)
        return hints.is_challenge or status not in self._runtime.config.overload_codes

    def _delayed_try(
        self,
        crawl: Crawl,
        trip: Trip,
        reason: Reason,
        settlement: Settlement | None,
        stated_wait: float | None,
        *,
        may_repeat: bool,
    ) -> Request | None:
        runtime, request = self._runtime, trip.request
        if runtime.is_by_hand:
            held_for = crawl.gate.prospects.held_for(trip.ticket.key) if trip.ticket else 0.0
            if max(stated_wait or 0, held_for) > HOLD_TIME:
                return None
        keeps_try = may_repeat and settlement and settlement.keeps_try and not runtime.is_by_hand
        if keeps_try and trip.redirected_from:
            trip.redirected_from["was_held"] = True
        if keeps_try and 0 < runtime.most_retries(request) <= meta.tries(request):
            uplink_wait = (trip.permit and trip.permit.uplink_wait) or 0
            at_least = min(uplink_wait, runtime.config.backoff.max)
            return back_off(runtime, meta.copy_to_requeue(request), at_least)
        # A throttle holds the whole key for as long as the site asked, unless an operator ends it.
        wait = 0.0 if settlement else stated_wait or 0.0
        if crawl.reader.rule_of(trip).is_too_long(wait):
            return self._next_try(request, f"{reason}, with a wait past max_hold", 0)
        retry = self._next_try(request, reason)
        return retry and back_off(runtime, retry, wait)

    def _next_try(
        self, request: Request, reason: Reason, max_retry_times: int | None = None
    ) -> Request | None:
        spider = self._runtime.crawler.spider
        assert spider
        if retry := _count_try(spider, request, reason, max_retry_times=max_retry_times):
            meta.delay_until(retry, 0)  # so that it is not taken for a retry of the project's
        return retry


_META_OPTIONS = ["priority_adjust"] + ["give_up_log_level"] * HAS_GIVE_UP_LOG_LEVEL


def _count_try(spider: Spider, request: Request, reason: Reason, **options: Any) -> Request | None:
    """Scrapy does the counting, so its limits, log lines and retry/* stats stay as they are."""
    for name in _META_OPTIONS:
        if options.get(name) is None and name in request.meta:
            options[name] = request.meta[name]
    return stock.get_retry_request(request, spider=spider, reason=reason, **options)
