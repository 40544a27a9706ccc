"""Makes the writes to JOBDIR in order, and keeps those that the disk refuses for later."""

from __future__ import annotations

import sqlite3
from collections import deque
from collections.abc import Callable


class Writes:
    """The disk queues and the feeds write through this, and `JobDir` retries what has failed.

    No write overtakes a write that has failed, so the files always show some moment of the crawl.
    A page is therefore done on disk only if all that it yielded is there too.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None  # while it is set, the files are behind
        self.on_error: Callable[[Exception], None] = lambda _error: None
        self._waiting: deque[Callable[[], object]] = deque()

    def make(self, write: Callable[[], object]) -> None:
        self._waiting.append(write)
        if self.error is None:
            self.catch_up()

    def fail(self, error: Exception) -> None:
        """Put off all further writes. A read that has failed is reported here too."""
        if self.error is None:
            self.on_error(error)
        self.error = error

    def catch_up(self) -> bool:
        """Make the writes that wait, and return whether the disk has taken them all."""
        try:
            while self._waiting:
                self._waiting[0]()
                self._waiting.popleft()
            self.error = None
        except (sqlite3.Error, OSError) as error:
            self.fail(error)
        return self.error is None
