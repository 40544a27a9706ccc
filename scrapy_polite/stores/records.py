"""Records: named texts that crawls leave in a store for `scrapy polite`, and that expire.

No limit depends on a record, so no trouble with one may stop or slow a crawl.
"""

from __future__ import annotations

import atexit
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from scrapy_polite._util.clock import Clock
from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.stores.link import CLOSING_TIME, Link
from scrapy_polite.stores.swapping import Backend

logger = logging.getLogger("scrapy_polite")

BEAT_EVERY = 10.0
# While the store is away, only this many records wait for it.
MAX_PENDING = 24
# After a write has failed, closing gives the last one only this long.
BRIEF_CLOSING_TIME = 0.25


class Record(NamedTuple):
    name: str
    text: str
    keep_for: float


class RecordBackend(Backend, Protocol):
    """A SQLite file or a Redis, which keep records beside the keys' states."""

    def put_records(self, records: Sequence[Record]) -> None: ...

    def read_records(self, kind: str, first: str = "") -> dict[str, str]:
        """The texts whose names begin with *kind*, by the rest of their names from *first* on."""


class RecordWriter:
    """Writes one crawl's records, from a thread and a connection of its own.

    The thread also repeats the `heartbeat`, so that even a crawl whose loop is blocked is seen
    to be alive. Nothing closes a crawl that fails to start, so the thread asks *is_crawling*.
    """

    def __init__(
        self,
        open_backend: Callable[[], RecordBackend],
        is_crawling: Callable[[], bool],
        clock: Clock,
    ) -> None:
        self.heartbeat: Record | None = None
        self._open_backend = open_backend
        self._is_crawling = is_crawling
        self._backend: RecordBackend | None = None
        self._pending: dict[str, Record] = {}
        self._has_begun = self._has_warned = self._is_failing = self._is_closed = False
        self._link = Link("The records", self._work, self._finish, clock, None, logger.error)

    def put(self, record: Record) -> None:
        """It takes the place of any record of that name, written or not."""
        if not self._has_begun:
            self._has_begun = True
            atexit.register(self._write_before_exit)
        self._pending[record.name] = record
        self._link.nudge()

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await self._link.close(BRIEF_CLOSING_TIME if self._is_failing else CLOSING_TIME)

    def _work(self) -> float:
        if not self._is_crawling():
            self.heartbeat = None
            self._link.end()
        records = [self._pending.pop(name) for name in list(self._pending)][-MAX_PENDING:]
        try:
            self._backend = self._backend or self._open_backend()
            self._backend.put_records([*filter(None, [self.heartbeat]), *records])
            self._is_failing = False
        except Exception as error:
            self._is_failing = True
            self._disconnect()
            self._warn(error)
            for record in records:
                self._pending.setdefault(record.name, record)
        return BEAT_EVERY

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "`scrapy polite summary` and `status` may miss this crawl, or take it for killed, "
                "since its records cannot be written: %s",
                str(error).removeprefix("POLITE_STORE: "),
                exc_info=not isinstance(error, OSError | SettingError | FormatError),
            )

    def _write_before_exit(self) -> None:
        """A process whose crawl has failed to start would otherwise end before the first write."""
        if not self._is_closed:
            self._link.end(wait=CLOSING_TIME)

    def _finish(self) -> None:
        atexit.unregister(self._write_before_exit)
        self._disconnect()

    def _disconnect(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.close()
