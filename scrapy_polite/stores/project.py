"""What a project remembers of its sites from run to run, in Scrapy's data folder."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from scrapy.utils.conf import closest_scrapy_cfg
from scrapy.utils.project import project_data_dir

from scrapy_polite._util.clock import Clock
from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.policy import allowances
from scrapy_polite.policy.settling import for_a_later_run
from scrapy_polite.policy.state import KeyState, longer
from scrapy_polite.stores import codec
from scrapy_polite.stores.link import Link
from scrapy_polite.stores.sqlite import SqliteBackend
from scrapy_polite.stores.swapping import Swapper

logger = logging.getLogger("scrapy_polite")

NAME = "polite.sqlite"
# Other processes wait while a batch of keys is written, so a batch is kept short.
BATCH = 500
_TROUBLE = (OSError, SettingError, FormatError)


def project_file() -> Path | None:
    """None outside a project. Raises OSError if the data folder cannot be made."""
    return Path(project_data_dir(), NAME) if closest_scrapy_cfg() else None


class ProjectMemory:
    """Reads the project's file once at start, and writes to it from a thread, for the memory store.

    This memory only saves time and refusals, so trouble with its file costs just one log line.
    """

    def __init__(
        self, clock: Clock, prefix: str, on_recall: Callable[[str, KeyState], None]
    ) -> None:
        self._prefix = prefix
        self._on_recall = on_recall
        self._path: Path | None = None
        self._has_failed = False
        self._texts: dict[str, str] = {}  # a state is decoded only when its key is met
        self._on_disk: dict[str, KeyState] = {}  # each state as we last read or wrote it
        self._pending: dict[str, KeyState] = {}
        self._link = Link(NAME, self._write, lambda: None, clock, None, logger.warning)
        try:
            if (path := project_file()) and path.exists():
                with closing(SqliteBackend(path, prefix)) as backend:
                    self._texts = backend.read_all()
            self._path = path
        except _TROUBLE as error:
            self._do_without(error)

    def __contains__(self, key: str) -> bool:
        return key in self._texts

    def recall(self, key: str, saved: KeyState | None = None) -> KeyState | None:
        """*saved* is what a JOBDIR knows of the key, which may be older or newer than ours."""
        if (text := self._texts.pop(key, None)) is None:
            return None
        try:
            state = self._on_disk[key] = codec.decode(text, f"The state of {key!r} in {NAME}")
        except FormatError as error:
            self._do_without(error)
            return None
        if saved:
            # The JOBDIR's last run knew of any other hold, and an operator may have ended it there.
            is_later = state.departed > saved.departed
            hold = state.hold if is_later or state.hold.cause == "operator" else saved.hold
            overrides = state.overrides or saved.overrides
            state = (state if is_later else saved)._replace(
                hold=longer(hold, saved.hold), overrides=overrides
            )
        self._on_recall(key, state)
        return state

    def save(self, key: str, state: KeyState, now: float) -> None:
        """Keys with nothing worth keeping are passed over, since a broad crawl has many of them."""
        is_binding = state.hold.until > now or state.quota or state.spent or state.exits.lockouts
        if self._path and (is_binding or state.has_learned or key in self._on_disk):
            self._pending[key] = for_a_later_run(state)
            self._link.nudge()

    async def close(self) -> None:
        await self._link.close()

    def _write(self) -> None:
        """Runs in the link's thread."""
        if not (self._pending and self._path):
            return
        try:
            with closing(SqliteBackend(self._path, self._prefix)) as backend:
                while self._pending:
                    size = min(len(self._pending), BATCH)
                    batch = dict(self._pending.popitem() for _ in range(size))
                    Swapper(backend).apply([(list(batch), partial(self._merged, batch))])
                    self._on_disk.update(batch)
        except _TROUBLE as error:
            self._do_without(error)

    def _merged(
        self, ours: dict[str, KeyState], found: Sequence[KeyState], now: float
    ) -> tuple[list[KeyState], None]:
        """Keep what another process, or an operator, has added since we last looked."""
        merged = []
        for (key, state), other in zip(ours.items(), found, strict=True):
            is_new_hold = other.hold != self._on_disk.get(key, KeyState()).hold
            hold = longer(state.hold, other.hold) if is_new_hold else state.hold
            spent = allowances.fuller(state.spent, other.spent, now)
            merged.append(state._replace(hold=hold, spent=spent, overrides=other.overrides))
        return merged, None

    def _do_without(self, error: Exception) -> None:
        if not self._has_failed:
            message = "The crawl goes on without the project's memory of its sites, %s: %s"
            logger.warning(message, NAME, str(error).removeprefix("POLITE_STORE: "))
        self._path, self._has_failed = None, True
