"""The memory store's file under JOBDIR. A later line of a key replaces an earlier one."""

from __future__ import annotations

import json
import logging
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path

from scrapy_polite._util import files
from scrapy_polite._util.claims import Claim
from scrapy_polite.policy.recall import as_of
from scrapy_polite.policy.state import KeyState, longer
from scrapy_polite.stores import codec
from scrapy_polite.stores.table import StateTable

logger = logging.getLogger("scrapy_polite")

NAME = "polite-state.jsonl"
# A killed crawl cannot be started again sooner than this, so a shorter wait need not be saved.
MIN_WAIT_TO_SAVE = 0.5
MIN_APPENDS = 1000  # between two rewrites
RETRY_EVERY = 1.0


class StateFile:
    """Keeps the memory store's states for the next run, and first loads those of the last run.

    The store tells it of each change. A change that the next run must obey is appended at once,
    so that it outlives a killed process. Closing writes all the states.
    """

    def __init__(self, path: Path, states: StateTable, now: float) -> None:
        self._path = path
        self._states = states
        for key, state in load(path, now).items():
            saved = as_of(state, now)
            known = states.get(key, saved)  # another crawl of this process may know the key
            newer = known if known.departed > saved.departed or known.lanes else saved
            states[key] = newer._replace(hold=longer(known.hold, saved.hold))
        self._claim = Claim(path)
        # Encoding every state for each rewrite would block the loop in a broad crawl.
        self._lines = {key: line(key, state) for key, state in states.items()}
        # At 0, the file is written afresh: it has grown long, or it may end in a torn line.
        self._appends_left = 0
        self._retry_at = 0.0  # after a write has failed

    def note(self, key: str, old: KeyState, new: KeyState, now: float) -> None:
        if _must_outlive_a_kill(old, new, now):
            self._lines[key] = line(key, new)
            if now >= self._retry_at:
                self._save(self._lines[key], now)

    def close(self, now: float) -> None:
        states = self._states.items()
        self._lines = {key: line(key, state) for key, state in states if state.expires_at > now}
        self._appends_left = 0
        self._save("", now)
        self._claim.release()

    def _save(self, latest: str, now: float) -> None:
        try:
            if self._appends_left:
                with self._path.open("a", encoding="ascii") as file:
                    file.write(latest)
                self._appends_left -= 1
            else:
                self._lines = {k: text for k, text in self._lines.items() if k in self._states}
                write(self._path, self._lines.values())
                self._appends_left = MIN_APPENDS + len(self._lines)
            self._retry_at = 0.0
        except OSError as error:
            if not self._retry_at:
                logger.warning(
                    "A limit could not be saved, so only this run knows of it: %s", error
                )
            self._appends_left = 0
            self._retry_at = now + RETRY_EVERY


def load(path: Path, now: float) -> dict[str, KeyState]:
    latest = dict(_read(path)) if path.exists() else {}
    return {key: state for key, state in latest.items() if state.expires_at > now}


def write(path: Path, lines: Iterable[str]) -> None:
    files.replace(path, "".join(lines).encode("ascii"))


def _must_outlive_a_kill(old: KeyState, new: KeyState, now: float) -> bool:
    if new.hold is not old.hold or new.spent is not old.spent or new.overrides != old.overrides:
        return True
    if new.traffic is not old.traffic and new.traffic.paid_at > now + MIN_WAIT_TO_SAVE:
        return True
    if new.departed != old.departed and new.departed + new.spacing.seconds > now + MIN_WAIT_TO_SAVE:
        return True
    return new.rests is not old.rests and max(new.rests, default=0) > now + MIN_WAIT_TO_SAVE


def line(key: str, state: KeyState) -> str:
    return codec.encode(state._replace(lanes=()), key=key) + "\n"


def _is_torn(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return not text.endswith(b"\n")
    return False


def _read(path: Path) -> Iterator[tuple[str, KeyState]]:
    """A last line that a crash tore is passed over."""
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if text.removeprefix(BOM_UTF8).strip() and not _is_torn(text):
                state = codec.decode(text, f"Line {number} of {path}")
                yield str(json.loads(text).get("key")), state
