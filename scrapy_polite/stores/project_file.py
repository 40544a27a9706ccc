"""The project's SQLite file in Scrapy's data folder. No trouble with that file stops a crawl."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from scrapy.utils.conf import closest_scrapy_cfg
from scrapy.utils.project import project_data_dir

from scrapy_polite._util.machine import machine
from scrapy_polite.errors import FormatError, NewerFormat, SettingError
from scrapy_polite.stores import codec
from scrapy_polite.stores.sqlite import SqliteBackend
from scrapy_polite.stores.swapping import ANY_TIME, Swap, Swapped, Unreachable

logger = logging.getLogger("scrapy_polite")

T = TypeVar("T")

NAME = "polite.sqlite"
# How long a locked file is waited for, and also how long a file that has failed is left alone.
PATIENCE = 30.0
TROUBLE = (OSError, SettingError, FormatError)
_DAMAGED = re.compile("not a database|malformed|unsupported file format")


def project_file() -> Path | None:
    """None outside a project. Raises OSError if the data folder cannot be made."""
    if not closest_scrapy_cfg():
        return None
    with suppress(FileExistsError):  # another process has made the folder at the same moment
        return Path(project_data_dir(), NAME)
    return Path(project_data_dir(), NAME)


def warn_unusable(error: Exception) -> None:
    logger.warning(
        "The project's file cannot be used, so the crawl goes on in memory. Meanwhile it saves "
        "nothing, and does not count other processes' requests: %s",
        str(error).removeprefix("POLITE_STORE: "),
    )


def is_lock(error: Exception) -> bool:
    return isinstance(error, Unreachable) and "locked" in str(error)


class ProjectFile:
    """A backend that sets a damaged file aside, and uses memory while the file is out of use.

    To its `Swapper`, each change between the two looks like a store that has lost its data, so the
    states that this crawl knows are carried over. Only `read_all` raises, and only it runs on the
    loop.
    """

    def __init__(self, path: Path, prefix: str) -> None:
        self.name = f"sqlite:///{path}"
        self._path = path
        self._prefix = prefix
        self._file: SqliteBackend | None = None
        self._opened_inode: int | None = None
        self._stand_in = SqliteBackend(Path(":memory:"), prefix)
        self._retry_at = 0.0
        self._has_warned = False

    def now(self) -> float:
        return self._stand_in.epoch + machine().monotonic()

    def read_all(self) -> dict[str, str]:
        return self._with_file(SqliteBackend.read_all)

    def swap(self, swaps: Sequence[Swap], earliest: float, latest: float) -> Swapped:
        began = machine().monotonic()
        while machine().monotonic() >= self._retry_at:
            try:
                return self._with_file(lambda file: _swap_sound(file, swaps, earliest, latest))
            except TROUBLE as error:
                if is_lock(error) and machine().monotonic() < began + PATIENCE:
                    machine().event().wait(PATIENCE / 100)
                    continue
                if not self._has_warned:
                    warn_unusable(error)
                self._has_warned, self._retry_at = True, machine().monotonic() + PATIENCE
        return self._stand_in.swap(swaps, earliest, latest)

    def try_again(self) -> None:
        self._retry_at = 0.0

    def keys(self) -> list[str]:
        return list(self.read_all())

    def close(self) -> None:
        self._close_file()
        self._stand_in.close()

    def _with_file(self, use: Callable[[SqliteBackend], T]) -> T:
        inode = self._inode() if self._file is None else self._opened_inode
        try:
            return self._use(use, inode)
        except TROUBLE as error:
            self._close_file()
            if not _DAMAGED.search(str(error)):
                raise
            if inode == self._inode():  # or else another process has set it aside already
                self._set_aside(error)
            return self._use(use, self._inode())

    def _use(self, use: Callable[[SqliteBackend], T], inode: int | None) -> T:
        if self._file is None:
            self._file = SqliteBackend(self._path, self._prefix)
            self._opened_inode = inode or self._inode()
        self._file.epoch = max(self._file.epoch, self._stand_in.epoch)
        result = use(self._file)
        self._stand_in.epoch = self._file.epoch
        return result

    def _inode(self) -> int | None:
        with suppress(OSError):
            return self._path.stat().st_ino
        return None

    def _set_aside(self, error: Exception) -> None:
        aside = self._path.replace(f"{self._path}.damaged")
        for suffix in ("-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        why = str(error).rpartition(": ")[2]
        logger.warning("The project's file is damaged (%s), and is set aside as %s", why, aside)

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def _swap_sound(
    file: SqliteBackend, swaps: Sequence[Swap], earliest: float, latest: float
) -> Swapped:
    """A state that is damaged is dropped, since its key could otherwise never be saved again."""
    reply = file.swap(swaps, earliest, latest)
    found = list(reply.found or ())
    for n, (swap, text) in enumerate(zip(swaps, found, strict=False)):
        try:
            if text not in ("", swap.expected):
                codec.decode(text, f"The state of {swap.key!r}")
        except NewerFormat:
            raise
        except FormatError:
            file.swap([Swap(swap.key, text, text, keep_for=0)], *ANY_TIME)
            found[n] = ""
    return reply._replace(found=found) if found else reply
