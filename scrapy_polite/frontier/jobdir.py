"""The local frontier's part of JOBDIR: opening it, and riding out a disk that refuses writes."""

from __future__ import annotations

import logging
import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

from scrapy import Request, Spider
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy import jobdir
from scrapy_polite._scrapy.queues import stock_disk_requests
from scrapy_polite._util.clock import Alarm
from scrapy_polite.crawl.context import QUEUE_FULL, QUEUE_LOST
from scrapy_polite.crawl.runtime import QUEUE_FILE, Runtime
from scrapy_polite.errors import FormatError
from scrapy_polite.frontier.disk_queues import DiskQueues, damaged
from scrapy_polite.frontier.order import AFTER_THE_REST
from scrapy_polite.gate.line import UNTHROTTLED

logger = logging.getLogger("scrapy_polite")

RETRY_EVERY = 0.25
MAX_UNWRITTEN_MARKS = 64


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
        self._path = folder / QUEUE_FILE
        self._wake = wake
        try:
            self.queues = self._open(folder, spider)
        except Exception:
            jobdir.keep_spider_state(runtime.crawler)
            raise
        self._writes = self.queues.writes
        self._writes.on_error = self._got_stuck
        self._seen = jobdir.SeenFile.put_into(dupefilter)
        self._flush_feeds = jobdir.feed_flusher(runtime.crawler)
        self._stuck_at = 0.0
        self._retry = Alarm(runtime.clock, self._try_again)
        self._seen_size = _size(folder / jobdir.SEEN_FILE) or 0
        self.queues.vouch_for(self._seen_size if self._seen else None)
        self.queues.checkpoint()  # or that note would be lost together with the -wal file

    @property
    def is_stuck(self) -> bool:
        return self._writes.error is not None

    def queued(self) -> None:
        """A request has been queued, so its mark in the dupefilter may follow it to the disk."""
        if self._seen and len(self._seen.marks) >= MAX_UNWRITTEN_MARKS:
            self._write_marks()

    def done(self, request: Request) -> None:
        self._write_marks()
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
        self._write_marks()
        self.queues.vouch_for(None)
        self._retry.cancel()
        if not self._writes.catch_up():
            logger.error(
                "%s is behind, since the disk refuses to write: %s. Make room and run again with "
                "this JOBDIR. The crawl then goes on from the last moment that was saved.",
                self._path,
                self._writes.error,
            )
        self.queues.close()

    def _open(self, folder: Path, spider: Spider) -> DiskQueues:
        queues = open_queues(self._path, spider)
        try:
            self._take_over(folder / "requests.queue", queues)
            jobdir.drop_empty_spider_state(folder)
        except Exception:
            queues.close()
            raise
        return queues

    def _take_over(self, folder: Path, queues: DiskQueues) -> None:
        """Move in the requests that Scrapy's own scheduler left."""
        if not (folder / "active.json").exists():
            return
        numbers = count(queues.last_number + 1)
        with queues.all_or_nothing():
            for request in stock_disk_requests(self._runtime.crawler, folder):
                if request.meta.get("download_slot") == urlparse_cached(request).hostname:
                    del request.meta["download_slot"]  # Scrapy wrote that, not the user
                route, number = self._runtime.route(request), next(numbers)
                key = route.key if route else UNTHROTTLED
                order = number + AFTER_THE_REST * bool(request.meta.get("is_start_request"))
                queues.push(key, request, order, None, number)  # the gate waits out any delay
        (folder / "active.json").unlink()
        shutil.rmtree(folder)

    def _write_marks(self) -> None:
        if (seen := self._seen) and seen.marks:
            marks, seen.marks = b"".join(seen.marks), []
            self._seen_size += len(marks)
            self.queues.vouch_for(self._seen_size)  # first, so that a kill here is no alarm
            self._writes.make(partial(seen.append, marks))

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


def forget_unsaved(folder: Path, spider: Spider) -> None:
    """Cut requests.seen back to the moment that the queue shows, before a dupefilter reads it.

    A power cut may take the end of the queue's journal, and spare the marks that followed. Those
    requests would be dropped as duplicates when the pages that link to them are fetched again.
    """
    path, seen = folder / QUEUE_FILE, folder / jobdir.SEEN_FILE
    if not (_size(path) and _size(_journal_of(path))):
        return
    # The scheduler meets the same error when it opens, and refuses the start there.
    with suppress(FormatError, OSError), closing(open_queues(path, spider)) as queues:
        if (size := queues.vouched_size()) is not None and size < seen.stat().st_size:
            os.truncate(seen, size)
            logger.warning(
                "%s lacks the last moments of the previous run, as after a power cut. The pages "
                "of those moments are fetched again.",
                path,
            )


def open_queues(path: Path, spider: Spider) -> DiskQueues:
    # A queue with nothing left in it is deleted, so an empty file has lost its contents.
    journal = _journal_of(path)
    seen_size, has_journal = _size(path.with_name(jobdir.SEEN_FILE)) or 0, bool(_size(journal))
    size, has_had_requests = _size(path), bool(seen_size) or has_journal
    if size == 0 and has_had_requests:
        raise damaged(path, "it is empty")
    may_be_new = size is None or not has_had_requests
    try:
        # If the journal is there, a longer requests.seen is no damage: `forget_unsaved` cuts it.
        return DiskQueues(path, spider, may_be_new, seen_size=0 if has_journal else seen_size)
    except FormatError:
        if size is None:  # a full disk has left a stub, which the next start would take for damage
            for stub in path, journal:
                stub.unlink(missing_ok=True)
        raise


def _journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _is_damage(error: Exception) -> bool:
    return isinstance(error, sqlite3.Error) and not isinstance(error, sqlite3.OperationalError)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None
