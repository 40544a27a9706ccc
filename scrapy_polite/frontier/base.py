"""What both schedulers share: the queue that a request joins, and how they count and close."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterable, Sequence, Sized
from math import inf

from scrapy import Request, Spider, signals
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider

from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.context import GAVE_UP
from scrapy_polite.crawl.crawl import Crawl
from scrapy_polite.crawl.lobby import LONG_WAIT
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.gate.line import UNTHROTTLED
from scrapy_polite.gate.prospects import Prospect
from scrapy_polite.reporting.text import printable

logger = logging.getLogger("scrapy_polite")

# In a fleet, a peer may take a key's last request, and this worker never sees that wait end.
MAX_WAITS = 50_000


class Frontier(BaseScheduler):
    """Scrapy calls the scheduler's methods, and `crawl/` calls the other public ones."""

    spider: Spider
    _crawl: Crawl
    sampled_keys: Sequence[str] = ()  # in a fleet, some of the keys that have requests

    def __init__(self, crawler: Crawler) -> None:
        self.crawler = crawler
        self._runtime = Runtime.of(crawler)
        self._runtime.frontier = self
        self._runtime.on_attach.append(self._follow)
        self._clock = self._runtime.clock
        self._waits = Recent[str, tuple[str, float]](MAX_WAITS)  # why and since when a key waits
        self._backlog = max(self._runtime.config.max_parked, 1)
        self._obeys_robots = crawler.settings.getbool("ROBOTSTXT_OBEY")
        self._logs_unserializable = crawler.settings.getbool("SCHEDULER_DEBUG")
        assert crawler.stats
        self._inc_stat = crawler.stats.inc_value  # Scrapy is slow to look up `crawler.stats`
        self._hand_out_safely = self._runtime.guard.wrap(self._hand_out)
        crawler.signals.connect(self._spider_idle, signals.spider_idle)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def unsaved_count(self) -> int:
        """How many requests would be lost if the crawl closed now."""

    @abstractmethod
    def key_changed(self, key: str) -> None:
        """The key may now be free at another time."""

    @abstractmethod
    def done(self, request: Request) -> None:
        """All that the request's callback returned has been queued."""

    @abstractmethod
    def _has_ready(self) -> bool:
        """Whether a request could be handed out now. If not, see to it that the engine is woken."""

    @abstractmethod
    def _hand_out(self) -> Request | None: ...

    # Scrapy's `est()` prints the lengths of its own scheduler's memory and disk queues.
    @property
    def mqs(self) -> Sized:
        return range(self.unsaved_count())

    @property
    def dqs(self) -> Sized:
        return range(len(self) - self.unsaved_count())

    def next_request(self) -> Request | None:
        self._runtime.attach()
        return self._hand_out_safely()

    def is_backlogged(self) -> bool:
        """Whether POLITE_MAX_PARKED requests wait here, and none of them can go now."""
        if len(self) < self._backlog:
            return False
        return not self._has_ready() and self.has_pending_requests()

    def queue_lengths(self) -> Iterable[tuple[str, int]]:
        """Each key with requests in its queue, and their number, if this worker can tell."""
        return ()

    def queue_length(self, key: str) -> int:
        """How many requests wait for the key, or for any key if this worker cannot tell."""
        return len(self)

    def unsaved(self) -> list[Request]:
        """The requests that `unsaved_count` counts, if this worker can list them."""
        return []

    def keeps(self, request: Request) -> bool:
        """Whether the request would stay in its queue, because its key is given up."""
        key = self._key_of(request)
        return key != UNTHROTTLED and self._crawl.gate.prospects.of(key).is_given_up

    def _follow(self, crawl: Crawl) -> None:
        self._crawl = crawl
        crawl.gate.on_change.append(self.key_changed)
        crawl.lobby.fresh.outgoing.on_change.append(self.key_changed)

    def _key_of(self, request: Request) -> str:
        """The key whose queue the request joins. The queue of UNTHROTTLED never waits."""
        route = self._runtime.route(request) if self._runtime.throttle else None
        if route is None or self._crawl.cache.will_answer(request):
            return UNTHROTTLED
        self._crawl.gate.visits.note(route.key, meta.port_of(request))
        prospects = self._crawl.gate.prospects
        if route.key != route.host and self._obeys_robots:
            # The request needs its host's robots.txt first, and that draws on the host's key.
            host_key = self._runtime.config.keys.key_of(route.host)
            if prospects.of(host_key).is_given_up:
                return host_key
        # A continuation waits in the lobby, ahead of fresh requests, unless that would be for long.
        if meta.continued_key(request) is not None and not meta.has_delay(request):
            free_in, _, is_given_up, _ = prospects.of(route.key)
            if not (is_given_up or LONG_WAIT < free_in < inf):
                return UNTHROTTLED
        return route.key

    def _waits_in_lobby(self, key: str) -> bool:
        """Whether the key's requests are handed out at once, to do any waiting in the lobby.

        Time in the frontier does not count toward max_wait, so a key with a max_wait waits there.
        """
        if key == UNTHROTTLED or self._runtime.is_by_hand:
            return True
        crawl = self._crawl
        if not self._runtime.config.keys.terms(key).rule.max_wait:
            return False
        if self._runtime.is_queue_saved and crawl.gate.prospects.of(key).is_given_up:
            return False
        return crawl.trips.can_park_more() or not crawl.lobby.count_waiting(key)

    def _probe_position(self, key: str) -> float | None:
        """None unless the key's next request would be sent as a probe."""
        position = self._crawl.gate.prospects.probe_position(key)
        return None if position is None or self._waits_in_lobby(key) else position

    def _take_delay(self, request: Request, key: str) -> float:
        try:
            delay = meta.take_delay(request, self._clock.seconds())
        except ValueError:
            return 0.0  # the bad value stays in meta, so the middleware tells the errback
        if delay <= 0 or (key == UNTHROTTLED and self._crawl.cache.will_answer(request)):
            return 0.0  # a cache hit never waits
        self._runtime.journal.waited(key, "backoff", delay)
        return delay

    def _note_wait(self, key: str, binding: str, prospect: Prospect) -> None:
        self._crawl.gate.watch.add_if_long(binding, prospect.free_in)
        if prospect.is_given_up:
            self._crawl.leftovers.given_up.put(key, None)
            return
        since = self._waits[key][1] if key in self._waits else self._clock.seconds()
        self._waits.put(key, (prospect.cause or "load", since))

    def _end_wait(self, key: str) -> None:
        if wait := self._waits.pop(key, None):
            self._runtime.journal.waited(key, wait[0], self._clock.seconds() - wait[1])

    def _count(self, event: str, place: str) -> None:
        self._inc_stat(f"scheduler/{event}/{place}")
        self._inc_stat(f"scheduler/{event}")

    def _note_unserializable(self, request: Request, error: Exception) -> None:
        self._inc_stat("scheduler/unserializable")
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
