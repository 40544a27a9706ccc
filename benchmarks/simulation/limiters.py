"""Models of the rate limiters that sites run. A refused request is not counted against us."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol


class Limiter(Protocol):
    rate: float  # requests a second; it may be changed in mid-crawl

    def admit(self, now: float) -> float:
        """Count a request and return 0, or return the seconds until one would be accepted."""


@dataclass
class Unlimited:
    rate: float = float("inf")

    def admit(self, now: float) -> float:
        return 0


@dataclass
class TokenBucket:
    """Allows *burst* requests beyond the rate, as nginx's ``limit_req burst=N nodelay`` does."""

    rate: float
    burst: float
    _owed: float = field(default=0, init=False)
    _counted_at: float = field(default=0, init=False)

    def admit(self, now: float) -> float:
        owed = max(self._owed - (now - self._counted_at) * self.rate, 0)
        if owed > self.burst:
            return (owed - self.burst) / self.rate
        self._owed, self._counted_at = owed + 1, now
        return 0


@dataclass
class Banning:
    """Refuses everything for *seconds* once the limiter inside it has refused a request."""

    limiter: Limiter
    seconds: float
    bans: int = field(default=0, init=False)
    rate: float = field(init=False)
    _ends_at: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.rate = self.limiter.rate

    def admit(self, now: float) -> float:
        if now >= self._ends_at and self.limiter.admit(now):
            self.bans, self._ends_at = self.bans + 1, now + self.seconds
        return max(self._ends_at - now, 0)


@dataclass
class FixedWindow:
    """Counts requests from 0 again at every multiple of *window* seconds."""

    rate: float
    window: float
    _used: int = field(default=0, init=False)
    _ends_at: float = field(default=0, init=False)

    def admit(self, now: float) -> float:
        if now >= self._ends_at:
            self._used, self._ends_at = 0, (now // self.window + 1) * self.window
        if self._used >= round(self.rate * self.window):
            return self._ends_at - now
        self._used += 1
        return 0


@dataclass
class SlidingWindow:
    """Counts the requests of the last *window* seconds."""

    rate: float
    window: float
    _expiries: deque[float] = field(default_factory=deque, init=False)

    def admit(self, now: float) -> float:
        while self._expiries and self._expiries[0] <= now:
            self._expiries.popleft()
        allowed = round(self.rate * self.window)
        if len(self._expiries) >= allowed:
            return self._expiries[-allowed] - now
        self._expiries.append(now + self.window)
        return 0
