"""Dates, from trimmed lower-case text with single spaces.

The standard library won't do: `email.utils` guesses at zones that it doesn't know, and what
`datetime.fromisoformat` accepts depends on the Python version.
"""

from __future__ import annotations

import re
from datetime import datetime, timezone

WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# The named zones of RFC 5322 section 4.3, as hours east of UTC.
_ZONES = {"z": 0, "ut": 0, "utc": 0, "gmt": 0, "edt": -4, "est": -5, "cdt": -5, "cst": -6}
_ZONES |= {"mdt": -6, "mst": -7, "pdt": -7, "pst": -8}
_MEAN_YEAR = 365.2425 * 86400

_LEAD = rf"(?:{WEEKDAY}(?:, ?| ))?"
_DAY = r"(?P<day>\d\d?)"
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}"
_TIME = r"(?P<hour>\d\d?):?(?P<minute>\d\d)(?::?(?P<second>(?:[0-5]\d|60)(?:[.,]\d{1,30})?))?"
# A name after the offset only repeats it: Go writes "+0100 CET", JavaScript "GMT+0100 (CET)".
_ZONE = (
    rf"(?: ?(?P<zone>{'|'.join(_ZONES)})"
    r"| ?(?:gmt|utc)?(?P<sign>[+-])(?P<hours>[01]\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?"
    r"(?: [a-z]{3,5})?)?(?: \([^()]*\))?"
)
_FORMS = [
    re.compile(form, re.ASCII)
    for form in (
        # IMF-fixdate and RFC 850 (RFC 9110 section 5.6.7)
        rf"{_LEAD}{_DAY}[ -]{_MONTH}[ -](?P<year>\d{{4}}|\d\d) {_TIME}{_ZONE}",
        # ISO 8601, extended or basic
        rf"(?P<year>\d{{4}})-?(?P<month>\d\d)-?(?P<day>\d\d)[t ]{_TIME}{_ZONE}",
        # asctime
        rf"{_LEAD}{_MONTH} {_DAY} {_TIME}{_ZONE} (?P<year>\d{{4}})",
        # JavaScript's Date.toString()
        rf"{_LEAD}{_MONTH} {_DAY} (?P<year>\d{{4}}) {_TIME}{_ZONE}",
    )
]


def parse_date(text: str, now: float) -> float | None:
    """Read a date as epoch seconds, or None. No zone means UTC; `now` places a two-digit year."""
    for form in _FORMS:
        if match := form.fullmatch(text):
            break
    else:
        return None
    month = match["month"]
    try:
        minute = datetime(
            _full_year(match["year"], now),
            int(month) if month.isdigit() else _MONTHS.index(month) + 1,
            int(match["day"]),
            int(match["hour"]),
            int(match["minute"]),
            tzinfo=timezone.utc,
        )
    except (ValueError, OverflowError):
        return None
    # Seconds are added afterwards, because datetime refuses a leap second.
    return minute.timestamp() + float((match["second"] or "0").replace(",", ".")) - _offset(match)


def _full_year(digits: str, now: float) -> int:
    if len(digits) == 4:
        return int(digits)
    # RFC 9110 section 5.6.7: a two-digit year is never more than 50 years ahead.
    latest = 1970 + int(now / _MEAN_YEAR) + 50
    return latest - (latest - int(digits)) % 100


def _offset(match: re.Match[str]) -> int:
    if not match["sign"]:
        return _ZONES[match["zone"] or "utc"] * 3600
    seconds = int(match["hours"]) * 3600 + int(match["minutes"] or 0) * 60
    return -seconds if match["sign"] == "-" else seconds
