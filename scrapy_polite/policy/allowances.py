"""Counts requests against a limit, so that no window of its length ever holds more.

A rule's `quota` is counted this way, and so is a rate that a site states with no count. Requests
are remembered in batches, each until its last request has left the window. So the state has a fixed
size, and a request is remembered for at most about 3% longer than it must be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scrapy_polite.hints import Quota, Rate

BATCHES = 32
# Requests take unequal times to reach the site, which could bring two windows' worth together.
# So a window is taken to be longer by one batch's time, up to this many seconds.
MAX_MARGIN = 1.0


class Batch(NamedTuple):
    requests: int
    expires: float  # when the last of them has left the window


class Allowance(NamedTuple):
    """At most *limit* requests in any *seconds*, wherever the site's own window begins."""

    limit: int
    seconds: float
    spent: tuple[Batch, ...] = ()

    def spend(self, now: float) -> Allowance:
        spent = [batch for batch in self.spent if batch.expires > now]
        expires, width = self._expiry(now), self.seconds / BATCHES
        if spent and spent[-1].expires // width >= expires // width:
            spent[-1] = Batch(spent[-1].requests + 1, max(spent[-1].expires, expires))
        else:
            spent.append(Batch(1, expires))
        return self._replace(spent=tuple(spent))

    def refund(self, spent_at: float, now: float) -> Allowance:
        """Take back what was spent at that time, unless it has left the window by itself."""
        expires, spent = self._expiry(spent_at), list(self.spent)
        index = next((n for n, batch in enumerate(spent) if batch.expires >= expires), None)
        if index is None or expires <= now:
            return self
        spent[index] = spent[index]._replace(requests=spent[index].requests - 1)
        return self._replace(spent=tuple(batch for batch in spent if batch.requests))

    def used(self, now: float) -> int:
        return sum(batch.requests for batch in self.spent if batch.expires > now)

    def free_at(self) -> float:
        """When there is room for one more request. That may lie in the past."""
        requests = 0
        for batch in reversed(self.spent):
            if (requests := requests + batch.requests) >= self.limit:
                return batch.expires
        return 0.0

    def as_quota(self, now: float) -> Quota:
        """What the site would say just after `spend`, if it kept this count."""
        return Quota(max(self.limit - self.used(now), 0), self.spent[0].expires - now)

    def _expiry(self, spent_at: float) -> float:
        return spent_at + self.seconds + min(self.seconds / BATCHES, MAX_MARGIN)


def under(rates: Sequence[Rate], allowances: Sequence[Allowance]) -> tuple[Allowance, ...]:
    """An allowance for each rate. What was spent in a window of the same length still counts."""
    spent = {allowance.seconds: allowance.spent for allowance in allowances}
    return tuple(Allowance(*rate, spent.get(rate.seconds, ())) for rate in rates)


def spend(rates: Sequence[Rate], kept: Sequence[Allowance], now: float) -> tuple[Allowance, ...]:
    """Count one request. A window that *rates* lacks is kept too: another worker may need it."""
    lengths = {rate.seconds for rate in rates}
    others = (each for each in kept if each.seconds not in lengths and each.used(now))
    return tuple(each.spend(now) for each in (*under(rates, kept), *others))


def free_at(rates: Sequence[Rate], allowances: Sequence[Allowance]) -> float:
    return max((allowance.free_at() for allowance in under(rates, allowances)), default=0.0)


def fuller(
    first: Sequence[Allowance], second: Sequence[Allowance], now: float
) -> tuple[Allowance, ...]:
    """Of two records of the same windows, the one that has counted more of each."""
    ranked = sorted((*first, *second), key=lambda allowance: allowance.used(now))
    return tuple({allowance.seconds: allowance for allowance in ranked}.values())
