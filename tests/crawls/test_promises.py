"""Never early and never lost, for any settings, arrivals and answers, through both middlewares.

A crawl costs far more than its checks, so each example is checked for every promise.
"""

from itertools import pairwise
from math import inf

from hypothesis import example
from hypothesis import strategies as st

from scrapy_polite.crawl.runtime import Runtime
from tests.support import crawls
from tests.support.examples import crawls_given
from tests.support.site import TURNS, most_at_once
from tests.support.world import TIMEOUT, Outcome, World

PAUSE = 5

settings = st.fixed_dictionaries(
    {
        "DOWNLOAD_DELAY": st.sampled_from([0, 0.3, 7]),
        "POLITE_MAX_LOAD": st.sampled_from(["auto", "auto", 0, 10, 50, 100, 250]),
        "POLITE_EXTRA_REST": st.sampled_from([0, 0.5]),
        "POLITE_OVERLOAD_PAUSE": st.sampled_from([0, 5]),
        "POLITE_GIVE_UP_AFTER": st.sampled_from([0, 20, 900]),
        "POLITE_MAX_PARKED": st.sampled_from([0, 3, 5000]),
        "CONCURRENT_REQUESTS": st.integers(1, 5),
        "CONCURRENT_REQUESTS_PER_DOMAIN": st.integers(1, 4),
        "RETRY_TIMES": st.integers(0, 3),
    }
)
outcomes = st.builds(
    Outcome,
    st.sampled_from([200, 200, 200, 403, 404, 429, 500, 502, 503]),
    st.sampled_from([0.01, 0.2, 3]),
    st.sampled_from([None, None, None, 0, 2, 300, 9000]),
    st.none() | st.tuples(st.integers(0, 3), st.sampled_from([1, 60])),
) | st.just(Outcome(TIMEOUT, 4))
arrivals = st.tuples(
    st.sampled_from("aab"), st.booleans(), st.integers(-1, 1), st.sampled_from([0, 0, 1.7, 80])
)
moments = st.sampled_from([0, 0.1, 2, 9, 85])


@crawls_given(
    100,
    settings,
    st.lists(outcomes, min_size=1, max_size=20),
    st.lists(arrivals, min_size=5, max_size=20),
    st.sampled_from([True, True, False]),
    st.none() | st.tuples(st.sampled_from(["pause", "close"]), moments),
)
@example(  # the last line is empty, and still queued for the only place
    {"POLITE_MAX_PARKED": 3, "CONCURRENT_REQUESTS": 1, "RETRY_TIMES": 1},
    [Outcome(403, 0.01, 2)],
    [("a", False, 0, 0)] * 5,
    False,
    None,
)
def test_the_promises_hold(chosen, answers, sent, has_throttle, interruption):
    """That is so through a pause or a closing too, and for retries even without the throttle."""
    middlewares = crawls.PAIR if has_throttle else crawls.RETRY
    world = World(answers, DOWNLOADER_MIDDLEWARES=middlewares, **chosen)
    kind, moment = interruption or (None, inf)
    # A closed crawl takes no new requests.
    sent = [arrival for arrival in sent if kind != "close" or arrival[-1] <= moment]
    for page, (key, is_direct, priority, at) in enumerate(sent):
        world.send(page, key, is_direct=is_direct, priority=priority, at=at)
    if kind == "pause":
        world.at(moment, world.pause).at(moment + PAUSE, world.unpause)
    elif kind == "close":
        world.at(moment, world.close)
    world.run()

    if has_throttle:
        check_never_early(world, chosen)
    check_no_retry_is_early(world, chosen)
    check_never_lost(world, chosen, len(sent), was_closed=kind == "close")
    if kind == "pause":
        check_nothing_leaves_in_a_pause(world, moment)


def stated_wait(outcome):
    """The least that the answer can mean for its key."""
    remaining, reset = outcome.quota or (None, 0)
    until_reset, asked = reset * (remaining == 0), outcome.retry_after or 0
    is_refusal = outcome.status in (403, 429, 503)
    if outcome.status == 404 or (remaining and not is_refusal and outcome.status == 200):
        return until_reset
    if remaining and not is_refusal and abs(asked - reset) <= 2:
        return 0
    return (asked or until_reset) if is_refusal else max(asked, until_reset)


def check_never_early(world, chosen):
    """No request breaks the interval, a concurrency, a rest or a wait that the site stated."""
    assert not world.flights or most_at_once(world.flights) <= chosen["CONCURRENT_REQUESTS"]
    load = chosen["POLITE_MAX_LOAD"]
    for key in {flight.key for flight in world.flights}:
        flights = [flight for flight in world.flights if flight.key == key]
        assert most_at_once(flights) <= chosen["CONCURRENT_REQUESTS_PER_DOMAIN"]
        for earlier, later in pairwise(flights):
            assert later.start - earlier.start >= chosen["DOWNLOAD_DELAY"] - TURNS
            if load != "auto" and 0 < load <= 100:
                worked = earlier.outcome.took * (earlier.outcome.status != TIMEOUT)
                rest = chosen["POLITE_EXTRA_REST"] + worked * (100 - load) / load
                assert later.start - earlier.end >= rest - TURNS
        for flight in flights:
            wait = stated_wait(flight.outcome)
            assert not [f for f in flights if TURNS < f.start - flight.end < wait - TURNS]


def check_no_retry_is_early(world, chosen):
    """A retry waits for its backoff and for what the site said."""
    for page in {flight.page for flight in world.flights}:
        tries = [flight for flight in world.flights if flight.page == page]
        assert all(flight.tries <= chosen["RETRY_TIMES"] for flight in tries)
        for failed, retry in pairwise(tries):
            backoff = 2**failed.tries if retry.tries > failed.tries else 1  # it kept its try
            assert retry.start - failed.end >= max(backoff, stated_wait(failed.outcome)) - TURNS


def check_never_lost(world, chosen, count, *, was_closed):
    """Each request ends once or is back in the scheduler, and nothing stays in the downloader."""
    crawl = Runtime.of(world.crawler).crawl
    queued = [request.meta["page"] for request in crawl.engine.empty_queue()]
    assert sorted([ending.page for ending in world.endings] + queued) == list(range(count))
    assert was_closed or not queued
    assert (len(crawl.gate.lines), len(crawl.trips)) == (0, 0)
    assert crawl.gate.spare_places() == chosen["CONCURRENT_REQUESTS"]


def check_nothing_leaves_in_a_pause(world, paused_at):
    """Direct downloads are exempt, as they are in Scrapy."""
    scheduled = [flight.start for flight in world.flights if not flight.is_direct]
    assert not [start for start in scheduled if TURNS < start - paused_at < PAUSE - TURNS]
