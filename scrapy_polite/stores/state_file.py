"""The memory store's file under JOBDIR. A later line of a key replaces an earlier one."""

from __future__ import annotations

import json
import logging
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path

from scrapy_polite._util import files
from scrapy_polite._util.claims import Claim
from scrapy_polite.policy.settling import as_of
from scrapy_polite.policy.state import KeyState, longer
from scrapy_polite.stores import codec
from scrapy_polite.stores.table import StateTable

logger = logging.getLogger("scrapy_polite")

NAME = "polite-state.jsonl"
# A killed crawl cannot be started again sooner than this, so a shorter wait need not be saved.
MIN_WAIT_TO_SAVE = 0.5
MIN_LINES_TO_REWRITE = 1000
RETRY_EVERY = 1.0


class StateFile:
    """Loads the states into *states*. What a next run must obey is then appended at once."""

    def __init__(self, path: Path, states: StateTable, now: float) -> None:
        self._path = path
        self._states = states
        for key, saved in load(path, now).items():  # another crawl of this process may know the key
            known = states.get(key, saved)
            newer = known if known.departed > saved.departed or known.lanes else saved
            states[key] = newer._replace(hold=longer(known.hold, saved.hold))
        self._claim = Claim(path)
        self._lines = {key: line(key, state) for key, state in states.items()}
        # The file may end in a torn line, to which nothing must be appended.
        self._is_sound = False
        self._failed_at: float | None = None
        self._appended = 0

    def note(self, key: str, old: KeyState, new: KeyState, now: float) -> None:
        if not _must_outlive_a_kill(old, new, now):
            return
        latest = self._lines[key] = line(key, new)
        self._appended += 1
        if self._failed_at is not None and now - self._failed_at < RETRY_EVERY:
            return
        try:
            if self._is_sound and self._appended < MIN_LINES_TO_REWRITE + len(self._lines):
                with self._path.open("a", encoding="ascii") as file:
                    file.write(latest)
            else:
                self._rewrite()
        except OSError as error:
            self._failed(error, now)

    def close(self, now: float) -> None:
        states = self._states.items()
        self._lines = {key: line(key, state) for key, state in states if state.expires_at > now}
        try:
            self._rewrite()
        except OSError as error:
            self._failed_at = None
            self._failed(error, now)
        self._claim.release()

    def _rewrite(self) -> None:
        self._lines = {key: text for key, text in self._lines.items() if key in self._states}
        write(self._path, self._lines.values())
        self._is_sound, self._failed_at, self._appended = True, None, 0

    def _failed(self, error: OSError, now: float) -> None:
        if self._failed_at is None:
            logger.warning("A limit could not be saved, so only this run knows of it: %s", error)
        self._is_sound, self._failed_at = False, now


def load(path: Path, now: float) -> dict[str, KeyState]:
    latest = dict(_read(path)) if path.exists() else {}
    return {key: as_of(state, now) for key, state in latest.items() if state.expires_at > now}


def write(path: Path, lines: Iterable[str]) -> None:
    files.replace(path, "".join(lines).encode("ascii"))


def _must_outlive_a_kill(old: KeyState, new: KeyState, now: float) -> bool:
    if new.hold is not old.hold or new.spent is not old.spent or new.overrides != old.overrides:
        return True
    if new.departed != old.departed and new.departed + new.spacing.seconds > now + MIN_WAIT_TO_SAVE:
        return True
    return new.rests is not old.rests and max(new.rests, default=0) > now + MIN_WAIT_TO_SAVE


def line(key: str, state: KeyState) -> str:
    return codec.encode(state._replace(lanes=()), key=key) + "\n"


def _is_torn(text: bytes) -> bool:
    if text.endswith(b"\n"):
        return False
    try:
        json.loads(text)
    except ValueError:
        return True
    return False


def _read(path: Path) -> Iterator[tuple[str, KeyState]]:
    """A last line that a crash tore is passed over."""
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if text.removeprefix(BOM_UTF8).strip() and not _is_torn(text):
                state, record = codec.decode_labelled(text, f"Line {number} of {path}")
                yield str(record.get("key")), state
