"""Finding a hidden limit: the real policy against models of limiters, on a virtual clock."""

import json

import pytest

from benchmarks.simulation.hidden_limits import LIMITERS, crawl_nginx, limited_site, meets_target
from benchmarks.simulation.limiters import FixedWindow, TokenBucket, Unlimited
from benchmarks.simulation.policy_loop import Crawl
from benchmarks.simulation.site import HOUR, Site
from scrapy_polite.hints import NO_HINTS, Hints, Quota
from scrapy_polite.policy.answers import Answer, Kind, Reading
from scrapy_polite.policy.limit import Limit
from scrapy_polite.policy.recall import for_a_later_run
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.settling import settle
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores import codec
from tests.support.crawls import finish

MINUTE = 60.0
ONE_OF_EACH = ["bucket, no burst", "bucket, burst 5", "fixed window, 10 s", "sliding window, 60 s"]


def unlimited_site():
    """The default load sends it about four requests a second."""
    return Site(limiter=Unlimited(), latency=2)


def settled_crawl(limiter="sliding window, 10 s"):
    """A crawl that has found a limit of one request a second."""
    crawl = Crawl(limited_site(limiter, 1))
    crawl.run(12 * MINUTE)
    return crawl


def fail_for(crawl, seconds):
    """Answer only 503s for that long, and go on to the first success."""
    crawl.site.down_until = crawl.now + seconds
    assert crawl.run(seconds).refused
    crawl.run(pages=1)


@pytest.mark.parametrize(
    ("limiter", "rate"),
    [*((limiter, 0.2) for limiter in LIMITERS), *((limiter, 1) for limiter in ONE_OF_EACH)],
)
def test_limit_is_found(limiter, rate):
    """An hour's crawl runs near the limit and is seldom refused."""
    tally = Crawl(limited_site(limiter, rate)).run(HOUR)
    assert meets_target(tally, rate), tally
    assert tally.refused <= 50


@pytest.mark.parametrize(
    ("rate", "burst", "status"), [(10, 10, 429), (20, 5, 503), (10, 0, 503), (50, 0, 429)]
)
def test_short_crawl_of_nginx(rate, burst, status):
    """Half a minute is enough to find the limit and use most of it."""
    tally = finish(crawl_nginx(rate, burst, status, seed=0))
    assert tally.rate > 0.6 * rate
    assert tally.refused <= 40


@pytest.mark.parametrize(
    "reading",
    [
        Reading(Kind.FINE, 200, NO_HINTS),
        Reading(Kind.BROKEN, 500, NO_HINTS),
        Reading(Kind.FAILED, 502, NO_HINTS),
        Reading(Kind.REFUSED, 403, NO_HINTS),
        Reading(Kind.OVERLOADED, 429, Hints(quotas=(Quota(remaining=0, reset=30),))),
    ],
)
def test_other_answers_teach_nothing(reading):
    """Until a 429 or 503 that states no quota, nothing is noted."""
    state, _ = settle(Rule(), KeyState(), Answer(reading, "lane", 1.0, 0.1), 1.1)
    state, _ = settle(Rule(), state, Answer(Reading(Kind.FINE, 200), "next", 40.0, 0.1), 40.1)
    assert state.limit == Limit()


@pytest.mark.parametrize("seconds", [6, 5 * MINUTE])
def test_one_stray_or_outage_sets_no_interval(seconds):
    """One spell of 503s from a site with no limit costs only its holds."""
    crawl = Crawl(unlimited_site())
    crawl.run(MINUTE)
    fail_for(crawl, seconds)
    for _ in range(5):
        assert crawl.state.limit.interval == 0
        crawl.run(pages=20)


@pytest.mark.parametrize("seconds", [2, 5 * MINUTE])
def test_one_stray_or_outage_keeps_a_learned_interval(seconds):
    """One spell of 503s leaves a pace that has long been accepted as it was."""
    crawl = settled_crawl()
    interval = crawl.state.limit.interval
    fail_for(crawl, seconds)
    assert crawl.state.limit.interval == pytest.approx(interval, rel=0.01)


def test_flapping_outage_is_got_over():
    """Two outages with a few pages between look like a slow limit, but not for long."""
    crawl = Crawl(unlimited_site())
    usual = crawl.run(2 * MINUTE).rate
    for _ in range(2):
        fail_for(crawl, 2 * MINUTE)
        crawl.run(pages=10)
    crawl.run(10 * MINUTE)
    assert crawl.run(2 * MINUTE).rate > 0.7 * usual


@pytest.mark.parametrize("share", [0.01, 0.02])
def test_chance_refusals_do_not_stall_the_crawl(share):
    """503s that come at any rate leave most of the speed."""
    crawl = Crawl(unlimited_site())
    usual = crawl.run(2 * MINUTE).rate
    crawl.site.stray_share = share
    crawl.run(HOUR / 2)
    assert crawl.run(HOUR / 2).rate > 0.8 * usual


@pytest.mark.parametrize("limiter", ["bucket, burst 5", "sliding window, 10 s"])
@pytest.mark.parametrize(("rate", "minutes"), [(0.3, 5), (2, 35)])
def test_changed_limit_is_followed(limiter, rate, minutes):
    """Minutes after a limit is lowered or raised, the crawl runs just under the new one."""
    crawl = settled_crawl(limiter)
    crawl.site.limiter.rate = rate
    crawl.run(minutes * MINUTE)
    tally = crawl.run(5 * MINUTE)
    assert tally.rate > 0.85 * rate
    assert tally.refused <= 3


