"""Looks at a running crawl now and then: for the periodic line, and for holds set elsewhere."""

from __future__ import annotations

import logging

from scrapy.crawler import Crawler

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite._util.guard import Guard
from scrapy_polite.config import Config
from scrapy_polite.reporting import census
from scrapy_polite.reporting.board import Post, Poster
from scrapy_polite.reporting.journal import Journal

logger = logging.getLogger("scrapy_polite")

LOOK_EVERY = 1.0
# A look at 100,000 queues is slow, so the next waits this many times as long as it took.
REST_PER_LOOK = 200
MIN_POST_LIFE = 10.0
# A hold that is nearly over is not worth a line.
MIN_NOTABLE_HOLD = 1.0


class Monitor:
    """Runs on two timers of its own, from the spider's opening until `close`."""

    def __init__(
        self,
        crawler: Crawler,
        config: Config,
        clock: Clock,
        journal: Journal,
        source: census.SnapshotSource,
    ) -> None:
        self._crawler = crawler
        self._config = config
        self._clock = clock
        self._journal = journal
        self._source = source
        self._interval = crawler.settings.getfloat("LOGSTATS_INTERVAL")
        self._poster: Poster | None = None
        # No promise rests on these two, so an error in one neither ends it nor closes the crawl.
        guard, self._has_failed = Guard(self._log_error), False
        self._look_safely = guard.wrap(self._look)
        self._next_look = Alarm(self._clock, self._look_and_rest)
        self._next_line = Alarm(self._clock, guard.wrap(self._say_what_waits))
        if source.has_throttle:
            self._next_look.ring_within(LOOK_EVERY)
        if self._interval > 0:
            self._next_line.ring_within(self._interval)

    def close(self) -> None:
        self._next_look.cancel()
        self._next_line.cancel()
        if self._poster:
            self._poster.close()

    def _log_error(self, error: Exception) -> None:
        level, self._has_failed = logging.DEBUG if self._has_failed else logging.ERROR, True
        logger.log(level, "An error in scrapy-polite's reporting, which goes on", exc_info=error)

    def _look_and_rest(self) -> None:
        self._next_look.ring_within(self._look_safely() or LOOK_EVERY)

    def _look(self) -> float:
        """Returns how long to rest."""
        began, waiting = self._clock.seconds(), self._source.census()
        self._journal.endings.review()
        self._journal.volume.tick()
        for key in {*waiting.by_key, *self._source.take_touched_keys()}:
            _, state, now, *_ = self._source.of_key(key)
            if state and (left := state.hold.until - now) > MIN_NOTABLE_HOLD:
                self._journal.found_held(key, state.hold, left)
        if self._journal.metrics:
            self._journal.metrics.look(self._source, waiting)
        rest = min(max(LOOK_EVERY, REST_PER_LOOK * (self._clock.seconds() - began)), 60)
        if self._source.is_store_shared:
            self._poster = self._poster or Poster(self._crawler.settings, self._config)
            self._poster.post(Post(waiting.by_key, waiting.is_whole), max(3 * rest, MIN_POST_LIFE))
        return rest

    def _say_what_waits(self) -> None:
        self._next_line.ring_within(self._interval)
        if (waiting := self._source.census()).total:
            others = [*self._source.keys_in_shared_queue(), *self._journal.endings.keys()]
            logger.info("%s", census.describe(self._source, waiting, others))
