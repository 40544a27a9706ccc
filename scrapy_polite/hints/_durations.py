"""Numbers and lengths of time, from trimmed lower-case text. None means unreadable."""

from __future__ import annotations

import re

# Stricter than float(), which also takes "nan", "inf", "1_0" and the digits of other scripts.
# The bounds keep every result finite.
_DECIMAL = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_NUMBER = re.compile(rf"\+?{_DECIMAL}(?:e[+-]?[0-9]{{1,2}})?")

_SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in [
        (1e-9, "ns nanosecond nanoseconds"),
        (1e-6, "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s microsecond microseconds"),
        (1e-3, "ms msec msecs milli millis millisecond milliseconds"),
        (1.0, "s sec secs second seconds"),
        (60.0, "m min mins minute minutes"),
        (3600.0, "h hr hrs hour hours"),
        (86400.0, "d day days"),
        (604800.0, "w week weeks"),
    ]
    for name in names.split()
}
_TERM = re.compile(rf"({_DECIMAL}) ?([^\W\d_]+) ?(?:and )?")
# ISO 8601, without years and months, whose length is not fixed.
_ISO = re.compile(
    rf"p((?:{_DECIMAL}w)?(?:{_DECIMAL}d)?)(?:t((?:{_DECIMAL}h)?(?:{_DECIMAL}m)?(?:{_DECIMAL}s)?))?"
)
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))")
_STOPWATCH = re.compile(r"([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]{1,9})?)")


def parse_number(text: str) -> float | None:
    """Read a finite number that is not negative."""
    return float(text) if _NUMBER.fullmatch(text) else None


def parse_duration(text: str) -> float | None:
    """Read "90", "1m30s", "1.5 minutes", "pt1m30s" or "00:01:30" as seconds."""
    if (seconds := parse_number(text)) is not None:
        return seconds
    if match := _STOPWATCH.fullmatch(text):
        return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])
    if match := _ISO.fullmatch(text):
        text = "".join(match.groups(""))
    return _sum_terms(text) if text else None


def parse_rate(text: str) -> tuple[float, float] | None:
    """Read "5/10s", "100 per minute" or "10,000/day" as a count and its seconds, both over 0."""
    count, _, period = (part.strip() for part in text.replace("per", "/").partition("/"))
    requests = parse_number(_THOUSANDS.sub("", count))
    seconds = parse_duration(f"1{period}" if period.isalpha() else period)
    return (requests, seconds) if requests and seconds else None


def _sum_terms(text: str) -> float | None:
    total, position = 0.0, 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None or term[2] not in _SECONDS_PER_UNIT:
            return None
        total += float(term[1]) * _SECONDS_PER_UNIT[term[2]]
        position = term.end()
    return total
