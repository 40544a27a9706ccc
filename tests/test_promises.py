"""Never early and never lost, for any settings, arrivals and answers."""

from itertools import pairwise

from hypothesis import given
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
        "CONCURRENT_REQUESTS": st.integers(1, 5),
        "CONCURRENT_REQUESTS_PER_DOMAIN": st.integers(1, 4),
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
    st.sampled_from("aab"), st.integers(0, 2), st.integers(-1, 1), st.sampled_from([0, 0, 1.7, 80])
)


any_crawl = given(
    settings,
    st.lists(outcomes, min_size=1, max_size=20),
    st.lists(arrivals, min_size=5, max_size=30),
)


def run(chosen, answers, sent):
    world = World(answers, **chosen)
    for page, (key, tries, priority, at) in enumerate(sent):
        world.send(page, key, tries=tries, priority=priority, at=at)
    return world.run()


@any_crawl
def test_never_early(chosen, answers, sent):
    """No request breaks the interval, a concurrency, a rest or a wait that the site stated."""
    world = run(chosen, answers, sent)
    assert most_at_once(world.flights) <= chosen["CONCURRENT_REQUESTS"]
    for key in {flight.key for flight in world.flights}:
        flights = [flight for flight in world.flights if flight.key == key]
        assert most_at_once(flights) <= chosen["CONCURRENT_REQUESTS_PER_DOMAIN"]
        for earlier, later in pairwise(flights):
            assert later.start - earlier.start >= chosen["DOWNLOAD_DELAY"] - SLACK
            if 0 < (load := chosen["POLITE_MAX_LOAD"]) <= 100:
                rest = chosen["POLITE_EXTRA_REST"] + earlier.outcome.took * (100 - load) / load
                assert later.start - earlier.end >= rest - SLACK
        for flight in flights:
            remaining, reset = flight.outcome.quota or (1, 0)
            wait = max(flight.outcome.retry_after or 0, 0 if remaining else reset)
            assert not [f for f in flights if SLACK < f.start - flight.end < wait - SLACK]


@any_crawl
def test_never_lost(chosen, answers, sent):
    """Every request is either sent or refused, once, and nothing is left in line."""
    world, count = run(chosen, answers, sent), len(sent)
    assert sorted(ending.page for ending in world.flights + world.refusals) == list(range(count))
    assert not world.gate.lines
