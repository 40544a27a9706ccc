"""Retry-After and quota headers, by example."""

import json
import time
from pathlib import Path

import pytest

from scrapy_polite.hints import NO_HINTS, Hints, Quota, read_hints
from scrapy_polite.hints._fields import MAX_LINE_BYTES
from scrapy_polite.hints._quota import MAX_QUOTAS

CASES = json.loads((Path(__file__).parents[1] / "cases" / "headers.json").read_text("utf-8"))
NOW = 1804151663  # Thu, 04 Mar 2027 09:14:23 GMT


def read(*lines, now=NOW, encoding="utf-8"):
    headers = {}
    for line in lines:
        name, _, value = line.encode(encoding).partition(b":")
        headers.setdefault(name, []).append(value)
    return read_hints(headers, now)


def as_stated(hints):
    return hints._replace(quotas=tuple(Quota(left, reset) for left, reset, _ in hints.quotas))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.parametrize("spell", [str, str.upper, str.lower])
@pytest.mark.parametrize("order", [list, reversed])
def test_cases(case, spell, order):
    """Each sample response means the same in any order and letter case."""
    lines = [spell(f"{name}:{value}") for name, value in order(case["headers"])]
    hints = read(*lines, now=case["now"], encoding="latin-1")
    found = {"wait": hints.wait, "remaining": hints.remaining, "reset": hints.reset}
    assert found == pytest.approx(case["expect"])


@pytest.fixture(params=["UTC0", "WEST8", "EAST-5:30"])
def _local_zone(request):
    if not hasattr(time, "tzset"):
        pytest.skip("the time zone can't be changed on this platform")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("_local_zone")
@pytest.mark.parametrize(
    "date",
    [
        "Thu, 04 Mar 2027 09:16:00 GMT",
        "Thu, 4 Mar 2027 09:16:00 UTC",
        "Thu, 04 Mar 2027\r\n 09:16:00 GMT",
        "Thu, 04 Mar 2027 10:16:00 +0100",
        "Thu, 04 Mar 2027 04:16:00 EST",
        "Thu, 04 Mar 2027 09:15:60 GMT",
        "04 March 2027 09:16 GMT",
        "Thursday, 04-Mar-27 09:16:00 GMT",
        "Thu, 04-Mar-2027 09:16:00 GMT",
        "Thu Mar  4 09:16:00 2027",
        "Thu Mar 04 01:16:00 PST 2027",
        "Thu Mar 04 2027 10:16:00 GMT+0100 (Central European Standard Time)",
        "2027-03-04T09:16:00",
        "2027-03-04T09:16Z",
        "2027-03-04T09:16:00.000000000Z",
        "2027-03-04T09:16:00,0Z",
        "2027-03-04T14:46:00+05:30",
        "2027-03-03T23:16:00-1000",
        "2027-03-04T11:16:00+02",
        "2027-03-04 10:16:00 +0100 CET",
        "20270304T091600Z",
        "1804151760",
        "1.80415176E9",
        "1804151760000",
        "1804151760000000",
        "1804151760000000000",
    ],
)
def test_dates(date):
    """Every form of date names the same moment, in any local zone, and against the site's Date."""
    assert read(f"Retry-After: {date}") == Hints(pytest.approx(97))
    assert read(f"Retry-After: 3, {date}, {date},5") == Hints(pytest.approx(97))
    skewed = read(
        "Date: Thu, 04 Mar 2027 09:15:00 GMT",
        "X-RateLimit-Remaining: 0",
        f"X-RateLimit-Reset: {date}",
    )
    assert skewed.wait == pytest.approx(60)


def test_two_digit_year():
    """A two-digit year is at most 50 years ahead, and otherwise in the past."""
    assert read("Retry-After: Thursday, 04-Mar-77 09:16:00 GMT").wait > 49 * 365 * 86400
    assert read("Retry-After: Saturday, 04-Mar-78 09:16:00 GMT").wait == 0


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1h2m3.5s", 3723.5),
        ("1m 30s", 90),
        ("1 minute and 30 seconds", 90),
        ("8 seconds", 8),
        ("2 Mins", 120),
        ("1.5hr", 5400),
        ("1d", 86400),
        ("1w", 604800),
        ("140ms", 0.14),
        ("250\N{MICRO SIGN}s", 0.00025),
        ("PT1M30S", 90),
        ("P1DT2H", 93600),
        ("00:01:30", 90),
        (".5", 0.5),
        ("+007", 7),
    ],
)
def test_durations(text, seconds):
    """Every spelling of a duration is read, as a wait and as a reset."""
    assert read(f"Retry-After: {text}") == Hints(pytest.approx(seconds))
    assert read("RateLimit-Remaining: 0", f"RateLimit-Reset: {text}").wait == pytest.approx(seconds)


