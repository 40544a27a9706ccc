"""What both schedulers share: the queue that a request joins, and when a key's queue may move.

A frontier holds no rule of its own. It hands out one request of a key, waits until that one has
passed the gate, and then asks the gate when the key is next free. The gate still checks every
departure, so a frontier that is wrong costs time and never makes a request early.
"""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import TypeVar

from scrapy import Request, Spider, signals
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite import cache, meta
from scrapy_polite.crawl import GAVE_UP, Crawl
from scrapy_polite.gate import Gate, Prospect
from scrapy_polite.policy.probes import probe_position
from scrapy_polite.reporting.text import printable
from scrapy_polite.runtime import Runtime

logger = logging.getLogger("scrapy_polite")

F = TypeVar("F", bound="Frontier")

# The queue of the requests that wait for no key.
UNTHROTTLED = ""
MOST_WAITS = 50_000


class Frontier(BaseScheduler):
    spider: Spider

    def __init__(self, crawler: Crawler) -> None:
        self.crawler = crawler
        self._runtime = Runtime.of(crawler)
        self._runtime.frontier = self
        self._clock = self._runtime.clock
        self._out: dict[Request, str] = {}
        self._out_by_key: dict[str, list[Request]] = {}
        self._waits: dict[str, tuple[str, float]] = {}  # each key's cause, and since when
        self._logs_unserializable = crawler.settings.getbool("SCHEDULER_DEBUG")
        crawler.signals.connect(self._spider_idle, signals.spider_idle)

    @classmethod
    def from_crawler(cls: type[F], crawler: Crawler) -> F:
        return cls(crawler)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def unsaved_count(self) -> int:
        """How many requests would be lost if the crawl closed now."""

    @abstractmethod
    def queue_lengths(self) -> Iterable[tuple[str, int]]:
        """Each key with requests in its queue, and their number, as far as this worker knows."""

    @abstractmethod
    def _key_changed(self, key: str) -> None:
        """The key may now be free at another time."""

    @abstractmethod
    def _done(self, request: Request) -> None:
        """All that the request's callback returned has been queued."""

    @cached_property
    def _crawl(self) -> Crawl:
        """Not in open(): the engine is not whole until after that."""
        crawl = self._runtime.crawl
        crawl.frontier_keeps = self._keeps
        crawl.on_passed = self._passed
        crawl.engine.when_done(self._done)
        if crawl.trips:
            crawl.trips.gate.on_change.append(self._key_changed)
        return crawl

    @cached_property
    def _gate(self) -> Gate | None:
        return self._crawl.trips.gate if self._crawl.trips else None

    def _key_of(self, request: Request) -> str:
        crawl, gate = self._crawl, self._gate
        route = self._runtime.route(request) if gate else None
        if route is None or (crawl.cache and cache.will_answer(crawl.cache, self.spider, request)):
            return UNTHROTTLED
        host = urlparse_cached(request).hostname or ""
        if route.key != host and self.crawler.settings.getbool("ROBOTSTXT_OBEY"):
            # Its robots.txt draws on the host's key, and it cannot go before that has.
            host_key = self._runtime.config.keys.key_of(host)
            if self._prospect(host_key).is_given_up:
                return host_key
        return route.key

    def _prospect(self, key: str) -> Prospect:
        """When to hand out the key's next request. Given up means that its requests stay here."""
        if key == UNTHROTTLED or self._gate is None:
            return Prospect()
        prospect = self._gate.prospect(key)
        if prospect.is_given_up:
            return prospect if self._crawl.is_queue_saved else Prospect()
        # With max_wait, time in the frontier would not count against the deadline.
        return Prospect() if self._runtime.config.keys.terms(key).rule.max_wait else prospect

    def _probe_position(self, key: str) -> float | None:
        return probe_position(self._gate.store.peek(key)) if self._gate else None

    def _take_delay(self, request: Request, key: str) -> float:
        try:
            delay = meta.take_delay(request, self._clock.seconds())
        except ValueError:
            return 0.0  # it stays in meta, so that the middleware tells the errback
        if delay <= 0 or (key == UNTHROTTLED and self._runtime.route(request) and self._gate):
            return 0.0  # a cache hit never waits
        self._runtime.journal.waited(key, "backoff", delay)
        return delay

    def _note_wait(self, key: str, cause: str) -> None:
        if len(self._waits) > MOST_WAITS:
            self._waits.clear()  # in a fleet, a peer may have taken them all
        self._waits[key] = cause, self._waits.get(key, (cause, self._clock.seconds()))[1]

    def _mark_out(self, request: Request, key: str) -> None:
        if wait := self._waits.pop(key, None):
            self._runtime.journal.waited(key, wait[0], self._clock.seconds() - wait[1])
        if key != UNTHROTTLED:
            self._out[request] = key
            self._out_by_key.setdefault(key, []).append(request)

    def _passed(self, request: Request) -> None:
        if (key := self._out.pop(request, None)) is not None:
            self._out_by_key[key].remove(request)
            if not self._out_by_key[key]:
                del self._out_by_key[key]
            self._key_changed(key)

    def _keeps(self, request: Request) -> bool:
        return self._prospect(self._key_of(request)).is_given_up

    def _count(self, event: str, place: str) -> None:
        assert self.crawler.stats
        self.crawler.stats.inc_value(f"scheduler/{event}/{place}")
        self.crawler.stats.inc_value(f"scheduler/{event}")

    def _note_unserializable(self, request: Request, error: Exception) -> None:
        assert self.crawler.stats
        self.crawler.stats.inc_value("scheduler/unserializable")
        if self._logs_unserializable:
            self._logs_unserializable = False
            logger.warning(
                "Unable to serialize %s, so it stays in memory: %s. Any more are only counted.",
                printable(request),
                printable(error),
            )

    def _spider_idle(self) -> None:
        if len(self) and not self.has_pending_requests():
            raise CloseSpider(GAVE_UP)
