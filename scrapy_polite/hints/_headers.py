"""From a response's headers to its hints."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from scrapy_polite.hints._caches import is_from_cache
from scrapy_polite.hints._fields import Fields
from scrapy_polite.hints._quota import read_limits
from scrapy_polite.hints._records import NO_HINTS, Hints
from scrapy_polite.hints._retry_after import read_retry_after

_OF_INTEREST = re.compile(rb"r(?:etry-after|ate-?limit)|-(?:mitigated|waf-action|api-error)")
# How Cloudflare, Vercel and AWS mark a challenge. Words anywhere else give false alarms.
_CHALLENGE_MARKS = (b"cf-mitigated", b"x-vercel-mitigated", b"x-amzn-waf-action")


def read_hints(
    headers: Mapping[bytes, Sequence[bytes]], now: float, site_now: float | None = None
) -> Hints:
    """Read the waits and quotas in `headers`, which maps names in any case to all their lines.

    Absolute times are measured against the Date header, or against `now` (epoch seconds) when
    there is no readable one. `site_now` overrides both. This never raises, and takes linear time.
    """
    # Most responses state nothing, and one search of all the names is the cheapest way to tell.
    if not _OF_INTEREST.search(b" ".join(headers).lower()):
        return NO_HINTS
    fields = Fields(headers, now, site_now)
    retry_after, is_cached = read_retry_after(fields), is_from_cache(headers)
    quotas, rates, reset = read_limits(fields, is_stale=is_cached)
    marks = {line for name in _CHALLENGE_MARKS for line in fields.lines(name)}
    is_challenge = not marks.isdisjoint(("challenge", "captcha"))
    is_put_off = not {"maxlag", "ratelimited"}.isdisjoint(fields.values(b"mediawiki-api-error"))
    hints = Hints(retry_after, quotas, fields.unreadable, rates, reset, is_challenge, is_put_off)
    return NO_HINTS if hints == NO_HINTS else hints._replace(is_from_cache=is_cached)


def read_date(lines: Sequence[bytes], now: float) -> float | None:
    """The time in a Date header, in epoch seconds."""
    return Fields({b"date": lines}, now).date
