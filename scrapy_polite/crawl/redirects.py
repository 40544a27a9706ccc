"""Lets a request that is refused at the end of a temporary redirect start again from its source.

The link that it was given may be signed and about to expire, or may lead to a maintenance notice.
"""

from __future__ import annotations

from typing import Any

from scrapy import Request

from scrapy_polite._scrapy.components import PROXY_META
from scrapy_polite.config import meta
from scrapy_polite.crawl.trips import Trip

_TEMPORARY = (302, 303, 307)
# What Scrapy changes in meta from one redirect to the next.
_TRAIL = ("redirect_times", "redirect_ttl", "redirect_urls", "redirect_reasons", *PROXY_META)


def is_redirect(request: Request, onward: Request) -> bool:
    return bool(onward.meta.get("redirect_times", 0) > request.meta.get("redirect_times", 0))


def pass_on_source(trip: Trip, onward: Request) -> None:
    """Note the chain's first request that was redirected only for now, and is safe to repeat."""
    request, source = trip.request, trip.redirected_from
    is_temporary = onward.meta.get("redirect_reasons", [0])[-1] in _TEMPORARY
    if source is None and is_temporary and request.method in ("GET", "HEAD"):
        source = {
            "url": request.url,
            "page": meta.page_id(request),
            "place": trip.reading.place if trip.reading else 0,
            "headers": dict(request.headers),
            "cookies": request.cookies,
            "trail": {name: request.meta[name] for name in _TRAIL if name in request.meta},
        }
    if source:
        meta.note_redirect_source(onward, source)


def from_source(retry: Request, source: dict[str, Any]) -> Request:
    """The same retry, but of the request that the redirects began with."""
    kept = {name: value for name, value in retry.meta.items() if name not in _TRAIL}
    return retry.replace(
        url=source["url"],
        headers=source["headers"],
        cookies=source["cookies"],
        meta=kept | source["trail"],
    )
