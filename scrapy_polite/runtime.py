"""What the middlewares and the scheduler of one crawler share."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite import meta
from scrapy_polite._scrapy import UnsupportedScrapy
from scrapy_polite.clock import Clock, LoopClock
from scrapy_polite.config import Config
from scrapy_polite.config.keys import Route
from scrapy_polite.crawl import Crawl
from scrapy_polite.exits import ExitSender
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.reporting.reporter import Reporter
from scrapy_polite.stores.base import Store

if TYPE_CHECKING:
    from scrapy_polite.frontier.base import Frontier

logger = logging.getLogger("scrapy_polite")

QUEUE_FILE = "polite-queue.sqlite"
_ATTRIBUTE = "_scrapy_polite"
_UNTHROTTLED_SCHEMES = ("file", "data")


class Runtime:
    """Exists from when the first of our components is built, which is before the engine is."""

    def __init__(self, crawler: Crawler, clock: Clock | None = None) -> None:
        self.crawler = crawler
        self.config = Config.from_settings(crawler.settings)
        self.clock = clock or LoopClock()
        self.journal = Journal(crawler, self.clock)
        self.retry: Any = None
        self.throttle: Any = None
        self.frontier: Frontier | None = None
        self.store: Store | None = None
        self.exit_sender = ExitSender(crawler.settings, self.config.keys)
        self._crawl: Crawl | None = None
        self._is_stopping = False
        self.reporter = Reporter(self)
        setattr(crawler, _ATTRIBUTE, self)
        crawler.signals.connect(self._spider_opened, signals.spider_opened)

    @classmethod
    def of(cls, crawler: Crawler) -> Runtime:
        return getattr(crawler, _ATTRIBUTE, None) or cls(crawler)

    @property
    def crawl(self) -> Crawl:
        """Attaches on first use, since a pipeline can download before the spider has opened."""
        if self._crawl is None:
            self._crawl = Crawl(self)
        return self._crawl

    def route(self, request: Request) -> Route | None:
        """The key that the request draws on, or None if it is not throttled."""
        url, request_meta = urlparse_cached(request), request.meta
        if url.scheme in _UNTHROTTLED_SCHEMES or request_meta.get(meta.BYPASS):
            return None
        named = request_meta.get(meta.KEY) or getattr(self.crawler.spider, meta.KEY, None)
        slot = request_meta.get("download_slot")
        return self.config.keys.route(
            url.hostname or "",
            _text(named) if named else None,
            None if slot is None else _text(slot),
        )

    def key_changed(self, key: str) -> None:
        if self._crawl and self._crawl.trips:
            self._crawl.trips.gate.changed(key)

    def stop(self, reason: str, explanation: str) -> None:
        """Close the crawl, with a reason of our own."""
        engine = self.crawler.engine
        is_closing = self._is_stopping or (self._crawl and self._crawl.closing.has_begun)
        if engine and engine.spider and not is_closing:
            self._is_stopping = True
            logger.error("%s. Closing the crawl.", explanation)
            deferred_from_coro(engine.close_spider_async(reason=reason))

    def _spider_opened(self) -> None:
        jobdir = self.crawler.settings["JOBDIR"]
        if jobdir and self.frontier is None and Path(jobdir, QUEUE_FILE).exists():
            explanation = f"{jobdir} holds requests that only scrapy_polite.Scheduler can resume"
            self.clock.callLater(0, self.stop, "polite_wrong_scheduler", explanation)
        try:
            self.crawl.announce()
            self.reporter.start()
        except UnsupportedScrapy as error:
            # Only from 2.19 may this handler raise CloseSpider.
            self.clock.callLater(0, self.stop, "polite_unsupported_scrapy", str(error).rstrip("."))


def _text(name: object) -> str:
    """SQLite and Redis cannot store a lone surrogate."""
    return str(name).encode(errors="backslashreplace").decode()
