"""The local frontier's part of JOBDIR: opening it, and riding out a disk that refuses writes."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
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
from scrapy_polite.frontier.order import FIFO, Order
from scrapy_polite.gate.line import UNTHROTTLED

logger = logging.getLogger("scrapy_polite")

RETRY_EVERY = 0.25


class JobDir:
    """Opens and closes the disk queues for the local scheduler, and retries refused writes.

    The scheduler hands out nothing while `is_stuck`. *wake* is called when that ends.
    """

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
        with opening(folder, spider, self.marks) as self.queues:
            if stock.has_stock_requests(folder):
                self._take_over()
            self.queues.checkpoint()  # or a lost -wal file would lose the requests taken over
            stock.bar(folder)
        self._writes = self.queues.writes
        self._writes.on_error = self._got_stuck
        self._flush_feeds = jobdir.feed_flusher(runtime.crawler)
        self._stuck_at = 0.0
        self._retry = Alarm(runtime.clock, self._try_again)
        if self._writes.error:  # the disk has refused the checkpoint
            self._got_stuck(self._writes.error)
        runtime.crawler.signals.connect(self._copy_spider_state, signals.engine_stopped)

    @property
    def is_stuck(self) -> bool:
        return self._writes.error is not None

    def done(self, request: Request) -> None:
        self._writes.make(self._flush_feeds)  # or a kill would lose the items of a finished page
        self.queues.done(request)

    def why_incomplete(self) -> str | None:
        """An explanation, if some saved requests could not be read."""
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

    def _take_over(self) -> None:
        """Move in the requests that Scrapy's own scheduler left."""
        with self.queues.all_or_nothing():
            for request in stock.stock_disk_requests(self._runtime.crawler, self._folder):
                if request.meta.get("download_slot") == urlparse_cached(request).hostname:
                    del request.meta["download_slot"]  # Scrapy wrote that, not the user
                route = self._runtime.route(request)
                # They come in the order in which they are to leave. The lobby waits out any delay.
                self.queues.push(route.key if route else UNTHROTTLED, request, Order(FIFO, FIFO))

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


@contextmanager
def opening(folder: Path, spider: Spider, marks: jobdir.Marks | None) -> Iterator[DiskQueues]:
    """Open the disk queues, and tell the dupefilter what it has seen. Raises FormatError.

    An error here or in the block refuses the start, and leaves spider.state as it was.
    """
    with ExitStack() as on_refusal:
        on_refusal.callback(jobdir.keep_spider_state, spider.crawler)
        queues = on_refusal.enter_context(closing(_open_file(folder, spider)))
        if marks:
            for mark in queues.marks():
                marks.add(mark)
        jobdir.mend_spider_state(folder)
        yield queues
        on_refusal.pop_all()


def _open_file(folder: Path, spider: Spider) -> DiskQueues:
    path = folder / QUEUE_FILE
    size, is_barred = _size(path), stock.is_barred(folder)
    # A queue with nothing left in it is deleted, so an empty file has lost its contents.
    has_had_requests = is_barred or bool(
        _size(folder / jobdir.SEEN_FILE) or _size(_journal_of(path))
    )
    if (size == 0 and has_had_requests) or (size is None and is_barred):
        raise damaged(path, "it is gone" if size is None else "it is empty")
    try:
        return DiskQueues(path, spider, may_be_new=size is None or not has_had_requests)
    except FormatError:
        if size is None:  # a full disk has left a stub, which the next start would take for damage
            for stub in path, _journal_of(path):
                stub.unlink(missing_ok=True)
        raise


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