def test_raised_limit_of_a_slow_window_is_followed():
    """A probe that overshoots a raised limit by several holds does not fall back to the old one."""
    crawl = Crawl(limited_site("fixed window, 60 s", 1))
    crawl.run(20 * MINUTE)
    crawl.site.limiter.rate = 3
    crawl.run(45 * MINUTE)
    assert crawl.run(5 * MINUTE).rate > 0.85 * 3


def test_lifted_limit_is_forgotten():
    """A probe that meets no limit, however fast it goes, leaves nothing in the state."""
    crawl = Crawl(Site(limiter=TokenBucket(100, 5), latency=0.0001), POLITE_OVERLOAD_PAUSE=0.05)
    crawl.run(1)
    assert crawl.state.limit.interval
    crawl.site.limiter = Unlimited()
    crawl.run(pages=2000)
    assert crawl.state.limit == Limit()


@pytest.mark.parametrize("seconds", [2, 7, 20])
def test_idle_time_is_not_taken_for_a_slow_limit(seconds):
    """Hours with nothing to send, even straight after a refusal, hardly change the estimate."""
    crawl = Crawl(limited_site("bucket, burst 5", 1))
    for _ in range(3):
        crawl.run(seconds)
        crawl.idle(HOUR)
    assert crawl.run(10 * MINUTE).rate > 0.9


@pytest.mark.parametrize("max_load", [0, 400])
@pytest.mark.parametrize("limiter", ["bucket, no burst", "fixed window, 10 s"])
def test_several_lanes(limiter, max_load):
    """The limit is found though requests leave together and are answered in any order."""
    crawl = Crawl(limited_site(limiter, 1), POLITE_MAX_LOAD=max_load)
    crawl.run(5 * MINUTE)
    tally = crawl.run(10 * MINUTE)
    assert tally.rate > 0.9
    assert tally.refused <= 4


@pytest.mark.parametrize("limiter", ["bucket, burst 5", "fixed window, 60 s"])
def test_retry_after(limiter):
    """The limit is found when the site, and not the rule, sets the holds."""
    site = limited_site(limiter, 0.5)
    site.states_retry_after = True
    tally = Crawl(site).run(HOUR)
    assert meets_target(tally, 0.5), tally


def test_interval_stops_at_max_delay():
    """A limit slower than max_delay is learned as max_delay."""
    crawl = Crawl(limited_site("bucket, no burst", 0.05), POLITE_MAX_DELAY=8)
    intervals = []
    for _ in range(50):
        crawl.run(pages=1)
        intervals.append(crawl.state.spacing.seconds)
    assert max(intervals) == 8


@pytest.mark.parametrize("rate", [0.1, 0.05, 0.025])
def test_a_limit_slower_than_the_first_holds_is_found(rate):
    """Its refusals outlast several holds, and the next one comes straight after a success."""
    tally = Crawl(limited_site("bucket, no burst", rate)).run(HOUR)
    assert tally.rate > 0.75 * rate
    assert tally.refused <= 25


def test_state_survives_json():
    """What was learned can be stored as strict JSON."""
    state = settled_crawl().state._replace(lanes=())
    text = json.dumps(json.loads(codec.encode(state)), allow_nan=False)
    assert codec.decode(text, "The state") == state


def test_a_limit_that_answers_503_does_not_become_the_usual_share():
    """Its refusals rise slowly with the rate, so the alarm must not get used to them."""
    site = limited_site("bucket, burst 1", 5)
    site.status = 503
    assert Crawl(site).run(HOUR / 2).refused_share < 0.05


def test_a_limit_that_format_1_learned_wrongly_is_unlearned():
    """It binds at first, and is dropped once a faster rate meets no refusal."""
    crawl = Crawl(Site(latency=0.25))
    learning = '{"interval":3.5,"goal":3.4,"average":9,"memory":60,"patience":300,"departed":1}'
    saved = f'{{"format":1,"departed":1,"health":{{"answered":true}},"learning":{learning}}}'
    crawl.state = codec.decode(saved, "The state")
    assert crawl.run(30).rate < 0.4
    crawl.run(300)
    assert crawl.run(30).rate > 15


def test_a_migrated_limit_outlives_a_refusal_of_its_first_request():
    """The curve goes on from where the earlier format left it."""
    crawl = Crawl(Site(limiter=FixedWindow(1, 1), latency=0.025, error=429))
    saved = '{"format":2,"departed":1,"health":{"answered":true},"learning":{"interval":2}}'
    crawl.state, crawl.site.down_until = codec.decode(saved, "The state"), crawl.now + 1
    assert crawl.run(pages=10).refused == 1


def test_a_remembered_limit_is_tested_early():
    """The site has lifted it since the last run, which had come to test it only now and then."""
    crawl = Crawl(limited_site("bucket, burst 5", 1))
    crawl.run(HOUR)
    crawl.idle(1)
    crawl.state, crawl.site.limiter = for_a_later_run(crawl.state), Unlimited()
    assert crawl.run(10).rate < 1.5
    crawl.run(3 * MINUTE)
    assert crawl.state.limit == Limit()


def test_a_limit_that_format_3_saved_can_be_refused_at_once():
    crawl = Crawl(Site(latency=0.025, error=503))
    curve = {"low": 0.4, "high": 0.5, "rise_time": 90}
    breaker = {"has_answered": True, "has_served": True, "curve": curve}
    saved = {"format": 3, "departed": crawl.now, "rests": [crawl.now], "breaker": breaker}
    crawl.state, crawl.site.down_until = codec.decode(json.dumps(saved), "It"), crawl.now + 3
    assert crawl.run(pages=3).refused == 1
    assert 0 < crawl.state.limit.low < crawl.state.limit.high < 0.5
