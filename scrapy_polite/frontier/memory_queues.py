"""A queue of requests for each key, in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from heapq import heapify, heappop, heappush, nsmallest
from itertools import count
from math import inf

from scrapy import Request

from scrapy_polite.config import meta
from scrapy_polite.frontier.order import Order
from scrapy_polite.gate.line import PROBE_DEPTH, pick_probe

# The rank, which is the priority negated, then the order within it, then the request.
_Entry = tuple[int, int, Request]
# Given a key, says where in its queue to pick a probe, or None if no probe is due.
ProbePosition = Callable[[str], float | None]


class MemoryQueues:
    """Holds the local scheduler's requests without JOBDIR, or if they cannot be serialized."""

    place = "memory"
    is_stuck = False  # only a disk can refuse a write

    def __init__(self, order: Order) -> None:
        self.size = 0
        self._order = order
        self._numbers = count(1)
        self._queues: dict[str, list[_Entry]] = {}
        self._delayed: list[tuple[float, str, _Entry]] = []

    def push(self, key: str, request: Request, due: float | None, _mark: str | None = None) -> str:
        """Return the place where the request is kept, by its name in Scrapy's stats."""
        entry = (-request.priority, self._order.position(request, next(self._numbers)), request)
        if due is None:
            heappush(self._queues.setdefault(key, []), entry)
        else:
            heappush(self._delayed, (due, key, entry))
        self.size += 1
        return self.place

    def best_rank(self, key: str) -> float:
        """Infinite if the key has no request that is due."""
        return self._queues[key][0][0] if key in self._queues else inf

    def pop(self, key: str, probe_position: ProbePosition) -> tuple[Request | None, str]:
        """Return the key's next request, and the place where it was kept."""
        queue = self._queues[key]
        if len(queue) == 1 or (position := probe_position(key)) is None:
            entry = heappop(queue)
        else:
            candidates = nsmallest(PROBE_DEPTH, queue)
            entry = pick_probe(candidates, lambda entry: meta.tries(entry[2]), position)
            queue.remove(entry)
            heapify(queue)
        if not queue:
            del self._queues[key]
        self.size -= 1
        return entry[2], self.place

    def next_due(self) -> float:
        return self._delayed[0][0] if self._delayed else inf

    def release(self, now: float) -> Iterator[str]:
        """Move the delayed requests that are due into their queues, and yield their keys."""
        while self.next_due() <= now:
            _, key, entry = heappop(self._delayed)
            heappush(self._queues.setdefault(key, []), entry)
            yield key

    def lengths(self) -> Iterable[tuple[str, int]]:
        return ((key, len(queue)) for key, queue in self._queues.items())

    def length(self, key: str) -> int:
        return len(self._queues.get(key, ()))

    def requests(self) -> list[Request]:
        queued = (entry for queue in self._queues.values() for entry in queue)
        return [request for *_, request in (*queued, *(entry for *_, entry in self._delayed))]
