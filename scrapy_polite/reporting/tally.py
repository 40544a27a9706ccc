"""What the crawl did to each key, in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass
from heapq import nlargest

from scrapy_polite.policy.capacity import Capacity
from scrapy_polite.policy.state import Pace
from scrapy_polite.reporting.text import counted, duration, printable, rate, table

MAX_KEYS = 10_000
ROWS = 10
_HEADS: tuple[str, ...] = (
    *("key", "requests", "rate", "latency", "refusals", "errors"),
    *("holds", "held", "given up", "last limit"),
)
_OBSERVED_HEADS = (
    *("key", "requests", "rate", "in flight"),
    *("early", "refusals", "pages lost", "we would allow"),
)
_LOAD_LIMITS = {
    "": "still rising",
    "latency": "more would slow the site",
    "concurrency": "the most that the project's settings allow",
    "overload": "lowered after a hold",
    "busy loop": "our own process is too busy to measure more",
    "other": "the spider has not had enough requests ready to try more",
}


@dataclass(slots=True)
class Tally:
    first_at: float
    last_at: float
    requests: int = 0
    refusals: int = 0
    errors: int = 0
    given_up: int = 0  # in a crawl that we only observe, the pages that were lost to refusals
    early: int = 0  # counted only in such a crawl
    busy: float = 0.0  # the sum of the response times
    holds: int = 0
    held_for: float = 0.0  # up to held_until, which may lie ahead
    held_until: float = 0.0
    pace: Pace = Pace()  # noqa: RUF009  (it is immutable)
    capacity: Capacity = Capacity()  # noqa: RUF009  (it is immutable)

    @property
    def trouble(self) -> int:
        return self.refusals + self.errors + self.given_up + self.holds + self.early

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

    def hold(self, now: float, seconds: float) -> None:
        self.release(now)
        self.holds += 1
        self.held_for += seconds
        self.held_until = now + seconds

    def release(self, now: float) -> None:
        if self.held_until > now:
            self.held_for -= self.held_until - now
            self.held_until = now


class Tallies(dict[str, Tally]):
    """When full, it keeps the busiest and the most troubled keys, and sums up the others."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = Tally(0, 0)
        self.has_dropped = False
        self.is_observed = False  # Scrapy paced the crawl, under POLITE_OBSERVE_ONLY

    def of(self, key: str, now: float) -> Tally:
        if (tally := self.get(key)) is None:
            if len(self) >= MAX_KEYS:
                self._drop_the_least()
            tally = self[key] = Tally(now, now)
        return tally

    def busiest(self, count: int) -> list[str]:
        return nlargest(count, self, key=lambda key: self[key].requests)

    def that_mattered(self, count: int) -> list[str]:
        """The most troubled keys, up to half of them, and then the busiest."""
        troubled = nlargest(count // 2, self, key=lambda key: self[key].trouble)
        keys = [key for key in troubled if self[key].trouble] + self.busiest(count)
        return list(dict.fromkeys(keys))[:count]

    def total(self) -> Tally:
        total = Tally(0, 0)
        for tally in (self.dropped, *self.values()):
            _add(total, tally)
        return total

    def how_many(self) -> str:
        return f"over {MAX_KEYS} keys" if self.has_dropped else counted(len(self), "key")

    def closing_table(self) -> str:
        heads, cells = (_OBSERVED_HEADS, _observed) if self.is_observed else (_HEADS, _cells)
        rows = [heads, *((printable(key), *cells(self[key])) for key in self.that_mattered(ROWS))]
        requests = counted(self.total().requests, "request")
        title = f"{'Observed' if self.is_observed else 'Sent'} {requests} to {self.how_many()}"
        if len(self) > ROWS:
            title += f". The {ROWS} that mattered most"
        return f"{title}:\n{table(rows, range(1, len(heads) - 1))}"

    def _drop_the_least(self) -> None:
        self.has_dropped = True
        for key in self.keys() - set(self.that_mattered(MAX_KEYS // 4)):
            _add(self.dropped, self.pop(key))


def _cells(tally: Tally) -> tuple[str, ...]:
    counts = map(str, (tally.refusals, tally.errors, tally.holds))
    limit = describe_pace(tally.pace)
    if (found := found_load(tally.capacity)) and tally.pace.cause == "load":
        limit = describe_load(*found)
    held = duration(tally.held_for)
    return str(tally.requests), tally.rate, tally.latency, *counts, held, str(tally.given_up), limit


def _observed(tally: Tally) -> tuple[str, ...]:
    counts = map(str, (tally.early, tally.refusals, tally.given_up))
    return str(tally.requests), tally.rate, tally.load, *counts, describe_pace(tally.pace)


def describe_pace(pace: Pace) -> str:
    return f"{rate(pace.seconds)} ({printable(pace.cause)})" if pace.seconds else "-"


def found_load(capacity: Capacity) -> tuple[float, str] | None:
    return (capacity.load, capacity.limit) if capacity.spells else None


def describe_load(load: float, limit: str) -> str:
    return f"{round(load / 100, 1):g} in flight ({_LOAD_LIMITS.get(limit, 'auto')})"


def _add(total: Tally, tally: Tally) -> None:
    total.requests += tally.requests
    total.refusals += tally.refusals
    total.early += tally.early
    total.errors += tally.errors
    total.given_up += tally.given_up
    total.busy += tally.busy
    total.holds += tally.holds
    total.held_for += tally.held_for
