"""The gate's records: a request's ticket, the line in which it waits, and the permit it gets."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TypeVar

from scrapy_polite._util.clock import Alarm
from scrapy_polite.config.keys import Route
from scrapy_polite.policy.nesting import Nest
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import Go

# The key of the requests that no limit binds. They wait only for a place.
UNTHROTTLED = ""
# The reason with which a request leaves the lobby or the gate, to wait in its queue again.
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
    """All that the gate knows of a request that wants to leave."""

    route: Route
    key: str  # that of the route, and so of the line that it joins
    is_direct: bool = False  # it came by engine.download_async, and not from the scheduler
    waits_for_probe: bool = False  # it may wait for the next probe of a key that is given up
    may_be_signed: Callable[[], bool] | None = None  # None if it cannot go round again
    floors: dict[str, Pace] = field(default_factory=dict)  # by the host or slot that each binds
    exits: tuple[str, ...] = ()
    deadline: float = inf  # by max_wait
    arrived: float = 0.0
    has_waited: bool = False
    slack: float = 0.0  # how late it may leave, since it was too late for an earlier lane


@dataclass(slots=True, eq=False)
class Permit:
    """Permission to send one request: a place and a lane. `Gate.release` takes it back."""

    ticket: Ticket
    lane: str
    go: Go
    nest: Nest  # the keys that it has a lane of
    finds_load: bool  # one of those keys has a max_load of "auto"
    asked_at: float = 0.0  # on the store's clock
    slack: float = 0.0  # the store counts its keys' gaps from this long after its time
    waits_stated: int = 0  # `Lateness.waits_stated` when its lane was asked for
    sent_at: float | None = None
    is_released: bool = False
    uplink_wait: float | None = None  # for its retry, if it failed while our own network was down
    settlement: Settlement | None = None  # what the policy made of its answer


@dataclass(slots=True, eq=False)
class Line:
    """One key's tickets in the order in which they leave, and the gate's notes on that key."""

    key: str
    alarm: Alarm  # rings when the line is to ask the store again
    tickets: deque[Ticket] = field(default_factory=deque)
    is_asking: bool = False
    has_news: bool = False  # something changed while it was asking
    waits_for: str = ""  # its own key or one around it; the store may hold a turn for it there
    was_held: bool = False  # it has waited for more than its key's steady pace
    cause: str = ""  # why its head last had to wait

    def __len__(self) -> int:
        return len(self.tickets)

    def add(self, ticket: Ticket) -> None:
        """A direct download goes before scheduled requests, since one of them may await it."""
        position = sum(each.is_direct for each in self.tickets) if ticket.is_direct else len(self)
        self.tickets.insert(position, ticket)
