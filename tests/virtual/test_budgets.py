"""Keys within keys, and the quota in a rule: who waits for what, and that nothing is overdrawn."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrapy_polite.hints import Rate
from scrapy_polite.policy import allowances
from scrapy_polite.policy.settling import forget
from tests.support.fleet import Fleet, Member
from tests.support.site import most_at_once
from tests.support.virtual import CANARY, TIMEOUT, Outcome, World

OK = Outcome(took=0.05)
ENDPOINTS = {"POLITE_KEYS": {"a/search": {}, "a/items": {}}}


def busiest(starts, seconds):
    return max(
        (sum(0 <= other - start < seconds for other in starts) for start in starts), default=0
    )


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
    assert world.starts[:11] == pytest.approx([n / 10 for n in range(11)])


def test_a_5xx_with_a_wait_holds_the_host():
    """Every key within it waits."""
    world = World(fails_first("a/search", Outcome(503, 0.05, 30)), **ENDPOINTS)
    assert 30 <= send_to_three(world).starts[1] < 31


def test_a_bare_5xx_holds_only_the_inner_key():
    """The host is down only once its different keys fail."""
    world = send_to_three(World(fails_first("a/search", Outcome(500, 0.05)), **ENDPOINTS))
    assert world.starts_of("a/search")[1] >= 5 > 2 > world.starts_of("a/items")[-1]


def test_a_failure_still_states_the_inner_keys_quota():
    """The 502 is the host's business, and the empty quota that it reports is not."""
    world = send_to_three(World(fails_first("a/search", Outcome(502, quota=(0, 30))), **ENDPOINTS))
    assert world.starts_of("a/search")[1] >= 30 > 2 > world.starts_of("a/items")[-1]


def test_a_host_that_is_down_gets_one_probe_for_all_of_its_keys():
    """It gets at most one more request than with a single key, and no page is lost."""

    def requests_while_down(**settings):
        world = World(
            lambda f: Outcome(503) if 0.3 <= f.start < 50 else OK, RETRY_TIMES=2, **settings
        )
        assert [ending.status for ending in send_to_three(world).endings] == [200] * 15
        return sum(flight.outcome.status == 503 for flight in world.flights)

    assert requests_while_down(**ENDPOINTS) <= requests_while_down() + 1


def test_a_host_that_is_given_up_ends_all_of_its_keys():
    """Each request that was not sent says why."""
    world = send_to_three(World([Outcome(503, retry_after=9000)], **ENDPOINTS))
    assert [ending.error.reason for ending in world.refusals] == ["max_hold"] * 14


@pytest.mark.parametrize("settings", [{}, {"DOWNLOAD_DELAY": 1}, {"POLITE_MAX_LOAD": 100}])
def test_siblings_take_turns(settings):
    """None is starved by another, and a higher priority goes first."""
    world = World([OK], **ENDPOINTS, **settings).send(9, "a/items", priority=5, at=0.001)
    keys = [flight.key for flight in send_to_three(world).flights]
    assert world.flights[1].page == 9
    assert all(len(set(keys[n : n + 3])) == 3 for n in range(2, 10))


def test_an_answer_wakes_one_of_many_siblings():
    """So the work for each request does not grow with their number."""
    world = World([OK], POLITE_KEYS={"a": {"per": "meta:user"}})
    for user in range(300):
        world.send(user, user=user)
    store, updates = world.crawl.gate.store, []
    update = store.update
    store.update = lambda *args: updates.append(0) or update(*args)
    assert len(world.run().endings) == 300
    assert len(updates) <= 300 * 7


def test_a_key_within_a_host_has_a_canary():
    """It draws on that key, though its path lies outside it, and so can clear the key's pages."""
    rules = {"a/items": {"canary": "/"}}
    world = World(lambda flight: Outcome(502) if flight.page > 2 else OK, POLITE_KEYS=rules)
    world.send_many(20, "a/items").run()
    assert [flight.key for flight in world.flights if flight.page == CANARY] == ["a"]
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
    assert {notice.cause for notice in world.notices} == {"quota"}


def test_a_spent_quota_past_max_hold_gives_the_key_up():
    """That is how a quota which the site states is treated. Forgetting the key refills nothing."""
    world = World([OK], POLITE_KEYS={"a": {"quota": "3/day"}}).send_many(5).run()
    assert [ending.error.reason for ending in world.refusals] == ["max_hold"] * 2
    assert world.refusals[0].error.retry_in == pytest.approx(86400, abs=2)
    world.crawl.gate.store.edit("a", lambda state, _: forget(state))
    assert (len(world.send(5).run().flights), len(world.refusals)) == (3, 3)


