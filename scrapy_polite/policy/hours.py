"""The hours of the week in which a key is slower, or is held: a rule's `during`.

Hours go by the clock on the wall in their time zone. So when that clock is set back, hours within
the repeated time come twice, and when it is set forward, hours within the skipped time do not come.
"""

from __future__ import annotations

from datetime import datetime, tzinfo
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

# In this file, a time that is an int is in minutes, and one that is a float is in seconds.
DAY = 24 * 60
WEEK = 7 * DAY
# Every time zone changes its clock at a quarter of an hour.
QUARTER = 15
# Hours begin this many seconds early, so that no request which is on its way arrives within them.
MARGIN = 1.0


class Hours(NamedTuple):
    """One entry of `during`. Hours that cross midnight belong to the day on which they begin."""

    shown: str  # as it was written, with what it asks for
    days: frozenset[int]  # Monday is 0
    start: int
    length: int
    zone: tzinfo
    fields: tuple[tuple[str, Any], ...] | None  # of a rule; None is a hold

    def covers(self, minute: int) -> bool:
        day, since_start = divmod(self._in_week(minute) - self.start, DAY)
        return day % 7 in self.days and since_start < self.length

    def minutes_unchanged(self, minute: int) -> int:
        """For at least this long, `covers` gives the same answer."""
        since_start = (self._in_week(minute) - self.start) % DAY
        edge = self.length if since_start < self.length else DAY
        return min(edge - since_start, QUARTER - minute % QUARTER)

    def _in_week(self, minute: int) -> int:
        local = datetime.fromtimestamp(60 * minute, self.zone)
        return local.weekday() * DAY + local.hour * 60 + local.minute


def in_force(during: tuple[Hours, ...], now: float) -> tuple[Hours, ...]:
    if not during:
        return ()
    minute, soon = int(now // 60), int((now + MARGIN) // 60)
    current = _stretch(during, minute)[0]
    return current if soon == minute else (*dict.fromkeys(current + _stretch(during, soon)[0]),)


def next_change(during: tuple[Hours, ...], now: float) -> float:
    """No hours begin or end before this time."""
    if not during:
        return inf
    ends = 60.0 * _stretch(during, int(now // 60))[1]
    return ends - MARGIN if now + MARGIN < ends else ends


def held_until(during: tuple[Hours, ...], now: float) -> float:
    """The end of the hold that is in force, with any that follow at once. 0 if there is none."""
    if all(each.fields is not None for each in in_force(during, now)):
        return 0.0
    holds = tuple(each for each in during if each.fields is None)
    covering, ends = _stretch(holds, minute := int((now + MARGIN) // 60))
    return 60.0 * (ends if covering else minute)


@lru_cache(1024)
def _stretch(during: tuple[Hours, ...], minute: int) -> tuple[tuple[Hours, ...], int]:
    """The hours that cover the minute, and the minute at which that changes, or a week on.

    Hours that follow each other with the same effect, as two holds do, are one stretch.
    """

    def covering(at: int) -> tuple[Hours, ...]:
        return tuple(each for each in during if each.covers(at))

    def effect(at: int) -> set[object]:
        return {each.fields for each in covering(at)}

    ends, first = minute, effect(minute)
    while ends < minute + WEEK and effect(ends) == first:
        ends += min(each.minutes_unchanged(ends) for each in during)
    return covering(minute), ends
