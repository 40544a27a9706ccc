"""Opens and closes all reporting with the crawl, so that no EXTENSIONS entry is needed."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from scrapy import Spider, signals

from scrapy_polite.errors import SettingError
from scrapy_polite.reporting import paths
from scrapy_polite.reporting.failures.recorder import Recorder
from scrapy_polite.reporting.failures.replay import Replay
from scrapy_polite.reporting.monitor import Monitor
from scrapy_polite.reporting.report.timeline import Timelines
from scrapy_polite.reporting.report.writer import Report

if TYPE_CHECKING:
    from scrapy_polite.runtime import Runtime

logger = logging.getLogger("scrapy_polite")


class Reporter:
    """Built before the engine, so that a bad file stops the crawl before it starts."""

    def __init__(self, runtime: Runtime) -> None:
        crawler = runtime.crawler
        self._runtime = runtime
        self._journal = runtime.journal
        self._monitor: Monitor | None = None
        self._report: Report | None = None
        self._replay: Replay | None = None
        self._journal.endings.seconds_left = self._seconds_left
        if crawler.spider is not None:
            self._open_files(crawler.spider)
        crawler.signals.connect(self._spider_closed, signals.spider_closed)
        # After Scrapy's dump of the stats, which would push the table off the screen.
        crawler.signals.connect(self._sum_up, signals.engine_stopped)

    def start(self) -> None:
        self._monitor = Monitor(self._runtime)

    def all_accounted_for(self) -> None:
        """The crawl is closing, and each request that is left is saved or written down."""
        if self._replay:
            self._replay.confirm()

    def _open_files(self, spider: Spider) -> None:
        config = self._runtime.config
        report, failures, replay = (
            paths.resolve(template, spider.name) if template else None
            for template in (config.report_file, config.failures_file, config.replay_file)
        )
        if report:
            if report.resolve() in [path.resolve() for path in (failures, replay) if path]:
                raise SettingError("POLITE_REPORT_FILE would overwrite the failure file")
            self._report = Report(report, self._runtime)
            self._journal.timelines = Timelines()
        if replay:
            is_same = bool(failures and failures.resolve() == replay.resolve())
            self._replay = Replay(replay, spider, is_rewritten=is_same)
        if failures:
            self._journal.recorder = Recorder(failures, spider)

    def _seconds_left(self, key: str, exit: str | None) -> float:
        store = self._runtime.store
        if store is None or (state := store.peek(key)) is None:
            return 0.0
        now = store.now()
        return (state.hold.until if exit is None else state.exits.locked(now).get(exit, 0)) - now

    async def _spider_closed(self, reason: str) -> None:
        journal = self._journal
        if self._monitor:
            self._monitor.close()
        journal.batched.close()
        journal.endings.close()
        journal.volume.flush()
        for key in {*journal.tallies, *(journal.timelines or ())}:
            journal.release(key)
        if self._replay and journal.recorder and not journal.recorder.has_lost_any:
            if reason == "finished":
                self._replay.confirm()
            try:
                self._replay.close()
            except OSError as error:
                logger.warning("The failure file still lists what was replayed: %s", error)
        if self._report:
            await self._report.write(reason)

    def _sum_up(self) -> None:
        if self._journal.tallies and self._runtime.store:
            logger.info("%s", self._journal.tallies.closing_table())
        if self._journal.recorder:
            self._journal.recorder.sum_up()
        if self._report and self._report.is_written:
            logger.info("The report is in %s", self._report.path)
