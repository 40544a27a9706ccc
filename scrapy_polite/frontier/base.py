"""What both schedulers share: the queue that a request joins, and when a key's queue may move.

A frontier holds no rule of its own. It asks the gate when a key is next free, and then hands out as
many requests as could leave together. The gate still checks every departure, so a frontier that is
wrong costs time and never makes a request early.
"""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from math import inf

from scrapy import Request, Spider, signals
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider

from scrapy_polite.config import meta
from scrapy_polite.crawl.context import GAVE_UP
from scrapy_polite.crawl.crawl import Crawl
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.gate.line import RECALLED, UNTHROTTLED
from scrapy_polite.gate.prospects import Prospect
from scrapy_polite.reporting.text import printable

logger = logging.getLogger("scrapy_polite")

MAX_WAITS = 50_000
MAX_STRAY_WAIT = 0.5
# A request in one of these phases has yet to use its key's turn, or to give it up.
_BEFORE_DEPARTURE = (Phase.APPROACHING, Phase.DAWDLING, Phase.ROBOTS, Phase.ASLEEP, Phase.IN_LINE)
_AFTER_THE_GATE = tuple(phase for phase in Phase if phase not in _BEFORE_DEPARTURE)


@cache
def _stat_names(event: str, place: str) -> tuple[str, str]:
    return f"scheduler/{event}/{place}", f"scheduler/{event}"


