"""Follows each GET through its temporary redirects, to tell a block from an ordinary redirect.

A redirect is a success, and its target is retried as in Scrapy. The URL that the chain began with,
its *source*, is asked for again in only two cases:

- The redirect was part of a block, so it ended at a notice or in the dupefilter.
- Its target was refused while the breaker was open, and is still refused after the breaker has
  closed. A signed link may have expired during the holds, so its source gets one more request.
"""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from zlib import crc32

from scrapy import Request, signals
from scrapy.http import Response, TextResponse

from scrapy_polite._scrapy.components import PROXY_META
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.policy.streak import BLOCK_LENGTH

_TEMPORARY = (302, 303, 307)
# What Scrapy changes in meta from one redirect to the next.
_TRAIL = ("redirect_times", "redirect_ttl", "redirect_urls", "redirect_reasons", *PROXY_META)
MAX_PLACES = 1000
_LEADS_ON = 0  # in place of an end, for a place whose chains end at many URLs


def is_redirect(request: Request, onward: Request) -> bool:
    return bool(onward.meta.get("redirect_times", 0) > request.meta.get("redirect_times", 0))


class Redirects(Part):
    """The reader asks it for marks, and the retry middleware for the sources to ask again."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._ends = Recent[int, int](MAX_PLACES)  # where the chains through each place end
        # By place, the redirects of a streak that the dupefilter has dropped.
        self._dropped = Recent[int, list[Request]](MAX_PLACES)
        core.context.crawler.signals.connect(self._request_dropped, signals.request_dropped)

    def mark_of(self, trip: Trip, response: Response) -> int:
        """Only a redirect that may mean "not now" can be part of a block. A 303 means "done"."""
        request, location = trip.request, response.headers.get(b"Location")
        is_first_hop = not trip.redirected_from and request.method in ("GET", "HEAD")
        if not (location and is_first_hop and response.status in (302, 307)):
            return 0
        place = _place(location.decode("latin-1"), request.url)
        return 0 if self._ends.get(place) == _LEADS_ON else place

    def came_from(self, trip: Trip) -> int:
        """The mark of the redirect that led to this request, unless that one is harmless."""
        place = trip.redirected_from["place"] if trip.redirected_from else 0
        return 0 if self._ends.get(place) == _LEADS_ON else place

    def note_end(self, trip: Trip, response: Response) -> None:
        """A chain is no block if it ends in a file, or comes back as from a cookie check."""
        if (source := trip.redirected_from) and (place := source["place"]):
            url = trip.request.url
            end = _place(url, source["url"])
            is_back = urlsplit(url).path == urlsplit(source["url"]).path
            is_file = response.body and not isinstance(response, TextResponse)
            is_one_end = not (is_back or is_file) and self._ends.get(place, end) == end
            self._ends.put(place, end if is_one_end else _LEADS_ON)

    async def follow(self, trip: Trip, onward: Request) -> Request:
        """Note the chain's first GET that was redirected only for now. Return what is to go on."""
        request, source, permit = trip.request, trip.redirected_from, trip.permit
        is_temporary = onward.meta.get("redirect_reasons", [0])[-1] in _TEMPORARY
        if source is None and is_temporary and request.method in ("GET", "HEAD"):
            place = trip.reading.mark if trip.reading else 0
            source = {
                "url": request.url,
                "page": meta.page_id(request),
                "place": place,
                "headers": dict(request.headers),
                "cookies": request.cookies,
                "trail": {name: request.meta[name] for name in _TRAIL if name in request.meta},
                "is_first_try": trip.failures == meta.Failures(),
            }
            if place and permit:
                source["key"] = permit.ticket.key
                source["failed_at"] = min(trip.failures.first_at, permit.go.departed)
                source["is_blocked"] = (await self._gate.lanes.settlement(permit)).keeps_try
                for dropped in self._dropped.pop(place, ()) if source["is_blocked"] else ():
                    self._schedule_source_of(dropped)
                # Another host is often outside allowed_domains, and nothing would tell us of that.
                is_away = urlsplit(onward.url).hostname != urlsplit(request.url).hostname
                if source["is_blocked"] and is_away and self._may_ask_again(request):
                    return meta.copy_to_requeue(source_again(onward, source))
        if source:
            meta.note_redirect_source(onward, source)
        return onward

    def ends_in_block(self, trip: Trip) -> bool:
        source = trip.redirected_from
        return bool(source and source.get("is_blocked") and self.came_from(trip))

    def _request_dropped(self, request: Request) -> None:
        source = meta.redirect_source(request)
        if not (source and "key" in source and self._may_ask_again(request)):
            return
        state, place = self._gate.store.peek(source["key"]), source["place"]
        if source["is_blocked"]:
            self._schedule_source_of(request)
        elif source["is_first_try"] and state and state.breaker.streak.mark == place:
            # Those of an earlier streak were no part of this one.
            since, earlier = state.breaker.streak.since, self._dropped.get(place, [])
            dropped = [each for each in earlier if _source_of(each)["failed_at"] >= since]
            self._dropped.put(place, [*dropped, request][-BLOCK_LENGTH:])
            for each in self._dropped.pop(place) if state.breaker.is_blocked else ():
                self._schedule_source_of(each)

    def _schedule_source_of(self, dropped: Request) -> None:
        self._engine.schedule(meta.copy_to_requeue(source_again(dropped, _source_of(dropped))))

    def _may_ask_again(self, request: Request) -> bool:
        return bool(self._context.retry and self._context.most_retries(request))


def source_again(request: Request, source: dict[str, Any]) -> Request:
    """A request like the one that the redirects began with, which costs no try."""
    kept = {name: value for name, value in request.meta.items() if name not in _TRAIL}
    again = request.replace(
        url=source["url"],
        headers=source["headers"],
        cookies=source["cookies"],
        meta=kept | source["trail"],
    )
    meta.take_notes(again)
    meta.note_failures(again, meta.Failures(source.get("failed_at", 0.0)))
    return again


def _source_of(request: Request) -> dict[str, Any]:
    return meta.redirect_source(request) or {}


def _place(location: str, asked: str) -> int:
    """A negative number for the URL, less any query value that repeats the path that was asked."""
    path = unquote(urlsplit(asked).path) or "/"
    try:
        url = urlsplit(urljoin(asked, location))
    except ValueError:
        return 0  # Scrapy reports it when it follows the redirect
    query = [part for part in url.query.split("&") if not _repeats(part.partition("=")[2], path)]
    return -1 - crc32(ascii((*url[:3], query)).encode())


def _repeats(value: str, path: str) -> bool:
    """The value may be a whole URL, or have a query of its own."""
    return unquote(unquote(value).partition("?")[0]).endswith(path)
