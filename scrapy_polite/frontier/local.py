"""The frontier of one process, in memory or under JOBDIR."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from math import inf
from operator import methodcaller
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
from scrapy_polite.frontier.disk_queues import DiskQueues, Unserializable
from scrapy_polite.frontier.hand_back import stock_scheduler
from scrapy_polite.frontier.jobdir import JobDir
from scrapy_polite.frontier.memory_queues import MemoryQueues
from scrapy_polite.frontier.order import Order
from scrapy_polite.gate.prospects import Forecast, Prospect
from scrapy_polite.gate.room import Room

logger = logging.getLogger("scrapy_polite")


class Scheduler(Frontier):
    """Replaces Scrapy's scheduler. It is a waiting room over stored requests.

    Under JOBDIR a key has two queues: one on disk, and one in memory for what cannot be saved.
    """

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        settings = crawler.settings
        self.df: BaseDupeFilter = build_from_crawler(
            load_object(settings["DUPEFILTER_CLASS"]), crawler
        )
        self._jobdir: JobDir | None = None
        self._memory = MemoryQueues(Order.of(settings, "MEMORY"))
        self._queues: list[MemoryQueues | DiskQueues] = [self._memory]
        self._disk_order = Order.of(settings, "DISK")
        self._room = Room(
            self._clock, self._best_rank, self._forecast, self._wake_engine, self._note_wait
        )
        self._alarm = Alarm(self._clock, self._wake_engine)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Any:
        return cls(crawler) if mode.is_in_charge(crawler.settings) else stock_scheduler(crawler)

    def open(self, spider: Spider) -> Deferred[None] | None:
        self.spider = spider
        if folder := job_dir(self.crawler.settings):
            self._jobdir = JobDir(self._runtime, Path(folder), spider, self.df, self._wake_engine)
            self._queues.append(self._jobdir.queues)
            for key, _ in self.queue_lengths():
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
        return sum(queues.size for queues in self._queues)

    def has_pending_requests(self) -> bool:
        """Not counting the requests of given-up keys, which stay for another run."""
        self._runtime.attach()
        return (
            self._is_stuck()
            or self._room.has_work()
            or any(queues.next_due != inf for queues in self._queues)
        )

    def enqueue_request(self, request: Request) -> bool:
        marks = self._jobdir.marks if self._jobdir else None
        # We save a mark together with its request, where the dupefilter would write it at once.
        mark = marks.of(request) if marks and not request.dont_filter else None
        if marks and mark:
            is_new = marks.add(mark)
        else:
            is_new = request.dont_filter or not self.df.request_seen(request)
        if not is_new:
            self.df.log(request, self.spider)
            return False
        self._runtime.attach()
        key, due = self._key_of(request), None
        if meta.has_delay(request) and (delay := self._take_delay(request, key)):
            due = self._clock.seconds() + delay
        self._count("enqueued", self._push(key, request, due, mark))
        if due is None:
            self._room.queue_changed(key)
        return True

    def unsaved_count(self) -> int:
        return self._memory.size

    def unsaved(self) -> list[Request]:
        return self._memory.requests()

    def queue_lengths(self) -> Iterable[tuple[str, int]]:
        lengths = Counter[str]()
        for queues in self._queues:
            lengths.update(dict(queues.lengths()))
        return lengths.items()

    def queue_length(self, key: str) -> int:
        return sum(queues.length(key) for queues in self._queues)

    def key_changed(self, key: str) -> None:
        self._room.key_changed(key)

    def done(self, request: Request) -> None:
        if self._jobdir:
            self._jobdir.done(request)

    def _push(self, key: str, request: Request, due: float | None, mark: str | None) -> str:
        """Return the place where the request is kept."""
        if self._jobdir:
            disk = self._jobdir.queues
            try:
                disk.push(key, request, self._disk_order, due, mark)
                return disk.place
            except Unserializable as error:
                self._note_unserializable(request, error)
        self._memory.push(key, request, due)
        return self._memory.place

    def _best_rank(self, key: str) -> float:
        return min(queues.best_rank(key) for queues in self._queues)

    def _is_stuck(self) -> bool:
        return self._jobdir is not None and self._jobdir.is_stuck

    def _wake_engine(self) -> None:
        # A full disk can have room again while the pipelines open, before we are attached.
        if self._runtime.crawl and not self._runtime.is_closing:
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
        if self._is_stuck() or not len(self):
            return None
        now = self._clock.seconds()
        for queues in self._queues:
            for released in queues.release(now):
                self._room.queue_changed(released)
            if queues.next_due != inf:
                self._alarm.ring_within(queues.next_due - now)
        key = self._room.next_key()
        # A disk can get stuck just now, as the delayed requests are released.
        return None if self._is_stuck() or self._crawl.gate.spare_places() <= 0 else key

    def _has_ready(self) -> bool:
        return self._next_key() is not None

    def _hand_out(self) -> Request | None:
        while (key := self._next_key()) is not None:
            queues = min(self._queues, key=methodcaller("best_rank", key))
            request = queues.pop(key, self._probe_position(key))
            self._room.served(key)
            if request is not None:
                request = self._crawl.engine.distinct(request)
                self._count("dequeued", queues.place)
                self._end_wait(key)
                if not self._waits_in_lobby(key):
                    route = self._runtime.config.keys.route_of_key(key)
                    keys = self._runtime.config.keys.nest(route).keys
                    self._crawl.lobby.fresh.outgoing.claim(request, keys)
                return request
        return None
