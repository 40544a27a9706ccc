"""A thread that makes blocking calls to a server for the loop, and rides out its absences."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred

from scrapy_polite._util.clock import Clock, guarded, loop_caller
from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.stores.swapping import Unreachable

logger = logging.getLogger("scrapy_polite")

RETRY_EVERY = 0.25
WARN_EVERY = 60.0
# How long closing waits for the last calls. Whatever they would have freed is a lease.
CLOSING_TIME = 3.0


class Link:
    """Calls *work* in a thread whenever it is nudged, until it returns without Unreachable.

    *work* returns the seconds until it wants to run unasked, or None. *on_lost* is called on the
    loop with an explanation, if the server stays away for *give_up_after* or *work* fails for good.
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
        self._nudged = threading.Event()
        self._abandoned = threading.Event()
        self._closed: Deferred[None] | None = None
        self._thread: threading.Thread | None = None

    def nudge(self) -> None:
        if self._thread is None:
            self._call_on_loop = loop_caller()
            self._thread = threading.Thread(target=self._run, name="scrapy-polite", daemon=True)
            self._thread.start()
        self._nudged.set()

    def tell_loop(self, function: Callable[..., object], *args: Any) -> None:
        if not self._abandoned.is_set():
            with suppress(RuntimeError):  # the loop has closed
                self._call_on_loop(guarded(self._clock, function), *args)

    async def close(self) -> None:
        """Let the work run once more, if the server allows it soon."""
        if self._thread is None or not self._thread.is_alive():
            self._finish()
            return
        closed = self._closed = Deferred[None]()
        self._nudged.set()
        timer = self._clock.callLater(0 if self.is_away else CLOSING_TIME, self._give_way)
        await maybe_deferred_to_future(closed)
        if not self._abandoned.is_set():
            timer.cancel()

    def _give_way(self) -> None:
        if self._closed is not None and not self._closed.called:
            self._abandoned.set()
            self._closed.callback(None)

    def _report_closed(self) -> None:
        if self._closed is not None and not self._closed.called:
            self._closed.callback(None)

    def _run(self) -> None:
        pause, is_last = None, False
        try:
            while not is_last:
                self._nudged.wait(pause)
                self._nudged.clear()
                is_last = self._closed is not None
                pause = self._work_until_reached()
        except Exception as error:
            self.is_away = True
            if not isinstance(error, SettingError | FormatError):
                logger.error("An error in scrapy-polite itself", exc_info=error)
            self.tell_loop(self._on_lost, f"{self._name} cannot be used: {error}".rstrip("."))
        finally:
            self._finish()
            self.tell_loop(self._report_closed)

    def _work_until_reached(self) -> float | None:
        since, warned_at, is_lost = time.monotonic(), None, False
        while not self._abandoned.is_set():
            try:
                pause = self._work()
            except Unreachable as error:
                self.is_away, now = True, time.monotonic()
                if warned_at is None:
                    since = now  # the work may have run well for a long time before this
                if warned_at is None or now - warned_at > WARN_EVERY:
                    warned_at = now
                    message = "%s is unreachable, so requests wait for it: %s"
                    self.tell_loop(logger.warning, message, self._name, str(error))
                if (
                    not is_lost
                    and self._give_up_after is not None
                    and now - since > self._give_up_after
                ):
                    is_lost = True
                    message = f"{self._name} has been unreachable for {now - since:.0f} s"
                    self.tell_loop(self._on_lost, message)
                self._abandoned.wait(RETRY_EVERY)
            else:
                if self.is_away:
                    self.is_away = False
                    away = time.monotonic() - since
                    self.tell_loop(logger.info, "%s is back after %.0f s", self._name, away)
                return pause
        return None
