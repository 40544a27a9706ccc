"""How long a failed request waits before its next try."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Jitter = Literal["additive", "full", "none"]


def exponential(base: float, factor: float, n: int, cap: float) -> float:
    """``min(base * factor**n, cap)``, for any n."""
    try:
        return min(base * float(factor) ** n, cap)
    except OverflowError:
        return cap if base else 0.0


@dataclass(frozen=True, kw_only=True)
class Backoff:
    base: float = 1.0
    factor: float = 2.0
    max: float = 120.0
    jitter: Jitter = "additive"
    download_delay: float = 0.0

    def wait(self, failure: int, random_draw: float) -> float:
        """``min(base * factor**failure, max) + uniform(0, base) + download_delay``.

        *failure* counts from 0, and *random_draw* is a random number from 0 to 1.
        """
        wait = exponential(self.base, self.factor, failure, self.max)
        if self.jitter == "additive":
            wait += random_draw * self.base
        elif self.jitter == "full":
            wait *= random_draw
        return wait + self.download_delay
