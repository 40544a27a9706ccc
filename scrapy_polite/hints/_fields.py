"""One response's header fields: their lines, their values, and the times that those name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import http_sf

from scrapy_polite.hints._dates import WEEKDAY, parse_date
from scrapy_polite.hints._durations import parse_duration, parse_number

MAX_LINE_BYTES = 1024

# As a delay this would be 31 years; as epoch seconds it is 2001.
_MIN_EPOCH = 1e9
# Commas join repeated lines (RFC 9110 section 5.3), except for those inside a date: after the
# weekday, and before an ISO 8601 fraction of a second.
_VALUE = re.compile(rf"(?: ?{WEEKDAY},)?(?:[^,]|,(?=\d+(?:z|[+-]\d\d:?\d\d)))+")


class Fields:
    """Reads headers by lower-case name, and counts the values that it has to ignore."""

    def __init__(
        self, headers: Mapping[bytes, Sequence[bytes]], now: float, site_now: float | None = None
    ) -> None:
        self.unreadable = 0
        self._site_now = site_now
        self._now = now
        self._lines: dict[bytes, list[bytes]] = {}
        for name, lines in headers.items():
            self._lines.setdefault(name.lower(), []).extend(lines)
        self.names = self._lines.keys()

    def lines(self, name: bytes) -> list[str]:
        """The field's lines, in lower case, trimmed, and with every fold made one space."""
        lines = []
        for line in self._lines.get(name, ()):
            if len(line) > MAX_LINE_BYTES:
                self.unreadable += 1
            else:
                lines.append(_normalise(line))
        return lines

    def values(self, name: bytes) -> list[str]:
        """The field's values, whether they came on lines of their own or joined by commas."""
        values: list[str] = []
        for line in self.lines(name):
            # An empty element is skipped (RFC 9110 section 5.6.1.2), but an empty line is a value.
            values += [part.strip() for part in _VALUE.findall(line) if part != " "] or [""]
        return values

    def members(self, name: bytes) -> list[tuple[str, dict[str, object]]]:
        """The items of a structured list, each with its parameters."""
        lists = (structured(line, "list") or () for line in self.lines(name))
        return [(str(item), parameters) for members in lists for item, parameters in members]

    def read(self, name: bytes, parse: Callable[[str], float | None]) -> list[float | None]:
        """Parse each of the field's values. An unreadable one keeps its place, as None."""
        results = [parse(value) for value in self.values(name)]
        self.unreadable += results.count(None)
        return results

    def seconds_until(self, text: str) -> float | None:
        """Read a duration, an epoch time or a date as a wait. A time in the past is 0."""
        moment = parse_number(text)
        if moment is None:
            if (duration := parse_duration(text)) is not None:
                return duration
            if (moment := parse_date(text, self._now)) is None:
                return None
        elif moment < _MIN_EPOCH:
            return moment
        else:
            # Seconds, milliseconds, microseconds and nanoseconds differ by their size alone.
            moment /= next((s for s in (1e9, 1e6, 1e3) if moment >= _MIN_EPOCH * s), 1)
        return max(0.0, moment - self._server_now)

    def milliseconds_until(self, text: str) -> float | None:
        """Like `seconds_until`, for a field whose bare numbers are milliseconds."""
        number = parse_number(text)
        if number is not None and number < _MIN_EPOCH * 1000:
            return number / 1000
        return self.seconds_until(text)

    @cached_property
    def date(self) -> float | None:
        """Of several dates, the earliest, which gives the longest wait."""
        dates = self.read(b"date", lambda text: parse_date(text, self._now))
        return min((date for date in dates if date is not None), default=None)

    @property
    def _server_now(self) -> float:
        # The server's times are on the server's clock, which may be far from ours.
        return self._site_now or self.date or self._now


def longest(times: Sequence[float | None]) -> float | None:
    """The longest of the readable times: the only one that obeys them all."""
    return max((time for time in times if time is not None), default=None)


def structured(text: str, shape: Literal["list", "dictionary"]) -> Any:
    """Parse a structured field (RFC 9651), or return None."""
    try:
        return http_sf.parse(text.encode(), tltype=shape)
    except ValueError:
        return None


def _normalise(line: bytes) -> str:
    return " ".join(line.decode("utf-8", "replace").lower().split())
