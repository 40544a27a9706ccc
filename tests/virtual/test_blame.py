"""Only the site and our pace slow a key. Dead pages, chance and a hanging page do not."""

from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation import blame
from benchmarks.simulation.crawl import Crawl, Site
from benchmarks.simulation.limiters import FixedWindow, TokenBucket
from scrapy_polite.stores import codec
from tests.support.site import most_at_once
from tests.support.virtual import TIMEOUT, Outcome, World

OK = Outcome(took=0.02)
RETRIES = {"RETRY_TIMES": 2}


def last_start(world):
    return world.flights[-1].start


def failed_pages(world):
    return sorted(ending.page for ending in world.endings if ending.status != 200)


@pytest.mark.parametrize("status", [500, 502, 503, 521, 404, TIMEOUT])
@pytest.mark.parametrize("dead", [range(10, 200, 20), range(60, 80), range(180, 200)], ids=str)
def test_dead_pages_spend_their_own_tries(status, dead):
    """Each ends with its real error, every other page is fetched, and little time is lost."""
    world = World(
        lambda flight: Outcome(status, 0.02) if flight.page in dead else OK,
        **RETRIES,
        RETRY_HTTP_CODES=[status or 500],
    ).send_many(200)
    assert (failed_pages(world.run()), world.refusals) == (list(dead), [])
    assert last_start(world) < 200 * 0.04 + 30


def test_pages_that_always_answer_429_come_to_an_end():
    """Each holds the key when it is fresh. Their retries are no outage, and nothing is learned."""
    world = World(lambda flight: OK if flight.page % 20 != 10 else Outcome(429, 0.02), **RETRIES)
    assert failed_pages(world.send_many(200).run()) == list(range(10, 200, 20))
    assert "outage" not in world.events
    assert world.crawl.gate.store.peek("a").learning.interval == 0


@pytest.mark.parametrize("has_canary", [True, False])
@pytest.mark.parametrize("dead", [range(1, 21), range(50, 53), range(50, 70)], ids=str)
def test_neighbours_that_always_answer_429_are_no_limit(dead, has_canary):
    """Each costs about its one hold, and the pages after them go at the full pace."""
    world = World(
        lambda flight: Outcome(429, 0.02) if flight.page in dead else OK,
        **RETRIES,
        POLITE_CANARY=has_canary,
    )
    assert failed_pages(world.send_many(200).run()) == list(dead)
    assert last_start(world) < 200 * 0.04 + 5 * len(dead) + 30


def test_a_limit_with_no_burst_meets_one_control():
    """The site refuses the control, which is then not sent again."""
    limiter = TokenBucket(1, 0)
    world = World(
        lambda flight: Outcome(429, 0.02) if limiter.admit(flight.start) else OK, **RETRIES
    )
    assert failed_pages(world.send_many(300).run()) == []
    assert [flight.outcome.status for flight in world.flights if flight.is_canary] == [429]


def test_a_site_that_bans_gets_no_control():
    """It would earn one more ban, from which far too slow a pace would be learned."""
    assert blame.banning("bucket, no burst", 1, 60, 1, seed=0)[0] >= 0.7


def test_without_a_canary_a_page_that_fails_again_is_at_fault():
    """No request is made that the project did not ask for, and the crawl still ends soon."""
    world = World(
        lambda flight: OK if flight.page % 20 != 10 else Outcome(502),
        **RETRIES,
        POLITE_CANARY=False,
    )
    assert len(world.send_many(200).run().pages) == len(world.flights) == 220
    assert world.events == []


def test_a_site_with_many_dead_pages_is_not_backed_off_from():
    """Every third page answers 502, and the canary shows each time that the site is up."""
    world = World(lambda flight: OK if flight.page % 3 != 2 else Outcome(502), **RETRIES)
    assert "hold" not in world.send_many(300).run().events


def test_many_pages_that_answer_503_do_not_ratchet_the_pace_down():
    """It is backed off from at first. Once slowing has not helped, the canary vouches for it."""
    world = World(lambda flight: OK if flight.page % 3 != 2 else Outcome(503, 0.02), **RETRIES)
    assert last_start(world.send_many(600).run()) < 200


def requests_before(seconds, status):
    """How many requests a site that is down gets within that time, by the plain doubling."""
    free = [0] if status in (500, 503) else [0, 0]
    holds = (min(5 * 2**n, 120) for n in range(99))
    return len(free) + sum(moment < seconds for moment in accumulate(holds))


@settings(max_examples=60)
@given(
    st.sampled_from([500, 502, 503, 521]),
    st.sampled_from([500, 502, 503]),
    st.sets(st.sampled_from(range(3, 22, 6)), max_size=4),
    st.floats(1, 800),
    st.booleans(),
)
def test_a_site_that_is_down_gets_no_more_requests(status, stray, strays, seconds, has_canary):
    """Canaries count. After earlier strays two may come sooner, and are made up for by 35 s."""
    down = []

    def behave(flight):
        if len(world.flights) > 32 and (not down or flight.start < down[0] + seconds):
            down.append(flight.start)
            return Outcome(status)
        return Outcome(stray if len(world.flights) in strays else 200)

    world = World(behave, **RETRIES, POLITE_CANARY=has_canary, DOWNLOAD_DELAY=0.001)
    assert failed_pages(world.send_many(40).run()) == []
    allowance = 2 if strays and seconds <= 35 else 0
    assert len(down) <= requests_before(seconds + 0.1, status) + allowance


