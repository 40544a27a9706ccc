"""A queue of requests for each key, in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, nsmallest
from itertools import count
from math import inf

from scrapy import Request

from scrapy_polite.config import meta
from scrapy_polite.frontier.order import Order
from scrapy_polite.gate.line import PROBE_DEPTH, pick_probe

# The rank, which is the priority negated, then the position within that rank, then the request.
_Entry = tuple[int, int, Request]


class MemoryQueues:
    """Holds the local scheduler's requests without JOBDIR, or if they cannot be serialized."""

    place = "memory"  # as Scrapy's stats name it

    def __init__(self, order: Order) -> None:
        self.size = 0
        self._order = order
        self._numbers = count(1)
        self._queues: dict[str, list[_Entry]] = {}
        self._delayed: list[tuple[float, str, _Entry]] = []

    def push(self, key: str, request: Request, due: float | None) -> None:
        """A request that is *due* at a later time stays out of its key's queue until then."""
        entry = (-request.priority, self._order.position(request, next(self._numbers)), request)
        if due is None:
            heappush(self._queues.setdefault(key, []), entry)
        else:
            heappush(self._delayed, (due, key, entry))
        self.size += 1

    def best_rank(self, key: str) -> float:
        """Infinite if the key has no request that is due."""
        return self._queues[key][0][0] if key in self._queues else inf

    def pop(self, key: str, probe_position: float | None) -> Request:
        """Take the key's first request, or else the probe that *probe_position* points at."""
        queue = self._queues[key]
        if probe_position is None:
            entry = heappop(queue)
        else:
            candidates = nsmallest(PROBE_DEPTH, queue)
            entry = pick_probe(candidates, lambda entry: meta.tries(entry[2]), probe_position)
            queue.remove(entry)
            heapify(queue)
        if not queue:
            del self._queues[key]
        self.size -= 1
        return entry[2]

    @property
    def next_due(self) -> float:
        return self._delayed[0][0] if self._delayed else inf

    def release(self, now: float) -> Iterator[str]:
        """Move the delayed requests that are due into their queues, and yield their keys."""
        while self.next_due <= now:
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
