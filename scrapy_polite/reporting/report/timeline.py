"""Each key's traffic over time. Buckets double in width, so a week costs what a minute does."""

from __future__ import annotations

from dataclasses import dataclass, fields
from heapq import nlargest

MOST_BUCKETS = 240
FIRST_WIDTH = 0.25
MOST_HOLDS = 2 * MOST_BUCKETS
MOST_TIMELINES = 200


@dataclass(slots=True)
class Bucket:
    requests: int = 0
    refusals: int = 0
    errors: int = 0
    took: float = 0.0  # the response times of its requests
    busy: float = 0.0  # the part of any response times that fell within it
    paces: float = 0.0  # the sum of the paces that were in force

    def add(self, other: Bucket) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))


class Timeline:
    def __init__(self, began: float) -> None:
        self.began = self.ended = began
        self.width = FIRST_WIDTH
        self.requests = 0
        self.buckets: dict[int, Bucket] = {}
        self.holds: list[tuple[float, float]] = []

    def add(self, now: float, took: float, pace: float) -> Bucket:
        """Count a request where it was answered."""
        last = self.reach(now)
        sent = max(now - took - self.began, 0)
        for n in range(int(sent / self.width), last + 1):
            overlap = min(now - self.began, (n + 1) * self.width) - max(sent, n * self.width)
            self._bucket(n).busy += overlap
        bucket = self._bucket(last)
        bucket.requests += 1
        bucket.took += took
        bucket.paces += pace
        self.requests += 1
        self.ended = now
        return bucket

    def hold(self, now: float, seconds: float) -> None:
        self.release(now)
        self.holds.append((now, now + seconds))
        if len(self.holds) > MOST_HOLDS:
            # Join those that no chart could tell apart.
            least_gap = (now - self.holds[0][0]) / MOST_BUCKETS
            joined = self.holds[:1]
            for start, end in self.holds[1:]:
                if start - joined[-1][0] <= least_gap:
                    start = joined.pop()[0]
                joined.append((start, end))
            self.holds = joined

    def release(self, now: float) -> None:
        if self.holds and self.holds[-1][1] > now:
            self.holds[-1] = self.holds[-1][0], now

    def reach(self, moment: float) -> int:
        """Make room up to that moment, and return the number of its bucket."""
        while moment - self.began >= self.width * MOST_BUCKETS:
            self.widen()
        return max(int((moment - self.began) / self.width), 0)

    def widen(self) -> None:
        narrow, self.buckets = self.buckets, {}
        self.width *= 2
        for n, bucket in narrow.items():
            self._bucket(n // 2).add(bucket)

    def _bucket(self, n: int) -> Bucket:
        return self.buckets.get(n) or self.buckets.setdefault(n, Bucket())


class Timelines(dict[str, Timeline]):
    """When full, it keeps the busier half."""

    def of(self, key: str, began: float) -> Timeline:
        if key not in self:
            if len(self) >= MOST_TIMELINES:
                kept = nlargest(MOST_TIMELINES // 2, self.items(), key=lambda i: i[1].requests)
                self.clear()
                self.update(kept)
            self[key] = Timeline(began)
        return self[key]
