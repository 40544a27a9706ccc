"""What is sent to find out whether a site is up: the canary, or one of the waiting requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from scrapy_polite.policy.state import KeyState

T = TypeVar("T")

# How far down a long queue a probe is looked for.
PROBE_DEPTH = 10_000
GOLDEN_RATIO = 1.618034  # its multiples spread most evenly


def is_canary_due(state: KeyState | None, tries: int) -> bool:
    """Whether the canary is to go in the place of a request that has had *tries* tries."""
    if state is None or not state.needs_probe:
        return False
    if state.health.down_since is None:
        return True
    # The canary and fresh pages take turns, since the canary may have died itself. Under a rate
    # limit a fresh page goes first, or the canary would use up what little the site allows.
    is_rate_limit = state.hold.cause not in ("outage", "blocked") and state.hold.status < 500
    return state.health.probes % 2 == (is_rate_limit and not tries)


def probe_position(state: KeyState | None) -> float | None:
    """Where in the line, from 0 to 1, to take a probe from. None if no probe is called for.

    Broken pages come in runs, so the probe comes from elsewhere, and each from a new place.
    """
    if state is None or not state.needs_probe or (state.hold.stated and state.health.holds):
        return None
    if state.hold.cause == "blocked":
        return None  # the newest request goes, since it may be the login that ends the block
    return ((state.evidence.run - 1) * GOLDEN_RATIO) % 1


def pick_probe(line: Sequence[T], tries: Callable[[T], int], position: float) -> T:
    """Of the requests with the fewest tries, the one at *position*, from 0 to 1."""
    fewest = min(map(tries, line))
    freshest = [request for request in line if tries(request) == fewest]
    return freshest[int(position * len(freshest))]