def test_an_allowance_has_a_fixed_size():
    """A large limit is remembered in as few batches as a small one."""
    spent = ()
    for n in range(5000):
        spent = allowances.spend([Rate(10**6, 1000.0)], spent, n / 2)
    assert len(spent[0].spent) <= allowances.BATCHES + 2
    assert 2000 <= spent[0].used(2500) <= 2070


def by_address(behave=lambda _: OK, **settings):
    def answer(flight):
        outcome = behave(flight)
        address = "10.0.0.2" if flight.key == "other" else "10.0.0.1"
        return Outcome(outcome.status, outcome.took, outcome.retry_after, address=address)

    world = World(answer, **settings)
    for host in ("a", "b", "c", "other"):
        world.send_many(4, host)
    return world.run()


@pytest.mark.parametrize("settings", [{"POLITE_GROUP_BY": "ip"}, {"CONCURRENT_REQUESTS_PER_IP": 4}])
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
    settings = {"POLITE_PROXIES": ["p.test:1", "p.test:2", "p.test:3"], "RETRY_TIMES": 2}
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


def test_auto_measures_the_host_through_an_inner_key():
    """Without the answer's timing, it could not tell our own delays or a CDN from the site."""
    world = World([Outcome(200, 0.05, headers={"Age": "9"})], POLITE_MAX_LOAD="auto", **ENDPOINTS)
    assert world.send_many(300, "a/items").run().starts[-1] == pytest.approx(299 * 0.05, abs=0.5)


def test_the_handle_sees_the_keys_around_its_own(monkeypatch):
    """A hold on the host is a wait for the endpoint too, and is not the endpoint's to forget."""
    fleet = Fleet(monkeypatch, 1, POLITE_KEYS={"a.test/search": {}})
    fleet.handle("a.test").hold(100)
    fleet.handle("a.test/search").forget()
    assert fleet.handle("a.test/search").next_free_in() == pytest.approx(100)


RULES = {
    "a.test": {"quota": ["4/2s", "9/11s"]},
    "a.test/search": {"quota": "2/5s", "per": "meta:user"},
    "a.test/items": {"rate": "2/s", "quota": "3/4s"},
}
TARGETS = [("a.test", 0), ("a.test/search", 0), ("a.test/search", 1), ("a.test/items", 0)]


def check_windows(sent):
    """*sent* has the start and the target of each request that left."""

    def starts(*targets):
        return [start for start, target in sent if target in targets]

    assert busiest(starts(*TARGETS), 2) <= 4
    assert busiest(starts(*TARGETS), 11) <= 9
    assert all(busiest(starts(target), 5) <= 2 for target in TARGETS[1:3])
    assert busiest(starts(TARGETS[3]), 4) <= 3
    assert all(later - earlier >= 0.499 for earlier, later in pairwise(starts(TARGETS[3])))


outcomes = st.builds(
    Outcome,
    st.sampled_from([200, 200, 200, 403, 429, 500, 502, TIMEOUT]),
    st.sampled_from([0.01, 0.2, 3]),
    st.sampled_from([None, None, None, 2, 9000]),
)
arrivals = st.tuples(st.sampled_from(TARGETS), st.booleans(), st.sampled_from([0, 0, 1.7, 30]))


@given(
    st.lists(outcomes, min_size=1, max_size=20),
    st.lists(arrivals, min_size=5, max_size=30),
    st.sampled_from([0, 50, 250]),
    st.integers(1, 5),
    st.sampled_from([0.1, 2, 9]),
)
def test_nested_keys_are_never_early_and_never_lost(answers, sent, load, places, paused_at):
    """No window is overdrawn and no stated wait is broken, retries and canaries included."""
    settings = {"POLITE_MAX_LOAD": load, "CONCURRENT_REQUESTS": places, "RETRY_TIMES": 2}
    world = World(answers, POLITE_KEYS=RULES, **settings)
    for page, ((key, user), is_direct, at) in enumerate(sent):
        world.send(page, key, is_direct=is_direct, at=at, user=user)
    world.at(paused_at, world.engine.pause).at(paused_at + 5, world.engine.unpause).run()
    check_windows([(flight.start, sent[flight.page][0]) for flight in world.flights])
    for flight in world.flights:
        if flight.outcome.status != TIMEOUT and (wait := flight.outcome.retry_after):
            during = [f for f in world.flights if 1e-6 < f.start - flight.end < wait - 1e-6]
            is_the_hosts = flight.outcome.status >= 500
            assert not [
                f for f in during if is_the_hosts or sent[f.page][0] == sent[flight.page][0]
            ]
    assert load != 50 or most_at_once(world.flights) == 1
    assert sorted(ending.page for ending in world.endings) == list(range(len(sent)))
    assert (world.crawl.gate.lines, world.crawl.gate.spare_places()) == ({}, places)


