"""The frontier of one process, in memory or under JOBDIR."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from math import inf
from pathlib import Path
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.dupefilters import BaseDupeFilter
from scrapy.exceptions import DontCloseSpider
from scrapy.utils.job import job_dir
from scrapy.utils.misc import build_from_crawler, load_object
from twisted.internet.defer import Deferred

from scrapy_polite._util.clock import Alarm
from scrapy_polite.config import meta, mode
from scrapy_polite.crawl.context import QUEUE_LOST
from scrapy_polite.frontier.base import Frontier
from scrapy_polite.frontier.hand_back import stock_scheduler
from scrapy_polite.frontier.jobdir import JobDir
from scrapy_polite.frontier.memory_queues import MemoryQueues
from scrapy_polite.frontier.order import Order
from scrapy_polite.frontier.saved_queues import SavedQueues
from scrapy_polite.gate.prospects import Forecast, Prospect
from scrapy_polite.gate.room import Room

logger = logging.getLogger("scrapy_polite")


class Scheduler(Frontier):
    """Replaces Scrapy's scheduler. It is a waiting room over stored requests."""

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        settings = crawler.settings
        self.df: BaseDupeFilter = build_from_crawler(
            load_object(settings["DUPEFILTER_CLASS"]), crawler
        )
        self._folder = job_dir(settings)
        self._jobdir: JobDir | None = None
        self._memory = MemoryQueues(Order(settings, "memory"))
        self._queues: MemoryQueues | SavedQueues = self._memory
        self._room = Room(
            self._clock,
            lambda key: self._queues.best_rank(key),
            self._forecast,
            self._wake_engine,
            self._note_wait,
        )
        self._alarm = Alarm(self._clock, self._wake_engine)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Any:
        return cls(crawler) if mode.is_in_charge(crawler.settings) else stock_scheduler(crawler)

    def open(self, spider: Spider) -> Deferred[None] | None:
        self.spider = spider
        if self._folder:
            folder = Path(self._folder)
            self._jobdir = JobDir(self._runtime, folder, spider, self.df, self._wake_engine)
            order = Order(self.crawler.settings, "disk")
            self._queues = SavedQueues(self._jobdir, order, self._memory, self._note_unserializable)
            for key, _ in self._queues.lengths():
                self._room.queue_changed(key)
            if len(self):
                logger.info("Resuming crawl (%d requests scheduled)", len(self))
        return self.df.open()

    def close(self, reason: str) -> Deferred[None] | None:
        self._alarm.cancel()
        self._room.close()
        if self._jobdir:
            self._jobdir.close()
        return self.df.close(reason)

    def __len__(self) -> int:
        return self._queues.size

    def has_pending_requests(self) -> bool:
        """Not counting the requests of given-up keys, which stay for another run."""
        self._runtime.attach()
        return self._queues.is_stuck or self._room.has_work() or self._queues.next_due() != inf

    def enqueue_request(self, request: Request) -> bool:
        marks, mark = self._jobdir and self._jobdir.marks, None
        if not request.dont_filter:
            is_new = (
                marks.add(mark := marks.of(request)) if marks else not self.df.request_seen(request)
            )
            if not is_new:
                self.df.log(request, self.spider)
                return False
        self._runtime.attach()
        key, due = self._key_of(request), None
        if meta.has_delay(request) and (delay := self._take_delay(request, key)):
            due = self._clock.seconds() + delay
        self._count("enqueued", self._queues.push(key, request, due, mark))
        if due is None:
            self._room.queue_changed(key)
        return True

    def unsaved_count(self) -> int:
        return self._memory.size

    def unsaved(self) -> list[Request]:
        return self._memory.requests()

    def queue_lengths(self) -> Iterable[tuple[str, int]]:
        return self._queues.lengths()

    def queue_length(self, key: str) -> int:
        return self._queues.length(key)

    def key_changed(self, key: str) -> None:
        self._room.key_changed(key)

    def done(self, request: Request) -> None:
        if self._jobdir:
            self._jobdir.done(request)

    def _wake_engine(self) -> None:
        if not self._runtime.is_closing:
            self._crawl.engine.wake()

    def _spider_idle(self) -> None:
        super()._spider_idle()
        if self._jobdir and (explanation := self._jobdir.why_incomplete()):
            self._runtime.stop(QUEUE_LOST, explanation)
            raise DontCloseSpider

    def _forecast(self, key: str) -> Forecast:
        if self._waits_in_lobby(key):
            return [(key, Prospect())]
        outgoing = self._crawl.lobby.fresh.outgoing
        return outgoing.forecast(key, keeps_given_up=self._runtime.is_queue_saved)

    def _next_key(self) -> str | None:
        queues, now = self._queues, self._clock.seconds()
        if queues.is_stuck or not queues.size:
            return None
        if queues.next_due() <= now:
            for released in queues.release(now):
                self._room.queue_changed(released)
        if (next_due := queues.next_due()) != inf:
            self._alarm.ring_within(next_due - now)
        key = self._room.next_key()
        return None if queues.is_stuck or self._crawl.gate.spare_places() <= 0 else key

    def _has_ready(self) -> bool:
        return self._next_key() is not None

    def _hand_out(self) -> Request | None:
        while (key := self._next_key()) is not None:
            request, place = self._queues.pop(key, self._probe_position)
            self._room.served(key)
            if request is not None:
                request = self._crawl.engine.distinct(request)
                self._count("dequeued", place)
                self._end_wait(key)
                if not self._waits_in_lobby(key):
                    route = self._runtime.config.keys.route_of_key(key)
                    keys = self._crawl.gate.prospects.keys_of(route)
                    self._crawl.lobby.fresh.outgoing.claim(request, keys)
                return request
        return None
