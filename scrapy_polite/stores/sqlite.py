"""A SQLite file, shared by the processes of one machine and kept from run to run."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from scrapy_polite._util.machine import machine
from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.policy.recall import SET_BACK
from scrapy_polite.stores.records import Record
from scrapy_polite.stores.swapping import Swap, Swapped, Unreachable

FORMAT = 2  # a file gains any table that it lacks when it is opened
BUSY_TIMEOUT = 2.0
PURGE_EVERY = 60.0
_HEADER = b"SQLite format 3\0"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS polite_format (version INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS polite_keys (
    key TEXT PRIMARY KEY, state TEXT NOT NULL, expires REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS polite_clock (id INTEGER PRIMARY KEY, last_written REAL NOT NULL);
CREATE TABLE IF NOT EXISTS polite_records (
    name TEXT PRIMARY KEY, expires REAL NOT NULL, text TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS polite_records_by_expiry ON polite_records (expires);
"""
# Each write deletes only a few expired records, so that it never keeps the file locked for long.
_PURGE_RECORDS = """
DELETE FROM polite_records
WHERE rowid IN (SELECT rowid FROM polite_records WHERE expires <= ? LIMIT 50)
"""
_READ_RECORDS = "SELECT name, text FROM polite_records WHERE name BETWEEN ? AND ? AND +expires > ?"


class SqliteBackend:
    """Compares and swaps key states in one transaction. A `Swapper` calls it from a thread."""

    def __init__(self, path: Path, prefix: str) -> None:
        self.name = f"sqlite:///{path}"
        self._prefix, self._records_prefix = f"{prefix}key:", prefix
        self._purged_at = 0.0
        self.epoch = machine().time() - machine().monotonic()
        self._is_prepared = False
        # The last connection to close deletes the write-ahead log.
        self._is_alone = not os.path.exists(f"{path}-wal")  # noqa: PTH110  (it cannot raise)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise SettingError(f"POLITE_STORE: cannot open {path}: {error}") from None
        try:
            self._prepare()
        except FormatError:
            self.close()
            raise
        except sqlite3.Error as error:
            if "locked" not in str(error):  # a busy file is prepared on first use
                self.close()
                raise SettingError(f"POLITE_STORE: cannot use {path}: {error}") from None

    def swap(self, swaps: Sequence[Swap], earliest: float, latest: float) -> Swapped:
        with self._transaction() as now:
            found = [self._read(swap.key, now) for swap in swaps]
            if not earliest <= now <= latest or found != [swap.expected for swap in swaps]:
                return Swapped(now, found)
            self._db.executemany(
                "INSERT OR REPLACE INTO polite_keys VALUES (?, ?, ?)",
                [(self._prefix + s.key, s.new, now + s.keep_for) for s in swaps if s.new],
            )
            if any(swap.new for swap in swaps):
                self._db.execute("INSERT OR REPLACE INTO polite_clock VALUES (1, ?)", (now,))
            if now - self._purged_at > PURGE_EVERY:
                self._db.execute("DELETE FROM polite_keys WHERE expires <= ?", (now,))
                self._purged_at = now
            return Swapped(now, None)

    def keys(self) -> list[str]:
        return list(self.read_all())

    def read_all(self) -> dict[str, str]:
        with self._transaction("DEFERRED") as now:
            rows = self._db.execute("SELECT key, state FROM polite_keys WHERE expires > ?", (now,))
            return {
                key[len(self._prefix) :]: text for key, text in rows if key.startswith(self._prefix)
            }

    def put_records(self, records: Sequence[Record]) -> None:
        with self._transaction() as now:
            self._db.executemany(
                "INSERT OR REPLACE INTO polite_records VALUES (?, ?, ?)",
                [(self._records_prefix + r.name, now + r.keep_for, r.text) for r in records],
            )
            self._db.execute(_PURGE_RECORDS, (now,))

    def read_records(self, kind: str, first: str = "") -> dict[str, str]:
        prefix = self._records_prefix + kind
        with self._transaction("DEFERRED") as now:
            rows = self._db.execute(_READ_RECORDS, (prefix + first, f"{prefix}~", now))
            return {name[len(prefix) :]: text for name, text in rows}

    def close(self) -> None:
        self._db.close()

    def _prepare(self) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.executescript(_SCHEMA)
        (version,) = self._db.execute("SELECT max(version) FROM polite_format").fetchone()
        if version in (None, 1):
            self._db.execute("INSERT OR IGNORE INTO polite_format VALUES (?)", (FORMAT,))
        elif version != FORMAT:
            raise FormatError.newer(self.name, version, FORMAT)
        # The time of a clock that was fast is dropped, unless a running process still keeps it.
        if self._is_alone and self._last_written() > machine().time() + SET_BACK:
            self._db.execute("DELETE FROM polite_clock")
        self._is_prepared = True

    def _last_written(self) -> float:
        (written,) = self._db.execute("SELECT max(last_written) FROM polite_clock").fetchone()
        return float(written or 0)

    def _now(self) -> float:
        """The time of day, except that it runs on steadily when the machine's clock is set back."""
        latest = max(machine().time(), self._last_written())
        self.epoch = max(self.epoch, latest - machine().monotonic())
        return self.epoch + machine().monotonic()

    def _read(self, key: str, now: float) -> str:
        query = "SELECT state FROM polite_keys WHERE key = ? AND expires > ?"
        row = self._db.execute(query, (self._prefix + key, now)).fetchone()
        return str(row[0]) if row else ""

    @contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[float]:
        try:
            if not self._is_prepared:
                self._prepare()
            with self._db:
                self._db.execute(f"BEGIN {kind}")
                yield self._now()
        except sqlite3.Error as error:
            raise Unreachable(str(error)) from None


def refuse_other_file(path: Path) -> None:
    """For `scrapy polite check`, which must not open the store, since that would change it."""
    with suppress(OSError), path.open("rb") as file:
        if not _HEADER.startswith(file.read(len(_HEADER))):
            raise SettingError(f"POLITE_STORE: {path} is not a SQLite file")
