"""Remembers a good page of each key, to fetch again when a dead page may be a dead site."""

from __future__ import annotations

import re

from scrapy import Request
from scrapy.http import Response

from scrapy_polite._util.recent import Recent

MAX_KEYS = 2000
# A canary is fetched for nothing but its status, so it must not be a large download.
MAX_BYTES = 1_000_000
_CACHE_HEADERS = (b"Cf-Cache-Status", b"X-Cache", b"X-Cache-Status", b"Cache-Status")
_ANY_OF_THEM = frozenset({b"Age", *_CACHE_HEADERS})
_HIT = re.compile(rb"hit|stale|updating", re.IGNORECASE)


def is_from_cdn(response: Response) -> bool:
    """Whether a cache in front of the site answered, which it may do while the site is down."""
    headers = response.headers
    if _ANY_OF_THEM.isdisjoint(headers):
        return False
    if (headers.get(b"Age") or b"0").strip() != b"0":
        return True
    return any(_HIT.search(line) for name in _CACHE_HEADERS for line in dict.get(headers, name, ()))


class Canaries:
    """They stay in this worker's memory, since a URL can hold a secret."""

    def __init__(self) -> None:
        self._pages = Recent[str, Request](MAX_KEYS)

    def __contains__(self, key: str) -> bool:
        return key in self._pages

    def offer(self, key: str, request: Request, response: Response) -> None:
        """*response* is not from a CDN. It makes a canary if it was a 200 to a plain GET."""
        is_plain = request.method == "GET" and not request.body and response.status == 200
        if is_plain and len(response.body) <= MAX_BYTES:
            self._pages.put(key, request)

    def discard(self, key: str) -> None:
        self._pages.pop(key, None)

    def copy(self, key: str) -> Request:
        """A request for the key's canary that no callback and no retry count comes with."""
        copy = self._pages[key].replace(callback=None, errback=None, cb_kwargs=None)
        copy.meta.pop("retry_times", None)
        return copy
