"""Each key's traffic over time. Neighbouring buckets join, so a week costs what a minute does.

A bucket ends at an answer or at either end of a hold, so that a chart shows no traffic within a
hold unless there was some.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nsmallest

MAX_BUCKETS = 400
FIRST_LENGTH = 0.1
MAX_TIMELINES = 200


@dataclass(slots=True)
class Bucket:
    """The traffic of one key in one stretch of time."""

    start: float
    end: float
    is_hold: bool = False
    held: float = 0.0  # all of a hold, or the part of a bucket that short holds were joined into
    requests: int = 0
    took: float = 0.0  # the response times of its requests
    busy: float = 0.0  # the part of any response times that fell within it
    paces: float = 0.0  # the sum of the paces that were in force
    refused_at: float = 0.0  # the time of its last refusal, or 0
    failed_at: float = 0.0  # the same for an error

    @property
    def length(self) -> float:
        return self.end - self.start

    def __add__(self, later: Bucket) -> Bucket:
        return Bucket(
            self.start,
            later.end,
            self.is_hold and later.is_hold,
            self.held + later.held,
            self.requests + later.requests,
            self.took + later.took,
            self.busy + later.busy,
            self.paces + later.paces,
            later.refused_at or self.refused_at,
            later.failed_at or self.failed_at,
        )


def join(buckets: Iterable[Bucket], belong: Callable[[Bucket, Bucket], bool]) -> list[Bucket]:
    """Add each bucket to the one before it, if the two *belong* together."""
    joined: list[Bucket] = []
    for bucket in buckets:
        if joined and belong(joined[-1], bucket):
            joined[-1] += bucket
        else:
            joined.append(bucket)
    return joined


class Timeline:
    """One key's buckets. The journal adds to them, and the report draws them."""

    def __init__(self, began: float) -> None:
        self.requests = 0
        self.buckets = [Bucket(began, began)]
        self._length = FIRST_LENGTH
        self._held_until = 0.0

    def add(
        self,
        now: float,
        took: float,
        pace: float,
        *,
        is_refusal: bool = False,
        is_error: bool = False,
    ) -> None:
        """Count a request where it was answered, and spread its time over the buckets it spans."""
        self._reach(now)
        for bucket in reversed(self.buckets):
            bucket.busy += bucket.end - max(bucket.start, now - took)
            if bucket.start <= now - took:
                break
        bucket = self.buckets[-1]
        bucket.requests += 1
        bucket.took += took
        bucket.paces += pace
        if is_refusal:
            bucket.refused_at = now
        if is_error:
            bucket.failed_at = now
        self.requests += 1

    def hold(self, now: float, seconds: float) -> None:
        """The key is held for this long from *now*. A length of 0 ends a hold early."""
        self._reach(now)
        self._held_until = now + seconds

    def _reach(self, now: float) -> None:
        """Extend the buckets up to *now*, and join neighbours if they have become too many."""
        while (last := self.buckets[-1]).end < now:
            is_hold = last.end < self._held_until
            if last.is_hold != is_hold or (last.requests and last.length >= self._length):
                self.buckets.append(last := Bucket(last.end, last.end, is_hold))
            end = min(now, self._held_until) if is_hold else now
            last.held += (end - last.end) * is_hold
            last.end = end
        if len(self.buckets) > MAX_BUCKETS:
            self._length = least = (now - self.buckets[0].start) / (MAX_BUCKETS / 4)
            self.buckets = join(
                self.buckets, lambda a, b: a.is_hold == b.is_hold and a.length + b.length < least
            )
            if len(self.buckets) > MAX_BUCKETS * 3 / 4:
                self.buckets = join(self.buckets, lambda a, b: a.length + b.length < least)


class Timelines(dict[str, Timeline]):
    """Each key's timeline. When it is full, it keeps the busier half."""

    def of(self, key: str, began: float) -> Timeline:
        if key not in self:
            if len(self) >= MAX_TIMELINES:
                for quiet in nsmallest(MAX_TIMELINES // 2, self, key=lambda k: self[k].requests):
                    del self[quiet]
            self[key] = Timeline(began)
        return self[key]
