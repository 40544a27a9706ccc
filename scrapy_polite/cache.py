"""Keeps Scrapy's HTTP cache from replaying a failure to its own retry."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from scrapy import Request, Spider
from scrapy.http import Response

from scrapy_polite import meta


def is_cached(response: Response) -> bool:
    return "cached" in response.flags


def hide_from_retries(cache: Any) -> None:
    """A retry then misses, so it reaches the site and its answer replaces the failure."""
    if cache.ignore_missing:
        return  # the user wants nothing to reach the site
    retrieve = cache.storage.retrieve_response

    def retrieve_unless_retry(spider: Spider, request: Request) -> Any:
        return None if meta.tries(request) else retrieve(spider, request)

    cache.storage.retrieve_response = retrieve_unless_retry


def will_answer(cache: Any, spider: Spider, request: Request) -> bool:
    """Whether the request will stop at the cache. A wrong guess costs only a wait at the gate."""
    with suppress(Exception):
        if not request.meta.get("dont_cache") and cache.policy.should_cache_request(request):
            response = cache.storage.retrieve_response(spider, request.copy())
            if response is None:
                return bool(cache.ignore_missing)
            return bool(cache.policy.is_cached_response_fresh(response, request))
    return False
