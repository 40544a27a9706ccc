"""Spends a stated quota down to zero, whatever order the answers come back in.

Each statement is a limit of its own until its reset. Only the answer to a request that left
after a statement arrived can replace it, since any other might be the older of the two.

A site that states a rate but no count gets an `Allowance`, which does the counting in its place.
"""

from __future__ import annotations

from typing import NamedTuple

from scrapy_polite.hints import Quota, Rate
from scrapy_polite.policy.answers import Answer

# An allowance remembers its requests in about this many batches, whatever its limit.
BATCHES = 32


class Window(NamedTuple):
    remaining: int
    resets_at: float
    stated_at: float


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
        if spent and spent[-1].expires >= now + self.seconds:
            spent[-1] = Batch(spent[-1].requests + 1, spent[-1].expires)
        else:
            spent.append(Batch(1, now + self.seconds * (1 + 1 / BATCHES)))
        return self._replace(spent=tuple(spent))

    def as_quota(self, now: float) -> Quota:
        """What the site would say just after `spend`, if it kept this count."""
        left = self.limit - sum(batch.requests for batch in self.spent)
        return Quota(max(left, 0), self.spent[0].expires - now)


def count(
    allowances: tuple[Allowance, ...], rates: tuple[Rate, ...], now: float
) -> tuple[Allowance, ...]:
    """Count one request. Newly stated *rates* replace those that were stated before."""
    if rates:
        spent = {allowance.seconds: allowance.spent for allowance in allowances}
        allowances = tuple(Allowance(*rate, spent.get(rate.seconds, ())) for rate in rates)
    return tuple(allowance.spend(now) for allowance in allowances)


def observe(
    windows: tuple[Window, ...], answer: Answer, now: float, unstated: int = 0
) -> tuple[Window, ...]:
    """*unstated* requests ended with no statement meanwhile, and this one's may predate them."""
    stated = [
        Window(max(quota.remaining - unstated, 0), now + quota.reset, now)
        for quota in answer.reading.hints.quotas
        if quota.reset is not None
    ]
    running = [window for window in windows if window.resets_at > now]
    if not stated:
        # The site may have counted the request without saying so.
        return tuple(window._replace(remaining=max(window.remaining - 1, 0)) for window in running)
    candidates = stated + [window for window in running if window.stated_at > answer.departed]
    binding: list[Window] = []
    for window in sorted(candidates, key=lambda window: (window.remaining, -window.resets_at)):
        if not binding or window.resets_at > binding[-1].resets_at:
            binding.append(window)
    return tuple(binding)


def spent_until(windows: tuple[Window, ...], in_flight: int) -> float:
    """When the quotas next allow a request, given that those in flight will be counted too."""
    return max((window.resets_at for window in windows if window.remaining <= in_flight), default=0)


def is_unknown(windows: tuple[Window, ...], now: float) -> bool:
    """Whether a quota has reset, so that one request must go alone to learn the new one."""
    return any(window.resets_at <= now for window in windows)
