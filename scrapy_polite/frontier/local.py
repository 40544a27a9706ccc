"""The frontier of one process, in memory or under JOBDIR."""

from __future__ import annotations

import logging
from collections import OrderedDict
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
from scrapy_polite._util.key_heap import KeyHeap
from scrapy_polite.config import meta, mode
from scrapy_polite.crawl.context import QUEUE_LOST
from scrapy_polite.frontier.base import Frontier
from scrapy_polite.frontier.hand_back import stock_scheduler
from scrapy_polite.frontier.jobdir import JobDir, forget_unsaved
from scrapy_polite.frontier.memory_queues import MemoryQueues
from scrapy_polite.frontier.order import Order
from scrapy_polite.frontier.saved_queues import SavedQueues
from scrapy_polite.gate.watch import LOOK_EVERY

logger = logging.getLogger("scrapy_polite")


class Scheduler(Frontier):
    """Replaces Scrapy's scheduler. Each key's requests wait here until the key is free."""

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
        # A key changes several times for each page, so it is looked at only when that matters.
        self._unplaced: OrderedDict[str, None] = OrderedDict()
        # A key with requests is in at most one of these two. If in neither, it awaits an answer.
        self._free = KeyHeap()
        self._waiting = KeyHeap()
        self._keys: set[str] = set()
        self._given_up: set[str] = set()
        self._alarm = Alarm(self._clock, self._wake_engine)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Any:
        if (folder := job_dir(crawler.settings)) and crawler.spider:
            forget_unsaved(Path(folder), crawler.spider)
        return cls(crawler) if mode.is_in_charge(crawler.settings) else stock_scheduler(crawler)

    def open(self, spider: Spider) -> Deferred[None] | None:
        self.spider = spider
        if self._folder:
            folder = Path(self._folder)
            self._jobdir = JobDir(self._runtime, folder, spider, self.df, self._wake_engine)
            order = Order(self.crawler.settings, "disk")
            self._queues = SavedQueues(self._jobdir, order, self._memory, self._note_unserializable)
            self._unplaced.update((key, None) for key, _ in self._queues.lengths())
            self._keys.update(self._unplaced)
            if len(self):
                logger.info("Resuming crawl (%d requests scheduled)", len(self))
        return self.df.open()

    def close(self, reason: str) -> Deferred[None] | None:
        self._alarm.cancel()
        if self._jobdir:
            self._jobdir.close()
        return self.df.close(reason)

    def __len__(self) -> int:
        return self._queues.size

    def has_pending_requests(self) -> bool:
        """Not counting the requests of given-up keys, which stay for another run."""
        if self._queues.is_stuck:
            return True
        if self._given_up:
            self._place_the_unplaced()
        return len(self._keys) > len(self._given_up) or self._queues.next_due() != inf

    def enqueue_request(self, request: Request) -> bool:
        if not request.dont_filter and self.df.request_seen(request):
            self.df.log(request, self.spider)
            return False
        self._runtime.attach()
        key, due = self._key_of(request), None
        if meta.has_delay(request) and (delay := self._take_delay(request, key)):
            due = self._clock.seconds() + delay
        self._count("enqueued", self._queues.push(key, request, due))
        if due is None:
            self._queue_grew(key)
        return True

    def unsaved_count(self) -> int:
        return self._memory.size

    def queue_lengths(self) -> Iterable[tuple[str, int]]:
        return self._queues.lengths()

    def queue_length(self, key: str) -> int:
        return self._queues.length(key)

    def key_changed(self, key: str) -> None:
        if key in self._keys:
            self._unplaced[key] = None
        if self._keys and not self._runtime.is_closing:
            self._crawl.engine.wake()

    def done(self, request: Request) -> None:
        if self._jobdir:
            self._jobdir.done(request)

    def _wake_engine(self) -> None:
        self._crawl.engine.wake()

    def _spider_idle(self) -> None:
        super()._spider_idle()
        if self._jobdir and (explanation := self._jobdir.why_incomplete()):
            self._runtime.stop(QUEUE_LOST, explanation)
            raise DontCloseSpider

    def _has_ready(self) -> bool:
        queues = self._queues
        if queues.is_stuck or not queues.size:
            return False
        now = self._clock.seconds()
        if (next_due := queues.next_due()) <= now:
            for key in queues.release(now):
                self._queue_grew(key)
            next_due = queues.next_due()
        if self._unplaced:
            self._place_the_unplaced()
        if (next_free := self._waiting.lowest_score()) <= now:
            for key in list(self._waiting.pop_up_to(now)):
                self._place(key)
            next_free = self._waiting.lowest_score()
        if self._free and not queues.is_stuck and self._crawl.gate.spare_places() > 0:
            return True
        if (soonest := min(next_free, next_due)) != inf:
            self._alarm.ring_within(soonest - now)
        return False

    def _hand_out(self) -> Request | None:
        while self._has_ready():
            if self._crawl.gate.prospects.wait_in_crowd(key := self._free.pop()):
                self._place(key)
                if key not in self._free:
                    continue
                self._free.discard(key)  # its requests are to wait or fail at the gate
            if (request := self._pop(key)) is not None:
                return request
        return None

    def _pop(self, key: str) -> Request | None:
        request, place = self._queues.pop(key, self._probe_position)
        if request is not None:
            request = self._crawl.engine.distinct(request)
            self._count("dequeued", place)
            self._mark_out(request, key)
        if self._queues.best_rank(key) == inf:
            self._keys.discard(key)
        self._place(key)
        return request

    def _queue_grew(self, key: str) -> None:
        if key not in self._keys:
            self._keys.add(key)
            self._place(key)
        elif key in self._free:
            self._free.put(key, self._queues.best_rank(key))

    def _place_the_unplaced(self) -> None:
        while self._unplaced:
            self._place(self._unplaced.popitem(last=False)[0])

    def _place(self, key: str) -> None:
        """Put a key among the free ones, or in the order of next free times."""
        self._given_up.discard(key)
        if key not in self._keys:
            return
        free_in, cause, is_given_up, _ = prospect = self._prospect(key)
        if not self._has_room(key, prospect):
            self._free.discard(key)
            return
        gate = self._crawl.gate
        if is_given_up:
            self._given_up.add(key)
        # No one tells us of another worker's answer, so that wait is left to the gate.
        if free_in <= 0 or (free_in == inf and gate.store.is_shared):
            self._waiting.discard(key)
            self._free.put(key, self._queues.best_rank(key))
            return
        self._free.discard(key)
        if not is_given_up:
            self._note_wait(key, cause)
        if free_in == inf:
            self._waiting.discard(key)
            return
        self._waiting.put(key, self._clock.seconds() + free_in)
        if free_in > LOOK_EVERY:
            gate.watch.add(key)
