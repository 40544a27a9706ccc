"""A thread that makes blocking calls to a server for the loop, and rides out its absences."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from scrapy_polite._util.clock import Clock, guarded, in_thread, loop_caller
from scrapy_polite._util.machine import machine
from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.stores.swapping import Unreachable

logger = logging.getLogger("scrapy_polite")

RETRY_EVERY = 0.25
WARN_EVERY = 60.0
# How long closing waits for the last calls. They only end leases, which also lapse by themselves.
CLOSING_TIME = 3.0


class Link:
    """Calls *work* in a thread whenever it is nudged, until it returns without Unreachable.

    The shared store, the Redis scheduler and the start URLs each have a link.
    *work* returns the seconds until it wants to run unasked, or None. *finish* runs last of all.
    *on_lost* is called on the loop with an explanation, if *work* fails for good, and at each try
    once the server has been away for *give_up_after*.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[], float | None],
        finish: Callable[[], None],
        clock: Clock,
        give_up_after: float | None,
        on_lost: Callable[[str], None],
    ) -> None:
        self.is_away = False
        self._name = name
        self._work = work
        self._finish = finish
        self._clock = clock
        self._give_up_after = give_up_after
        self._on_lost = on_lost
        self._nudged = machine().event()
        self._abandoned = machine().event()
        self._ended = machine().event()
        self._has_started = self._is_closing = False

    def nudge(self) -> None:
        if not self._has_started:
            self._has_started, self._call_on_loop = True, loop_caller()
            machine().start_thread(self._run)
        self._nudged.set()

    def tell_loop(self, function: Callable[..., object], *args: Any) -> None:
        if not self._abandoned.is_set():
            with suppress(RuntimeError):  # the loop has closed
                self._call_on_loop(guarded(self._clock, function), *args)

    def end(self, wait: float = 0) -> None:
        """The work runs once more. Only a caller that is not on a running loop may *wait*."""
        self._is_closing = True
        self._nudged.set()
        if wait:
            self._ended.wait(wait)

    async def close(self, seconds: float = CLOSING_TIME) -> None:
        """Let the work run once more, if the server allows it soon."""
        if self._ended.is_set() or not self._has_started:
            self._finish()
            return
        self.end()
        await in_thread(partial(self._ended.wait, 0 if self.is_away else seconds))
        self._abandoned.set()

    def _run(self) -> None:
        pause, is_last = None, False
        try:
            while not is_last:
                self._nudged.wait(pause)
                self._nudged.clear()
                is_last = self._is_closing
                pause = self._work_until_reached()
        except Exception as error:
            self.is_away = True
            if not isinstance(error, SettingError | FormatError):
                logger.error("An error in scrapy-polite itself", exc_info=error)
            self.tell_loop(self._on_lost, f"{self._name} cannot be used: {error}".rstrip("."))
        finally:
            try:
                self._finish()
            finally:
                self._ended.set()

    def _work_until_reached(self) -> float | None:
        away_since = warn_at = 0.0
        while not self._abandoned.is_set():
            try:
                pause = self._work()
            except Unreachable as error:
                now = machine().monotonic()
                if not self.is_away:
                    self.is_away, away_since = True, now
                if now >= warn_at:
                    warn_at = now + WARN_EVERY
                    message = "%s is unreachable, so requests wait for it: %s"
                    self.tell_loop(logger.warning, message, self._name, str(error))
                if self._give_up_after is not None and now - away_since > self._give_up_after:
                    message = f"{self._name} has been unreachable for {now - away_since:.0f} s"
                    self.tell_loop(self._on_lost, message)
                self._abandoned.wait(RETRY_EVERY)
            else:
                if self.is_away:
                    self.is_away = False
                    away = machine().monotonic() - away_since
                    self.tell_loop(logger.info, "%s is back after %.0f s", self._name, away)
                return pause
        return None
