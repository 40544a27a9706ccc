"""The requests that wait for one key, in the order in which they leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import TypeVar

from scrapy_polite._util.clock import Alarm
from scrapy_polite.config.keys import Route
from scrapy_polite.errors import Throttled
from scrapy_polite.policy.answers import Answer, Reading, Source, Timing
from scrapy_polite.policy.nesting import Nest
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import Go

# The key of the requests that no limit binds. They wait only for a place.
UNTHROTTLED = ""
# The reason with which a request is taken out of line, to go through Scrapy again from the start.
RECALLED = "recalled"

# How far down a long queue a probe is looked for.
PROBE_DEPTH = 10_000

T = TypeVar("T")
_arrivals = count()


def pick_probe(queue: Sequence[T], tries: Callable[[T], int], position: float) -> T:
    """Of the requests with the fewest tries, the one at *position*, from 0 to 1."""
    fewest = min(map(tries, queue))
    freshest = [request for request in queue if tries(request) == fewest]
    return freshest[int(position * len(freshest))]


@dataclass(slots=True, eq=False)
class Ticket:
    """All that the gate knows of a request."""

    route: Route | None  # None if the request is not throttled
    key: str
    priority: int = 0
    tries: int = 0
    is_direct: bool = False  # it came by engine.download_async, and not from the scheduler
    waits_for_probe: bool = False  # it may wait for the next probe of a key that is given up
    source: Source = Source.PAGE
    came_from: int = 0  # the place of the temporary redirect that led to it
    on_decided: Callable[[Permit | None], None] | None = None  # for a ticket that enters a line
    floors: dict[str, Pace] = field(default_factory=dict)  # by the host or slot that each binds
    exits: tuple[str, ...] = ()
    deadline: float = inf
    deadline_reason: str = "max_wait"
    alarm: Alarm | None = None  # rings at the deadline
    arrived: float = 0.0
    is_in_line: bool = False
    has_waited: bool = False
    error: Throttled | None = None  # why it was turned away

    def decide(self, outcome: Permit | Throttled) -> None:
        # Neither the callback nor the permit is kept, since each refers back to this ticket. Such
        # cycles make Python's garbage collector run more often.
        tell, self.on_decided = self.on_decided, None
        if isinstance(outcome, Throttled):
            self.error = outcome
        if tell:
            tell(None if isinstance(outcome, Throttled) else outcome)


@dataclass(slots=True, eq=False)
class Permit:
    """Leave to send one request: a place and, if it is throttled, a lane. Give it back once."""

    ticket: Ticket
    lane: str = ""
    go: Go | None = None
    nest: Nest | None = None  # the keys that it has a lane of
    sent_at: float | None = None
    left_late_at: float = 0.0  # on the store's clock, if the store has yet to be told
    waiting: int = 0  # if it has failed, how many requests of its key wait outside the gate
    is_saved: bool = False  # if it has failed, whether its queue is kept for another run
    is_uplink_at_fault: bool = False
    timing: Timing = Timing()  # noqa: RUF009  (it is immutable)
    reading: Reading | None = None  # what it was given back with
    settlement: Settlement | None = None
    on_settled: tuple[Callable[[None], None], ...] = ()

    def answer(self, took: float, page: int, in_line: int, uptime: float) -> Answer:
        """What the policy is to be told, once a permit with a lane has been given back."""
        assert self.reading
        assert self.go
        return Answer(
            self.reading,
            self.lane,
            self.go.departed,
            took,
            page,
            self.ticket.tries,
            self.go.exit,
            self.ticket.source,
            self.ticket.came_from,
            self.waiting + in_line,
            self.is_saved,
            uptime,
            self.timing,
            self.sent_at is not None,  # was_sent
        )


_Entry = tuple[int, int, Ticket]


@dataclass(slots=True, eq=False)
class Line:
    """One key's tickets, by priority and then by arrival, and the gate's notes on that key."""

    key: str
    alarm: Alarm | None = None  # rings when it is to ask again
    is_ready: bool = False  # queued to ask the store
    is_asking: bool = False
    has_news: bool = False  # something changed while it was asking
    turn_on: str = ""  # the key on which the store may hold a turn for it
    cause: str = ""  # why its head last had to wait
    deadlines: int = 0  # how many tickets have one
    next_forecast: float = 0.0  # when those are next compared with their turns
    _size: int = 0
    # Scheduled requests, then direct downloads, which go on while Scrapy brakes the others.
    _heaps: tuple[list[_Entry], list[_Entry]] = field(default_factory=lambda: ([], []))

    def __len__(self) -> int:
        return self._size

    def add(self, ticket: Ticket, *, at_front: bool = False) -> None:
        order = -next(_arrivals) if at_front else next(_arrivals)
        heappush(self._heaps[ticket.is_direct], (-ticket.priority, order, ticket))
        ticket.is_in_line = True
        self._size += 1

    def remove(self, ticket: Ticket) -> None:
        ticket.is_in_line = False
        self._size -= 1
        heap = self._heaps[ticket.is_direct]
        while heap and not heap[0][2].is_in_line:
            heappop(heap)
        if len(heap) > 2 * self._size + 16:
            heap[:] = [entry for entry in heap if entry[2].is_in_line]
            heapify(heap)

    def head(self, *, direct_only: bool = False) -> Ticket | None:
        scheduled, direct = self._heaps
        if scheduled and not direct_only and not (direct and direct[0] < scheduled[0]):
            return scheduled[0][2]
        return direct[0][2] if direct else None

    def has_direct(self) -> bool:
        return bool(self._heaps[True])

    def in_order(self) -> list[Ticket]:
        scheduled, direct = self._heaps
        return [ticket for *_, ticket in sorted(scheduled + direct) if ticket.is_in_line]

    def probe(self, position: float) -> Ticket:
        """The canary and robots.txt are their key's probes whenever they wait."""
        tickets = self.in_order()
        if tickets[0].source in (Source.CANARY, Source.ROBOTS):
            return tickets[0]
        return pick_probe(tickets, lambda ticket: ticket.tries, position)

    def newest(self) -> Ticket:
        return max(self.in_order(), key=lambda ticket: (ticket.priority, ticket.arrived))
