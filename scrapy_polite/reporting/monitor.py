"""Looks at a running crawl now and then, for all that no event tells the journal."""

from __future__ import annotations

import logging

from scrapy.crawler import Crawler

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.config import Config
from scrapy_polite.reporting import census
from scrapy_polite.reporting.board import Post, Poster
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.reporting.log import forgiving_guard

logger = logging.getLogger("scrapy_polite")

LOOK_EVERY = 1.0
# A look at 100,000 queues is slow, so the next look waits this many times as long as the last took.
REST_PER_LOOK = 200
MIN_POST_LIFE = 10.0


class Monitor:
    """Has the only two timers of the reporting, which run from the spider's opening until `close`.

    One logs the `Waiting:` line. The other rings about once a second, to find the holds that have
    ended or were set elsewhere, and to bring the metrics and `scrapy polite status` up to date.
    """

    def __init__(
        self, crawler: Crawler, config: Config, clock: Clock, journal: Journal, crawl: census.Source
    ) -> None:
        self._clock = clock
        self._journal = journal
        self._crawl = crawl
        self._store = crawl.gate.store
        self._settings = crawler.settings
        self._config = config
        self._poster: Poster | None = None  # a crawl that ends before its first look needs none
        self._interval = crawler.settings.getfloat("LOGSTATS_INTERVAL")
        self._guard = forgiving_guard("An error in scrapy-polite's reporting, which goes on")
        self._next_look = Alarm(clock, self._look_and_rest)
        self._next_line = Alarm(clock, self._guard.wrap(self._say_what_waits))
        if crawl.has_throttle:
            self._next_look.ring_within(LOOK_EVERY)
        if self._interval > 0:
            self._next_line.ring_within(self._interval)

    def close(self) -> None:
        self._next_look.cancel()
        self._next_line.cancel()
        self._journal.holds.review(self._store)
        if self._poster:
            self._poster.close()

    def _look_and_rest(self) -> None:
        self._next_look.ring_within(self._guard.wrap(self._look)() or LOOK_EVERY)

    def _look(self) -> float:
        """Return the seconds until the next look."""
        journal, began, waiting = self._journal, self._clock.seconds(), self._crawl.census()
        for key in sorted({*waiting.by_key, *self._crawl.take_touched_keys()}):
            if state := self._store.peek(key):
                journal.found_held(key, state.hold, state.hold.until - self._store.now())
        journal.holds.review(self._store)
        journal.findings.log_settled()
        journal.log.flush_if_due()
        if journal.metrics:
            journal.metrics.look(self._store, waiting)
        rest = min(max(LOOK_EVERY, REST_PER_LOOK * (self._clock.seconds() - began)), 60)
        if self._store.is_shared:
            self._poster = self._poster or Poster(self._settings, self._config)
            self._poster.post(Post(waiting.by_key, waiting.is_whole), max(3 * rest, MIN_POST_LIFE))
        return rest

    def _say_what_waits(self) -> None:
        self._next_line.ring_within(self._interval)
        if (waiting := self._crawl.census()).total:
            held_keys = self._journal.holds.logged_keys()[: census.MAX_KEYS]
            logger.info("%s", census.describe(self._crawl, waiting, held_keys))
