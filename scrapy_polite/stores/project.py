"""The store of a project that names none: memory, and the project's file.

Most keys stay in memory, since a file would double the CPU that a page costs. The file only
*remembers* them: it is read once at the start, and is written at a hold and at closing.

A key with a limit that the user has written is *live*. Each of its updates goes to the file, so
the limit binds all of the project's processes together. An update is atomic, so any key that shares
one with a live key becomes live too. Memory keeps a copy of each live key, for JOBDIR and for the
other crawls of this process.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from scrapy_polite._util.clock import Clock
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import names
from scrapy_polite.config.keys import Keys
from scrapy_polite.errors import FormatError
from scrapy_polite.policy.recall import as_of, for_a_later_run, merged
from scrapy_polite.policy.state import KeyState, longer
from scrapy_polite.stores import codec
from scrapy_polite.stores.base import Change, T
from scrapy_polite.stores.memory import Budgets, MemoryStore
from scrapy_polite.stores.project_file import ProjectFile
from scrapy_polite.stores.shared import SharedStore
from scrapy_polite.stores.table import MAX_KEYS

logger = logging.getLogger("scrapy_polite")

# What is saved at closing binds the next run, so closing waits this long for a file that is locked.
CLOSING_TIME = 10.0
_UNKNOWN = KeyState()


class ProjectStore(MemoryStore):
    """Sends each of the gate's updates either to memory or to the file."""

    def __init__(
        self,
        clock: Clock,
        jobdir: Path | None,
        budgets: Budgets,
        keys: Keys,
        file: ProjectFile,
        texts: dict[str, str] | None,
    ) -> None:
        """*texts* are the file's states. They are None if it was locked, and every key is live."""
        self._keys = keys
        self._file = file
        self._shared = SharedStore(file, clock, None, logger.error, CLOSING_TIME)
        self._is_all_live = texts is None
        # A state is decoded only when its key is met. Version 0.2.0 left secrets in the names of
        # keys, so each state is also listed under the name that its key has today.
        texts = texts or {}
        self._texts = {names.storable(key): text for key, text in texts.items()} | texts
        self._set_keys = {key for key, text in texts.items() if '"overrides":' in text}
        self._live = Recent[str, None](MAX_KEYS)
        self._bases = Recent[str, KeyState](MAX_KEYS)  # as memory and the file last agreed on them
        self._recalled: set[str] = set()
        self.is_shared = bool(keys.rules.with_limits or self._set_keys or self._is_all_live)
        self.name = f"memory, remembered in {file.name}"
        if self.is_shared:
            self.name = f"{file.name} for the keys with a limit of yours, and memory for the rest"
        # An operator may have changed the file since this process last crawled.
        for key in () if budgets.stores else budgets.states.keys() & self._texts.keys():
            del budgets.states[key]
        super().__init__(clock, jobdir, budgets)
        for key, known in list(self._states.items()):
            self._recall(key, known)

    def update(self, keys: Sequence[str], change: Change[T], then: Callable[[T], None]) -> None:
        if not (self.is_shared and any(map(self._is_live, keys))):
            super().update(keys, change, then)
            return
        for key in keys:
            if key not in self._live and (known := self._in_memory(key)):
                self._save(key, known)
            self._live.put(key, None)
        self._shared.update(keys, change, partial(self._copy_to_memory, keys, then))

    def peek(self, key: str) -> KeyState | None:
        return (key in self._live and self._shared.peek(key)) or self._in_memory(key)

    def now(self) -> float:
        return self._file.now()

    def delay(self) -> float:
        return self._shared.delay()

    def take_recalled(self, key: str) -> bool:
        was_recalled = key in self._recalled
        self._recalled.discard(key)
        return was_recalled

    async def close(self) -> None:
        self.is_closed = self.is_shared
        self._file.try_again()
        for key, state in list(self._states.items()):
            self._remember(key, state)
        await self._shared.close()
        await super().close()

    def _is_live(self, key: str) -> bool:
        is_known = self._is_all_live or key in self._live or key in self._set_keys
        return is_known or self._keys.has_written_limit(key)

    def _in_memory(self, key: str) -> KeyState | None:
        return self._states.get(key) or self._recall(key)

    def _recall(self, key: str, known: KeyState | None = None) -> KeyState | None:
        """*known* is from a JOBDIR or another crawl, and may be older or newer than the file's."""
        if (text := self._texts.pop(key, None)) is None:
            return None
        with suppress(FormatError):  # the file deals with that state if it is ever to be replaced
            state = as_of(saved := codec.decode(text, key), self.now())
            if state is not saved:  # the file's copy is moved to today's time too
                self._shared.edit(key, lambda found, _: found)
            self._bases.put(key, state)
            if known:
                # The JOBDIR's last run knew of any other hold, and an operator may have ended it.
                is_later = state.departed > known.departed
                hold = state.hold if is_later or state.hold.cause == "operator" else known.hold
                overrides = state.overrides or known.overrides
                port = state.port if hold.until > max(known.hold.until, self.now()) else known.port
                state = (state if is_later else known)._replace(
                    hold=longer(hold, known.hold), port=port, overrides=overrides
                )
            # Another process may be using the key, but its requests are not ours to wait for.
            self._states[key] = state._replace(lanes=known.lanes if known else (), turns=())
            self._recalled.add(key)
        return self._states.get(key)

    def _note(self, key: str, old: KeyState, new: KeyState, now: float) -> None:
        super()._note(key, old, new, now)
        if new.hold is not old.hold:
            self._remember(key, new)

    def _remember(self, key: str, state: KeyState) -> None:
        """Keys with nothing worth keeping are passed over, since a broad crawl has many of them."""
        is_binding = state.hold.until > self.now() or state.quota or state.spent or state.aside
        is_worth_it = is_binding or state.exits.lockouts or state.has_learned or key in self._bases
        if is_worth_it and key not in self._live:
            overrides = self._bases.get(key, _UNKNOWN).overrides
            self._save(key, for_a_later_run(state)._replace(overrides=overrides))

    def _save(self, key: str, state: KeyState) -> None:
        base = self._bases.get(key, _UNKNOWN)
        self._bases.put(key, state)
        self._shared.edit(key, lambda found, now: merged(state, base, found, now))

    def _copy_to_memory(self, keys: Sequence[str], then: Callable[[T], None], result: T) -> None:
        now = self.now()
        for key in keys:
            live, base = self._shared.peek(key), self._bases.get(key, _UNKNOWN)
            if live and live is not base:
                old = self._states.get(key) or KeyState(now)
                self._bases.put(key, live)
                self._states.put(key, new := merged(live, base, old, now), now)
                self._copy_to_jobdir(key, old, new, now)
        then(result)