@pytest.mark.parametrize(
    "text",
    [
        "",
        ",",
        "soon",
        "-5s",
        "1_000",
        "0x10",
        "1e999",
        "9" * 400,
        "\N{ARABIC-INDIC DIGIT THREE}",
        "5 fortnights",
        "1m30",
        "P",
        "P1M",
        "Thu, 04 Mar 2027 25:00:00 GMT",
        "Thu, 04 Mar 2027 09:16:00 XYZ",
        "0000-01-01T00:00:00Z",
        "2027-13-04T09:16:00Z",
        "5" + " " * MAX_LINE_BYTES,
    ],
    ids=lambda text: text[:32],
)
def test_unreadable_wait(text):
    """A malformed or overlong value is counted, and does not hide a good one."""
    assert read(f"Retry-After:{text}") == Hints(unreadable=1)
    assert read(f"Retry-After:{text}", "retry-after: 4") == Hints(4, unreadable=1)


@pytest.mark.parametrize(
    ("lines", "wait"),
    [
        (["Retry-After: 60", "Retry-After-Ms: 100"], 60),
        (["Retry-After: 1", "Retry-After-Ms: 1400"], 1.4),
        (["Retry-After-Ms: 100", "X-Ms-Retry-After-Ms: 300"], 0.3),
        (["Retry-After: 5", 'RateLimit: "a";r=0;t=25'], 25),
        (['RateLimit: "a";r=0;t=5, "b";r=0;t=50, "c";r=1;t=500, "d";r=0'], 50),
    ],
)
def test_longest_wait(lines, wait):
    """Of several stated waits, the longest holds."""
    assert read(*lines).wait == pytest.approx(wait)


@pytest.mark.parametrize(
    ("lines", "quotas"),
    [
        (['RateLimit: "a";r=5;t=1', "RateLimit: b;r=90;t=60"], [(5, 1), (90, 60)]),
        (['RateLimit: "a";r=5;t=1,\r\n\t"b";r=90;t=1.5'], [(5, 1), (90, 1.5)]),
        (["RateLimit: reset=9,remaining=2"], [(2, 9)]),
        (["RateLimit: limit=5, remaining=2", "RateLimit: reset=9"], [(2, 9)]),
        (["RateLimit: remaining=0, reset=9, remaining=7, reset=60"], [(0, 9), (7, 60)]),
        (['RateLimit: "a";r=5;t=1', 'RateLimit-Policy: "a";q=9;qu="content-bytes"'], []),
        (['RateLimit: "a";r=0;t=1', 'RateLimit-Policy: "a";q=9;qu="content-bytes"'], [(0, 1)]),
        (['RateLimit: "a";r=5;t=1', 'RateLimit-Policy: "a";q=9;qu="requests"'], [(5, 1)]),
        (['RateLimit: "a";r=5;t=1', "RateLimit-Remaining: 5", "RateLimit-Reset: 1"], [(5, 1)]),
        (['RateLimit: "a";r=5;t=1', "Age: 0"], [(5, 1)]),
        (["Rate-Limit-Remaining: 3;w=60", "Rate-Limit-Reset: 8"], [(3, 8)]),
        (["X-RateLimit-Remaining: 0.6"], [(0, None)]),
        (["X-RateLimit-Remaining: -1", "X-RateLimit-Reset: 8"], []),
        (["X-RateLimit-Reset: 8"], []),
        (["X-RateLimit-Remaining: 1, 40", "X-RateLimit-Reset: 2, 60"], [(1, 2), (40, 60)]),
        (["X-RateLimit-Remaining: 1", "X-RateLimit-Reset: 60, 2"], [(1, 60)]),
        (["X-RateLimit-Remaining: 1", "X-RateLimit-Reset-Ms: 1500"], [(1, 1.5)]),
        (["X-RateLimit-Remaining: 1", "X-RateLimit-Reset-Ms: 1804151665000"], [(1, 2)]),
        (["X-RateLimit-Remaining: 1", "X-RateLimit-Reset-At: 1804151665"], [(1, 2)]),
        (
            ["X-RateLimit-Remaining-Minute: 4", "X-RateLimit-Remaining-Day: 9"],
            [(4, None), (9, None)],
        ),
        (["X-RateLimit-Remaining-Minute: 4", "X-RateLimit-Reset: 7"], [(4, 7)]),
        (["X-RateLimit-Requests-Remaining: 4", "X-RateLimit-Requests-Reset: 7"], [(4, 7)]),
        (["X-RateLimit-Remaining-Tokens: 3", "X-RateLimit-Reset-Tokens: 6s"], []),
        (["X-RateLimit-Remaining-Tokens: 0", "X-RateLimit-Reset-Tokens: 6s"], [(0, 6)]),
        (["Anthropic-RateLimit-Requests-Remaining: 4"], [(4, None)]),
        (["Beta-X-RateLimit-Remaining: 0"], []),
    ],
)
def test_quotas(lines, quotas):
    """Every stated policy is read once, with its own reset."""
    hints = as_stated(read(*lines))._replace(uncounted_reset=None)
    assert hints == Hints(quotas=tuple(Quota(*quota) for quota in quotas))


