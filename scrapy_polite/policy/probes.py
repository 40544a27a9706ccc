"""Which waiting request is sent to find out whether a site is back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# How far down a long queue a probe is looked for.
PROBE_DEPTH = 10_000


def pick_probe(line: Sequence[T], tries: Callable[[T], int], position: float) -> T:
    """Of the requests with the fewest tries, the one at *position*, from 0 to 1."""
    fewest = min(map(tries, line))
    freshest = [request for request in line if tries(request) == fewest]
    return freshest[int(position * len(freshest))]
