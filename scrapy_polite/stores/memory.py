"""The store of a single process, which JOBDIR saves and restores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from scrapy_polite._util.clock import Clock
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Change, Store, T
from scrapy_polite.stores.state_file import NAME, StateFile
from scrapy_polite.stores.table import StateTable


class MemoryStore(Store):
    """Applies each of the gate's updates at once, to a dict."""

    name = "memory"
    is_shared = False

    def __init__(self, clock: Clock, jobdir: Path | None = None) -> None:
        self._clock = clock
        self._states = StateTable()
        self._file = jobdir and StateFile(jobdir / NAME, self._states, clock.seconds())

    def update(self, keys: Sequence[str], change: Change[T], then: Callable[[T], None]) -> None:
        before = self.read(keys, now := self._clock.seconds())
        after, result = change(before, now)
        self.write(keys, before, after, now)
        then(result)

    def read(self, keys: Sequence[str], now: float) -> list[KeyState]:
        return [self._states.get(key) or KeyState(now) for key in keys]

    def write(
        self, keys: Sequence[str], before: Sequence[KeyState], after: Sequence[KeyState], now: float
    ) -> None:
        """Store a change to what `read` has just given. The loop must not have run in between."""
        for level, key in enumerate(keys):
            if (new := after[level]) is not before[level]:
                self._states.put(key, new, now)
                if self._file:
                    self._file.note(key, before[level], new, now)

    def peek(self, key: str) -> KeyState | None:
        return self._states.get(key)

    def now(self) -> float:
        return self._clock.seconds()

    async def close(self) -> None:
        if self._file:
            self._file.close(self._clock.seconds())
