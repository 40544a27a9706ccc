"""What a site's headers mean depends on the status that they come with."""

from collections import Counter
from email.utils import formatdate

import pytest
from hypothesis import strategies as st
from pytest_twisted import ensureDeferred
from scrapy import Request

from benchmarks.virtual_time.machine import EPOCH
from tests.support.examples import crawls_given
from tests.support.site import Reply, about, script
from tests.support.world import Outcome, World

OK = Outcome()
RESET = "X-RateLimit-Reset-After"


def starts(*outcomes, count=2, **settings):
    """When each page first left."""
    settings = {"CONCURRENT_REQUESTS_PER_DOMAIN": 1} | settings
    world = World([*outcomes, OK], **settings).send_many(count).run()
    return [flight.start for flight in world.flights if not flight.tries]


@pytest.mark.parametrize(
    ("outcome", "wait"),
    [
        (Outcome(200, retry_after=60, quota=(9, 60)), 0),
        (Outcome(200, retry_after=86000, quota=(9, 60)), 0),
        (Outcome(302, retry_after=60, quota=(9, 60)), 0),
        (Outcome(200, retry_after=60, quota=(0, 60)), 60),
        (Outcome(403, retry_after=0), 0),
        (Outcome(403, retry_after=0, quota=(9, 60)), 0),
        (Outcome(403, retry_after=85, quota=(9, 3000)), 85),
        (Outcome(429, retry_after=3, quota=(0, 60)), 3),
        (Outcome(429, headers={RESET: "40.0"}), 40),
        (Outcome(200, retry_after=9000, quota=(9, 60), headers={"Age": "30"}), 0),
        (Outcome(200, retry_after=60, headers={"Cache-Status": "edge; hit"}), 0),
        (Outcome(200, retry_after=60, headers={"Cache-Status": "edge; fwd=stale"}), 60),
        (Outcome(429, retry_after=60, headers={"Age": "30"}), 60),
        (Outcome(200, headers={RESET: "40"}), 0),
        *((Outcome(status, retry_after=5), 0) for status in (202, 404, 410)),
        (Outcome(400, retry_after=7), 7),
        (Outcome(422, quota=(0, 8)), 8),
    ],
    ids=str,
)
def test_how_long_the_key_waits(outcome, wait):
    """Another page of the key leaves that many seconds later."""
    assert starts(outcome) == about([0, wait])


@pytest.mark.parametrize(
    ("outcome", "is_retried"),
    [
        (Outcome(403, retry_after=0), False),
        (Outcome(410, retry_after=5), False),
        (Outcome(404, quota=(0, 8)), False),
        (Outcome(400, retry_after=7), True),
        (Outcome(422, quota=(0, 8)), True),
    ],
    ids=str,
)
def test_only_a_rate_limit_is_retried(outcome, is_retried):
    """None of these statuses is in RETRY_HTTP_CODES."""
    assert len(World([outcome, OK]).send(0).run().flights) == 1 + is_retried


def test_the_reset_decides_once_retry_after_has_failed():
    """The second refusal in a row is waited out until the quota is refilled."""
    refusal = Outcome(429, retry_after=3, quota=(0, 60))
    assert starts(refusal, refusal, count=3) == about([0, 3, 63])


def test_a_wait_for_one_url_binds_that_url():
    """A job that is polled again waits, and other pages go."""
    world = World([Outcome(202, retry_after=20), OK]).send(0).send(0, at=1).send(1, at=2).run()
    assert [flight.page for flight in world.flights] == [0, 1, 0]
    assert world.starts == about([0, 2, 20])


def dated(status, skew, retry_at=None):
    headers = {"Date": formatdate(EPOCH + skew, usegmt=True)}
    if retry_at is not None:
        headers["Retry-After"] = formatdate(EPOCH + retry_at, usegmt=True)
    return Outcome(status, headers=headers)


@pytest.mark.parametrize(
    ("skew", "retry_at", "wait"),
    [(-86400, 30, 30), (86400, 30, 30), (86400, 86430, 30), (10, 40, 30)],
    ids=["stale", "ahead", "both ahead", "near"],
)
def test_an_odd_date_is_measured_against_earlier_ones(skew, retry_at, wait):
    """The key is neither given up nor let go early."""
    assert starts(dated(200, 0), dated(429, skew, retry_at), count=3) == about([0, 0, wait])


