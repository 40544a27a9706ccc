"""Each key's traffic over time. Neighbouring buckets join, so a week costs what a minute does.

A bucket ends at an answer or at either end of a hold, so that a chart shows no traffic within a
hold unless there was some.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nlargest

MAX_BUCKETS = 400
FIRST_LENGTH = 0.1
MAX_TIMELINES = 200


@dataclass(slots=True)
class Bucket:
    start: float
    end: float
    is_hold: bool = False
    held: float = 0.0  # all of a hold, or the part of a bucket that short holds were joined into
    requests: int = 0
    took: float = 0.0  # the response times of its requests
    busy: float = 0.0  # the part of any response times that fell within it
    paces: float = 0.0  # the sum of the paces that were in force
    refused_at: float = 0.0  # of its last refusal, if it has any
    failed_at: float = 0.0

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

    def add(self, now: float, took: float, pace: float) -> Bucket:
        """Count a request where it was answered."""
        self._reach(now)
        for bucket in reversed(self.buckets):
            bucket.busy += bucket.end - max(bucket.start, now - took)
            if bucket.start <= now - took:
                break
        bucket = self.buckets[-1]
        bucket.requests += 1
        bucket.took += took
        bucket.paces += pace
        self.requests += 1
        return bucket

    def hold(self, now: float, seconds: float) -> None:
        self._reach(now)
        self._held_until = now + seconds

    def release(self, now: float) -> None:
        self._held_until = min(self._held_until, now)
        self._reach(self._held_until)

    def _reach(self, now: float) -> None:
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
    """When full, it keeps the busier half."""

    def of(self, key: str, began: float) -> Timeline:
        if key not in self:
            if len(self) >= MAX_TIMELINES:
                kept = nlargest(MAX_TIMELINES // 2, self.items(), key=lambda i: i[1].requests)
                self.clear()
                self.update(kept)
            self[key] = Timeline(began)
        return self[key]
