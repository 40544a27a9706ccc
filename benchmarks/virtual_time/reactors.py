"""Twisted's asyncio reactor and its default one, which follow a virtual machine while one runs."""

from __future__ import annotations

import asyncio
import select
import selectors
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from twisted.internet import asyncioreactor, default
from twisted.python.failure import Failure

from benchmarks import virtual_time


def install(kind: str) -> Any:
    """Install and return the reactor of this kind, which is "asyncio" or "default"."""
    if kind == "asyncio":
        asyncio.set_event_loop(loop := _Loop(_Selector()))
        loop.set_default_executor(_Executor())
        asyncioreactor.install(loop)  # type: ignore[no-untyped-call]
    else:
        default.install()
    from twisted.internet import reactor

    _adapt(reactor, polls_itself=kind != "asyncio")
    return reactor


def _timer_time() -> float:
    return virtual_time.running.timer_time() if virtual_time.running else time.monotonic()


def _adapt(reactor: Any, *, polls_itself: bool) -> None:
    real_pool, real_iteration = reactor.getThreadPool, reactor.doIteration

    def is_any_socket_ready() -> bool:
        poller = select.poll()
        for reader in reactor.getReaders():
            poller.register(reader, select.POLLIN)
        for writer in reactor.getWriters():
            poller.register(writer, select.POLLIN | select.POLLOUT)
        return bool(poller.poll(0))

    def iterate(timeout: float | None) -> None:
        if machine := virtual_time.running:
            machine.turn(timeout, is_any_socket_ready)
        real_iteration(0 if machine else timeout)

    reactor.seconds = _timer_time
    reactor.getThreadPool = lambda: _Pool() if virtual_time.running else real_pool()
    if polls_itself:
        reactor.doIteration = iterate


class _Selector(selectors.DefaultSelector):
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        poll = super().select
        if machine := virtual_time.running:
            machine.turn(timeout, lambda: bool(poll(0)))
        return poll(0 if machine else timeout)


class _Loop(asyncio.SelectorEventLoop):
    def time(self) -> float:
        return _timer_time()


class _Executor(ThreadPoolExecutor):
    """Gives asyncio's work for threads to the virtual machine."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not virtual_time.running:
            return super().submit(function, *args, **kwargs)
        future = Future[Any]()

        def tell(is_success: bool, result: Any) -> None:
            if future.set_running_or_notify_cancel():
                future.set_result(result) if is_success else future.set_exception(result.value)

        _Pool().callInThreadWithCallback(tell, function, *args, **kwargs)
        return future


class _Pool:
    """Gives Twisted's work for threads, such as looking up names, to the virtual machine."""

    def callInThread(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        assert virtual_time.running
        virtual_time.running.start_thread(partial(function, *args, **kwargs))

    def callInThreadWithCallback(
        self,
        tell: Callable[[bool, Any], object],
        function: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def work() -> None:
            try:
                outcome = True, function(*args, **kwargs)
            except Exception:
                outcome = False, Failure()  # type: ignore[no-untyped-call]
            tell(*outcome)

        self.callInThread(work)
