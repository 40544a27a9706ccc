"""What is waiting in this worker, and the `Waiting:` line that tells of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from heapq import nlargest
from math import inf
from typing import NamedTuple, Protocol

from scrapy_polite.config.keys import Keys
from scrapy_polite.gate.gate import Gate
from scrapy_polite.policy.state import KeyState
from scrapy_polite.reporting.estimate import Estimate, time_for, with_outer_keys
from scrapy_polite.reporting.tally import describe_load, describe_pace
from scrapy_polite.reporting.text import cause_of, counted, duration, printable, time_in

MAX_KEYS = 200
NAMED_KEYS = 3
# A sample of a fleet's queue has up to this many keys that wait, and as many that are free.
SAMPLED_KEYS = 16


class Census(NamedTuple):
    """A count of the requests that wait."""

    total: int  # also those in another scheduler, in a backoff, or under a key that is not listed
    by_key: dict[str, int]  # the longest queues, with the requests that are in line at the gate
    key_count: int
    shared_keys: Sequence[str]  # a sample of the keys in a fleet's queue, which we cannot count
    is_whole: bool  # with any queue in the store's Redis, `by_key` accounts for all that waits


class Source(Protocol):
    """What the reporting sees of a running crawl. `crawl.Snapshots` explains each method."""

    gate: Gate
    has_throttle: bool

    def census(self) -> Census: ...
    def take_touched_keys(self) -> list[str]: ...


def describe(crawl: Source, census: Census, held_keys: Iterable[str]) -> str:
    """The `Waiting:` line. *held_keys* may have requests in a queue that we cannot see by key."""
    line = f"Waiting: {counted(census.total, 'request')}"
    if not crawl.has_throttle:
        return line
    counts = dict.fromkeys([*census.shared_keys, *held_keys], 0) | census.by_key
    worst = nlargest(
        NAMED_KEYS, counts, key=lambda key: (_stopped_for(crawl.gate, key), counts[key])
    )
    parts = [_describe_key(crawl.gate, key, counts[key]) for key in worst]
    if (more := max(census.key_count, len(counts)) - len(parts)) > 0:
        parts.append(f"and {counted(more, 'more key')}")
    return f"{line}. {'; '.join(parts) or 'They wait for their backoff, or for a download place'}"


def time_to_go(crawl: Source, keys: Keys, census: Census, recent_pace: float) -> Estimate | None:
    """Keys go side by side, so the slowest decides. None if there is nothing to go by.

    *recent_pace* is the time from one of this worker's answers to the next.
    """
    counts: dict[str, float] = {**dict.fromkeys(census.shared_keys, 1), **census.by_key}
    if not crawl.has_throttle or len(set(census.shared_keys)) >= SAMPLED_KEYS:
        return None
    has_all_keys, store = census.key_count <= MAX_KEYS, crawl.gate.store
    if has_all_keys:  # the requests that cannot be seen by key are taken to be like the others
        scale = census.total / max(sum(counts.values()), 1)
        counts = {key: count * scale for key, count in counts.items()}
    estimates = [
        time_for(keys.terms(key).rule, store.peek(key) or KeyState(), count, store.now())
        for key, count in with_outer_keys(keys, counts).items()
    ]
    is_own_limit = not has_all_keys or crawl.gate.spare_places() <= 0
    if is_own_limit and not census.shared_keys:
        estimates.append(Estimate(census.total * recent_pace))
    return max((each for each in estimates if each and each.seconds), default=None)


def _stopped_for(gate: Gate, key: str) -> float:
    prospect = gate.prospects.of(key)
    if prospect.is_given_up:
        return inf
    return prospect.free_in if gate.prospects.is_stopped(key) else 0.0


def _describe_key(gate: Gate, key: str, count: int) -> str:
    binding, prospect = gate.prospects.binding(key)  # this key, or one around it
    state, free_in, cause = gate.store.peek(binding), prospect.free_in, prospect.cause
    name = f"{printable(key)} ({count})" if count else printable(key)
    if binding != key:
        name += f", within {printable(binding)},"
    if prospect.is_given_up:
        return f"{name} is given up for {duration(free_in)} ({cause})"
    if gate.prospects.is_stopped(key):
        status = state.hold.status if state and cause == state.hold.cause else 0
        when = f"{duration(free_in)} more, until {time_in(free_in)}"
        return f"{name} is held for {when} ({cause_of(cause, status)})"
    return f"{name} {_describe_flow(state, gate.store.now(), free_in)}"


def _describe_flow(state: KeyState | None, now: float, free_in: float) -> str:
    if state and free_in == inf and state.lanes:
        lasted = now - min(lane.departed for lane in state.lanes)
        if lasted > max(2 * state.latency, 1):
            return f"has awaited an answer for {duration(lasted)}"
    if state and state.pace.cause == "load" and state.capacity.spells:
        return f"has {describe_load(state.capacity.load, state.capacity.limit)}"
    if state and (pace := max(state.pace, state.spacing)).seconds:
        return f"goes at {describe_pace(pace)}"
    return "waits for a download place"
