"""The local frontier's part of JOBDIR: opening it, and riding out a disk that refuses writes."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from scrapy import Request, Spider, signals
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy import jobdir
from scrapy_polite._scrapy import queues as stock
from scrapy_polite._util.clock import Alarm
from scrapy_polite.config.set_up import QUEUE_FILE
from scrapy_polite.crawl.context import QUEUE_FULL, QUEUE_LOST
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.errors import FormatError
from scrapy_polite.frontier.disk_queues import DiskQueues, damaged
from scrapy_polite.frontier.order import AFTER_THE_REST
from scrapy_polite.gate.line import UNTHROTTLED

logger = logging.getLogger("scrapy_polite")

RETRY_EVERY = 0.25


class JobDir:
    """The local scheduler hands out nothing while `is_stuck`. *wake* is called when that ends."""

    def __init__(
        self,
        runtime: Runtime,
        folder: Path,
        spider: Spider,
        dupefilter: object,
        wake: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._folder = folder
        self._path = folder / QUEUE_FILE
        self.marks = jobdir.Marks.of_dupefilter(dupefilter)
        self._wake = wake
        try:
            self.queues = self._open(spider)
        except Exception:
            jobdir.keep_spider_state(runtime.crawler)
            raise
        self._writes = self.queues.writes
        self._writes.on_error = self._got_stuck
        self._flush_feeds = jobdir.feed_flusher(runtime.crawler)
        self._stuck_at = 0.0
        self._retry = Alarm(runtime.clock, self._try_again)
        runtime.crawler.signals.connect(self._copy_spider_state, signals.engine_stopped)

    @property
    def is_stuck(self) -> bool:
        return self._writes.error is not None

    def done(self, request: Request) -> None:
        self._writes.make(self._flush_feeds)  # or a kill would lose the items of a finished page
        self.queues.done(request)

    def why_incomplete(self) -> str | None:
        if not (count := self.queues.unreadable):
            return None
        return (
            f"{count} saved requests could not be read, and stay in {self._path}. If their "
            "callback was renamed, give the spider that name back and run it again"
        )

    def close(self) -> None:
        self._retry.cancel()
        if not self._writes.catch_up():
            logger.error(
                "%s is behind, since the disk refuses to write: %s. Make room and run again with "
                "this JOBDIR. The crawl then goes on from the last moment that was saved.",
                self._path,
                self._writes.error,
            )
        # With no request left, the JOBDIR becomes Scrapy's again. On a full disk it stays ours.
        with closing(self.queues), suppress(OSError):
            if self.queues.is_empty:
                if self.marks:
                    self.marks.write(self.queues.marks())
                stock.clear(self._folder)
                delete(self._folder, self.queues)

    def _open(self, spider: Spider) -> DiskQueues:
        queues = open_queues(self._folder, spider, self.marks)
        try:
            if stock.has_stock_requests(self._folder):
                self._take_over(queues)
            queues.checkpoint()  # or what was taken over would be lost together with the -wal file
            if not stock.is_barred(self._folder):
                stock.clear(self._folder)
                stock.bar(self._folder)
        except Exception:
            queues.close()
            raise
        return queues

    def _take_over(self, queues: DiskQueues) -> None:
        """Move in the requests that Scrapy's own scheduler left."""
        numbers = count(queues.last_number + 1)
        with queues.all_or_nothing():
            for request in stock.stock_disk_requests(self._runtime.crawler, self._folder):
                if request.meta.get("download_slot") == urlparse_cached(request).hostname:
                    del request.meta["download_slot"]  # Scrapy wrote that, not the user
                route, number = self._runtime.route(request), next(numbers)
                key = route.key if route else UNTHROTTLED
                order = number + AFTER_THE_REST * bool(request.meta.get("is_start_request"))
                queues.push(key, request, order, None, number)  # the lobby waits out any delay

    def _copy_spider_state(self) -> None:
        if self._path.exists():
            jobdir.copy_spider_state(self._folder)

    def _got_stuck(self, error: Exception) -> None:
        self._stuck_at = self._runtime.clock.seconds()
        self._retry.ring_within(RETRY_EVERY)
        if not _is_damage(error):
            message = "The disk refuses to write under %s, so the crawl waits for room: %s"
            logger.warning(message, self._path.parent, error)

    def _try_again(self) -> None:
        runtime, error = self._runtime, self._writes.error
        lasted = runtime.clock.seconds() - self._stuck_at
        limit = runtime.config.keys.default.rule.give_up_after
        if error and _is_damage(error):
            runtime.stop(QUEUE_LOST, str(damaged(self._path, error)).rstrip("."))
        elif self._writes.catch_up():
            logger.info("%s can be written again, after %.0f s", self._path.parent, lasted)
            self._wake()
        elif limit is not None and lasted > limit:
            runtime.stop(QUEUE_FULL, f"The disk has refused to write for {lasted:.0f} s")
        else:
            self._retry.ring_within(RETRY_EVERY)


def open_queues(folder: Path, spider: Spider, marks: jobdir.Marks | None) -> DiskQueues:
    """Open our queue, and tell the dupefilter what it has seen. Raises FormatError."""
    path = folder / QUEUE_FILE
    size, is_barred = _size(path), stock.is_barred(folder)
    # A queue with nothing left in it is deleted, so an empty file has lost its contents.
    has_had_requests = is_barred or bool(
        _size(folder / jobdir.SEEN_FILE) or _size(_journal_of(path))
    )
    if (size == 0 and has_had_requests) or (size is None and is_barred):
        raise damaged(path, "it is gone" if size is None else "it is empty")
    try:
        queues = DiskQueues(path, spider, may_be_new=size is None or not has_had_requests)
    except FormatError:
        if size is None:  # a full disk has left a stub, which the next start would take for damage
            for stub in path, _journal_of(path):
                stub.unlink(missing_ok=True)
        raise
    if marks:
        for mark in queues.marks():
            marks.add(mark)
    jobdir.mend_spider_state(folder)
    return queues


def delete(folder: Path, queues: DiskQueues) -> None:
    queues.close()
    (folder / QUEUE_FILE).unlink(missing_ok=True)
    jobdir.drop_copy_of_spider_state(folder)


def _journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _is_damage(error: Exception) -> bool:
    return isinstance(error, sqlite3.Error) and not isinstance(error, sqlite3.OperationalError)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None