steps = st.tuples(
    st.integers(0, 2),
    st.sampled_from([*TARGETS, *TARGETS, "restart"]),
    st.integers(1, 5),
    st.sampled_from([0, 0.002, 0.3, 4]),
)


@given(st.lists(steps, min_size=3, max_size=14), st.sampled_from([0, 50]))
def test_no_window_is_overdrawn_across_workers_and_restarts(plan, load):
    """Workers are killed at any moment and replaced. Those that live send all they were given."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        fleet = Fleet(monkeypatch, 3, [0, 500, -500], POLITE_KEYS=RULES, POLITE_MAX_LOAD=load)
        targets, tickets = {}, [[], [], []]
        for number, step, count, pause in plan:
            if step == "restart":
                fleet[number].is_killed = True
                fleet.workers[number], tickets[number] = Member(fleet, number, 0), []
            else:
                tickets[number] += fleet[number].send(count, step[0], meta={"user": step[1]})
                targets[tickets[number][-1].key] = step
            fleet.run(pause)
        fleet.run(400)
    check_windows([(visit.start, targets[visit.key]) for visit in fleet.visits])
    assert all(ticket in fleet.permits for own in tickets for ticket in own)


def test_siblings_that_ask_in_one_round_trip_keep_the_hosts_load(monkeypatch):
    """The second does not take the lane of the first for one that the worker has lost."""
    fleet = Fleet(monkeypatch, 2, POLITE_KEYS={"a.test": {"per": "meta:user"}})
    for user in range(6):
        fleet[user % 2].send(3, meta={"user": user})
    fleet.run(10)
    assert (len(fleet.visits), fleet.most_in_flight()) == (18, 1)


@pytest.mark.parametrize("lead", [0.0002, 0.0007, 0.0012, 0.0017])
def test_a_sibling_that_is_asking_when_an_answer_comes_is_woken(monkeypatch, lead):
    """It was told to wait for the very answer that came while its question was on its way."""
    fleet = Fleet(monkeypatch, 1, POLITE_KEYS={"a.test": {"per": "meta:user"}})
    fleet[0].send(meta={"user": 0})
    fleet.run(0.011 - lead)
    fleet[0].send(meta={"user": 1})
    fleet.run(1)
    assert len(fleet.visits) == 2


def test_a_store_that_is_emptied_gets_the_count_back(monkeypatch):
    """A running worker puts back what it has seen spent."""
    fleet = Fleet(monkeypatch, 1, POLITE_KEYS={"a.test": {"quota": "5/min"}})
    fleet[0].send(3)
    fleet.run(1)
    fleet.backend.texts.clear()
    fleet[0].send(5)
    fleet.run(50)
    assert len(fleet.visits) == 5


def test_a_held_inner_key_takes_no_turn_from_other_workers(monkeypatch):
    """Their requests to the host go at its full pace."""
    fleet = Fleet(monkeypatch, 2, DOWNLOAD_DELAY=1, POLITE_KEYS={"a.test/search": {}})
    fleet.handle("a.test/search").hold(100)
    fleet[0].send(3, "a.test/search")
    fleet[1].send(5)
    fleet.run(50)
    assert fleet.starts() == pytest.approx(range(5), abs=0.1)


def test_a_refusal_through_a_slot_holds_the_host_and_the_slot():
    """Each has a rule of its own, and each has other requests."""
    rules = {"premium": {"interval": 5}, "a.test": {"interval": 1}}
    world = World([Outcome(429, retry_after=30), OK], POLITE_KEYS=rules)
    world.send(0, "a.test", download_slot="premium").send(1, "a.test", at=1)
    assert world.send(2, "b.test", at=1, download_slot="premium").run().starts == [0, 30, 30]
