"""The files that Scrapy itself keeps for a crawl: its feeds, its state and what it has seen."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scrapy import signals
from scrapy.crawler import Crawler
from scrapy.dupefilters import RFPDupeFilter
from scrapy.extensions.feedexport import FeedExporter
from scrapy.extensions.spiderstate import SpiderState

SEEN_FILE = "requests.seen"


class SeenFile:
    """Stands in for the file of Scrapy's dupefilter, and keeps its marks until they are taken.

    A request that is marked as seen on disk, but is not in the saved queue, is lost for good.
    """

    def __init__(self, file: Any) -> None:
        self.marks: list[bytes] = []
        self._file = file

    @classmethod
    def put_into(cls, dupefilter: object) -> SeenFile | None:
        if not isinstance(dupefilter, RFPDupeFilter) or not getattr(dupefilter, "file", None):
            return None
        seen = vars(dupefilter)["file"] = cls(dupefilter.file)
        return seen

    def write(self, mark: str | bytes) -> None:
        self.marks.append(mark.encode() if isinstance(mark, str) else mark)

    def append(self, data: bytes) -> None:
        """Write all of it or nothing: half a mark would garble every later one."""
        descriptor = self._file.fileno()
        size = os.fstat(descriptor).st_size
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except OSError:
            os.ftruncate(descriptor, size)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def feed_flusher(crawler: Crawler) -> Callable[[], None]:
    """A function that hands the items in each plain feed file's buffer to the operating system."""
    exporters = _extensions(crawler, FeedExporter)

    def flush() -> None:
        for exporter in exporters:
            for slot in getattr(exporter, "slots", ()):
                file = getattr(slot, "file", None)  # it may be a pipe, whose reader can leave
                if isinstance(file, io.BufferedWriter) and not file.closed and file.seekable():
                    file.flush()

    return flush


def keep_spider_state(crawler: Crawler) -> None:
    """If a start is refused, Scrapy empties spider.state, which it has not read yet."""
    for extension in _extensions(crawler, SpiderState):
        crawler.signals.disconnect(extension.spider_closed, signals.spider_closed)


def drop_empty_spider_state(folder: Path) -> None:
    """Scrapy cannot read an empty one, which is what a full disk leaves of it."""
    path = folder / "spider.state"
    if path.exists() and not path.stat().st_size:
        path.unlink()


def _extensions(crawler: Crawler, kind: type) -> list[Any]:
    extensions = crawler.extensions.middlewares if crawler.extensions else ()
    return [extension for extension in extensions if isinstance(extension, kind)]
