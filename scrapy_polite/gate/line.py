"""The few requests that have passed the middlewares and wait for one key's lane."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
# The reason with which a request leaves the lobby, to wait in a fleet's queue again.
RECALLED = "recalled"

# How far down a long queue a probe is looked for.
PROBE_DEPTH = 10_000

T = TypeVar("T")


def pick_probe(queue: Sequence[T], tries: Callable[[T], int], position: float) -> T:
    """Of the requests with the fewest tries, the one at *position*, from 0 to 1."""
    fewest = min(map(tries, queue))
    freshest = [request for request in queue if tries(request) == fewest]
    return freshest[int(position * len(freshest))]


@dataclass(slots=True, eq=False)
class Ticket:
    """All that the gate knows of a request."""

    route: Route
    key: str
    tries: int = 0
    is_direct: bool = False  # it came by engine.download_async, and not from the scheduler
    waits_for_probe: bool = False  # it may wait for the next probe of a key that is given up
    source: Source = Source.PAGE
    came_from: int = 0  # the place of the temporary redirect that led to it
    on_decided: Callable[[Permit | None], None] | None = None  # for a ticket that enters a line
    floors: dict[str, Pace] = field(default_factory=dict)  # by the host or slot that each binds
    exits: tuple[str, ...] = ()
    deadline: float = inf  # by max_wait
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
    """Leave to send one request: a place and a lane. Give it back once."""

    ticket: Ticket
    lane: str
    go: Go
    nest: Nest  # the keys that it has a lane of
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
        """What the policy is to be told, once a permit has been given back."""
        assert self.reading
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


@dataclass(slots=True, eq=False)
class Line:
    """One key's tickets in the order in which they leave, and the gate's notes on that key."""

    key: str
    alarm: Alarm | None = None  # rings when it is to ask again
    tickets: deque[Ticket] = field(default_factory=deque)
    is_ready: bool = False  # queued to ask the store
    is_asking: bool = False
    has_news: bool = False  # something changed while it was asking
    waits_for: str = ""  # its own key or one around it; the store may hold a turn for it there
    cause: str = ""  # why its head last had to wait

    def __len__(self) -> int:
        return len(self.tickets)

    def add(self, ticket: Ticket) -> None:
        """A direct download goes before scheduled requests, since one of them may await it."""
        position = sum(each.is_direct for each in self.tickets) if ticket.is_direct else len(self)
        self.tickets.insert(position, ticket)
        ticket.is_in_line = True
