"""Retry-After (RFC 9110 section 10.2.3), and its twins in milliseconds."""

from __future__ import annotations

from scrapy_polite.hints._fields import Fields, longest

_MILLISECOND_NAMES = (b"retry-after-ms", b"x-ms-retry-after-ms")


def read_retry_after(fields: Fields) -> float | None:
    """The wait that the response asks for, if it states a readable one."""
    coarse = longest(fields.read(b"retry-after", fields.seconds_until))
    precise = longest(
        [t for name in _MILLISECOND_NAMES for t in fields.read(name, fields.milliseconds_until)]
    )
    # Less than a second more is the same wait, rounded up. Any more is a demand of its own.
    if coarse is None or (precise is not None and coarse - precise < 1):
        return precise
    return coarse
