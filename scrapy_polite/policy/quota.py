"""Spends a stated quota down to zero, whatever order the answers come back in.

Each statement is a limit of its own until its reset. A statement can be replaced only by the answer
to a request that left after the statement arrived, since any other answer might be the older one.
"""

from __future__ import annotations

from typing import NamedTuple

from scrapy_polite.policy.answers import Answer


class Window(NamedTuple):
    remaining: int
    resets_at: float
    stated_at: float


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
