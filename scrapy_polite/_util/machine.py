"""The package's only source of time, threads and names for workers.

A test or a simulation that puts another machine here decides when each thread runs and what time
it is. `make lint` refuses code that goes around this module.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol


class Event(Protocol):
    """The part of ``threading.Event`` that we use. Our threads wait for nothing else but I/O."""

    def set(self) -> None: ...
    def clear(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...


class Machine:
    """The real machine. All code reaches it through `machine()`."""

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Blocks, so it is only for commands, which run no loop."""
        time.sleep(seconds)

    def event(self) -> Event:
        return threading.Event()

    def start_thread(self, work: Callable[[], object]) -> None:
        """The thread is a daemon, so that a server that hangs cannot keep the process alive."""
        threading.Thread(target=work, name="scrapy-polite", daemon=True).start()

    def unique_name(self, size: int) -> str:
        """*size* bytes in hexadecimal, which differ even between workers that seed ``random``."""
        return secrets.token_hex(size)


_current = Machine()


def machine() -> Machine:
    return _current


@contextmanager
def running_on(other: Machine) -> Iterator[None]:
    global _current
    before, _current = _current, other
    try:
        yield
    finally:
        _current = before
