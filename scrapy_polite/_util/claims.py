"""Tells whether another running crawl is using a file."""

from __future__ import annotations

import secrets
from contextlib import suppress
from glob import escape
from pathlib import Path

from filelock import FileLock

from scrapy_polite._util.machine import machine

# A marker that is younger than this may be about to be locked, so it is not cleared away.
MIN_AGE_OF_LEFTOVER = 60.0


class Claim:
    """A locked marker beside *path*, which a crawl holds for as long as it writes that file.

    The operating system unlocks the marker if its process is killed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._marker = path.with_name(f".{path.name}.{secrets.token_hex(4)}.lock")
        self._lock = FileLock(self._marker, timeout=1, thread_local=False)
        if path.is_file() or (path.parent.is_dir() and not path.exists()):  # no device or pipe
            with suppress(OSError):  # whoever writes the file reports a folder that is unfit
                self._lock.acquire()

    def has_peer(self) -> bool:
        return is_claimed(self._path, but_for=self._marker)

    def release(self) -> None:
        with suppress(OSError):
            self._lock.release()
            self._marker.unlink()


def is_claimed(path: Path, but_for: Path | None = None) -> bool:
    markers = path.parent.glob(f".{escape(path.name)}.*.lock")
    return any(_is_locked(marker) for marker in markers if marker != but_for)


def _is_locked(marker: Path) -> bool:
    try:
        age = machine().time() - marker.stat().st_mtime
        with FileLock(marker, timeout=0):
            pass
        if age > MIN_AGE_OF_LEFTOVER:
            marker.unlink()
    except TimeoutError:
        return True
    except OSError:
        pass  # its owner has just removed it
    return False
