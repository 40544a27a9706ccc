"""What the crawl did to each key, in bounded memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from typing import Any

from scrapy_polite.policy.answers import Kind
from scrapy_polite.policy.capacity import Capacity
from scrapy_polite.policy.state import Pace
from scrapy_polite.reporting.text import counted, duration, printable, rate, table
from scrapy_polite.reporting.timeline import Timeline, Timelines

MAX_KEYS = 10_000
ROWS = 10
REFUSALS = (Kind.OVERLOADED, Kind.REFUSED)
_SUMMED = ("requests", "refusals", "errors", "given_up", "early", "busy", "holds", "held_for")
# What keeps the load that "auto" has found from rising, in the words of the log.
_LOAD_LIMITS = {
    "": "still rising",
    "latency": "more would slow the site",
    "concurrency": "the most that the project's settings allow",
    "busy loop": "our own process is too busy to measure more",
    "other": "the spider has not had enough requests ready to try more",
}


@dataclass(slots=True)
class Tally:
    """The counts of one key, or of several together."""

    first_at: float
    last_at: float
    requests: int = 0
    refusals: int = 0
    errors: int = 0
    given_up: int = 0  # in a crawl that we only observe, the pages that were lost to refusals
    early: int = 0  # counted only in such a crawl
    busy: float = 0.0  # the sum of the response times
    holds: int = 0
    held_for: float = 0.0  # the length of the holds that have ended
    longest_hold: tuple[float, str] = (0.0, "")  # its length, and its cause in words
    slowdowns: dict[str, float] = field(default_factory=dict)  # the seconds waited, by cause
    last_failure: str = ""  # why the latest request that was sent was given up
    is_given_up: bool = False  # at closing, with requests left
    pace: Pace = Pace()  # noqa: RUF009  (it is immutable)
    capacity: Capacity = Capacity()  # noqa: RUF009  (it is immutable)

    @property
    def trouble(self) -> int:
        return (
            self.refusals + self.errors + self.given_up + self.holds + self.early + self.is_given_up
        )

    @property
    def rate(self) -> str:
        span = self.last_at - self.first_at
        return rate(span / self.requests) if self.requests > 1 and span > 0 else "-"

    @property
    def latency(self) -> str:
        return duration(self.busy / self.requests) if self.requests else "-"

    @property
    def load(self) -> str:
        span = self.last_at - self.first_at
        return f"{self.busy / span:.1f}" if self.requests > 1 and span > 0 else "-"


class Tallies(dict[str, Tally]):
    """Each key's tally. The journal adds to them, and the closing table and the report read them.

    When full, it keeps the busiest and the most troubled keys, and only the sum of the others.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_observed = False  # Scrapy paced the crawl, under POLITE_OBSERVE_ONLY
        self.timelines: Timelines | None = None  # they are kept only for a report
        self._dropped: list[Tally] = []  # empty, or one sum

    def of(self, key: str, now: float) -> Tally:
        if key not in self:
            if len(self) >= MAX_KEYS:
                least = self.keys() - set(self.that_mattered(MAX_KEYS // 4))
                self._dropped = [_sum([*self._dropped, *map(self.pop, least)])]
            self[key] = Tally(now, now)
        return self[key]

    def timeline_of(self, key: str, now: float) -> Timeline | None:
        return None if self.timelines is None else self.timelines.of(key, now)

    def busiest(self, count: int) -> list[str]:
        return nlargest(count, self, key=lambda key: self[key].requests)

    def that_mattered(self, count: int) -> list[str]:
        """Up to half of *count* are the most troubled keys, and the rest are the busiest."""
        troubled = nlargest(count // 2, self, key=lambda key: self[key].trouble)
        keys = [key for key in troubled if self[key].trouble] + self.busiest(count)
        return list(dict.fromkeys(keys))[:count]

    def total(self, but_for: Collection[str] = ()) -> Tally:
        return _sum([*self._dropped, *map(self.__getitem__, self.keys() - set(but_for))])

    def how_many(self) -> str:
        return f"over {MAX_KEYS} keys" if self._dropped else counted(len(self), "key")

    def closing_table(self, lasted: float) -> str:
        """*lasted* is the length of the run. There must be at least one key."""
        cells = _observed_cells if self.is_observed else partial(_cells, lasted=lasted)
        rows = [{"key": printable(key), **cells(self[key])} for key in self.that_mattered(ROWS)]
        lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
        requests = counted(self.total().requests, "request")
        title = f"{'Observed' if self.is_observed else 'Sent'} {requests} to {self.how_many()}"
        if len(self) > ROWS:
            title += f". The {ROWS} that mattered most"
        return f"{title}:\n{table(lines, to_the_right=range(1, len(lines[0]) - 1))}"


def _cells(tally: Tally, lasted: float) -> dict[str, object]:
    limit = describe_pace(tally.pace)
    if tally.pace.cause == "load" and tally.capacity.spells:
        limit = describe_load(tally.capacity.load, tally.capacity.limit)
    return {
        "requests": tally.requests,
        "rate": tally.rate,
        "latency": tally.latency,
        "refusals": tally.refusals,
        "errors": tally.errors,
        "holds": tally.holds,
        "held": duration(tally.held_for),
        "of run": f"{min(tally.held_for / lasted, 1) if lasted else 0:.0%}",
        "given up": tally.given_up,
        "last limit": limit,
    }


def _observed_cells(tally: Tally) -> dict[str, object]:
    return {
        "requests": tally.requests,
        "rate": tally.rate,
        "in flight": tally.load,
        "early": tally.early,
        "refusals": tally.refusals,
        "pages lost": tally.given_up,
        "we would allow": describe_pace(tally.pace),
    }


def describe_pace(pace: Pace) -> str:
    return f"{rate(pace.seconds)} ({printable(pace.cause)})" if pace.seconds else "-"


def describe_load(load: float, limit: str) -> str:
    return f"{round(load / 100, 1):g} in flight ({_LOAD_LIMITS.get(limit, 'auto')})"


def _sum(tallies: Sequence[Tally]) -> Tally:
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in tallies) for name in _SUMMED}
    return Tally(0, 0, **sums)
