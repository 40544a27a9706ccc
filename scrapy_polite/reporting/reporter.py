"""Opens and closes all reporting with the crawl, so that no EXTENSIONS entry is needed."""

from __future__ import annotations

import logging
from pathlib import Path

from scrapy import Spider, signals
from scrapy.crawler import Crawler

from scrapy_polite._util.claims import Claim
from scrapy_polite._util.clock import Clock
from scrapy_polite.config import Config
from scrapy_polite.config.values import Ports
from scrapy_polite.errors import SettingError
from scrapy_polite.reporting import paths
from scrapy_polite.reporting.census import SnapshotSource
from scrapy_polite.reporting.failures import file
from scrapy_polite.reporting.failures.recorder import Recorder
from scrapy_polite.reporting.failures.replay import Replay
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.reporting.monitor import Monitor
from scrapy_polite.reporting.report.writer import Report
from scrapy_polite.reporting.timeline import Timelines

logger = logging.getLogger("scrapy_polite")


class Reporter:
    """Built before the engine, so that a bad file stops the crawl before it starts."""

    def __init__(self, crawler: Crawler, config: Config, clock: Clock, journal: Journal) -> None:
        self._crawler = crawler
        self._config = config
        self._clock = clock
        self._journal = journal
        self._source: SnapshotSource | None = None
        self._monitor: Monitor | None = None
        self._report: Report | None = None
        self._replay: Replay | None = None
        self._journal.endings.seconds_left = self._seconds_left
        self._claims: list[Claim] = []
        config.require_extras()
        try:
            if crawler.spider is not None:
                self._open_files(crawler.spider)
        except Exception:
            self._release_claims()
            raise
        crawler.signals.connect(self._spider_closed, signals.spider_closed)
        # After Scrapy's dump of the stats, which would push the table off the screen.
        crawler.signals.connect(self._sum_up, signals.engine_stopped)

    def start(self, source: SnapshotSource) -> None:
        self._source = source
        if self._config.metrics_ports:
            self._serve_metrics(self._config.metrics_ports, self._crawler.spider)
        self._monitor = Monitor(self._crawler, self._config, self._clock, self._journal, source)

    def _open_files(self, spider: Spider) -> None:
        config = self._config
        values = paths.placeholders(spider.name)
        report, failures, replay = (
            paths.resolve(template, values) if template else None
            for template in (config.report_file, config.failures_file, config.replay_file)
        )
        if report:
            if report.resolve() in [path.resolve() for path in (failures, replay) if path]:
                raise SettingError("POLITE_REPORT_FILE would overwrite the failure file")
            self._report = Report(report, self._crawler, config, self._clock, self._journal)
            self._journal.timelines = Timelines()
            if self._claim(report).has_peer():
                self._report.path = report.with_stem(f"{report.stem}-{values['worker']}")
        if failures:
            paths.prepare_to_write("POLITE_FAILURES_FILE", failures)
        claim = self._claim(failures) if failures else None
        if replay:
            is_same = bool(failures and failures.resolve() == replay.resolve())
            self._replay = Replay(replay, spider, claim if is_same else None)
        if failures and claim:
            if not claim.has_peer():  # or else a torn line may be one that is being written
                file.mend(failures)
            self._journal.recorder = Recorder(failures, spider, config.keys.rules.splits.values())

    def _claim(self, path: Path) -> Claim:
        self._claims.append(claim := Claim(path.resolve()))
        return claim

    def _serve_metrics(self, ports: Ports, spider: Spider | None) -> None:
        from scrapy_polite.reporting.metrics import Metrics

        self._journal.metrics = metrics = Metrics(spider.name if spider else "")
        metrics.serve(ports)

    def _seconds_left(self, key: str, exit: str | None) -> float:
        if self._source is None:
            return 0.0
        _, state, now, *_ = self._source.of_key(key)
        if state is None:
            return 0.0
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
            if reason == "finished" or journal.is_all_accounted_for:
                self._replay.confirm()
            try:
                self._replay.close()
            except OSError as error:
                logger.warning("The failure file still lists what was replayed: %s", error)
        if self._report:
            await self._report.write(reason, self._source)
        self._release_claims()
        if journal.metrics:
            await journal.metrics.close()

    def _release_claims(self) -> None:
        for claim in self._claims:
            claim.release()

    def _sum_up(self) -> None:
        tallies = self._journal.tallies
        if tallies and (tallies.is_observed or (self._source and self._source.has_throttle)):
            logger.info("%s", tallies.closing_table())
        if self._journal.recorder:
            self._journal.recorder.sum_up()
        if self._report and self._report.is_written:
            logger.info("The report is in %s", self._report.path)
