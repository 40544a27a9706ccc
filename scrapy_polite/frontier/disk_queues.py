"""A queue of requests for each key, in one SQLite file under JOBDIR.

A row is deleted only once its callback's output is queued, so a killed crawl resumes with it.
A request is marked as seen in the transaction that queues it, since a request that is marked on
disk but is not in the saved queue is lost for good. Requests are pickled, as in Scrapy's queues.
"""

from __future__ import annotations

import logging
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import count
from math import inf
from operator import itemgetter
from pathlib import Path
from typing import Any

from scrapy import Request, Spider
from scrapy.utils.request import request_from_dict

from scrapy_polite.config import meta
from scrapy_polite.errors import FormatError
from scrapy_polite.frontier.disk_writes import Writes
from scrapy_polite.frontier.order import Order
from scrapy_polite.gate.line import PROBE_DEPTH, pick_probe
from scrapy_polite.reporting.text import printable

logger = logging.getLogger("scrapy_polite")

FORMAT = 2
_MAX_RANK = 2**62
# due is NULL in a key's queue, a time while the request is delayed, and 0 once it is handed out.
_SCHEMA_1 = """
CREATE TABLE requests (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, rank INTEGER NOT NULL, position INTEGER NOT NULL,
    due REAL, tries INTEGER NOT NULL, request BLOB NOT NULL
);
CREATE INDEX queued ON requests (key, rank, position) WHERE due IS NULL;
CREATE INDEX delayed ON requests (due) WHERE due IS NOT NULL;
"""
# Format 1 left its marks in requests.seen, where the dupefilter still finds them.
_SCHEMA_2 = "CREATE TABLE seen (mark TEXT NOT NULL);"
_ADD_MARK = "INSERT INTO seen VALUES (?)"
_FIRST_IN_QUEUE = """
SELECT id, rank, tries FROM requests WHERE key = ? AND due IS NULL ORDER BY rank, position LIMIT ?
"""


class Unserializable(ValueError):
    """The request cannot be pickled, so the scheduler has to keep it in memory."""


