"""What all the parts of one crawl can see: settings, clock, journal, and a way to stop."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy.components import is_fetch_or_shell
from scrapy_polite._scrapy.engine import UnsupportedScrapy
from scrapy_polite._util.clock import LoopClock
from scrapy_polite._util.guard import Guard
from scrapy_polite.config import Config, meta
from scrapy_polite.config.keys import Keys, Route
from scrapy_polite.config.set_up import has_redis_scheduler
from scrapy_polite.exits import ExitSender
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.stores.base import Store

logger = logging.getLogger("scrapy_polite")

GAVE_UP = "polite_gave_up"
STORE_LOST = "polite_store_unreachable"
QUEUE_LOST = "polite_queue_lost"
QUEUE_FULL = "polite_queue_full"
INTERNAL_ERROR = "polite_internal_error"
UNSUPPORTED = "polite_unsupported_scrapy"
_UNTHROTTLED_SCHEMES = ("file", "data")


def route_of(keys: Keys, request: Request, spider_key: object) -> Route | None:
    if urlparse_cached(request).scheme in _UNTHROTTLED_SCHEMES or request.meta.get(meta.BYPASS):
        return None
    return request.meta.get(meta.CANARY) or keys.route(request, spider_key)


class Queue(Protocol):
    """What a crawl asks of our schedulers. `frontier.Frontier` explains each method."""

    sampled_keys: Sequence[str]

    def __len__(self) -> int: ...
    def is_backlogged(self) -> bool: ...
    def keeps(self, request: Request) -> bool: ...
    def unsaved_count(self) -> int: ...
    def queue_lengths(self) -> Iterable[tuple[str, int]]: ...
    def queue_length(self, key: str) -> int: ...
    def unsaved(self) -> list[Request]: ...
    def done(self, request: Request) -> None: ...


class Context:
    """Exists before the engine does. Each of our components signs in here as Scrapy builds it."""

    def __init__(self, crawler: Crawler) -> None:
        settings = crawler.settings
        self.crawler = crawler
        self.config = Config.from_settings(settings)
        self.guard = Guard(self._stop_for_bug)
        self.clock = LoopClock(self.guard)
        self.journal = Journal(crawler, self.clock, self.config.keys)
        self.exit_sender = ExitSender(settings, self.config.keys)
        self.is_queue_shared = has_redis_scheduler(settings)
        # The setting that keeps the queue for another run.
        self.saving_setting = "SCHEDULER_PERSIST" if self.is_queue_shared else "JOBDIR"
        self.is_queue_saved = (
            settings.getbool("SCHEDULER_PERSIST")
            if self.is_queue_shared
            else bool(settings["JOBDIR"])
        )
        self.serialize: Callable[[Any], Any] = pickle.dumps  # unless a fleet's queue has its own
        self.is_closing = False
        self.retry: Any = None
        self.throttle: Any = None
        self.store: Store | None = None  # the throttle opens it
        self.frontier: Queue | None = None
        self._is_stopping = False

    @property
    def pops_blindly(self) -> bool:
        """scrapy-redis's own scheduler hands out a shared queue whether or not a key is free."""
        return self.is_queue_shared and self.frontier is None

    @cached_property
    def is_by_hand(self) -> bool:
        """Whether a person waits for one page, and would rather see a refusal than a long wait."""
        return is_fetch_or_shell(self.crawler)

    def route(self, request: Request) -> Route | None:
        """The key that the request draws on, or None if the request is never throttled."""
        return route_of(self.config.keys, request, getattr(self.crawler.spider, meta.KEY, None))

    def is_idempotent(self, request: Request) -> bool:
        return meta.is_idempotent(request, self.crawler.spider)

    def most_retries(self, request: Request) -> int:
        settings = self.crawler.settings
        if request.meta.get("dont_retry") or not settings.getbool("RETRY_ENABLED"):
            return 0
        own = request.meta.get("max_retry_times")
        return settings.getint("RETRY_TIMES") if own is None else int(own)

    def key_of(self, request: Request) -> str:
        route = self.route(request)
        return route.key if route else urlparse_cached(request).hostname or ""

    def stop(self, reason: str, explanation: str) -> None:
        """Close the crawl, with a reason of our own."""
        engine = self.crawler.engine
        if engine and engine.spider and not (self._is_stopping or self.is_closing):
            self._is_stopping = True
            logger.error("%s. Closing the crawl.", explanation)
            deferred_from_coro(engine.close_spider_async(reason=reason))

    def stop_as_unsupported(self, missing: str) -> UnsupportedScrapy:
        """Return the error for the request that has shown what is missing."""
        error = UnsupportedScrapy(missing)
        self.stop(UNSUPPORTED, str(error).rstrip("."))
        return error

    def _stop_for_bug(self, error: Exception) -> None:
        logger.error("An error in scrapy-polite itself", exc_info=error)
        # Not at once, since the engine may be in the middle of the call that failed.
        explanation = "scrapy-polite can no longer vouch for its limits or its queue"
        if not self.is_closing:
            self.clock.callLater(0, self.stop, INTERNAL_ERROR, explanation)
