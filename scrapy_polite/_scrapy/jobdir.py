"""The files that Scrapy itself keeps for a crawl: its feeds, its state and what it has seen."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.dupefilters import RFPDupeFilter
from scrapy.extensions.feedexport import FeedExporter
from scrapy.extensions.spiderstate import SpiderState

SEEN_FILE, STATE_FILE = "requests.seen", "spider.state"
_KEPT_STATE_FILE = "polite-spider.state"


class Marks:
    """The set in which Scrapy's dupefilter marks requests as seen, and the file behind that set."""

    def __init__(self, dupefilter: Any) -> None:
        self._file = dupefilter.file
        self._is_binary = hasattr(dupefilter, "_fingerprints")  # earlier versions keep text
        self._known = dupefilter._fingerprints if self._is_binary else dupefilter.fingerprints
        self.of: Callable[[Request], str] = dupefilter.request_fingerprint

    @classmethod
    def of_dupefilter(cls, dupefilter: Any) -> Marks | None:
        """None if the dupefilter has a test of its own, and must be asked about each request."""
        is_stock = getattr(type(dupefilter), "request_seen", None) is RFPDupeFilter.request_seen
        return cls(dupefilter) if is_stock and getattr(dupefilter, "file", None) else None

    def add(self, mark: str) -> bool:
        """Mark a request in memory alone, and return whether it is new."""
        size = len(self._known)
        self._known.add(bytes.fromhex(mark) if self._is_binary else mark)
        return len(self._known) > size

    def write(self, marks: Iterable[str]) -> None:
        """Append all the marks to requests.seen, or none: half a mark would garble the rest."""
        descriptor = self._file.fileno()
        size = os.fstat(descriptor).st_size
        try:
            with open(descriptor, "ab", closefd=False) as file:
                file.writelines(map(self._as_saved, marks))
        except OSError:
            os.ftruncate(descriptor, size)
            raise

    def _as_saved(self, mark: str) -> bytes:
        if not self._is_binary:
            return f"{mark}\n".encode()
        return (len(mark) // 2).to_bytes(2, "big") + bytes.fromhex(mark)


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
    """Keep Scrapy from emptying spider.state, as it would after a refused start."""
    for extension in _extensions(crawler, SpiderState):
        crawler.signals.disconnect(extension.spider_closed, signals.spider_closed)


def copy_spider_state(folder: Path) -> None:
    """Plain Scrapy empties spider.state when it fails to start on a JOBDIR with our queue."""
    with suppress(OSError):  # the disk may be full, and the original is still there
        if (folder / STATE_FILE).stat().st_size:
            shutil.copyfile(folder / STATE_FILE, folder / _KEPT_STATE_FILE)


def drop_copy_of_spider_state(folder: Path) -> None:
    (folder / _KEPT_STATE_FILE).unlink(missing_ok=True)


def mend_spider_state(folder: Path) -> None:
    """Scrapy cannot read an empty spider.state, which a failed start or a full disk leaves."""
    path, kept = folder / STATE_FILE, folder / _KEPT_STATE_FILE
    if path.exists() and not path.stat().st_size:
        if kept.exists():
            shutil.copyfile(kept, path)
        else:
            path.unlink()


def _extensions(crawler: Crawler, kind: type) -> list[Any]:
    extensions = crawler.extensions.middlewares if crawler.extensions else ()
    return [extension for extension in extensions if isinstance(extension, kind)]
