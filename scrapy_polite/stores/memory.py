"""The store in memory: that of the whole process, or with ``"memory"`` that of one crawl."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from scrapy_polite._util.clock import Clock
from scrapy_polite.policy.recall import for_a_later_run
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Change, Store, T
from scrapy_polite.stores.state_file import NAME, StateFile
from scrapy_polite.stores.table import StateTable


class Budgets:
    """The states of some keys, and the stores of the running crawls that share them."""

    def __init__(self, *, outlive_crawls: bool = False) -> None:
        self.outlive_crawls = outlive_crawls
        self.states = StateTable()
        self.stores: list[MemoryStore] = []


@cache
def budgets_of_the_process(project: Path | None, prefix: str) -> Budgets:
    """Each project, and each POLITE_STORE_PREFIX within it, has budgets of its own."""
    return Budgets(outlive_crawls=True)


class MemoryStore(Store):
    """Applies each of the gate's updates at once, to a dict, and tells the other crawls of it."""

    name = "memory"
    is_shared = False

    def __init__(
        self, clock: Clock, jobdir: Path | None = None, budgets: Budgets | None = None
    ) -> None:
        self._clock = clock
        self._budgets = budgets = budgets or Budgets()
        self._states = budgets.states
        self._jobdir = jobdir and StateFile(jobdir / NAME, self._states, self.now())
        budgets.stores.append(self)

    def update(self, keys: Sequence[str], change: Change[T], then: Callable[[T], None]) -> None:
        now = self.now()
        before = [self.peek(key) or KeyState(now) for key in keys]
        after, result = change(before, now)
        for key, old, new in zip(keys, before, after, strict=True):
            if new is not old:
                self._states.put(key, new, now)
                self._note(key, old, new, now)
        then(result)

    def peek(self, key: str) -> KeyState | None:
        return self._states.get(key)

    def now(self) -> float:
        return self._clock.seconds()

    async def close(self) -> None:
        stores = self._budgets.stores
        if self._jobdir:
            self._jobdir.close(self.now())
        if self in stores:
            stores.remove(self)
        if not stores and self._budgets.outlive_crawls:
            self._states.update({key: for_a_later_run(s) for key, s in self._states.items()})

    def _note(self, key: str, old: KeyState, new: KeyState, now: float) -> None:
        """Tell the file and the other crawls that the key has changed."""
        self._copy_to_jobdir(key, old, new, now)
        if len(stores := self._budgets.stores) > 1 and self in stores:
            # The crawl that has just used the key is the last to hear that it is free again.
            stores.remove(self)
            for other in stores:
                other.on_change(key)
            stores.append(self)

    def _copy_to_jobdir(self, key: str, old: KeyState, new: KeyState, now: float) -> None:
        if self._jobdir:
            self._jobdir.note(key, old, new, now)
