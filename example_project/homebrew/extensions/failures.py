"""Reports the pages that a crawl could not get, apart from its items."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from scrapy import Spider, signals
from scrapy.crawler import Crawler

logger = logging.getLogger(__name__)

# A signal, sent with `url` and `reason`. Failures yielded as items would be counted as results.
page_failed = object()


class FailureReport:
    """Logs each failure, and writes them all to FAILURES_FILE when the spider closes."""

    def __init__(self, path_template: str) -> None:
        self._path_template = path_template
        self._failures: list[dict[str, str]] = []

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> FailureReport:
        extension = cls(crawler.settings["FAILURES_FILE"])
        crawler.signals.connect(extension.add, page_failed)
        crawler.signals.connect(extension.write, signals.spider_closed)
        return extension

    def add(self, url: str, reason: str) -> None:
        logger.warning("Failed %s: %s", url, reason)
        self._failures.append({"url": url, "reason": reason})

    def write(self, spider: Spider) -> None:
        path = Path(self._path_template % {"name": spider.name})
        path.parent.mkdir(parents=True, exist_ok=True)
        # Written even when empty, so that an earlier run's failures do not linger.
        path.write_text("".join(f"{json.dumps(row)}\n" for row in self._failures), "utf-8")
        logger.info("Stored %d failures in: %s", len(self._failures), path)
