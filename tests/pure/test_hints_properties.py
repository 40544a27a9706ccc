"""What holds of the header and robots.txt readers for any input."""

import math
from datetime import datetime, timedelta, timezone
from email.utils import format_datetime

import http_sf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from protego import Protego

from scrapy_polite.hints import Hints, Quota, RobotsDelays, read_hints
from scrapy_polite.hints._quota import MAX_QUOTAS

NOW = 1804151663
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

NAMES = [
    b"Retry-After",
    b"retry-after-ms",
    b"Date",
    b"Age",
    b"RateLimit",
    b"RateLimit-Policy",
    b"X-RateLimit-Remaining",
    b"X-RateLimit-Reset",
    b"X-RateLimit-Reset-After",
]
# Random bytes alone seldom get past the first character of a grammar.
FRAGMENTS = [
    *(bytes([byte]) for byte in b' ,;=:/.-+"()@%?*#\\\n\xff01ehmps'),
    *(b"9" * 15, b"9" * 30, b"e99", b"e-99", b"nan", b'"a"', b";r=", b";t=", b";qu="),
    *(b"remaining=", b"reset=", b"Thu, 04 Mar ", b"9999", b" 23:59:60", b"0001-01-01T00:00"),
]
noise = st.binary(max_size=30) | st.lists(st.sampled_from(FRAGMENTS), max_size=8).map(b"".join)


def is_time(value):
    return value is None or (math.isfinite(value) and value >= 0)


@seeded
@given(st.dictionaries(st.sampled_from(NAMES), st.lists(noise, max_size=3)), st.floats(0, 1e11))
def test_any_headers(headers, now):
    """No headers raise, and every result is finite and not negative."""
    hints = read_hints(headers, now)
    assert is_time(hints.retry_after)
    assert is_time(hints.wait)
    assert len(hints.quotas) <= MAX_QUOTAS
    assert all(quota.remaining >= 0 and is_time(quota.reset) for quota in hints.quotas)


@seeded
@given(st.integers(0, 10**9), st.integers(-14 * 60, 14 * 60), st.integers(-86400, 86400))
def test_dates_round_trip(wait, offset, skew):
    """A date in any form and zone gives its distance from Date, whatever our clock says."""
    sent = datetime.fromtimestamp(NOW, timezone.utc)
    utc = sent + timedelta(seconds=wait)
    local = utc.astimezone(timezone(timedelta(minutes=offset)))
    for text in (
        format_datetime(utc, usegmt=True),
        format_datetime(local),
        utc.strftime("%A, %d-%b-%y %H:%M:%S GMT"),
        utc.ctime(),
        local.isoformat(),
        str(NOW + wait),
        f"{NOW + wait}000",
    ):
        headers = {b"Date": [sent.ctime().encode()], b"Retry-After": [text.encode()]}
        assert read_hints(headers, NOW + skew) == Hints(wait)


@seeded
@given(st.integers(0, 999), st.integers(0, 59), st.integers(0, 59_999))
def test_durations_round_trip(hours, minutes, milliseconds):
    """A duration in any spelling gives its length."""
    seconds = milliseconds / 1000
    for text in (
        f"{hours}h{minutes}m{seconds}s",
        f"{hours} hours {minutes} min {milliseconds} ms",
        f"PT{hours}H{minutes}M{seconds}S",
        f"{hours}:{minutes:02}:{seconds:06.3f}",
    ):
        wait = read_hints({b"Retry-After": [text.encode()]}, NOW).wait
        assert wait == pytest.approx(hours * 3600 + minutes * 60 + seconds)


@seeded
@given(
    st.lists(
        st.builds(Quota, st.integers(0, 10**12), st.integers(0, 10**8), st.just(1)),
        min_size=1,
        max_size=5,
        unique=True,
    ),
    st.text(' ,;="\\r0', max_size=8),
)
def test_quotas_round_trip(quotas, name):
    """Quotas in any form come back whole, on lines of their own or joined by commas."""
    for headers in (
        {b"RateLimit": [http_sf.ser((name, {"r": r, "t": t})).encode() for r, t, _ in quotas]},
        {b"RateLimit": [b"limit=9, remaining=%d, reset=%d" % quota[:2] for quota in quotas]},
        {
            b"X-RateLimit-Remaining": [b"%d" % r for r, *_ in quotas],
            b"X-RateLimit-Reset": [b"%d" % (NOW + t) for _, t, _ in quotas],
        },
    ):
        joined = {name: [b", ".join(lines)] for name, lines in headers.items()}
        assert read_hints(headers, NOW) == read_hints(joined, NOW) == Hints(quotas=tuple(quotas))


directives = st.sampled_from([b"", b"User-agent:", b"Crawl-delay:", b"Request-rate:1/"])


@seeded
@given(st.lists(st.tuples(directives, noise).map(b"".join)), st.text(max_size=10))
def test_any_robots(lines, user_agent):
    """No robots.txt raises, and every delay is finite and not negative."""
    for body in (lines, [b"User-agent: *", *lines]):
        assert is_time(RobotsDelays.parse(b"\n".join(body)).delay_for(user_agent))


ROBOTS_LINES = [
    *("User-agent: *", "User-agent: heron", "user agent heronbot*", "Useragent: otterbot"),
    *("User-agent:", "Crawl-delay: 5", "Crawl delay 5", "Disallow:", "Disalow /a", "Noindex: /"),
    *("Sitemap: /map.xml", "Host: example.com", "stray text", "# note: none", ""),
]


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from(ROBOTS_LINES), min_size=4, max_size=12))
def test_groups_match_protego(lines):
    """An agent falls in the same group as when Protego reads the whole file."""
    text = "\n".join(lines)
    ours, theirs = RobotsDelays.parse(text.encode()), Protego.parse(text)
    for agent in ("heronbot/2", "heron", "otterbot", "other"):
        assert ours.delay_for(agent) == theirs.crawl_delay(agent)
