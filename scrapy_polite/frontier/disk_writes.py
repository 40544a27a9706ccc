"""Makes the writes to JOBDIR in order, and keeps those that the disk refuses for later."""

from __future__ import annotations

import sqlite3
from collections import deque
from collections.abc import Callable


class Writes:
    """No write overtakes one that has failed, so the files always show some moment of the crawl.

    A page is therefore done on disk only if all that it yielded is there too.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None  # while it is set, the files are behind
        self.on_error: Callable[[Exception], None] = lambda _error: None
        self._waiting: deque[Callable[[], object]] = deque()

    def make(self, write: Callable[[], object]) -> None:
        self._waiting.append(write)
        if self.error is None and not self.catch_up():
            assert self.error
            self.on_error(self.error)

    def fail(self, error: Exception) -> None:
        """For a read that has failed."""
        if self.error is None:
            self.error = error
            self.on_error(error)

    def catch_up(self) -> bool:
        try:
            while self._waiting:
                self._waiting[0]()
                self._waiting.popleft()
        except (sqlite3.Error, OSError) as error:
            self.error = error
            return False
        self.error = None
        return True
