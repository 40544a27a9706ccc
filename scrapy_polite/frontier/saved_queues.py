"""The local scheduler's queues under JOBDIR: on disk, or in memory for what cannot be saved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from scrapy import Request

from scrapy_polite.frontier.disk_queues import Unserializable
from scrapy_polite.frontier.jobdir import JobDir
from scrapy_polite.frontier.memory_queues import MemoryQueues, ProbePosition
from scrapy_polite.frontier.order import Order


class SavedQueues:
    """Has the methods of `MemoryQueues`, so that the scheduler can use either."""

    def __init__(
        self,
        jobdir: JobDir,
        order: Order,
        memory: MemoryQueues,
        on_unserializable: Callable[[Request, Exception], None],
    ) -> None:
        self._jobdir = jobdir
        self._disk = jobdir.queues
        self._order = order
        self._memory = memory
        self._on_unserializable = on_unserializable

    @property
    def size(self) -> int:
        return self._memory.size + len(self._disk)

    @property
    def is_stuck(self) -> bool:
        return self._jobdir.is_stuck

    def push(self, key: str, request: Request, due: float | None, mark: str | None) -> str:
        place, number = self._disk.place, self._disk.last_number + 1
        try:
            self._disk.push(key, request, self._order.position(request, number), due, number, mark)
        except Unserializable as error:
            self._on_unserializable(request, error)
            place = self._memory.push(key, request, due)
            if mark:
                self._disk.add_mark(mark)
        return place

    def best_rank(self, key: str) -> float:
        return min(self._memory.best_rank(key), self._disk.best_rank(key))

    def pop(self, key: str, probe_position: ProbePosition) -> tuple[Request | None, str]:
        """The request is None if the disk cannot give it."""
        if self._disk.best_rank(key) < self._memory.best_rank(key):
            return self._disk.pop(key, probe_position(key)), self._disk.place
        return self._memory.pop(key, probe_position)

    def next_due(self) -> float:
        return min(self._memory.next_due(), self._disk.next_due())

    def release(self, now: float) -> Iterator[str]:
        yield from self._memory.release(now)
        yield from self._disk.release(now)

    def lengths(self) -> Iterable[tuple[str, int]]:
        if not self._memory.size:
            return self._disk.lengths()
        return (Counter(dict(self._memory.lengths())) + Counter(dict(self._disk.lengths()))).items()

    def length(self, key: str) -> int:
        return self._memory.length(key) + self._disk.length(key)