class DiskQueues:
    """Holds the local scheduler's requests, with each key's length and best rank in memory."""

    place = "disk"  # as Scrapy's stats name it

    def __init__(self, path: Path, spider: Spider, may_be_new: bool = True) -> None:
        self._path = path
        self._spider = spider
        self.writes = Writes()
        self.unreadable = self.size = 0
        self.next_due = inf
        self._handed_out: dict[Request, int] = {}
        self._best_ranks: dict[str, int] = {}
        self._lengths: Counter[str] = Counter()
        self._db = sqlite3.connect(path, isolation_level=None, timeout=0)
        try:
            _prepare(self._db, path, may_be_new)
            self._load()
        except (FormatError, sqlite3.Error) as error:
            self._db.close()
            raise _refusal(path, error) from None

    def push(
        self,
        key: str,
        request: Request,
        order: Order,
        due: float | None = None,
        mark: str | None = None,
    ) -> None:
        """Raises Unserializable. *mark* is a fingerprint, and is saved as seen in either case."""
        try:
            data = pickle.dumps(request.to_dict(spider=self._spider), protocol=4)
        except (ValueError, TypeError, AttributeError, pickle.PicklingError) as error:
            if mark:
                self._write(_ADD_MARK, mark)
            raise Unserializable(str(error)) from error
        rank = max(-_MAX_RANK, min(-request.priority, _MAX_RANK))
        number = next(self._numbers)
        row = (number, key, rank, order.position(request, number), due, meta.tries(request), data)
        self.writes.make(partial(self._insert, row, mark))
        self.size += 1
        if due is None:
            self._note_queued(key, rank)
        else:
            self.next_due = min(self.next_due, due)

    def best_rank(self, key: str) -> float:
        return self._best_ranks.get(key, inf)

    def pop(self, key: str, probe_position: float | None) -> Request | None:
        """None if the request cannot be read. It then stays in the file, for the next run."""
        depth = 2 if probe_position is None else PROBE_DEPTH
        try:
            rows = self._db.execute(_FIRST_IN_QUEUE, (key, depth)).fetchall()
            if len(rows) < min(depth, self._lengths[key]):
                raise sqlite3.DatabaseError(f"requests for {printable(key)} are gone")
            row = (
                rows[0]
                if probe_position is None
                else pick_probe(rows, itemgetter(2), probe_position)
            )
            data = self._one("SELECT request FROM requests WHERE id = ?", row[0])
        except sqlite3.Error as error:
            self.writes.fail(error)
            return None
        rows.remove(row)
        self._write("UPDATE requests SET due = 0 WHERE id = ?", row[0])
        self.size -= 1
        self._lengths[key] -= 1
        if rows:
            self._best_ranks[key] = rows[0][1]
        else:
            del self._best_ranks[key], self._lengths[key]
        try:
            request = request_from_dict(pickle.loads(data), spider=self._spider)
        except Exception as error:
            message = "A saved request for %s cannot be read, and stays in %s: %s"
            logger.error(message, printable(key), self._path, printable(error))
            self.unreadable += 1
            return None
        self._handed_out[request] = row[0]
        return request

    def done(self, request: Request) -> None:
        if (row_id := self._handed_out.pop(request, None)) is not None:
            self._write("DELETE FROM requests WHERE id = ?", row_id)

    def marks(self) -> Iterator[str]:
        return (mark for (mark,) in self._db.execute("SELECT mark FROM seen"))

    def checkpoint(self) -> None:
        self._write("PRAGMA wal_checkpoint")

    def all_requests(self) -> Iterator[Request]:
        """In the order in which they were queued. Raises FormatError if any cannot be read."""
        try:
            for (data,) in self._db.execute("SELECT request FROM requests ORDER BY id"):
                yield request_from_dict(pickle.loads(data), spider=self._spider)
        except Exception as error:
            message = f"A saved request in {self._path} cannot be read: {printable(error)}"
            raise FormatError(message) from None

    def release(self, now: float) -> Iterator[str]:
        """Move the delayed requests that are due into their queues, and yield their keys."""
        if self.next_due > now:
            return
        where = "WHERE due > 0 AND due <= ?"
        try:
            rows = self._db.execute(f"SELECT key, rank FROM requests {where}", (now,)).fetchall()
            self.next_due = self._find_next_due(after=now)
        except sqlite3.Error as error:
            self.writes.fail(error)
            return
        self._write(f"UPDATE requests SET due = NULL {where}", now)
        for key, rank in rows:
            self._note_queued(key, rank)
            yield key

    def lengths(self) -> Iterable[tuple[str, int]]:
        return self._lengths.items()

    def length(self, key: str) -> int:
        return self._lengths[key]

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Make the block one transaction. Raises FormatError if the disk refuses a write."""
        try:
            with self._transaction():
                yield
                if self.writes.error:
                    raise self.writes.error
        except (sqlite3.Error, OSError) as error:
            raise FormatError(f"{self._path} cannot be written: {error}") from None

    @property
    def is_empty(self) -> bool:
        return not (self.writes.error or self.size or self._handed_out or self.unreadable)

    def close(self) -> None:
        self._db.close()

    def _insert(self, row: tuple[object, ...], mark: str | None) -> None:
        with self._transaction() if mark else nullcontext():
            self._db.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            if mark:
                self._db.execute(_ADD_MARK, (mark,))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN")
            yield

    def _load(self) -> None:
        # The requests that the last run had handed out, but not finished, are queued again.
        self._db.execute("UPDATE requests SET due = NULL WHERE due = 0")
        query = "SELECT key, min(rank), count(*) FROM requests WHERE due IS NULL GROUP BY key"
        for key, rank, length in self._db.execute(query):
            self._best_ranks[key], self._lengths[key] = rank, length
        self.size = self._one("SELECT count(*) FROM requests")
        self._numbers = count(self._one("SELECT coalesce(max(id), 0) FROM requests") + 1)
        self.next_due = self._find_next_due(after=0)

    def _write(self, query: str, *values: object) -> None:
        self.writes.make(partial(self._db.execute, query, values))

    def _note_queued(self, key: str, rank: int) -> None:
        self._best_ranks[key] = min(rank, self._best_ranks.get(key, rank))
        self._lengths[key] += 1

    def _find_next_due(self, after: float) -> float:
        return self._one("SELECT min(due) FROM requests WHERE due > ?", after) or inf

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()[0]


def read_lengths(path: Path) -> dict[str, int]:
    """How many requests each key has in the file of a crawl that is not running."""
    try:
        with closing(sqlite3.connect(path, timeout=0)) as db:
            return dict(
                db.execute("SELECT key, count(*) FROM requests WHERE key != '' GROUP BY key")
            )
    except sqlite3.Error as error:
        raise _refusal(path, error) from None


def damaged(path: Path, why: object) -> FormatError:
    return FormatError(
        f"{path} is damaged ({why}), so a resumed crawl would miss pages. Put back a copy of the "
        "whole JOBDIR, or start over with a new one."
    )


def _refusal(path: Path, error: Exception) -> Exception:
    if isinstance(error, FormatError):
        return error
    if not isinstance(error, sqlite3.OperationalError) or "no such" in str(error):
        return damaged(path, error)
    hint = " Is another crawl using this JOBDIR?" if "locked" in str(error) else ""
    return FormatError(f"{path} cannot be opened: {error}.{hint}")


def _prepare(db: sqlite3.Connection, path: Path, may_be_new: bool) -> None:
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version not in range(FORMAT + 1):
        raise FormatError.newer(str(path), version, FORMAT)
    if not (version or may_be_new):
        raise damaged(path, "its -wal file is gone")
    if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise damaged(path, " ".join(finding.split()))
    # Each change reaches the operating system at once, and so outlives a killed process.
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = NORMAL")
    db.execute("PRAGMA wal_autocheckpoint = 10000")
    if missing := "".join([_SCHEMA_1, _SCHEMA_2][version:]):
        db.executescript(f"BEGIN; {missing} PRAGMA user_version = {FORMAT}; COMMIT;")
