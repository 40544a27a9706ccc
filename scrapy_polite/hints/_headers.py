"""From a response's headers to its hints."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from scrapy_polite.hints._fields import Fields
from scrapy_polite.hints._quota import read_quotas, read_rates, read_uncounted_reset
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
    retry_after, quotas = read_retry_after(fields), read_quotas(fields)
    rates, reset = ((), None) if quotas else (read_rates(fields), read_uncounted_reset(fields))
    marks = {line for name in _CHALLENGE_MARKS for line in fields.lines(name)}
    is_challenge = not marks.isdisjoint(("challenge", "captcha"))
    is_lagged = "maxlag" in fields.values(b"mediawiki-api-error")
    hints = Hints(retry_after, quotas, fields.unreadable, rates, reset, is_challenge, is_lagged)
    return NO_HINTS if hints == NO_HINTS else hints


def read_date(lines: Sequence[bytes], now: float) -> float | None:
    """The time in a Date header, in epoch seconds."""
    return Fields({b"date": lines}, now).date
