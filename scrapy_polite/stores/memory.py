"""The store of a single process, which JOBDIR saves and restores."""

from __future__ import annotations

import json
import logging
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from scrapy_polite._util.clock import Clock
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores import codec
from scrapy_polite.stores.base import Change, Store, T
from scrapy_polite.stores.table import StateTable

logger = logging.getLogger(__name__)

STATE_FILE = "polite-state.jsonl"
MIN_LINES_TO_REWRITE = 1000  # the file is written afresh once most of its lines are outdated


class MemoryStore(Store):
    """Applies each of the gate's updates at once, to a dict."""

    name = "memory"
    is_shared = False

    def __init__(self, clock: Clock, jobdir: Path | None = None) -> None:
        self._clock = clock
        self._states = StateTable()
        self._appended = 0
        self._file = jobdir / STATE_FILE if jobdir else None
        if self._file and self._file.exists():
            self._states.update(_load(self._file))
            self._save(self._file)  # so that nothing is appended to a torn line

    def update(self, keys: Sequence[str], change: Change[T], then: Callable[[T], None]) -> None:
        now = self._clock.seconds()
        before = [self._states.get(key) or KeyState(now) for key in keys]
        after, result = change(before, now)
        for key, old, new in zip(keys, before, after, strict=True):
            if new is not old:
                self._states.put(key, new, now)
                if self._file and (new.hold is not old.hold or new.spent is not old.spent):
                    self._append(self._file, key, new)
        then(result)

    def peek(self, key: str) -> KeyState | None:
        return self._states.get(key)

    def now(self) -> float:
        return self._clock.seconds()

    async def close(self) -> None:
        if self._file:
            self._save(self._file)

    def _append(self, path: Path, key: str, state: KeyState) -> None:
        """Written at once, so that a hold or a spent quota outlives even a killed process."""
        try:
            self._appended += 1
            if self._appended > MIN_LINES_TO_REWRITE + len(self._states):
                self._appended = 0
                self._save(path)
            else:
                with path.open("a", encoding="ascii") as file:
                    file.write(_line(key, state))
        except OSError as error:
            logger.warning("A limit could not be saved, so only this run knows of it: %s", error)

    def _save(self, path: Path) -> None:
        now = self._clock.seconds()
        expired = [key for key, state in self._states.items() if state.expires_at <= now]
        for key in expired:
            del self._states[key]
        draft = path.with_suffix(".tmp")
        with draft.open("w", encoding="ascii") as file:
            file.writelines(_line(key, state) for key, state in self._states.items())
        draft.replace(path)


def _line(key: str, state: KeyState) -> str:
    return codec.encode(state._replace(lanes=()), key=key) + "\n"


def _is_torn(line: bytes) -> bool:
    if line.endswith(b"\n"):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _load(path: Path) -> Iterator[tuple[str, KeyState]]:
    """A later line replaces an earlier one. A last line that a crash tore is passed over."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.removeprefix(BOM_UTF8).strip() and not _is_torn(line):
                state, record = codec.decode_labelled(line, f"Line {number} of {path}")
                yield str(record.get("key")), state
