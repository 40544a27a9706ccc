"""Never early and never lost, for any settings, arrivals and answers, through both middlewares."""

from itertools import pairwise

from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.site import most_at_once
from tests.support.virtual import TIMEOUT, Outcome, World

SLACK = 1e-6

settings = st.fixed_dictionaries(
    {
        "DOWNLOAD_DELAY": st.sampled_from([0, 0.3, 7]),
        "POLITE_MAX_LOAD": st.sampled_from([0, 10, 50, 100, 250]),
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
answers_and_arrivals = (
    st.lists(outcomes, min_size=1, max_size=20),
    st.lists(arrivals, min_size=5, max_size=30),
)
moments = st.sampled_from([0, 0.1, 2, 9, 85])


def prepare(chosen, answers, sent, **options):
    world = World(answers, **chosen, **options)
    for page, (key, is_direct, priority, at) in enumerate(sent):
        world.send(page, key, is_direct=is_direct, priority=priority, at=at)
    return world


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


@given(settings, *answers_and_arrivals)
def test_never_early(chosen, answers, sent):
    """No request breaks the interval, a concurrency, a rest or a wait that the site stated."""
    world = prepare(chosen, answers, sent).run()
    assert most_at_once(world.flights) <= chosen["CONCURRENT_REQUESTS"]
    for key in {flight.key for flight in world.flights}:
        flights = [flight for flight in world.flights if flight.key == key]
        assert most_at_once(flights) <= chosen["CONCURRENT_REQUESTS_PER_DOMAIN"]
        for earlier, later in pairwise(flights):
            assert later.start - earlier.start >= chosen["DOWNLOAD_DELAY"] - SLACK
            if 0 < (load := chosen["POLITE_MAX_LOAD"]) <= 100:
                worked = earlier.outcome.took * (earlier.outcome.status != TIMEOUT)
                rest = chosen["POLITE_EXTRA_REST"] + worked * (100 - load) / load
                assert later.start - earlier.end >= rest - SLACK
        for flight in flights:
            wait = stated_wait(flight.outcome)
            assert not [f for f in flights if SLACK < f.start - flight.end < wait - SLACK]


@given(settings, *answers_and_arrivals, st.booleans())
def test_no_retry_is_early(chosen, answers, sent, throttle):
    """With the throttle or without, a retry waits for its backoff and for what the site said."""
    world = prepare(chosen, answers, sent, throttle=throttle).run()
    for page in range(len(sent)):
        tries = [flight for flight in world.flights if flight.page == page]
        assert all(flight.tries <= chosen["RETRY_TIMES"] for flight in tries)
        for failed, retry in pairwise(tries):
            backoff = 2**failed.tries if retry.tries > failed.tries else 1  # it kept its try
            assert retry.start - failed.end >= max(backoff, stated_wait(failed.outcome)) - SLACK


@given(settings, *answers_and_arrivals, st.booleans(), st.none() | moments)
@example(  # the last line is empty, and still queued for the only place
    {"POLITE_MAX_PARKED": 3, "CONCURRENT_REQUESTS": 1, "RETRY_TIMES": 1},
    [Outcome(403, 0.01, 2)],
    [("a", False, 0, 0)] * 5,
    False,
    None,
)
def test_never_lost(chosen, answers, sent, throttle, closes_at):
    """Each request ends once or is back in the scheduler, and nothing stays in the downloader."""
    world = prepare(chosen, answers, sent, throttle=throttle)
    if closes_at is not None:
        world.at(closes_at, world.engine.begin_closing)
    world.run()
    queued = [request.meta["page"] for request in world.engine.queue]
    assert sorted([ending.page for ending in world.endings] + queued) == list(range(len(sent)))
    assert closes_at is not None or not queued
    assert (len(world.crawl.gate.lines), len(world.crawl.trips)) == (0, 0)
    assert world.crawl.gate.spare_places() == chosen["CONCURRENT_REQUESTS"]


@given(settings, *answers_and_arrivals, st.booleans(), moments)
def test_a_pause_stops_scheduled_requests(chosen, answers, sent, throttle, paused_at):
    """None leaves while the engine is paused, and all of them end once it goes on."""
    world = prepare(chosen, answers, sent, throttle=throttle)
    world.at(paused_at, world.engine.pause).at(paused_at + 5, world.engine.unpause).run()
    scheduled = [flight.start for flight in world.flights if not flight.is_direct]
    assert not [start for start in scheduled if SLACK < start - paused_at < 5 - SLACK]
    assert len(world.endings) == len(sent)
