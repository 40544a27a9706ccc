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
        now = self._clock.seconds()
        before = [self._states.get(key) or KeyState(now) for key in keys]
        after, result = change(before, now)
        for key, old, new in zip(keys, before, after, strict=True):
            if new is not old:
                self._states.put(key, new, now)
                if self._file:
                    self._file.note(key, old, new, now)
        then(result)

    def peek(self, key: str) -> KeyState | None:
        return self._states.get(key)

    def now(self) -> float:
        return self._clock.seconds()

    async def close(self) -> None:
        if self._file:
            self._file.close(self._clock.seconds())
