"""Time and timers that work on the asyncio reactor, the default reactor and with no reactor."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, cast
from weakref import WeakSet

from scrapy.utils.asyncio import call_later, is_asyncio_available
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorFromThreads, IReactorTime
from twisted.internet.task import deferLater

from scrapy_polite._util.guard import Guard
from scrapy_polite._util.machine import machine


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """The part of Twisted's ``IReactorTime`` that we use, so its ``Clock`` fits too."""

    def seconds(self) -> float: ...

    def callLater(self, delay: float, callable: Callable[..., Any], *args: Any) -> Timer: ...


class LoopClock:
    """Reads as epoch seconds, but does not jump when the machine's clock is set."""

    def __init__(self, guard: Guard | None = None) -> None:
        self._epoch = machine().time() - machine().monotonic()
        self.guard = guard

    def seconds(self) -> float:
        return self._epoch + machine().monotonic()

    def callLater(self, delay: float, callable: Callable[..., Any], *args: Any) -> Timer:
        return call_later(delay, guarded(self, callable), *args)


class Alarm:
    """At most one pending call of a function. Of several times asked for, the earliest wins."""

    def __init__(self, clock: Clock, function: Callable[[], object]) -> None:
        self._clock = clock
        self._function = function
        self._timer: Timer | None = None
        self._at = 0.0

    def ring_within(self, seconds: float) -> None:
        at = self._clock.seconds() + seconds
        if self._timer is None or at < self._at:
            self.cancel()
            self._at = at
            self._timer = self._clock.callLater(max(seconds, 0), self._ring)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer = None
        self._function()


class Timers:
    """Makes the alarms of one crawl, so that the crawl can cancel all of them when it ends."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._alarms: WeakSet[Alarm] = WeakSet()

    def alarm(self, function: Callable[[], object]) -> Alarm:
        alarm = Alarm(self.clock, function)
        self._alarms.add(alarm)
        return alarm

    def cancel_all(self) -> None:
        for alarm in self._alarms:
            alarm.cancel()


def guarded(clock: Clock, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with the clock's guard around it if the clock has one."""
    guard: Guard | None = getattr(clock, "guard", None)
    return guard.wrap(function) if guard else function


def after(clock: Clock, seconds: float) -> Deferred[None]:
    return deferLater(cast(IReactorTime, clock), seconds)


def loop_caller() -> Callable[..., object]:
    """A function with which another thread can have a call made on the running loop."""
    if is_asyncio_available():
        return asyncio.get_event_loop().call_soon_threadsafe
    from twisted.internet import reactor

    return cast(IReactorFromThreads, reactor).callFromThread


async def in_thread(work: Callable[[], object]) -> None:
    """Let the loop run while *work* blocks. Scrapy has such a function only from 2.15."""
    done, call_on_loop = Deferred[None](), loop_caller()

    def work_and_tell() -> None:
        try:
            work()
        finally:
            call_on_loop(done.callback, None)

    machine().start_thread(work_and_tell)
    await maybe_deferred_to_future(done)
