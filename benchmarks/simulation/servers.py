"""Models of a pool of workers. Each takes jobs in the order of their arrival times."""

from __future__ import annotations

from heapq import heappop, heappush, heapreplace
from itertools import count
from math import inf
from typing import Any


class FirstCome:
    """Each job has a worker to itself, once one is free."""

    def __init__(self, workers: int) -> None:
        self._free_at = [0.0] * workers
        self._jobs: list[tuple[float, int, Any]] = []
        self._numbers = count()

    def arrive(self, now: float, work: float, job: Any) -> None:
        heapreplace(self._free_at, done := max(self._free_at[0], now) + work)
        heappush(self._jobs, (done, next(self._numbers), job))

    def next_done_at(self) -> float:
        return self._jobs[0][0] if self._jobs else inf

    def finish(self, now: float) -> Any:
        return heappop(self._jobs)[2]


class Sharing(FirstCome):
    """All jobs run at once, and slow down together when they outnumber the workers."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._workers = workers
        self._progress = self._at = 0.0  # the work that each job has had since time began

    def arrive(self, now: float, work: float, job: Any) -> None:
        self._advance(now)
        heappush(self._jobs, (self._progress + work, next(self._numbers), job))

    def next_done_at(self) -> float:
        return self._at + (self._jobs[0][0] - self._progress) / self._speed() if self._jobs else inf

    def finish(self, now: float) -> Any:
        self._advance(now)
        return heappop(self._jobs)[2]

    def _speed(self) -> float:
        return min(self._workers / len(self._jobs), 1) if self._jobs else 1

    def _advance(self, now: float) -> None:
        self._progress += (now - self._at) * self._speed()
        self._at = now
