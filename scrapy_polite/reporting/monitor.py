"""Looks at a running crawl now and then, for all that no event tells the journal."""

from __future__ import annotations

import logging

from scrapy.crawler import Crawler

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite._util.machine import machine
from scrapy_polite.config import Config
from scrapy_polite.reporting import board, census
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.reporting.log import forgiving_guard
from scrapy_polite.reporting.runs.writing import RunRecord
from scrapy_polite.stores.records import RecordWriter

logger = logging.getLogger("scrapy_polite")

LOOK_EVERY = 1.0
# A look at 100,000 queues is slow, so the next look waits this many times as long as the last took.
REST_PER_LOOK = 200
MIN_POST_LIFE = 10.0


class Monitor:
    """Has the only two timers of the reporting, which run from the spider's opening until `close`.

    One logs the `Waiting:` line. The other rings about once a second, to find the holds that have
    ended or were set elsewhere, and to bring the metrics and the records up to date.
    """

    def __init__(
        self,
        crawler: Crawler,
        config: Config,
        clock: Clock,
        journal: Journal,
        crawl: census.Source,
        records: RecordWriter,
        run: RunRecord | None,
    ) -> None:
        self._clock = clock
        self._journal = journal
        self._crawl = crawl
        self._store = crawl.gate.store
        self._keys = config.keys
        self._records = records
        self._run = run
        self._worker: str | None = None  # its name on the board, from its first post
        self._answers_at_last_line = 0
        self._interval = crawler.settings.getfloat("LOGSTATS_INTERVAL")
        self._guard = forgiving_guard("An error in scrapy-polite's reporting, which goes on")
        self._next_look = Alarm(clock, self._look_and_rest)
        self._next_line = Alarm(clock, self._guard.wrap(self._say_what_waits))
        if crawl.has_throttle or run:
            self._next_look.ring_within(LOOK_EVERY)
        if self._interval > 0:
            self._next_line.ring_within(self._interval)

    def close(self) -> None:
        self._next_look.cancel()
        self._next_line.cancel()
        self._journal.holds.review(self._store, self._crawl.gate.prospects.hold_of)
        if self._worker:
            self._records.put(board.farewell(self._worker))

    def _look_and_rest(self) -> None:
        self._next_look.ring_within(self._guard.wrap(self._look)() or LOOK_EVERY)

    def _look(self) -> float:
        """Return the seconds until the next look."""
        journal, began, waiting = self._journal, self._clock.seconds(), self._crawl.census()
        keys, hold_of = self._keys, self._crawl.gate.prospects.hold_of
        in_use = {*waiting.by_key, *self._crawl.take_touched_keys()}
        nests = [keys.nest(keys.route_of_key(name)) for name in in_use]
        for key in sorted({name for nest in nests for name in nest.keys}):
            journal.found_held(key, hold := hold_of(key), hold.until - self._store.now())
        journal.holds.review(self._store, hold_of)
        journal.waiting = waiting.total
        journal.findings.log_settled()
        journal.log.flush_if_due()
        if journal.metrics:
            journal.metrics.look(self._store, waiting)
        rest = min(max(LOOK_EVERY, REST_PER_LOOK * (self._clock.seconds() - began)), 60)
        if self._run:
            self._run.write_if_due()
        if self._store.is_shared:
            self._worker = self._worker or machine().unique_name(6)
            post = board.Post(waiting.by_key, waiting.is_whole)
            self._records.put(post.as_record(self._worker, max(3 * rest, MIN_POST_LIFE)))
        return rest

    def _say_what_waits(self) -> None:
        self._next_line.ring_within(self._interval)
        before, answers = self._answers_at_last_line, self._journal.tallies.total().requests
        self._answers_at_last_line = answers
        if (waiting := self._crawl.census()).total:
            pace = self._interval / (answers - before) if answers > before else 0.0
            held_keys = self._journal.holds.logged_keys()[: census.MAX_KEYS]
            line = census.describe(self._crawl, waiting, held_keys)
            if estimate := census.time_to_go(self._crawl, self._keys, waiting, pace):
                line += f". At this pace the queue takes {estimate}"
            logger.info("%s", line)
