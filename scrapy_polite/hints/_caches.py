"""Whether a cache in front of the site has answered."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from scrapy_polite.hints._durations import parse_number
from scrapy_polite.hints._fields import Fields

_VENDORS_NAMES = (b"cf-cache-status", b"x-cache", b"x-cache-status")
_NAMES = frozenset({b"age", b"cache-status", *_VENDORS_NAMES})
# As in "TCP_MEM_HIT" or "Hit from cloudfront", but not in the name of the cache.
_HIT = re.compile(r"(?:\w+_)?(?:hit|stale|updating)(?![a-z])")


def is_from_cache(headers: Mapping[bytes, Sequence[bytes]]) -> bool:
    """A cache may also answer with no header that says so."""
    if _NAMES.isdisjoint(map(bytes.lower, headers)):
        return False
    fields = Fields(headers, 0)
    return (
        any(map(parse_number, fields.values(b"age")))
        or any(each.get("hit") is True for _, each in fields.members(b"cache-status"))  # RFC 9211
        or any(_HIT.match(value) for name in _VENDORS_NAMES for value in fields.values(name))
    )
