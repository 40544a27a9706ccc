"""What is waiting in this worker, and the line that tells of it."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import NamedTuple, Protocol

from scrapy_polite.gate.prospects import Prospect
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState
from scrapy_polite.reporting.tally import describe_load, describe_pace, found_load
from scrapy_polite.reporting.text import cause_of, counted, duration, printable, time_in

MAX_KEYS = 200
NAMED_KEYS = 3


class Census(NamedTuple):
    by_key: dict[str, int]  # the longest queues, with the requests that are in line at the gate
    keys: int
    elsewhere: int  # in another scheduler, in a backoff, or under a key that is not listed
    is_whole: bool  # with any queue in the store's Redis, `by_key` accounts for all that waits

    @property
    def total(self) -> int:
        return sum(self.by_key.values()) + self.elsewhere


class KeySnapshot(NamedTuple):
    rule: Rule
    state: KeyState | None
    now: float  # on the store's clock
    prospect: Prospect
    is_stopped: bool
    binding: str  # the key that the prospect depends on: this one, or one around it


class SnapshotSource(Protocol):
    """Where reporting gets its copies of a running crawl's state: `crawl.Snapshots`."""

    has_throttle: bool
    is_store_shared: bool

    def census(self) -> Census: ...
    def take_touched_keys(self) -> list[str]: ...
    def of_key(self, key: str) -> KeySnapshot: ...


class _Standing(NamedTuple):
    needs: float  # seconds until its requests have gone; infinite if it is given up
    is_stopped: bool
    text: str


def describe(source: SnapshotSource, census: Census, others: Iterable[str], drain: float) -> str:
    """*others* are more keys to look at. *drain* is how many requests a second have gone lately."""
    line = f"Waiting: {counted(census.total, 'request')}"
    if not source.has_throttle:
        return line
    # Scrapy's scheduler holds more of much the same, unless the rest belongs to other keys.
    listed = sum(census.by_key.values())
    scale = census.total / listed if listed and census.keys <= MAX_KEYS else 1.0
    standings = [_standing(source, k, n, scale) for k, n in census.by_key.items()]
    unlisted = (_standing(source, k, 0, 0) for k in others if k not in census.by_key)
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


def _standing(source: SnapshotSource, key: str, count: int, scale: float) -> _Standing:
    rule, state, now, (free_in, cause, is_given_up, _), is_stopped, binding = source.of_key(key)
    name = f"{printable(key)} ({count})" if count else printable(key)
    if binding != key:
        rule, state, *_ = source.of_key(binding)
        name += f", within {printable(binding)},"
    if is_given_up:
        return _Standing(inf, True, f"{name} is given up for {duration(free_in)} ({cause})")
    needs = (
        count * scale * max(state.pace.seconds, state.latency / rule.most_lanes) if state else 0.0
    )
    if is_stopped:
        status = state.hold.status if state and cause == state.hold.cause else 0
        when = f"{duration(free_in)} more, until {time_in(free_in)}"
        text = f"{name} is held for {when} ({cause_of(cause, status)})"
        return _Standing(needs + free_in, True, text)
    if state and free_in == inf and state.lanes:
        lasted = now - min(lane.departed for lane in state.lanes)
        if lasted > max(2 * state.latency, 1):
            return _Standing(needs, False, f"{name} has awaited an answer for {duration(lasted)}")
    if state and state.pace.cause == "load" and (found := found_load(state.capacity)):
        return _Standing(needs, False, f"{name} goes at {describe_load(*found)}")
    if state and state.pace.seconds:
        return _Standing(needs, False, f"{name} goes at {describe_pace(state.pace)}")
    return _Standing(needs, False, f"{name} waits for a download place")
