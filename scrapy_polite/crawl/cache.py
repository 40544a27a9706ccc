"""Lives beside Scrapy's HTTP cache: a hit never waits, and a retry is not fed its own failure."""

from __future__ import annotations

from contextlib import suppress

from scrapy import Request
from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.http import Response

from scrapy_polite._scrapy.components import CACHED_RESPONSE, hide_cache_entries, is_in_file_cache
from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.trips import Trip

# The headers that a cache policy adds to ask "has it changed?" (RFC 9110, 13.1).
_VALIDATORS = (b"If-None-Match", b"If-Modified-Since")
MAX_GUESSES = 50_000


def _name_of(request: Request) -> object:
    return meta.page_id(request), request.method, meta.tries(request)


def is_cached(response: Response) -> bool:
    return "cached" in response.flags


class Cache:
    """Our view of the cache middleware. Every method does nothing if the project has none."""

    def __init__(self, context: Context, engine: Engine) -> None:
        self._context = context
        self._cache = engine.middleware(HttpCacheMiddleware)
        self._guesses = Recent[object, bool](MAX_GUESSES)
        # With HTTPCACHE_IGNORE_MISSING, the user wants nothing to reach the site.
        if self._cache and not self._cache.ignore_missing:
            hide_cache_entries(self._cache, self._is_failure_of)

    def will_answer(self, request: Request) -> bool:
        """Whether the request will stop at the cache. A wrong guess costs only a wait."""
        if not self._cache or request.meta.get("dont_cache"):
            return False
        if (name := _name_of(request)) not in self._guesses:
            self._guesses.put(name, self._guess(request))
        return self._guesses[name]

    def forget_guess(self, request: Request) -> None:
        """The request is going to the cache, which may then hold something else for its URL."""
        if self._guesses:
            self._guesses.pop(_name_of(request), None)

    def _guess(self, request: Request) -> bool:
        cache, spider = self._cache, self._context.crawler.spider
        copy = request.copy()  # the storage and the policy both write to the request
        with suppress(Exception):
            if cache.policy.should_cache_request(copy):
                # A retry's entry may be its own failure, which only reading it can tell.
                is_there = None if meta.tries(copy) else is_in_file_cache(cache, spider, copy)
                if is_there is not None:
                    return is_there or bool(cache.ignore_missing)
                if (entry := cache.storage.retrieve_response(spider, copy)) is None:
                    return bool(cache.ignore_missing)
                return bool(cache.policy.is_cached_response_fresh(entry, copy))
        return False

    def undo_validators(self, trip: Trip, requeued: Request) -> None:
        """The entry may expire while the request is queued, and a 304 would then find no page."""
        if self._cache and trip.untouched:
            requeued.meta.pop(CACHED_RESPONSE, None)
            for name in _VALIDATORS:
                if name not in trip.untouched["headers"] and requeued.url == trip.request.url:
                    requeued.headers.pop(name, None)

    def _is_failure_of(self, request: Request, entry: Response) -> bool:
        """Whether the request is a retry, and *entry* is the answer that caused it."""
        if not meta.tries(request) or any(name in request.headers for name in _VALIDATORS):
            return False
        config = self._context.config
        if entry.status in config.retry_codes or entry.status in config.overload_codes:
            return True
        # A callback or a verdict found fault with the entry, unless the request is a redirect that
        # only inherited its tries. A stale entry can stay, since the site is asked about it anyway.
        is_redirected = "redirect_urls" in request.meta
        return not is_redirected and self._cache.policy.is_cached_response_fresh(
            entry, request.copy()
        )
