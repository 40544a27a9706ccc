"""The requests that wait for one key, in the order in which they leave."""

from __future__ import annotations

from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from scrapy import Request
from twisted.internet.defer import Deferred

from scrapy_polite.clock import Alarm
from scrapy_polite.config.keys import Route
from scrapy_polite.errors import Throttled
from scrapy_polite.policy.answers import Reading
from scrapy_polite.policy.probes import pick_probe
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import Go

_arrivals = count()


@dataclass(slots=True, eq=False)
class Trip:
    """One request's way through the gate, from its arrival to its settled answer."""

    request: Request
    route: Route
    tries: int
    floors: dict[str, Pace]  # by the name of the host or slot that each binds
    exits: tuple[str, ...]
    exit_faults: int = 0
    deadline: float = inf
    deadline_reason: str = "max_wait"
    alarm: Alarm | None = None
    arrived: float = 0.0
    is_in_line: bool = False
    has_waited: bool = False
    outcome: Go | Throttled | None = None  # stays None if the request was recalled
    decided: Deferred[None] | None = None
    lane: str = ""
    sent_at: float | None = None
    left_late_at: float = 0.0  # on the store's clock, if the store has yet to be told
    took: float | None = None
    reading: Reading | None = None
    settlement: Settlement | None = None
    settled: Deferred[None] | None = None


@dataclass(slots=True, eq=False)
class Line:
    key: str
    alarm: Alarm = field(init=False)
    is_ready: bool = False  # queued to ask the store
    is_asking: bool = False
    has_news: bool = False  # something changed while it was asking
    cause: str = ""  # why its head last had to wait
    deadlines: int = 0
    _size: int = 0
    _heap: list[tuple[int, int, Trip]] = field(default_factory=list)

    def __len__(self) -> int:
        return self._size

    def add(self, trip: Trip, *, at_front: bool = False) -> None:
        order = -next(_arrivals) if at_front else next(_arrivals)
        heappush(self._heap, (-trip.request.priority, order, trip))
        trip.is_in_line = True
        self._size += 1

    def remove(self, trip: Trip) -> None:
        trip.is_in_line = False
        self._size -= 1
        while self._heap and not self._heap[0][2].is_in_line:
            heappop(self._heap)
        if len(self._heap) > 2 * self._size + 16:
            self._heap = [entry for entry in self._heap if entry[2].is_in_line]
            heapify(self._heap)

    def head(self) -> Trip:
        return self._heap[0][2]

    def in_order(self) -> list[Trip]:
        return [trip for *_, trip in sorted(self._heap) if trip.is_in_line]

    def probe(self, position: float) -> Trip:
        return pick_probe(self.in_order(), lambda trip: trip.tries, position)
