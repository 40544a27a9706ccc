"""Opens and closes all reporting with the crawl, so that no EXTENSIONS entry is needed."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from functools import partial

from scrapy import Spider, signals
from scrapy.crawler import Crawler

from scrapy_polite._scrapy.components import is_run_by_a_tool
from scrapy_polite._util.clock import Clock
from scrapy_polite.config import Config
from scrapy_polite.errors import SettingError
from scrapy_polite.reporting import census, paths
from scrapy_polite.reporting.failures import file
from scrapy_polite.reporting.failures.recorder import Recorder
from scrapy_polite.reporting.failures.replay import Replay
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.reporting.log import forgiving_guard
from scrapy_polite.reporting.monitor import Monitor
from scrapy_polite.reporting.report.writer import Report
from scrapy_polite.reporting.runs.writing import RunRecord
from scrapy_polite.reporting.timeline import Timelines
from scrapy_polite.stores import has_records, open_records
from scrapy_polite.stores.records import RecordWriter

logger = logging.getLogger("scrapy_polite")


class Reporter:
    """Owns the monitor, the metrics' server, the records, and the files that the settings name.

    The runtime or the observer builds it before the engine, so that a bad file stops the crawl
    before it starts.
    """

    def __init__(self, crawler: Crawler, config: Config, clock: Clock, journal: Journal) -> None:
        self._crawler = crawler
        self._config = config
        self._clock = clock
        self._journal = journal
        self._crawl: census.Source | None = None
        self._monitor: Monitor | None = None
        self._report: Report | None = None
        self._began = self._ended = clock.seconds()
        self._guard = forgiving_guard("An error in scrapy-polite's record of this run")
        opener = partial(open_records, crawler.settings, config)
        self._records = RecordWriter(opener, lambda: crawler.crawling or bool(self._crawl), clock)
        self._run: RunRecord | None = None
        is_a_run = not (is_run_by_a_tool(crawler) or journal.tallies.is_observed)
        if is_a_run and has_records(crawler.settings, config):
            self._run = RunRecord(crawler, clock, journal, self._records)
        try:
            config.require_extras()
            with ExitStack() as claims:
                if crawler.spider is not None:
                    self._open_files(crawler.spider, claims)
                self._claims = claims.pop_all()  # nothing has failed, so they last until closing
        except Exception:
            self.write_record()
            raise
        crawler.signals.connect(self._spider_closed, signals.spider_closed)
        # Scrapy's dump of the stats comes earlier, and so does not push our table off the screen.
        crawler.signals.connect(self._sum_up, signals.engine_stopped)

    def start(self, crawl: census.Source) -> None:
        """The spider has opened. The observer never calls this."""
        self._crawl = crawl
        if self._config.metrics_ports and self._crawler.spider is not None:
            from scrapy_polite.reporting.metrics import Metrics

            self._journal.metrics = Metrics(self._crawler.spider.name, self._config.keys)
            self._journal.metrics.serve(self._config.metrics_ports)
        if self._run:
            self._run.has_opened = True
        self.write_record()
        self._monitor = Monitor(
            self._crawler, self._config, self._clock, self._journal, crawl, self._records, self._run
        )

    def write_record(self) -> None:
        if self._run:
            self._guard.wrap(self._run.write)()

    async def close_records(self, reason: str) -> None:
        """The crawl calls this last of all. A second call does nothing."""
        run, self._run = self._run, None
        if run:
            self._guard.wrap(run.write)(reason)
        await self._records.close()

    def _open_files(self, spider: Spider, claims: ExitStack) -> None:
        config, values = self._config, paths.placeholders(spider.name)
        report, failures, replay = (
            paths.resolve(template, values) if template else None
            for template in (config.report_file, config.failures_file, config.replay_file)
        )
        if report:
            if report.resolve() in [path.resolve() for path in (failures, replay) if path]:
                raise SettingError("POLITE_REPORT_FILE would overwrite the failure file")
            if paths.claim("POLITE_REPORT_FILE", report, claims).has_peer():
                report = report.with_stem(f"{report.stem}-{values['worker']}")
            self._report = Report(report, spider, config, self._clock.seconds())
            self._journal.tallies.timelines = Timelines()
        claim = paths.claim("POLITE_FAILURES_FILE", failures, claims) if failures else None
        if replay:
            is_same_file = failures and failures.resolve() == replay.resolve()
            self._journal.replay = Replay(replay, spider, claim if is_same_file else None)
        if failures and claim:
            if not claim.has_peer():  # a peer may be in the middle of writing the last line
                file.mend(failures)
            self._journal.recorder = Recorder(failures, spider, config.keys.rules.splits.values())

    async def _spider_closed(self, reason: str) -> None:
        journal = self._journal
        if self._monitor:
            self._monitor.close()
        journal.holds.close()
        self._ended = self._clock.seconds()
        if self._crawl is None:  # it has failed to open
            await self.close_records(reason)
        journal.log.flush()
        is_complete = reason == "finished" or journal.is_all_accounted_for
        recorder = journal.recorder
        if journal.replay and is_complete and recorder and not recorder.has_lost_any:
            journal.replay.drop_replayed_lines()
        if self._report:
            await self._report.write(journal.tallies, self._crawl, reason, self._clock.seconds())
        self._claims.close()
        if journal.metrics:
            await journal.metrics.close()

    def _sum_up(self) -> None:
        tallies = self._journal.tallies
        if tallies and (tallies.is_observed or (self._crawl and self._crawl.has_throttle)):
            logger.info("%s", tallies.closing_table(self._ended - self._began))
        if self._journal.recorder:
            self._journal.recorder.sum_up()
        if self._report and self._report.is_written:
            logger.info("The report is in %s", self._report.path)
