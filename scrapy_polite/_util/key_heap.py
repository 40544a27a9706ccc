"""A queue of keys, in which a key can be moved at a cost of O(log keys)."""

from __future__ import annotations

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Generic, TypeVar

K = TypeVar("K")


class KeyHeap(Generic[K]):
    """Keys by a score, lowest first, and in turn where scores are equal."""

    def __init__(self) -> None:
        self._entries: dict[K, tuple[float, int, K]] = {}
        self._heap: list[tuple[float, int, K]] = []  # replaced entries stay until they surface
        self._turns = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def put(self, key: K, score: float) -> None:
        if key not in self._entries or self._entries[key][0] != score:
            entry = self._entries[key] = (score, next(self._turns), key)
            heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries) + 64:
                self._heap = list(self._entries.values())
                heapify(self._heap)

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)

    def lowest_score(self) -> float:
        while self._heap and self._entries.get(self._heap[0][2]) is not self._heap[0]:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else inf

    def first(self) -> K:
        self.lowest_score()
        return self._heap[0][2]

    def pop_up_to(self, score: float) -> Iterator[K]:
        while self.lowest_score() <= score:
            key = heappop(self._heap)[2]
            del self._entries[key]
            yield key

    def in_order(self) -> list[K]:
        return [key for *_, key in sorted(self._entries.values())]
