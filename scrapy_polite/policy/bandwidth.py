"""Keeps the bytes that a key receives to its rule's `bandwidth`, by when its requests leave.

A request is charged the key's mean size as it leaves, and the difference once its real size is
known. The next request leaves when all that has been charged is paid off at the bandwidth. Time in
which nothing is owed earns nothing, so a pause is not followed by a burst.
"""

from __future__ import annotations

from typing import NamedTuple

SIZE_WEIGHT = 0.2


class Traffic(NamedTuple):
    """The bytes that a key owed at the time `at`.

    Bytes are kept instead of a wait, so that a new bandwidth applies to what is still owed.
    """

    owed: float = 0.0  # under 0 after a refund, which the next departure may use
    at: float = 0.0
    mean_size: float = 0.0  # 0 until it is known, and requests go one at a time until then
    paid_at: float = 0.0  # when all is paid at the last bandwidth; stores keep the key till then

    def free_at(self, bandwidth: float) -> float:
        return self.at + self.owed / bandwidth

    def charge(self, bandwidth: float, now: float, *, is_alone: bool) -> Traffic:
        """A request is leaving. A refund that came too late to shorten a wait may pay for it."""
        left = max(self._at(now, bandwidth).owed, 0 if is_alone else -self.mean_size)
        return self._replace(at=now)._owing(left + self.mean_size, bandwidth)

    def correct(self, bandwidth: float, difference: float, departed: float, now: float) -> Traffic:
        """A request has turned out larger or smaller than its charge, by *difference* bytes.

        Extra bytes are owed from the request's departure. A refund counts only from now.
        """
        traffic = self._at(max(departed if difference > 0 else now, self.at), bandwidth)
        return traffic._owing(traffic.owed + difference, bandwidth)

    def with_size(self, size: int) -> Traffic:
        mean = self.mean_size or size
        return self._replace(mean_size=mean + SIZE_WEIGHT * (size - mean))

    def _at(self, moment: float, bandwidth: float) -> Traffic:
        owed = max(self.owed - (moment - self.at) * bandwidth, min(self.owed, 0))
        return self._replace(owed=owed, at=moment)

    def _owing(self, owed: float, bandwidth: float) -> Traffic:
        return self._replace(owed=owed, paid_at=self.at + owed / bandwidth)
