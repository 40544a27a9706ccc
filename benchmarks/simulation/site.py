"""A model of a site with a limiter and errors, and the count of what it answered."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from math import ceil
from random import Random
from typing import NamedTuple

from benchmarks.simulation.limiters import Limiter, Unlimited

HOUR = 3600.0
# How many pages wait in a queue with no end.
ENDLESS = 1000


class Reply(NamedTuple):
    status: int  # 0 drops the connection
    retry_after: int | None
    took: float


@dataclass(kw_only=True)
class Site:
    limiter: Limiter = field(default_factory=Unlimited)
    latency: float  # the median; a tenth of it is the way to the limiter
    latency_spread: float = 0.3  # the standard deviation of its logarithm
    jitter: float = 0.0  # up to this much is added to the way there
    status: int = 429  # of the limiter's refusals
    states_retry_after: bool = False
    error: int = 503  # the status of the three kinds of failure below
    stray_share: float = 0.0  # of the requests fail whatever the rate
    dead: Container[int] = ()  # the pages that always fail
    down_until: float = 0.0  # all requests fail before then
    _arrived_at: float = 0.0

    def serve(self, page: int, now: float, random: Random) -> Reply:
        """The reply to a request that leaves now."""
        way_there = self.latency * random.uniform(0.05, 0.15) + random.uniform(0, self.jitter)
        took = way_there + 0.9 * self.latency * random.lognormvariate(0, self.latency_spread)
        now = self._arrived_at = max(self._arrived_at, now + way_there)
        if now < self.down_until or random.random() < self.stray_share or page in self.dead:
            return Reply(self.error, None, took)
        if wait := self.limiter.admit(now):
            return Reply(self.status, ceil(wait) if self.states_retry_after else None, took)
        return Reply(200, None, took)


def starting_time(random: Random) -> float:
    """What the site's clock says when a crawl starts, which is anywhere in a fixed window."""
    return HOUR * (1 + random.random())


class Tally(NamedTuple):
    accepted: int
    refused: int  # every request that failed
    seconds: float

    @property
    def rate(self) -> float:
        return self.accepted / self.seconds

    @property
    def refused_share(self) -> float:
        return self.refused / (self.accepted + self.refused)
