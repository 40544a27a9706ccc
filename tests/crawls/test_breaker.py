"""What opens a key's breaker, how long it waits, and what becomes of the pages meanwhile."""

import re
from itertools import accumulate

import pytest
from hypothesis import strategies as st

from benchmarks.simulation.limiters import TokenBucket
from tests.support.examples import crawls_given
from tests.support.site import about, most_at_once
from tests.support.world import DROPPED, TIMEOUT, UNASKED, UNREACHABLE, Outcome, World

OK = Outcome(took=0.02)


def last_start(world):
    return world.flights[-1].start


def failed_pages(world):
    return sorted(ending.page for ending in world.endings if ending.status != 200)


@pytest.mark.parametrize("status", [500, 502, 503, 521, 404, TIMEOUT])
@pytest.mark.parametrize("dead", [range(10, 110, 10), range(60, 80), range(180, 200)], ids=str)
def test_dead_pages_spend_their_own_tries(status, dead):
    """Each ends with its real error, every other page is fetched, and little time is lost."""
    world = World(
        lambda flight: Outcome(status, 0.02) if flight.page in dead else OK,
        RETRY_HTTP_CODES=[status or 500],
    ).send_many(200)
    assert (failed_pages(world.run()), world.refusals) == (list(dead), [])
    # The key's very last pages look like an outage, and so cost its patience.
    assert last_start(world) < 200 * 0.04 + 40 + 30 * (199 in dead)


@pytest.mark.parametrize("dead", [range(10, 200, 20), range(1, 21), range(50, 53)], ids=str)
def test_pages_that_always_answer_429_come_to_an_end(dead):
    """They pass for a limit at first, but none is left once the other pages are through."""
    world = World(lambda flight: Outcome(429, 0.02) if flight.page in dead else OK)
    assert failed_pages(world.send_many(200).run()) == list(dead)
    assert world.state_of("a").limit.interval == 0
    assert last_start(world) < 400


@pytest.mark.parametrize("status", [500, 503, 403])
def test_a_site_of_mostly_dead_ids_yields_its_good_ones(status):
    """Once the patience is spent, each page gets its tries and ends with its real answer."""
    world = World(lambda flight: Outcome(status, 0.02) if flight.page % 20 else OK)
    assert failed_pages(world.send_many(200).run()) == [n for n in range(200) if n % 20]
    assert world.refusals == []
    assert last_start(world) < 200 + 90


