"""Notices a Date header that is far from the dates that the same key sent before."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low

from scrapy_polite._util.recent import Recent
from scrapy_polite.hints import read_date

MAX_KEYS = 2000
REMEMBERED = 3
# The servers behind one name agree to within this many seconds, unless one of them is wrong.
MAX_DISAGREEMENT = 60.0

_Stamp = tuple[Sequence[bytes], float]  # a Date header, and our time when it came


class SiteClocks:
    """The reader notes every Date. They are parsed only for a response that states a limit."""

    def __init__(self) -> None:
        self._stamps = Recent[str, tuple[_Stamp, ...]](MAX_KEYS)

    def note(self, key: str, date: Sequence[bytes], now: float) -> None:
        self._stamps.put(key, (*self._stamps.get(key, ())[1 - REMEMBERED :], (date, now)))

    def correction(self, key: str, date: Sequence[bytes], now: float) -> float | None:
        """The site's time by its earlier dates, if *date* is far from that."""
        stated = read_date(date, now)
        dates = ((read_date(lines, then), then) for lines, then in self._stamps.get(key, ()))
        offsets = [earlier - then for earlier, then in dates if earlier is not None]
        if stated is None or not offsets:
            return None
        # Of two that disagree, the one nearer to our own clock is believed.
        usual = now + (median_low(offsets) if len(offsets) > 2 else min(offsets, key=abs))
        return usual if abs(stated - usual) > MAX_DISAGREEMENT else None