@pytest.mark.parametrize(
    ("lines", "quotas"),
    [
        (["RateLimit:"], []),
        (['RateLimit: "open;r=0'], []),
        (['RateLimit: "a";r;t=5'], []),
        (['RateLimit: "a";r=-2, "b";r=3'], [(3, None)]),
        (['RateLimit: "a";r=0;t=-5'], [(0, None)]),
        (["RateLimit: remaining=(1 2), reset=5"], []),
        (["X-RateLimit-Remaining: lots, 3", "X-RateLimit-Reset: 1, 2"], [(3, 2)]),
        (
            ["X-RateLimit-Remaining: 0", "X-RateLimit-Reset-After: ?", "X-RateLimit-Reset: 5"],
            [(0, 5)],
        ),
    ],
)
def test_unreadable_quota(lines, quotas):
    """A malformed part of a quota is counted, and the rest is still read."""
    assert as_stated(read(*lines)) == Hints(None, tuple(Quota(*quota) for quota in quotas), 1)


def test_many_quotas():
    """Of too many policies, the tightest are kept."""
    hints = read(*(f'RateLimit: "p{n}";r={n};t=9' for n in reversed(range(500))))
    assert [quota.remaining for quota in hints.quotas] == list(range(MAX_QUOTAS))


def test_cached_retry_after():
    """A cache makes a quota stale, but not a Retry-After."""
    hints = read("Age: 9", "Retry-After: 5", "X-RateLimit-Remaining: 0")
    assert hints == Hints(5, is_from_cache=True)


@pytest.mark.parametrize(
    ("line", "is_hit"),
    [
        ("Cache-Status: edge; hit; ttl=30", True),
        ("Cache-Status: shield; hit, edge; fwd=uri-miss", True),
        ("Cache-Status: edge; fwd=stale; fwd-status=304", False),
        ("Cache-Status: edge; hit=?0", False),
        ('Cache-Status: whitecdn; fwd=miss; key="/hit"', False),
        ("X-Cache: MISS, HIT", True),
        ("X-Cache: TCP_MEM_HIT from a23", True),
        ("X-Cache: MISS from hit.whitecdn.test", False),
        ("Age: 0", False),
    ],
)
def test_a_cache_says_that_it_has_answered(line, is_hit):
    """The word "hit" anywhere else says nothing."""
    assert read(line, "Retry-After: 5").is_from_cache == is_hit


def test_nothing_stated():
    """A response that states no limit gives the one shared empty record."""
    assert read() is NO_HINTS
    assert read("Date: unknown", "Server: nginx") is NO_HINTS
    assert read("X-RateLimit-Limit: 60") is NO_HINTS


@pytest.mark.parametrize(
    "balance",
    [
        "x-ratelimit-remaining-usd: 0.0997",
        "x-ratelimit-remaining-usd: 0",
        "x-ratelimit-onetime-remaining: 0",
        "x-ratelimit-prepaid-remaining-usd: 0",
        "x-ratelimit-credits-remaining: 0.5",
    ],
)
def test_a_balance_is_no_count_of_requests(balance):
    hints = read("x-ratelimit-remaining: 997", "x-ratelimit-reset: 3600", balance)
    assert (hints.remaining, hints.wait) == (997, None)


def test_the_drafts_proposed_names_are_read():
    assert read('RateLimit: "day";a=0;w=30') == read('RateLimit: "day";r=0;t=30') != NO_HINTS
