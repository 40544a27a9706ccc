"""Each site's requests by the minute, in bounded memory and bounded text."""

from __future__ import annotations

from collections.abc import Iterable

MAX_SITES = 2000
# About how much of a record the minutes may take, and how much each minute of a site takes.
MAX_BYTES, BYTES_PER_MINUTE = 60_000, 16


class Minutes:
    """The journal counts each request here, and the run's record takes the counts once an hour.

    A request counts for its host, and for each key that it has drawn on.
    """

    def __init__(self) -> None:
        self._has_dropped_any = False
        self._sites: dict[str, dict[int, list[int]]] = {}  # the requests and the refusals

    def count(self, sites: Iterable[str], departed: float, is_refusal: bool) -> None:
        if len(self._sites) >= MAX_SITES:
            self._sites = {site: self._sites[site] for site in self._busiest()[: MAX_SITES // 2]}
            self._has_dropped_any = True
        for site in sites:
            counts = self._sites.setdefault(site, {}).setdefault(int(departed // 60), [0, 0])
            counts[0] += 1
            counts[1] += is_refusal

    def busiest(self) -> tuple[dict[str, list[list[int]]], bool]:
        """Each site's rows of minute, requests and refusals, and whether they are all there."""
        listed, room = {}, MAX_BYTES
        for site in self._busiest():
            if (room := room - len(site) - BYTES_PER_MINUTE * len(self._sites[site])) < 0:
                break
            listed[site] = [[minute, *counts] for minute, counts in self._sites[site].items()]
        return listed, room >= 0 and not self._has_dropped_any

    def clear(self) -> None:
        self._has_dropped_any = False
        self._sites.clear()

    def _busiest(self) -> list[str]:
        totals = {site: sum(n for n, _ in rows.values()) for site, rows in self._sites.items()}
        return sorted(totals, key=totals.__getitem__, reverse=True)
