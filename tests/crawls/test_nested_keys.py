"""Keys within keys, and the quota in a rule: who waits for what, and that nothing is overdrawn."""

import pytest
from hypothesis import strategies as st

from scrapy_polite import Throttle
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.stores.memory import MemoryStore
from tests.support.examples import crawls_given
from tests.support.nested_keys import RULES, TARGETS, busiest, check_windows
from tests.support.site import TURNS, about, most_at_once
from tests.support.world import TIMEOUT, UNASKED, Outcome, World

OK = Outcome(took=0.05)
# Scrapy's default queue refuses this setting.
PER_IP = {
    "CONCURRENT_REQUESTS_PER_IP": 4,
    "SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue",
}
ENDPOINTS = {"POLITE_KEYS": {"a/search": {}, "a/items": {}}}


def fails_first(key, outcome):
    left = [outcome]
    return lambda flight: left.pop() if left and flight.key == key else OK


def send_to_three(world):
    for key in ("a/search", "a/items", "a"):
        world.send_many(5, key)
    return world.run()


@pytest.mark.parametrize(
    "refusal", [Outcome(429, 0.05, 30), Outcome(403, 0.05, 30), Outcome(200, 0.05, quota=(0, 30))]
)
def test_a_refusal_or_an_empty_quota_holds_only_the_inner_key(refusal):
    """Its sibling and the rest of the host go on at the host's load."""
    world = send_to_three(World(fails_first("a/search", refusal), **ENDPOINTS))
    assert world.starts_of("a/search")[1] >= 30
    assert max(world.starts_of("a/items") + world.starts_of("a")) < 5 * OK.took


def test_a_5xx_with_a_wait_holds_the_host():
    """Every key within it waits."""
    world = World(fails_first("a/search", Outcome(503, 0.05, 30)), **ENDPOINTS)
    assert 30 <= send_to_three(world).starts[1] < 31


def test_a_bare_5xx_holds_only_the_inner_key():
    """The host is down only once its different keys fail."""
    world = World(lambda f: Outcome(502, 0.05) if f.key == "a/search" else OK, **ENDPOINTS)
    send_to_three(world.send(9, "a/items", at=20))
    assert {event.key for name, event in world.signals if name == "hold"} == {"a/search"}
    assert world.starts_of("a/items")[-1] == about(20)


def test_a_failure_still_states_the_inner_keys_quota():
    """The 502 is the host's business, and the empty quota that it reports is not."""
    world = send_to_three(World(fails_first("a/search", Outcome(502, quota=(0, 30))), **ENDPOINTS))
    assert world.starts_of("a/search")[1] >= 30 > 2 > world.starts_of("a/items")[-1]


def test_a_host_that_is_down_gets_one_probe_for_all_of_its_keys():
    """It gets at most one more request than with a single key, and no page is lost."""

    def requests_while_down(**settings):
        world = World(lambda f: Outcome(503) if 0.3 <= f.start < 50 else OK, **settings)
        assert [ending.status for ending in send_to_three(world).endings] == [200] * 15
        return sum(flight.outcome.status == 503 for flight in world.flights)

    assert requests_while_down(**ENDPOINTS) <= requests_while_down() + 1


def test_a_host_that_is_given_up_ends_all_of_its_keys():
    """Each request that was not sent says why, and so does the retry of the first."""
    world = send_to_three(World([Outcome(503, retry_after=9000)], **ENDPOINTS))
    assert [ending.error.reason for ending in world.refusals] == ["max_hold"] * 15


@pytest.mark.parametrize("settings", [{"DOWNLOAD_DELAY": 1}, {"POLITE_MAX_LOAD": 100}])
def test_siblings_take_turns(settings):
    """None is starved by another, and a higher priority goes first."""
    world = World([OK], **ENDPOINTS, **settings).send(9, "a/items", priority=5, at=0.001)
    keys = [flight.key for flight in send_to_three(world).flights]
    assert world.flights[1].page == 9
    assert all(len(set(keys[n : n + 3])) == 3 for n in range(2, 10))


def test_an_answer_wakes_one_of_many_siblings(monkeypatch):
    """So the work for each request does not grow with their number."""
    world, updates = World([OK], POLITE_KEYS={"a": {"per": "meta:user"}}), []
    for user in range(300):
        world.send(user, user=user)
    update = MemoryStore.update
    monkeypatch.setattr(MemoryStore, "update", lambda *args: updates.append(0) or update(*args))
    assert len(world.run().endings) == 300
    assert 300 <= len(updates) <= 300 * 7


