"""A machine whose clock moves only when its loop takes a turn."""

from __future__ import annotations

import atexit
import random
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from math import inf
from os import getpid
from time import sleep

from benchmarks import virtual_time
from benchmarks.virtual_time.threads import Event, Threads
from scrapy_polite._util.machine import Machine, running_on

# Stock Scrapy delays a slot's first request if the machine has been up for less than the delay.
UPTIME = 100_000
# Midnight UTC. It lies in the past, so that no file, with its real time, ever looks expired.
EPOCH = 1_699_920_000
MICROSECONDS = 1_000_000
# A turn of the loop costs a microsecond, which keeps traces tidy. After many turns without a rest
# it costs more, so that a loop that spins while it waits reaches its next timer soon.
SPINNING_AFTER, SPINNING_TURN = 2000, 100


class VirtualMachine(Machine):
    """The package's machine in tests and simulations. The reactor calls `turn` before it polls.

    Add to `clock_error` to set the time of day forward or back, as an operator might.
    """

    def __init__(self, seed: int = 0) -> None:
        self.clock_error = 0.0
        self.threads = Threads(self.monotonic)
        self._seed = seed
        self._names = random.Random(seed)
        self._microseconds = self._busy_turns = 0
        self._last_timer_time = 0.0

    @contextmanager
    def running(self) -> Iterator[VirtualMachine]:
        random.seed(self._seed)
        virtual_time.running = self
        try:
            with running_on(self):
                try:
                    yield self
                finally:
                    self.threads.stop()
        finally:
            virtual_time.running = None

    @property
    def now(self) -> float:
        """The seconds since the machine was made."""
        return self._microseconds / MICROSECONDS

    def time(self) -> float:
        return EPOCH + self.now + self.clock_error

    def monotonic(self) -> float:
        return UPTIME + self._microseconds / MICROSECONDS

    def timer_time(self) -> float:
        """No two readings are equal, since a loop's heap would give their timers in any order."""
        self._last_timer_time = max(self.monotonic(), self._last_timer_time + 1e-9)
        return self._last_timer_time

    def sleep(self, seconds: float) -> None:
        """In a thread, the loop goes on meanwhile. On the loop, everything stands still."""
        if self.threads.is_in_one():
            self.threads.wait(seconds)
        else:
            self._microseconds += round(seconds * MICROSECONDS)

    def event(self) -> Event:
        return Event(self.threads)

    def start_thread(self, work: Callable[[], object]) -> None:
        self.threads.start(work)

    def unique_name(self, size: int) -> str:
        return self._names.randbytes(size).hex()

    def turn(self, timeout: float | None, is_any_socket_ready: Callable[[], bool]) -> None:
        """Stands for the loop's wait, which would have ended in *timeout* seconds at the latest."""
        is_busy = self.threads.run_due() or timeout == 0 or is_any_socket_ready()
        if not is_busy:
            _await_packets_in_transit()
            is_busy = is_any_socket_ready()
        timer_at = inf if timeout is None else self.timer_time() + timeout
        due_at = min(timer_at, self.threads.next_due_at())
        if is_busy or due_at <= self.monotonic():
            self._busy_turns += 1
            self._microseconds += SPINNING_TURN if self._busy_turns > SPINNING_AFTER else 1
        elif due_at == inf:
            sleep(0.1)  # the test hangs, and need not use up a core until it is stopped
        else:
            self._busy_turns = 0
            self._microseconds = round((due_at - UPTIME) * MICROSECONDS) + 1


def _await_packets_in_transit() -> None:
    """Loopback keeps the order of packets, so all earlier ones have arrived once this one has."""
    sender, receiver = _connection(getpid())
    sender.send(b".")
    receiver.recv(1)


@cache
def _connection(_process: int) -> tuple[socket.socket, socket.socket]:
    """Each process has its own, since a fork must not read its parent's packets."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = socket.socket()
        sender.connect(listener.getsockname())
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        receiver = listener.accept()[0]
    for each in (sender, receiver):
        atexit.register(each.close)
    return sender, receiver
