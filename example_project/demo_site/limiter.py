"""The site's rate limit."""

import math


class RateLimiter:
    """Allows `limit` requests in a window that opens with the first of them."""

    def __init__(self, limit: int, window: float) -> None:
        self._limit = limit
        self._window = window
        self._reset_at = -math.inf
        self._left = 0

    def spend(self, now: float) -> int | None:
        """Count a request. Return None if it may pass, else the seconds until the reset."""
        if now >= self._reset_at:
            self._reset_at = now + self._window
            self._left = self._limit
        if not self._left:
            # Retry-After is in whole seconds, and rounding down would invite an early return.
            return math.ceil(self._reset_at - now)
        self._left -= 1
        return None