@pytest.mark.parametrize("status", [502, 403])
def test_runs_of_dead_pages_cost_no_more_than_the_patience(status):
    """A good page between two runs does not renew it."""
    world = World(lambda flight: Outcome(status, 0.02) if flight.page // 10 % 2 else OK)
    assert last_start(world.send_many(400).run()) < 400 + 60


@pytest.mark.parametrize(
    ("pages", "crawled", "settings", "patience"),
    [
        (5, 0, {}, 60),
        (5, 300, {}, 300),
        (5, 2000, {}, 900),
        (120, 0, {}, 120),
        (120, 0, {"POLITE_GIVE_UP_AFTER": 90}, 90),
    ],
)
def test_patience_follows_what_is_at_stake(pages, crawled, settings, patience):
    """It is a minute, the time crawled or a second for each page, up to give_up_after."""
    world = World([OK, Outcome(502)], **settings).send(0).send_many(pages, at=crawled + 1).run()
    waited = world.endings[1].at - crawled
    assert (waited, world.refusals) == (pytest.approx(patience, abs=8), [])


@pytest.mark.parametrize("status", [502, 503, 429, TIMEOUT, DROPPED, UNREACHABLE])
def test_a_page_keeps_its_last_try_through_an_outage(status):
    """That saves an API which is read link by link, and so has no other page to compare with."""
    world = World(lambda flight: Outcome(status) if 1 <= flight.start < 55 else OK)
    assert failed_pages(world.send(0).send(1, at=1).run()) == []
    assert len(world.flights) <= 10


@pytest.mark.parametrize(
    ("first", "status", "settings", "meta", "sends"),
    [
        (OK, 502, {}, {"dont_retry": True}, 1),
        (OK, 502, {}, {"max_retry_times": 0}, 1),
        (OK, 502, {"POLITE_OVERLOAD_PAUSE": 0}, {}, 3),
        (None, 502, {}, {}, 3),
        (None, UNREACHABLE, {}, {}, 3),
    ],
    ids=["dont_retry", "no retries", "no pause", "never served", "never answered"],
)
def test_some_pages_get_only_scrapys_tries(first, status, settings, meta, sends):
    """Waiting for these would cost time, and is unlikely to save anything."""
    world = World(lambda flight: Outcome(status) if flight.page else OK, **settings)
    world.send(0, "a" if first else "b")
    world.send(1, at=1, **meta).run()
    assert sum(flight.page == 1 for flight in world.flights) == sends
    assert last_start(world) < 12


@pytest.mark.parametrize(
    ("status", "sends"),
    [(504, 3), (TIMEOUT, 3), (DROPPED, 3), (521, 1), (403, 1), (429, 5), (UNREACHABLE, 5)],
)
def test_a_post_goes_again_only_if_the_site_cannot_have_acted_on_it(status, sends):
    """Otherwise it is sent as often as Scrapy would send it."""
    world = World([OK, *[Outcome(status, retry_after=1 if status == 403 else None)] * 4, OK])
    assert len(world.send(0).send(1, at=1, method="POST").run().flights) == 1 + sends


@pytest.mark.parametrize(
    "meta", [{"handle_httpstatus_list": [500]}, {"handle_httpstatus_all": True}]
)
def test_a_status_that_the_spider_asks_for_is_no_evidence(meta):
    """Nothing is held, and nothing counts as given up."""
    world = World([OK, Outcome(500)]).send_many(30, dont_retry=True, **meta).run()
    assert (world.events, world.stats.get("polite/failure/count")) == ([], None)


@pytest.mark.parametrize(
    ("meta", "statuses"), [({}, [200]), ({"handle_httpstatus_list": [429]}, [429])]
)
def test_an_unlisted_429_is_retried_unless_the_spider_takes_it(meta, statuses):
    """It is not reported as given up either way."""
    world = World([Outcome(429), OK], RETRY_HTTP_CODES=[503]).send(0, **meta).run()
    assert [ending.status for ending in world.endings] == statuses
    assert "polite/failure/count" not in world.stats


CHALLENGES = [
    Outcome(403, headers={"cf-mitigated": "challenge"}),
    Outcome(202, headers={"x-amzn-waf-action": "challenge"}),
    Outcome(405, headers={"X-Amzn-Waf-Action": "captcha"}),
    Outcome(429, headers={"x-vercel-mitigated": "challenge"}),
]
LAGGED = Outcome(200, retry_after=5, headers={"MediaWiki-API-Error": "maxlag"})


@pytest.mark.parametrize("refusal", [*CHALLENGES, LAGGED], ids=lambda each: str(each.status))
def test_a_marked_refusal_is_waited_out(refusal):
    """Whatever its status, it holds the key and never reaches the project as a page."""
    world = World(lambda flight: refusal if 1 <= flight.start < 30 else OK)
    world.send_many(100).run()
    served = [flight.page for flight in world.flights if flight.outcome is OK]
    assert sorted(served) == list(range(100))
    assert len(world.flights) <= 106


@pytest.mark.parametrize("challenge", CHALLENGES, ids=lambda each: str(each.status))
def test_a_site_that_has_only_ever_challenged_us_is_not_waited_for(challenge, caplog):
    """Each page goes on as it does in Scrapy, and the log says why."""
    world = World([challenge]).send_many(20).run()
    assert len(world.flights) == 20 * (3 if challenge.status == 429 else 1)
    assert (world.events, caplog.text.count("Waiting will not help")) == ([], 1)


def test_the_canarys_success_ends_the_patience():
    """Dead pages that are the key's last then cost one hold, and not a minute."""
    world = World(lambda f: OK if f.page <= 0 else Outcome(502), POLITE_CANARY=True)
    assert failed_pages(world.send_many(20).run()) == list(range(1, 20))
    assert [flight.start for flight in world.flights if flight.page == UNASKED] == [about(0.52)]
    assert last_start(world) < 12


def test_the_canarys_failure_extends_the_patience():
    """Two pages outlast ten minutes of an outage."""
    world = World(
        lambda flight: Outcome(521 if 1 <= flight.start < 600 else 200),
        POLITE_CANARY="/health",
    )
    assert failed_pages(world.send(0).send(1, at=1).send(2, at=1).run()) == []


def requests_before(seconds):
    """How many requests a site that is down gets within that time, by the plain doubling."""
    holds = (min(0.5 * 2**n, 120) for n in range(99))
    return 3 + sum(moment < seconds for moment in accumulate(holds))


@crawls_given(
    8,
    st.sampled_from([500, 502, 503, 521]),
    st.sampled_from([500, 502]),
    st.sets(st.sampled_from(range(3, 22, 6)), max_size=4),
    st.floats(1, 280),
)
def test_a_site_that_is_down_gets_only_probes(status, stray, strays, seconds):
    """No page is lost. After earlier failures, the alarm takes a few more to ring."""
    down = []

    def behave(flight):
        if len(world.flights) > 32 and (not down or flight.start < down[0] + seconds):
            down.append(flight.start)
            return Outcome(status)
        return Outcome(stray if len(world.flights) in strays else 200)

    world = World(behave, DOWNLOAD_DELAY=0.001)
    assert failed_pages(world.send_many(340).run()) == []
    assert len(down) <= requests_before(seconds + 0.1) + (4 if strays else 0)


MAINTENANCE = Outcome(302, 0.1, headers={"Location": "http://status/soon"})


def refusing(refusal, until):
    """The notice that a redirect leads to answers 404, so that its page counts as failed."""

    def behave(flight):
        if flight.key == "status":
            return Outcome(404)
        return refusal if 1 <= flight.start < until else Outcome(200, 0.1)

    return behave


@pytest.mark.parametrize(
    "refusal",
    [
        *(Outcome(status, 0.1) for status in (402, 403, 420, 430, 999)),
        MAINTENANCE,
    ],
    ids=lambda each: str(each.status),
)
def test_a_block_holds_the_key_and_keeps_the_queue(refusal):
    """Four pages go on to the project. Then there are only probes, and none is lost."""
    world = World(refusing(refusal, until=50))
    assert len(failed_pages(world.send_many(100).run())) == 4
    assert sum(flight.outcome is refusal for flight in world.flights) <= 25
    assert [event.cause for name, event in world.signals if name == "outage"] == ["blocked"]


def test_a_login_is_among_the_probes_of_a_block():
    """The project answers the first 403s by logging in again, which ends the block."""

    def behave(flight):
        is_in = not flight.page or any(each.page == 1000 for each in world.flights)
        return Outcome(200 if is_in else 403, 0.1)

    world = World(behave).send_many(100).send(1000, at=2)
    assert len(failed_pages(world.run())) == 4
    assert last_start(world) < 30


def test_a_hanging_page_stops_counting_as_load():
    """The rest go on after ten seconds, and its timeout earns no rest."""
    hang = Outcome(TIMEOUT, 180)
    world = World(lambda flight: hang if flight.page in (5, 50) and not flight.tries else OK)
    world.send_many(100).send(100, at=193).run()
    assert world.flights[99].start < 30
    assert [flight.start for flight in world.flights if flight.page == 100] == about([193])


@pytest.mark.parametrize(("concurrency", "at_once"), [(8, 3), (1, 1)])
def test_a_site_that_hangs_gets_one_more_request(concurrency, at_once):
    """No further transfer is let off until one succeeds, and the slot's concurrency binds."""
    world = World([OK, Outcome(TIMEOUT, 180)], CONCURRENT_REQUESTS_PER_DOMAIN=concurrency)
    first_tries = [flight for flight in world.send_many(5).run().flights if not flight.tries]
    assert most_at_once(first_tries) == at_once


@pytest.mark.parametrize(
    "refusal", [Outcome(429, 0.02, 30), Outcome(503, 0.02, 1)], ids=["429", "503"]
)
def test_a_dead_page_that_states_a_wait_gets_only_its_tries(refusal):
    """Other pages have succeeded since it first failed."""
    world = World(lambda flight: refusal if flight.page == 10 else OK).send_many(50)
    assert (failed_pages(world.run()), len(world.flights)) == ([10], 52)


def test_neighbours_that_state_a_long_wait_do_not_get_their_site_given_up():
    """The probe after the wait comes from elsewhere."""
    world = World(lambda flight: Outcome(503, 0.02, 3600) if flight.page in (10, 11) else OK)
    assert failed_pages(world.send_many(200).run()) == [10, 11]


def test_dead_pages_do_not_make_a_lone_500_an_outage():
    """Their retries come at the end, beside those of the very last page."""
    world = World(lambda flight: Outcome(500, 0.02) if flight.page % 20 == 19 else OK)
    assert last_start(world.send_many(200).run()) < 20


def test_requests_in_flight_keep_their_tries_too():
    """They failed in the same outage as the one that opened the breaker."""
    world = World(
        lambda f: Outcome(502 if 1 <= f.start < 50 else 200, 0.1), RETRY_TIMES=1, POLITE_MAX_LOAD=0
    )
    assert failed_pages(world.send(0).send_many(8, at=1).run()) == []


def test_a_canary_that_is_redirected_like_the_pages_has_failed():
    """It does not vouch for a site under maintenance."""
    world = World(refusing(MAINTENANCE, until=50), POLITE_CANARY=True)
    assert len(failed_pages(world.send_many(100).run())) == 4


@pytest.mark.parametrize("status", [400, 401, 404, 410, 422])
def test_a_status_that_speaks_of_the_request_is_no_block(status):
    """Each such page is sent once, and nothing is held."""
    world = World([OK, Outcome(status)]).send_many(15).run()
    assert (len(world.flights), world.events) == (15, [])


@pytest.mark.parametrize(
    ("failing", "status", "meta", "reason"),
    [
        (20, 402, {}, "polite_gave_up"),
        (20, 404, {}, "polite_gave_up"),
        (20, 502, {}, "polite_gave_up"),
        (19, 404, {}, "finished"),
        (20, 404, {"handle_httpstatus_list": [404]}, "finished"),
    ],
)
def test_a_crawl_whose_last_twenty_pages_fail_has_not_finished(failing, status, meta, reason):
    """Each page still ends with its own answer."""
    world = World([OK, Outcome(status)]).send(0).send_many(failing, at=1, **meta).run()
    assert [ending.status for ending in world.endings] == [200] + [status] * failing
    assert world.stats["finish_reason"] == reason


@pytest.mark.parametrize("status", [403, 405, 429, 503])
def test_a_few_forbidden_pages_that_state_a_wait_cost_only_those_waits(status, caplog):
    """Varnish adds Retry-After to its own errors. The log does not blame the site."""
    caplog.set_level("INFO")
    world = World(lambda f: Outcome(status, 0.02, 5) if f.page in (20, 50, 51) else OK)
    assert failed_pages(world.send_many(100).run()) == [20, 50, 51]
    assert (len(world.flights), world.stats["finish_reason"]) == (97 + 3 * 3, "finished")
    assert last_start(world) < 9 * 5
    assert not re.search("keeps failing|block|refuses|Giving up", caplog.text)


def test_a_last_page_that_always_says_429_gets_only_the_patience():
    """It first failed while its neighbours were being served."""
    world = World(lambda flight: Outcome(429, 0.02) if flight.page == 15 else OK)
    assert (failed_pages(world.send_many(16).run()), last_start(world) < 70) == ([15], True)
    assert world.stats["finish_reason"] == "finished"


def test_a_page_that_is_always_refused_under_a_limit_comes_to_an_end():
    """Any page can be unlucky under a limit, so it gets up to three more tries."""
    bucket = TokenBucket(5, 2)

    def behave(flight):
        return Outcome(429, 0.02) if flight.page == 150 or bucket.admit(flight.start) else OK

    world = World(behave, RETRY_PRIORITY_ADJUST=1)
    assert failed_pages(world.send_many(400).run()) == [150]
    assert 3 < sum(flight.page == 150 for flight in world.flights) <= 6


@pytest.mark.parametrize("status", [502, 521, TIMEOUT])
def test_a_post_that_is_said_to_be_idempotent_keeps_its_last_try(status):
    world = World([OK, *[Outcome(status)] * 4, OK]).send(0)
    assert failed_pages(world.send(1, at=1, method="POST", polite_idempotent=True).run()) == []


def test_a_slow_success_does_not_hide_that_the_pages_after_it_failed():
    world = World(lambda f: Outcome(200, 8 * (f.page == 10)) if f.page in (0, 10) else Outcome(401))
    assert world.send_many(40).run().stats["finish_reason"] == "polite_gave_up"


def test_a_redirect_that_the_last_release_queued_ends_with_its_own_answer():
    """Its note on the redirect's source has fewer fields."""
    note = {"url": "http://a/old", "page": 1, "place": 7, "headers": {}, "cookies": {}, "trail": {}}
    world = World([OK, *[Outcome(502)] * 2, Outcome(404)]).send(0)
    assert world.send(1, at=1, _polite_redirect_source=note).run().endings[1].status == 404