def test_a_probe_is_never_lost_to_the_outage():
    """Two pages with one retry each outlast ten minutes of probes, with or without a canary."""
    for has_canary in (True, False):
        world = World(
            lambda flight: Outcome(521 if 1 <= flight.start < 600 else 200),
            RETRY_TIMES=1,
            POLITE_CANARY=has_canary,
        )
        assert failed_pages(world.send(0).send(1, at=1).send(2, at=1).run()) == []


def test_a_canary_that_has_died_is_no_outage_for_long():
    """Fresh pages take turns with it."""
    world = World(lambda flight: Outcome(200 if flight.page > 2 or not flight.start else 502))
    world.send(0).send(1, at=1).send(2, at=1).send(3, at=2).run()
    assert (world.endings[-1].status, last_start(world)) == (200, 16)


@pytest.mark.parametrize("status", [403, 418, 430])
def test_a_block_holds_the_key_and_keeps_the_queue(status):
    """Five pages and the canary are refused. Then there are only probes, and none is lost."""
    world = World(
        lambda flight: Outcome(status if 1 <= flight.start < 100 else 200, 0.1), **RETRIES
    )
    assert len(failed_pages(world.send_many(100).run())) == 5
    assert sum(flight.outcome.status == status for flight in world.flights) <= 10
    assert [n.cause for n in world.notices if n.event == "outage"] == ["blocked"]


def test_forbidden_pages_are_no_block():
    """The canary is served, so nothing is held, and it is fetched less and less often."""
    world = (
        World(lambda flight: Outcome(403 if flight.page else 200), **RETRIES).send_many(80).run()
    )
    assert (world.events, len(world.flights) - len(world.pages)) == ([], 4)


def test_a_hanging_page_stops_counting_as_load():
    """The rest go on after ten seconds, and its timeout earns no rest."""
    world = World(lambda flight: Outcome(TIMEOUT, 180) if flight.page in (5, 50) else OK)
    world.send_many(100).send(100, at=193).run()
    assert world.flights[99].start < 30
    assert last_start(world) == 193


@pytest.mark.parametrize(("concurrency", "at_once"), [(8, 2), (1, 1)])
def test_a_site_that_hangs_gets_one_more_request(concurrency, at_once):
    """No further transfer is let off until one succeeds, and the slot's concurrency binds."""
    world = World([OK, Outcome(TIMEOUT, 180)], CONCURRENT_REQUESTS_PER_DOMAIN=concurrency)
    assert most_at_once(world.send_many(20).run().flights) == at_once


@pytest.mark.parametrize("error", blame.ERRORS)
def test_random_errors_do_not_slow_the_crawl(error):
    """With 3% of all requests failing, nearly the whole rate is kept."""
    assert blame.rate_with_strays(0.03, error, seed=0, seconds=300) >= 0.85


@pytest.mark.parametrize("error", blame.ERRORS)
def test_a_bad_minute_is_backed_off_from_and_got_over(error):
    """Under half as much is sent while 30% fail, and the pace is back two minutes later."""
    during, after = blame.bad_minute(error, seed=0)
    assert during <= 0.5
    assert after >= 0.8


def test_a_limit_is_found_beside_random_errors():
    """The 503s do not move what the 429s have taught."""
    assert blame.limit_with_strays("bucket, burst 5", 1, 429, seed=0) >= 0.8


def test_a_few_503s_that_end_at_a_slower_pace_are_a_limit():
    """A crawl that is 6% too fast does not go on being refused."""
    crawl = Crawl(
        Site(limiter=TokenBucket(1 / 0.53, 5), latency=0.25, latency_spread=0, status=503)
    )
    crawl.run(900)
    assert crawl.run(1800).refused_share < 0.025


@pytest.mark.parametrize(("ban", "hours", "share"), [(60, 1, 0.7), (600, 4, 0.5)])
def test_a_limit_with_bans_is_found_from_below(ban, hours, share):
    """Most of the limit is used, at the price of a few bans."""
    used, bans = blame.banning("fixed window, 10 s", 0.5, ban, hours, seed=0)
    assert used >= share
    assert bans <= 6


@pytest.mark.parametrize(("limit", "window"), [(100, 900), (1000, 3600)])
def test_a_long_window_loses_nothing(limit, window):
    """Its lockouts outlast give_up_after, but a site that says "slow down" is not down."""
    assert blame.long_window(FixedWindow(limit / window, window), 3 * limit, 0)[:2] == (0, False)


def test_a_limit_that_format_1_learned_wrongly_is_unlearned():
    """It binds at first, and is dropped once a retest meets no refusal."""
    crawl = Crawl(Site(latency=0.025))
    learning = '{"interval":3.5,"goal":3.4,"average":9,"memory":60,"patience":300,"departed":1}'
    saved = f'{{"format":1,"health":{{"answered":true}},"learning":{learning}}}'
    crawl.state = codec.decode(saved, "The state")
    assert crawl.run(30).rate < 0.4
    crawl.run(30)
    assert crawl.run(30).rate > 15
