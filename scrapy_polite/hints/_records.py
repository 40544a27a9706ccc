"""What one response's headers amount to."""

from __future__ import annotations

from typing import NamedTuple


class Quota(NamedTuple):
    """The requests left under one policy, and the seconds until it is refilled."""

    remaining: int
    reset: float | None
    rounding: float = 0.0  # how much later the reset may be, if it was cut down to whole seconds


class Rate(NamedTuple):
    """A limit that the site states without saying how much of it is left."""

    limit: int
    seconds: float


def tightness(quota: Quota) -> tuple[int, float]:
    """Sort key that puts the binding quota first: the fewest left, then the latest reset."""
    return quota.remaining, 1.0 if quota.reset is None else -quota.reset


class Hints(NamedTuple):
    """The limits that a response states. Times are seconds from its receipt."""

    retry_after: float | None = None
    quotas: tuple[Quota, ...] = ()
    unreadable: int = 0
    """How many values were ignored as malformed or too long."""
    rates: tuple[Rate, ...] = ()
    uncounted_reset: float | None = None
    """The seconds until a reset that came with no count."""
    is_challenge: bool = False
    """A firewall has marked the response as a challenge, in place of the page."""
    is_put_off: bool = False
    """MediaWiki has refused the request, in a 200, for its database's lag or a rate limit."""
    is_from_cache: bool = False
    """A cache in front of the site has answered, so what the headers say may be stale."""

    @property
    def wait(self) -> float | None:
        """How long nothing may be sent: until Retry-After and every exhausted quota allow it."""
        waits = [self.retry_after, *(quota.reset for quota in self.quotas if not quota.remaining)]
        return max((wait for wait in waits if wait is not None), default=None)

    @property
    def remaining(self) -> int | None:
        """The requests left under the quota that binds."""
        return min(self.quotas, key=tightness).remaining if self.quotas else None

    @property
    def reset(self) -> float | None:
        """The seconds until the quota that binds is refilled."""
        return min(self.quotas, key=tightness).reset if self.quotas else None


NO_HINTS = Hints()
