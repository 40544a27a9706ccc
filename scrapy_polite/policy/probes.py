"""Which waiting request is sent to find out whether a site is back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from scrapy_polite.policy.state import KeyState

T = TypeVar("T")

# How far down a long queue a probe is looked for.
PROBE_DEPTH = 10_000
GOLDEN_RATIO = 1.618034  # its multiples spread most evenly


def probe_position(state: KeyState | None) -> float | None:
    """Where in the line, from 0 to 1, to take a probe from. None if no probe is called for.

    Broken pages come in runs, so the probe comes from elsewhere, and each from a new place.
    """
    if state is None or state.health.down_since is None or state.hold.stated:
        return None
    return (state.health.incidents * GOLDEN_RATIO) % 1


def pick_probe(line: Sequence[T], tries: Callable[[T], int], position: float) -> T:
    """Of the requests with the fewest tries, the one at *position*, from 0 to 1."""
    fewest = min(map(tries, line))
    freshest = [request for request in line if tries(request) == fewest]
    return freshest[int(position * len(freshest))]
