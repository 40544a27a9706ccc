"""Real threads that take turns with the loop, so that only one of them ever runs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf

# Real seconds. A thread that blocks for this long is waiting for the loop, which waits for it.
DEADLOCK_AFTER = 300


class _Stopped(BaseException):
    """Unwinds a thread that is still waiting when its machine stops."""


class _Thread(threading.Thread):
    """It runs only from a call of `resume` until its next call of `pause`."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="virtual", daemon=True)
        self.wake_at = -inf
        self.event: Event | None = None
        self.has_ended = self.must_stop = False
        self._work = work
        self._may_run, self._has_paused = threading.Lock(), threading.Lock()
        self._may_run.acquire()
        self._has_paused.acquire()

    def due_at(self) -> float:
        return -inf if self.event and self.event.is_set() else self.wake_at

    def resume(self) -> None:
        if self.ident is None:
            self.start()
        else:
            self._may_run.release()
        if not self._has_paused.acquire(timeout=DEADLOCK_AFTER):
            raise RuntimeError(f"{self._work} blocks on something that needs the loop")

    def pause(self, until: float, event: Event | None) -> None:
        if not self.must_stop:
            self.wake_at, self.event = until, event
            self._has_paused.release()
            self._may_run.acquire()
        if self.must_stop:
            raise _Stopped

    def run(self) -> None:
        try:
            with suppress(_Stopped):
                self._work()
        finally:
            self.has_ended = True
            self._has_paused.release()


class Threads:
    """The threads of one virtual machine, whose loop calls `run_due` in each of its turns."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._threads: list[_Thread] = []

    def start(self, work: Callable[[], object]) -> None:
        self._threads.append(_Thread(work))

    def is_in_one(self) -> bool:
        return isinstance(threading.current_thread(), _Thread)

    def wait(self, seconds: float | None, event: Event | None = None) -> None:
        """Let the loop and the other threads run until the time is up or the event is set."""
        thread = threading.current_thread()
        assert isinstance(thread, _Thread), "this would block the loop"
        thread.pause(inf if seconds is None else self._now() + seconds, event)

    def next_due_at(self) -> float:
        return min((thread.due_at() for thread in self._threads), default=inf)

    def run_due(self) -> bool:
        """Run each thread that is due until it waits again, and return whether any was due."""
        due = [thread for thread in self._threads if thread.due_at() <= self._now()]
        for thread in due:
            thread.resume()
            if thread.has_ended:
                thread.join()  # an uncaught exception is reported before the loop goes on
                self._threads.remove(thread)
        return bool(due)

    def stop(self) -> None:
        for thread in self._threads:
            if thread.ident is not None:
                thread.must_stop = True
                thread.resume()
                thread.join()
        self._threads.clear()


class Event:
    """As ``threading.Event``, with a timeout in virtual seconds."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def clear(self) -> None:
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        self._threads.wait(timeout, self)
        return self._is_set
