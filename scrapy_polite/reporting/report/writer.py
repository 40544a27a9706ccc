"""Writes the report at close, off the loop. Only then are jinja2 and matplotlib imported."""

from __future__ import annotations

import logging
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from scrapy import Spider

from scrapy_polite._util import files
from scrapy_polite._util.clock import in_thread
from scrapy_polite.config import Config
from scrapy_polite.reporting.census import Source
from scrapy_polite.reporting.log import forgiving_guard
from scrapy_polite.reporting.tally import Tallies

# Crawlers in one process may close together, and matplotlib's caches are not safe for threads.
_drawing = threading.Lock()


@dataclass
class Report:
    """The HTML page of one crawl. The reporter builds it if POLITE_REPORT_FILE is set."""

    path: Path
    spider: Spider
    config: Config
    began: float
    is_written: bool = False

    async def write(self, tallies: Tallies, crawl: Source | None, reason: str, now: float) -> None:
        facts = {
            "spider": self.spider.name,
            "agent": self.spider.crawler.settings["USER_AGENT"],
            "reason": reason,
            "has_throttle": crawl and crawl.has_throttle,
            "is_shared": crawl and crawl.gate.store.is_shared,
        }
        guard = forgiving_guard(f"The report could not be written to {self.path}")
        await in_thread(partial(guard.wrap(self._write), tallies, now, facts))

    def _write(self, tallies: Tallies, ended: float, facts: dict[str, object]) -> None:
        with _drawing:
            # At Scrapy's default level, matplotlib would log a line for every font on the machine.
            noisy = logging.getLogger("matplotlib")
            level = noisy.level
            noisy.setLevel(level or logging.WARNING)
            try:
                from scrapy_polite.reporting.report.page import render

                page = render(self.config, tallies, self.began, ended, facts)
            finally:
                noisy.setLevel(level)
        files.replace(self.path, page.encode(errors="replace"))
        self.is_written = True
