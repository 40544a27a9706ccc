"""A queue of requests for each key, in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, nsmallest
from math import inf

from scrapy import Request

from scrapy_polite.config import meta
from scrapy_polite.policy.probes import PROBE_DEPTH, pick_probe

# The rank, which is the priority negated, then the order within it, then the request.
_Entry = tuple[int, int, Request]


class MemoryQueues:
    """Holds the local scheduler's requests without JOBDIR, or if they cannot be serialized."""

    place = "memory"

    def __init__(self) -> None:
        self._queues: dict[str, list[_Entry]] = {}
        self._delayed: list[tuple[float, str, _Entry]] = []
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def push(self, key: str, request: Request, order: int, due: float | None) -> None:
        entry = (-request.priority, order, request)
        if due is None:
            heappush(self._queues.setdefault(key, []), entry)
        else:
            heappush(self._delayed, (due, key, entry))
        self._size += 1

    def best_rank(self, key: str) -> float:
        """Infinite if the key has no request that is due."""
        return self._queues[key][0][0] if key in self._queues else inf

    def pop(self, key: str, probe_position: float | None) -> Request | None:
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
        self._size -= 1
        return entry[2]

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
