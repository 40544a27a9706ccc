"""What is waiting in this worker, and the line that tells of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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
    def keys_in_shared_queue(self) -> Sequence[str]: ...
    def of_key(self, key: str) -> KeySnapshot: ...


class _Standing(NamedTuple):
    stopped_for: float  # infinite if it is given up
    requests: int
    text: str


def describe(source: SnapshotSource, census: Census, others: Iterable[str]) -> str:
    """*others* are more keys that may have requests waiting, in a queue that we cannot count.

    No time to go is forecast, since a hold or a change of pace would make it wrong many times over.
    """
    line = f"Waiting: {counted(census.total, 'request')}"
    if not source.has_throttle:
        return line
    counts = dict.fromkeys(others, 0) | census.by_key
    standings = sorted((_standing(source, *item) for item in counts.items()), reverse=True)
    parts = [standing.text for standing in standings[:NAMED_KEYS]]
    if (more := max(census.keys, len(standings)) - len(parts)) > 0:
        parts.append(f"and {counted(more, 'more key')}")
    return f"{line}. {'; '.join(parts) or 'They wait for their backoff, or for a download place'}"


def _standing(source: SnapshotSource, key: str, count: int) -> _Standing:
    _, state, now, (free_in, cause, is_given_up, _), is_stopped, binding = source.of_key(key)
    name = f"{printable(key)} ({count})" if count else printable(key)
    if binding != key:
        state = source.of_key(binding).state
        name += f", within {printable(binding)},"
    if is_given_up:
        return _Standing(inf, count, f"{name} is given up for {duration(free_in)} ({cause})")
    if is_stopped:
        status = state.hold.status if state and cause == state.hold.cause else 0
        when = f"{duration(free_in)} more, until {time_in(free_in)}"
        return _Standing(free_in, count, f"{name} is held for {when} ({cause_of(cause, status)})")
    return _Standing(0, count, f"{name} {_how_it_goes(state, now, free_in)}")


def _how_it_goes(state: KeyState | None, now: float, free_in: float) -> str:
    if state and free_in == inf and state.lanes:
        lasted = now - min(lane.departed for lane in state.lanes)
        if lasted > max(2 * state.latency, 1):
            return f"has awaited an answer for {duration(lasted)}"
    if state and state.pace.cause == "load" and (found := found_load(state.capacity)):
        return f"has {describe_load(*found)}"
    if state and (pace := max(state.pace, state.spacing)).seconds:
        return f"goes at {describe_pace(pace)}"
    return "waits for a download place"
