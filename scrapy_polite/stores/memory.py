"""The store in memory: that of the whole process, or with ``"memory"`` that of one crawl."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from scrapy_polite._util.clock import Clock
from scrapy_polite.policy.settling import as_of, for_a_later_run
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Change, Store, T
from scrapy_polite.stores.project import ProjectMemory
from scrapy_polite.stores.state_file import NAME, StateFile
from scrapy_polite.stores.table import StateTable


class Budgets:
    """The states of some keys, and the stores of the running crawls that share them."""

    def __init__(self, *, outlive_crawls: bool = False) -> None:
        self.outlive_crawls = outlive_crawls
        self.states = StateTable()
        self.stores: list[MemoryStore] = []


@cache
def budgets_of_the_process() -> Budgets:
    return Budgets(outlive_crawls=True)


class MemoryStore(Store):
    """Applies each of the gate's updates at once, to a dict, and tells the other crawls of it."""

    name = "memory"
    is_shared = False

    def __init__(
        self,
        clock: Clock,
        jobdir: Path | None = None,
        budgets: Budgets | None = None,
        project: ProjectMemory | None = None,
    ) -> None:
        self._clock = clock
        self._budgets = budgets = budgets or Budgets()
        self._states = budgets.states
        self._project = project
        # An operator may have changed the project's memory since this process last crawled.
        if project and not budgets.stores:
            for key in [key for key in self._states if key in project]:
                del self._states[key]
        self._file = jobdir and StateFile(jobdir / NAME, self._states, clock.seconds())
        for key, saved in list(self._states.items()):
            if project and (state := project.recall(key, saved)):
                self._states[key] = as_of(state, clock.seconds())
        budgets.stores.append(self)

    def update(self, keys: Sequence[str], change: Change[T], then: Callable[[T], None]) -> None:
        now = self._clock.seconds()
        before = [self.peek(key) or KeyState(now) for key in keys]
        after, result = change(before, now)
        for key, old, new in zip(keys, before, after, strict=True):
            if new is not old:
                self._states.put(key, new, now)
                self._note(key, old, new, now)
        then(result)

    def peek(self, key: str) -> KeyState | None:
        state = self._states.get(key)
        if state is None and self._project and (state := self._project.recall(key)):
            state = self._states[key] = as_of(state, self.now())
        return state

    def now(self) -> float:
        return self._clock.seconds()

    async def close(self) -> None:
        now, stores = self._clock.seconds(), self._budgets.stores
        if self._file:
            self._file.close(now)
        if self in stores:
            stores.remove(self)
        for key, state in list(self._states.items()):
            if self._project:
                self._project.save(key, state, now)
            if not stores and self._budgets.outlive_crawls:
                self._states[key] = for_a_later_run(state)
        if self._project:
            await self._project.close()

    def _note(self, key: str, old: KeyState, new: KeyState, now: float) -> None:
        """Tell the files and the other crawls that the key has changed."""
        if self._file:
            self._file.note(key, old, new, now)
        if self._project and new.hold is not old.hold:
            self._project.save(key, new, now)
        if len(stores := self._budgets.stores) > 1 and self in stores:
            # The crawl that has just used the key is the last to hear that it is free again.
            stores.remove(self)
            for other in stores:
                other.on_change(key)
            stores.append(self)
