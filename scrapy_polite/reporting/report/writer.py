"""Checks at start that a report can be written, and writes it at close, off the loop."""

from __future__ import annotations

import logging
import threading
from pathlib import Path

from scrapy.crawler import Crawler

from scrapy_polite._util import files
from scrapy_polite._util.clock import Clock, in_thread
from scrapy_polite.config import Config
from scrapy_polite.reporting import paths
from scrapy_polite.reporting.census import SnapshotSource
from scrapy_polite.reporting.journal import Journal

logger = logging.getLogger("scrapy_polite")

# Crawlers in one process may close together, and matplotlib's caches are not safe for threads.
_drawing = threading.Lock()


class Report:
    """The HTML page of one crawl. The reporter builds it if POLITE_REPORT_FILE is set."""

    def __init__(
        self, path: Path, crawler: Crawler, config: Config, clock: Clock, journal: Journal
    ) -> None:
        paths.prepare_to_write("POLITE_REPORT_FILE", path)
        self.path = path
        self.is_written = False
        self._crawler = crawler
        self._config = config
        self._clock = clock
        self._journal = journal
        self._began = clock.seconds()

    async def write(self, reason: str, source: SnapshotSource | None) -> None:
        spider = self._crawler.spider
        facts = {
            "spider": spider.name if spider else "",
            "agent": self._crawler.settings["USER_AGENT"],
            "reason": reason,
            "has_throttle": bool(source and source.has_throttle),
            "is_shared": bool(source and source.is_store_shared),
        }
        ended = self._clock.seconds()

        def work() -> None:
            try:
                with _drawing:
                    self._write(ended, facts)
            except Exception:
                logger.exception("The report could not be written to %s", self.path)

        await in_thread(work)

    def _write(self, ended: float, facts: dict[str, object]) -> None:
        # At Scrapy's default level, matplotlib would log a line for every font on the machine.
        noisy = logging.getLogger("matplotlib")
        level = noisy.level
        noisy.setLevel(level or logging.WARNING)
        try:
            from scrapy_polite.reporting.report.page import render

            page = render(self._config, self._journal, self._began, ended, facts)
        finally:
            noisy.setLevel(level)
        files.replace(self.path, page.encode(errors="replace"))
        self.is_written = True
