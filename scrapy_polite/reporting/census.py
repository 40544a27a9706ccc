"""What is waiting in this worker, and the line that tells of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from scrapy_polite.gate import Gate
from scrapy_polite.reporting.tally import describe_pace
from scrapy_polite.reporting.text import cause_of, counted, duration, printable, time_in

if TYPE_CHECKING:
    from scrapy_polite.runtime import Runtime

MOST_KEYS = 200
NAMED_KEYS = 3
_STOPS = ("quota", "lockout", "no exit")


class Census(NamedTuple):
    by_key: dict[str, int]  # the longest queues, with the requests that are in line at the gate
    keys: int
    elsewhere: int  # in another scheduler, in a backoff, or under a key that is not listed

    @property
    def total(self) -> int:
        return sum(self.by_key.values()) + self.elsewhere


def take(runtime: Runtime, *, is_queue_shared: bool) -> Census:
    crawl, frontier = runtime.crawl, runtime.frontier
    lines = crawl.trips.gate.lines if crawl.trips else {}
    counts = Counter({key: len(line) for key, line in lines.items() if line})
    total = max(len(crawl.room), counts.total())
    if frontier is not None:
        counts.update({key: length for key, length in frontier.queue_lengths() if key and length})
        total += len(frontier)
    elif not is_queue_shared and hasattr(crawl.engine.scheduler, "__len__"):
        total += len(crawl.engine.scheduler)  # scrapy-redis's own would block on Redis for this
    by_key = dict(counts.most_common(MOST_KEYS))
    return Census(by_key, len(counts), max(total - sum(by_key.values()), 0))


class _Standing(NamedTuple):
    needs: float  # seconds until its requests have gone; infinite if it is given up
    is_stopped: bool
    text: str


def describe(runtime: Runtime, census: Census, others: Iterable[str], drain: float) -> str:
    """*others* are more keys to look at. *drain* is how many requests a second have gone lately."""
    line = f"Waiting: {counted(census.total, 'request')}"
    if (trips := runtime.crawl.trips) is None:
        return line
    # Scrapy's scheduler holds more of much the same, unless the rest belongs to other keys.
    listed = sum(census.by_key.values())
    scale = census.total / listed if listed and census.keys <= MOST_KEYS else 1.0
    standings = [_standing(runtime, trips.gate, k, n, scale) for k, n in census.by_key.items()]
    unlisted = (_standing(runtime, trips.gate, k, 0, 0) for k in others if k not in census.by_key)
    standings += [standing for standing in unlisted if standing.is_stopped]
    standings.sort(reverse=True)
    needs = max((standing.needs for standing in standings if standing.needs != inf), default=0.0)
    if drain > 0 and (not listed or census.keys > 1):
        needs = max(needs, census.total / drain)
    if needs:
        line += f", about {duration(needs)} at this pace"
    parts = [standing.text for standing in standings[:NAMED_KEYS]]
    if (more := max(census.keys, len(standings)) - len(parts)) > 0:
        parts.append(f"and {counted(more, 'more key')}")
    return f"{line}. {'; '.join(parts)}" if parts else line


def _standing(runtime: Runtime, gate: Gate, key: str, count: int, scale: float) -> _Standing:
    state, (free_in, cause, is_given_up) = gate.store.peek(key), gate.prospect(key)
    name = f"{printable(key)} ({count})" if count else printable(key)
    if is_given_up:
        return _Standing(inf, True, f"{name} is given up for {duration(free_in)} ({cause})")
    lanes = runtime.config.keys.terms(key).rule.lanes
    needs = count * scale * max(state.pace.seconds, state.latency / lanes) if state else 0.0
    is_held = bool(state and state.hold.until > gate.store.now())
    if free_in != inf and (is_held or cause in _STOPS):
        status = state.hold.status if state and is_held and cause == state.hold.cause else 0
        when = f"{duration(free_in)} more, until {time_in(free_in)}"
        text = f"{name} is held for {when} ({cause_of(cause, status)})"
        return _Standing(needs + free_in, True, text)
    if state and free_in == inf and state.lanes:
        lasted = gate.store.now() - min(lane.departed for lane in state.lanes)
        if lasted > max(2 * state.latency, 1):
            return _Standing(needs, False, f"{name} has awaited an answer for {duration(lasted)}")
    if state and state.pace.seconds:
        return _Standing(needs, False, f"{name} goes at {describe_pace(state.pace)}")
    return _Standing(needs, False, f"{name} waits for a download place")
