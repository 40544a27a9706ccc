"""Looks at a running crawl now and then: for the periodic line, and for holds set elsewhere."""

from __future__ import annotations

import logging
from itertools import islice
from typing import TYPE_CHECKING

from scrapy_polite.clock import Alarm
from scrapy_polite.reporting import census
from scrapy_polite.reporting.board import Post, Poster
from scrapy_polite.stores import has_redis_scheduler

if TYPE_CHECKING:
    from scrapy_polite.runtime import Runtime

logger = logging.getLogger("scrapy_polite")

LOOK_EVERY = 1.0
# A look at 100,000 queues is slow, so the next waits this many times as long as it took.
REST_PER_LOOK = 200
LEAST_POST_LIFE = 10.0
# A hold that is nearly over is not worth a line.
LEAST_NOTABLE_HOLD = 1.0


class Monitor:
    def __init__(self, runtime: Runtime) -> None:
        settings = runtime.crawler.settings
        self._runtime = runtime
        self._clock = runtime.clock
        self._journal = runtime.journal
        self._interval = settings.getfloat("LOGSTATS_INTERVAL")
        self._is_queue_shared = has_redis_scheduler(settings)
        self._poster: Poster | None = None
        self._touched: set[str] = set()
        self._last_line = self._clock.seconds(), 0, 0  # its time, total and answers
        self._next_look = Alarm(self._clock, self._look)
        self._next_line = Alarm(self._clock, self._say_what_waits)
        trips = runtime.crawl.trips
        if trips and self._is_queue_shared:
            trips.gate.on_change.append(self._touched.add)  # no queue here would name these keys
        if trips:
            self._next_look.ring_within(LOOK_EVERY)
        if self._interval > 0:
            self._next_line.ring_within(self._interval)

    def close(self) -> None:
        self._next_look.cancel()
        self._next_line.cancel()
        if self._poster:
            self._poster.close()

    def _look(self) -> None:
        began, store = self._clock.seconds(), self._runtime.store
        assert store
        waiting = census.take(self._runtime, is_queue_shared=self._is_queue_shared)
        self._journal.endings.review()
        self._journal.volume.tick()
        for key in {*waiting.by_key, *islice(self._touched, census.MOST_KEYS)}:
            state = store.peek(key)
            if state and (left := state.hold.until - store.now()) > LEAST_NOTABLE_HOLD:
                self._journal.found_held(key, state.hold, left)
        self._touched.clear()
        rest = min(max(LOOK_EVERY, REST_PER_LOOK * (self._clock.seconds() - began)), 60)
        if store.is_shared:
            self._post(waiting, max(3 * rest, LEAST_POST_LIFE))
        self._next_look.ring_within(rest)

    def _post(self, waiting: census.Census, keep_for: float) -> None:
        runtime = self._runtime
        is_whole = not waiting.elsewhere
        if self._is_queue_shared:
            is_queue_in_store = runtime.config.store in (
                None,
                runtime.crawler.settings["REDIS_URL"],
            )
            is_whole = runtime.frontier is not None and is_queue_in_store
        self._poster = self._poster or Poster(runtime.crawler.settings, runtime.config)
        self._poster.post(Post(waiting.by_key, is_whole), keep_for)

    def _say_what_waits(self) -> None:
        self._next_line.ring_within(self._interval)
        waiting = census.take(self._runtime, is_queue_shared=self._is_queue_shared)
        self._journal.batched.flush()
        assert self._runtime.crawler.stats
        now, answers = (
            self._clock.seconds(),
            self._runtime.crawler.stats.get_value("polite/answers"),
        )
        then, old_total, old_answers = self._last_line
        self._last_line = now, waiting.total, answers or 0
        # Other workers' answers show only in a shorter queue.
        gone = max((answers or 0) - old_answers, old_total - waiting.total)
        if waiting.total:
            others = self._journal.endings.keys()
            drain = gone / max(now - then, self._interval)
            logger.info("%s", census.describe(self._runtime, waiting, others, drain))