def test_a_key_within_a_host_has_a_canary():
    """It draws on that key, though its path lies outside it, and so can clear the key's pages."""
    rules = {"a/items": {"canary": "/"}}
    world = World(lambda flight: Outcome(502) if flight.page > 2 else OK, POLITE_KEYS=rules)
    world.send_many(20, "a/items").run()
    assert [flight.key for flight in world.flights if flight.page == UNASKED] == ["a"]
    assert world.flights[-1].start < 10


def test_a_slots_delay_binds_keys_that_are_free():
    """Each request has a key of its own with nobody ahead, but all share the host's slot."""
    world = World([OK], DOWNLOAD_SLOTS={"a": {"delay": 2}})
    for page in range(3):
        world.send(page, polite_key=f"key {page}")
    assert world.run().starts == pytest.approx([0, 2, 4], abs=0.11)


def test_a_rate_spaces_only_its_own_path():
    """The slow endpoint uses all of its rate, and the other all that is left."""
    world = World(
        [OK], POLITE_KEYS={"a/search": {"rate": "10/min"}, "a/items": {"rate": "100/min"}}
    )
    world.send_many(5, "a/search").send_many(40, "a/items").run()
    assert world.starts_of("a/search") == pytest.approx([0, 6, 12, 18, 24], abs=0.4)
    assert world.starts_of("a/items")[-1] == pytest.approx(39 * 0.6, abs=0.6)


def test_a_quota_is_spent_in_a_burst():
    """The next burst follows as soon as the first has left the window."""
    world = World([OK], POLITE_KEYS={"a": {"quota": "20/min"}}).send_many(41).run()
    assert world.starts[19] < 2
    assert 60 <= world.starts[20] < world.starts[39] < 65
    assert 120 <= world.starts[40] < 125
    assert {event.cause for _, event in world.signals} == {"quota"}


def test_a_spent_quota_past_max_hold_gives_the_key_up():
    """That is how a quota which the site states is treated. Forgetting the key refills nothing."""
    world = World([OK], POLITE_KEYS={"a": {"quota": "3/day"}}).send_many(5)
    world.at(10, lambda: Throttle.from_crawler(world.crawler, "a").forget()).send(5, at=11).run()
    assert [ending.error.reason for ending in world.refusals] == ["max_hold"] * 3
    assert world.refusals[0].error.retry_in == pytest.approx(86400, abs=2)
    assert len(world.flights) == 3


def by_address(behave=lambda _: OK, **settings):
    def answer(flight):
        outcome = behave(flight)
        address = "10.0.0.2" if flight.key == "other" else "10.0.0.1"
        return Outcome(outcome.status, outcome.took, outcome.retry_after, address=address)

    world = World(answer, **settings)
    for host in ("a", "b", "c", "other"):
        world.send_many(4, host)
    return world.run()


@pytest.mark.parametrize("settings", [{"POLITE_GROUP_BY": "ip"}, PER_IP])
@pytest.mark.filterwarnings("ignore:The CONCURRENT_REQUESTS_PER_IP")
def test_hosts_on_one_address_share_its_pace(settings):
    """That holds for the requests which were already waiting when the address became known."""
    world = by_address(DOWNLOAD_DELAY=1, **settings)
    shared = [flight.start for flight in world.flights if flight.key != "other"]
    assert shared == pytest.approx([0, 0, 0, *range(1, 10)], abs=0.11)
    assert world.starts_of("other") == pytest.approx([0, 1, 2, 3], abs=0.11)


def test_a_refusal_holds_the_whole_address():
    """Even the very first answer of a host does, which is the one that tells its address."""
    world = by_address(fails_first("a", Outcome(429, 0.05, 30)), POLITE_GROUP_BY="ip")
    assert world.starts_of("b")[1] >= 30 > 1 > world.starts_of("other")[-1]


def test_the_address_of_a_proxy_groups_nothing():
    """It is not the site's."""
    world = by_address(POLITE_GROUP_BY="ip", DOWNLOAD_DELAY=1, POLITE_PROXIES=["p.test:1"])
    assert world.starts[-1] < 3.2


def test_an_address_counts_the_requests_that_told_it():
    """They left before it was known, and use up its quota all the same."""
    world = by_address(POLITE_GROUP_BY="ip", POLITE_KEYS={"10.0.0.1": {"quota": "5/h"}})
    assert busiest([f.start for f in world.flights if f.key != "other"], 3600) == 5


