"""A fleet's dupefilter: which one it is, who asks it, and what follows from a duplicate."""

from __future__ import annotations

import logging
from typing import Any

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler
from scrapy.dupefilters import RFPDupeFilter as LocalDupeFilter
from scrapy.utils.defer import ensure_awaitable
from scrapy.utils.misc import build_from_crawler, load_object
from scrapy.utils.request import RequestFingerprinter
from scrapy_redis.dupefilter import RFPDupeFilter
from twisted.internet.defer import Deferred

from scrapy_polite._util.clock import Clock
from scrapy_polite.frontier.messages import OF_SCRAPY_REDIS, OF_THE_PROJECT, Push, Reply

logger = logging.getLogger("scrapy_polite")

# An idle worker believes for this long that a request which was a duplicate still is one.
REMEMBER_FOR = 5.0


class Duplicates:
    """Prepares each request's check for a duplicate, and acts on the result.

    The Redis scheduler calls this on the loop, so nothing here asks Redis about a request.
    """

    def __init__(self, crawler: Crawler, spider: Spider, clock: Clock) -> None:
        self._crawler = crawler
        self._spider = spider
        self._clock = clock
        self.dupefilter = _build(crawler, spider)
        # The script can stand in only for scrapy-redis's request_seen. Marking a request as seen
        # and queueing it are then one step.
        self.is_in_script = type(self.dupefilter).request_seen is RFPDupeFilter.request_seen
        self._fingerprinter: Any = crawler.request_fingerprinter
        is_default = load_object(crawler.settings["DUPEFILTER_CLASS"]) is LocalDupeFilter
        has_own = is_default and type(self._fingerprinter) is not RequestFingerprinter
        # The kind of fingerprint that a new queue gets. An old queue keeps its kind.
        self.preferred = self._in_use = OF_THE_PROJECT if has_own else OF_SCRAPY_REDIS
        self._found_while_idle: set[bytes] = set()
        self._forget_at = 0.0

    def open(self) -> Deferred[None] | None:
        return None if _is_for_scrapy_redis(self.dupefilter) else self.dupefilter.open()

    async def close(self, reason: str) -> None:
        if not _is_for_scrapy_redis(self.dupefilter):
            await ensure_awaitable(self.dupefilter.close(reason))

    def is_known(self, request: Request) -> bool:
        """Whether Redis called the request a duplicate just now, while the queue was empty.

        Without this, a spider that schedules a duplicate whenever it is idle would never close.
        """
        if not self._found_while_idle or request.dont_filter:
            return False
        if self._clock.seconds() > self._forget_at:
            self._found_while_idle.clear()
        return self._fingerprint(request) in self._found_while_idle

    def ask_about(self, request: Request, push: Push) -> None:
        """Have the request checked as it is pushed, by the script or else by the link's thread."""
        if request.dont_filter:
            return
        if self.is_in_script:
            push.fingerprints[OF_SCRAPY_REDIS] = self.dupefilter.request_fingerprint(request)
            if OF_THE_PROJECT in (self.preferred, self._in_use):
                push.fingerprints[OF_THE_PROJECT] = self._fingerprinter.fingerprint(request)
        else:
            push.needs_check = True

    def note(self, reply: Reply) -> None:
        if self.preferred == self._in_use != reply.fingerprints:
            message = (
                "This queue began with the %s fingerprints, and keeps them. Your settings ask for "
                "others, which apply once it is finished or flushed."
            )
            logger.warning(message, reply.fingerprints)
        self._in_use = reply.fingerprints
        if reply.pending:
            self._found_while_idle.clear()
        elif duplicates := [p.request for p in reply.pushes if p.is_duplicate and p.request]:
            self._found_while_idle.update(map(self._fingerprint, duplicates))
            self._forget_at = self._clock.seconds() + REMEMBER_FOR

    def report(self, request: Request) -> None:
        try:
            self.dupefilter.log(request, self._spider)
        except Exception:  # or the requests leased in the same reply would be stranded
            logger.exception("The dupefilter failed to log a duplicate")
        self._crawler.signals.send_catch_log(
            signals.request_dropped, request=request, spider=self._spider
        )

    def _fingerprint(self, request: Request) -> Any:
        if self._in_use == OF_SCRAPY_REDIS and hasattr(self.dupefilter, "request_fingerprint"):
            return self.dupefilter.request_fingerprint(request)
        return self._fingerprinter.fingerprint(request)


def _build(crawler: Crawler, spider: Spider) -> Any:
    kind = load_object(crawler.settings["DUPEFILTER_CLASS"])
    if kind is LocalDupeFilter:  # Scrapy's default, which each worker would keep to itself
        kind = RFPDupeFilter
    if _is_for_scrapy_redis(kind):
        return kind.from_spider(spider)
    return build_from_crawler(kind, crawler)


def _is_for_scrapy_redis(dupefilter: object) -> bool:
    """Such a dupefilter is not opened or closed: close() would clear what the fleet has seen."""
    return hasattr(dupefilter, "from_spider")