class Frontier(BaseScheduler):
    """Scrapy calls the scheduler's methods, and `crawl/` calls the other public ones."""

    spider: Spider
    _crawl: Crawl
    sampled_keys: Sequence[str] = ()  # some of those that have requests, if the queue is shared

    def __init__(self, crawler: Crawler) -> None:
        self.crawler = crawler
        self._runtime = Runtime.of(crawler)
        self._runtime.frontier = self
        self._runtime.on_attach.append(self._follow)
        self._clock = self._runtime.clock
        # The requests that were handed out, and have not yet passed the gate.
        self._out: dict[Request, str] = {}
        self._out_by_key: dict[str, dict[Request, None]] = {}
        self._waits: dict[str, tuple[str, float]] = {}  # each key's cause, and since when
        # Those of them that a middleware has moved to another key, by that key.
        self._strays: dict[str, dict[Request, None]] = {}
        self._backlog = max(self._runtime.config.max_parked, 1)
        self._obeys_robots = crawler.settings.getbool("ROBOTSTXT_OBEY")
        self._logs_unserializable = crawler.settings.getbool("SCHEDULER_DEBUG")
        assert crawler.stats
        self._inc_stat = crawler.stats.inc_value  # Scrapy makes each look-up of it slow
        self._hand_out_safely = self._runtime.guard.wrap(self._hand_out)
        crawler.signals.connect(self._spider_idle, signals.spider_idle)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def unsaved_count(self) -> int:
        """How many requests would be lost if the crawl closed now."""

    @abstractmethod
    def queue_lengths(self) -> Iterable[tuple[str, int]]:
        """Each key with requests in its queue, and their number, as far as this worker knows."""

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

    def next_request(self) -> Request | None:
        self._runtime.attach()
        return self._hand_out_safely()

    def is_backlogged(self) -> bool:
        """Whether POLITE_MAX_PARKED requests wait here, and none of them can go now."""
        if len(self) < self._backlog:
            return False
        return not self._has_ready() and self.has_pending_requests()

    def queue_length(self, key: str) -> int:
        """How many requests wait for the key, or for any key if this worker cannot tell."""
        return len(self)

    def keeps(self, request: Request) -> bool:
        """Whether the request would stay in its queue, because its key is given up."""
        return self._prospect(self._key_of(request)).is_given_up

    def _follow(self, crawl: Crawl) -> None:
        self._crawl, trips, gate = crawl, crawl.trips, crawl.gate
        gate.on_change.append(self.key_changed)
        if self._runtime.config.keys.rules.splits:
            gate.on_change.append(self._recall_strays)
        trips.listen(self._trip_passed, *_AFTER_THE_GATE)
        trips.listen(self._trip_waits, Phase.DAWDLING, Phase.IN_LINE)

    def _trip_passed(self, trip: Trip) -> None:
        if trip.request in self._out:
            self._passed(trip.request)

    def _trip_waits(self, trip: Trip) -> None:
        if (key := self._out.get(trip.request)) is None:
            return
        if trip.phase is Phase.DAWDLING:
            self.key_changed(key)
        elif self._has_max_wait(key):
            self._passed(trip.request)
        elif trip.ticket and trip.ticket.key != key and self._runtime.config.keys.rules.splits:
            self._strays.setdefault(trip.ticket.key, {})[trip.request] = None
            self._recall_strays(trip.ticket.key)

    def _recall_strays(self, key: str) -> None:
        """Move requests that got their credential from a middleware into that credential's queue.

        While one of them waits at the gate, the queue that it came from hands out no other.
        """
        if key not in self._strays:
            return
        must_wait = MAX_STRAY_WAIT < self._prospect(key).free_in < inf
        for request in self._strays.pop(key):
            ticket = self._crawl.trips.of(request).ticket
            if not (ticket and ticket.is_in_line):
                continue
            if must_wait and self._key_of(request) == key:
                self._crawl.gate.turn_away(ticket, RECALLED)
            else:
                self._strays.setdefault(key, {})[request] = None

    def _key_of(self, request: Request) -> str:
        route = self._runtime.route(request) if self._runtime.throttle else None
        if route is None or self._crawl.cache.will_answer(request):
            return UNTHROTTLED
        if route.key != route.host and self._obeys_robots:
            # Its robots.txt draws on the host's key, and it cannot go before that has.
            host_key = self._runtime.config.keys.key_of(route.host)
            if self._prospect(host_key).is_given_up:
                return host_key
        return route.key

    def _prospect(self, key: str) -> Prospect:
        """When to hand out the key's next request. Given up means that its requests stay here."""
        if key == UNTHROTTLED:
            return Prospect()
        gate = self._crawl.gate
        prospect = gate.prospects.for_frontier(key)
        if prospect.is_given_up:
            self._crawl.leftovers.given_up.put(key, None)
            return prospect if self._runtime.is_queue_saved else Prospect()
        # Time in the frontier does not count toward max_wait, so those requests wait at the gate.
        if prospect.free_in and self._has_max_wait(key):
            can_wait_there = key not in gate.lines or self._crawl.trips.can_park_more()
            return Prospect() if can_wait_there else prospect
        return prospect

    def _has_max_wait(self, key: str) -> bool:
        return bool(self._runtime.config.keys.terms(key).rule.max_wait)

    def _has_room(self, key: str, prospect: Prospect) -> bool:
        """Whether the key could send more than is on its way, not counting what dawdles."""
        if (out := self._out_by_key.get(key)) is None:
            return True
        trips = map(self._crawl.trips.get, out)
        return sum(not trip or trip.phase is not Phase.DAWDLING for trip in trips) < prospect.room

    def _probe_position(self, key: str) -> float | None:
        """None unless the key's next request would be sent as a probe."""
        position = self._crawl.gate.prospects.probe_position(key)
        return None if position is None or self._has_max_wait(key) else position

    def _take_delay(self, request: Request, key: str) -> float:
        try:
            delay = meta.take_delay(request, self._clock.seconds())
        except ValueError:
            return 0.0  # it stays in meta, so that the middleware tells the errback
        if delay <= 0 or (key == UNTHROTTLED and self._crawl.cache.will_answer(request)):
            return 0.0  # a cache hit never waits
        self._runtime.journal.waited(key, "backoff", delay)
        return delay

    def _note_wait(self, key: str, cause: str) -> None:
        if len(self._waits) > MAX_WAITS:
            self._waits.clear()  # in a fleet, a peer may have taken them all
        self._waits[key] = cause, self._waits.get(key, (cause, self._clock.seconds()))[1]

    def _mark_out(self, request: Request, key: str) -> None:
        if wait := self._waits.pop(key, None):
            self._runtime.journal.waited(key, wait[0], self._clock.seconds() - wait[1])
        if key != UNTHROTTLED:
            self._out[request] = key
            self._out_by_key.setdefault(key, {})[request] = None

    def _passed(self, request: Request) -> None:
        if (key := self._out.pop(request, None)) is not None:
            del self._out_by_key[key][request]
            if not self._out_by_key[key]:
                del self._out_by_key[key]
            self.key_changed(key)

    def _count(self, event: str, place: str) -> None:
        for name in _stat_names(event, place):
            self._inc_stat(name)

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