def test_a_hosts_own_delay_holds_up_no_other_host_of_its_domain():
    """It still binds that host."""
    world = World([OK], POLITE_GROUP_BY="domain", DOWNLOAD_SLOTS={"a.b.test": {"delay": 30}})
    world.send_many(3, "a.b.test").send_many(10, "c.b.test").run()
    assert world.starts_of("c.b.test")[-1] < 2
    assert world.starts_of("a.b.test") == pytest.approx([0, 30, 60], abs=0.2)


def test_a_request_whose_exit_is_blamed_still_counts():
    """It may have reached the site."""
    settings = {"POLITE_PROXIES": ["p.test:1", "p.test:2", "p.test:3"]}
    rules = {"a": {"quota": "100/h"}}
    world = World(
        lambda _: Outcome(502) if len(world.flights) % 7 == 2 else OK, POLITE_KEYS=rules, **settings
    )
    assert busiest(world.send_many(150).run().starts, 3600) == 100


def test_an_inner_keys_own_quota_spares_the_hosts():
    """The site has said that it counts those requests apart."""
    world = World(
        lambda f: Outcome(200, 0.05, quota=(3 if f.key == "a" else 999, 600)), **ENDPOINTS
    )
    assert world.send(0).send_many(20, "a/items").run().starts[-1] < 3


@pytest.mark.parametrize(("headers", "limit"), [({}, "latency"), ({"Age": "9"}, "")])
def test_auto_measures_the_host_through_an_inner_key(headers, limit):
    """Without the answer's timing, it could not tell a CDN's latency from the site's."""
    world = World(lambda f: Outcome(200, 0.05 if f.page < 3 else 1, headers=headers), **ENDPOINTS)
    assert world.send_many(30, "a/items").run().state_of("a").capacity.limit == limit


outcomes = st.builds(
    Outcome,
    st.sampled_from([200, 200, 200, 403, 429, 500, 502, TIMEOUT]),
    st.sampled_from([0.01, 0.2, 3]),
    st.sampled_from([None, None, None, 2, 9000]),
)
arrivals = st.tuples(st.sampled_from(TARGETS), st.booleans(), st.sampled_from([0, 0, 1.7, 30]))


@crawls_given(
    40,
    st.lists(outcomes, min_size=1, max_size=20),
    st.lists(arrivals, min_size=5, max_size=30),
    st.sampled_from(["auto", "auto", 0, 50, 250]),
    st.integers(1, 5),
    st.sampled_from([0.1, 2, 9]),
)
def test_nested_keys_are_never_early_and_never_lost(answers, sent, load, places, paused_at):
    """No window is overdrawn and no stated wait is broken, retries and canaries included."""
    settings = {"POLITE_MAX_LOAD": load, "CONCURRENT_REQUESTS": places}
    world = World(answers, POLITE_KEYS=RULES, **settings)
    for page, ((key, user), is_direct, at) in enumerate(sent):
        world.send(page, key, is_direct=is_direct, at=at, user=user)
    world.at(paused_at, world.pause).at(paused_at + 5, world.unpause).run()
    check_windows([(flight.start, sent[flight.page][0]) for flight in world.flights])
    for flight in world.flights:
        if flight.outcome.status != TIMEOUT and (wait := flight.outcome.retry_after):
            during = [f for f in world.flights if TURNS < f.start - flight.end < wait - TURNS]
            is_the_hosts = flight.outcome.status >= 500
            assert not [
                f for f in during if is_the_hosts or sent[f.page][0] == sent[flight.page][0]
            ]
    assert load != 50 or most_at_once(world.flights) == 1
    assert sorted(ending.page for ending in world.endings) == list(range(len(sent)))
    gate = Runtime.of(world.crawler).crawl.gate
    assert (gate.lines, gate.spare_places()) == ({}, places)


def test_a_refusal_through_a_slot_holds_the_host_and_the_slot():
    """Each has a rule of its own, and each has other requests."""
    rules = {"premium": {"interval": 5}, "a.test": {"interval": 1}}
    world = World([Outcome(429, retry_after=30), OK], POLITE_KEYS=rules)
    world.send(0, "a.test", download_slot="premium").send(1, "a.test", at=1)
    assert world.send(2, "b.test", at=1, download_slot="premium").run().starts == about(
        [0, 30, 30, 35]
    )