@crawls_given(
    20,
    st.sampled_from(
        [
            {"X-Rate-Limit-Limit": "5", "X-Rate-Limit-Interval": "10s"},
            {"RateLimit-Policy": '"default";q=5;w=10'},
            {"RateLimit-Policy": "5;w=10, 900;w=3600"},
        ]
    ),
    st.lists(st.floats(0.01, 1), min_size=1, max_size=5),
    st.sampled_from(["auto", 0, 50]),
)
def test_a_stated_rate_is_counted_by_us(headers, latencies, max_load):
    """No ten seconds hold more than five requests, and most of that is used."""
    world = World(
        lambda flight: Outcome(took=latencies[flight.page % len(latencies)], headers=headers),
        POLITE_MAX_LOAD=max_load,
    )
    sent = world.send_many(31).run().starts
    assert min(later - earlier for earlier, later in zip(sent, sent[5:], strict=False)) >= 10
    assert sent[-1] <= 60 * 1.3


def test_a_count_of_requests_is_one_whatever_its_name_holds():
    """Linear's header has "endpoint" in its name, and does not count points."""
    name = "X-RateLimit-Endpoint-Requests-"
    last = Outcome(took=1, headers={f"{name}Remaining": "1", f"{name}Reset": "30"})
    assert starts(last, Outcome(took=1), count=3, POLITE_MAX_LOAD=0) == about([0, 1, 32])


@pytest.mark.parametrize(
    "forms",
    [
        {"RateLimit-Limit": "5;w=10", "RateLimit-Remaining": "{};w=10"},
        {"RateLimit-Policy": '"day";q=900;w=86400, "burst";q=5;w=10', "RateLimit": '"burst";r={}'},
        {
            "X-HubSpot-RateLimit-Max": "5",
            "X-HubSpot-RateLimit-Remaining": "{}",
            "X-HubSpot-RateLimit-Interval-Milliseconds": "10000",
            "X-HubSpot-RateLimit-Daily-Remaining": "9000",
        },
        {
            "X-Rate-Limit-Limit": "5",
            "X-Rate-Limit-Remaining": "{}",
            "X-Rate-Limit-Interval-Seconds": "10",
        },
    ],
    ids=["Docker Hub", "draft", "HubSpot", "seconds"],
)
def test_a_count_with_a_window_and_no_reset(forms):
    """An empty count waits for its window. With any other count, the stated rate still binds."""

    def left(count):
        return Outcome(headers={name: form.format(count) for name, form in forms.items()})

    assert starts(left(0)) == about([0, 10])
    sent = World([left(4)]).send_many(16).run().starts
    assert min(later - earlier for earlier, later in zip(sent, sent[5:], strict=False)) >= 10
    assert sent[-1] < 35


def test_a_reset_that_is_cut_down_to_whole_seconds_costs_no_refusal():
    """The site allows five requests in each ten seconds, and says 9 when 9.7 are left."""
    spent = Counter()

    def behave(flight):
        window, into_it = divmod(flight.start + 0.3, 10)
        spent[window] += 1
        headers = {"X-RateLimit-Remaining": max(5 - spent[window], 0), RESET: int(10 - into_it)}
        return Outcome(200 if spent[window] <= 5 else 429, 0.01, headers=headers)

    world = World(behave).send_many(50).run()
    assert [ending.status for ending in world.endings] == [200] * 50
    assert world.starts[-1] < 92


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("wait", [30, 86400])
@ensureDeferred
async def test_retry_after_on_a_redirect_delays_only_its_target(
    site, crawl, tmp_path, is_saved, wait
):
    """Past max_hold, that one page is given up."""
    site.behave = script(Reply(302, {"Location": "/target", "Retry-After": str(wait)}))
    spider = await crawl.run(site.pages("a", 4), JOBDIR=str(tmp_path) if is_saved else None)
    starts = [hit.start - site.hits[0].start for hit in site.hits]
    assert starts == about([0, 0, 0, 0, 30][: 5 if wait == 30 else 4])
    assert [error.reason for error in spider.errors] == ["max_hold"] * (wait != 30)


@pytest.mark.parametrize("error", ["maxlag", "ratelimited"])
@ensureDeferred
async def test_a_post_that_mediawiki_has_put_off_is_retried(site, crawl, error):
    site.behave = script(Reply(200, {"MediaWiki-API-Error": error, "Retry-After": "5"}, body="no"))
    spider = await crawl.run([Request(site.url("a", "/api.php"), method="POST")])
    assert ([page.body for page in spider.responses], site.gaps()) == ([b"ok"], about([5]))
