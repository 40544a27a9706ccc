"""Short chaos runs, and proof that each of their judges can fail."""

import pickle
import time
from random import Random

import pytest
from pytest_twisted import ensureDeferred
from scrapy import signals

from benchmarks.chaos import judges
from benchmarks.chaos.finite_faults import run_finite_crawl
from benchmarks.chaos.hosts import OVERLOAD_PAUSE, Host, draw_limits
from benchmarks.chaos.records import Ending, Limits, Records, Visit
from benchmarks.chaos.run import known_rules, run
from benchmarks.chaos.saved_queue import saved_urls
from benchmarks.harness.contenders import FLEET
from benchmarks.harness.crawl import Event
from tests.support.crawls import Recorder
from tests.support.servers import require
from tests.support.shared_queue import PREFIX, die

KINDS_OF_HOST = 6
NOT_FETCHED = "http://a.test/page/9"


class Stamped(Recorder):
    """Tells the site its name and when each request left, as the chaos run's spider does."""

    @classmethod
    def from_crawler(cls, crawler, **kwargs):
        spider = super().from_crawler(crawler, **kwargs)
        crawler.signals.connect(spider.stamp, signals.request_reached_downloader)
        return spider

    def stamp(self, request):
        request.headers["X-Worker"] = self.settings["WORKER"]
        request.headers["X-Left"] = repr(time.monotonic())

    def outcomes(self):
        errors = [Event("error", 0, failure.request.url) for failure in self.failures]
        return [*(Event("page", 0, url) for url in self.pages), *errors]


@ensureDeferred
async def test_a_fleet_keeps_its_promises_under_faults(
    site, crawl, clock, redis_server, virtual_redis, caplog
):
    """The chaos run's hosts and judges meet the shipped defaults, and each fault in turn."""
    random, client = Random(1), redis_server.client
    records = Records(began=clock.monotonic(), limits=draw_limits(random, KINDS_OF_HOST))
    hosts = {name: Host(limits, random, 70) for name, limits in records.limits.items()}
    site.behave = lambda hit: hosts[hit.host].answer(hit)
    records.start_urls = [site.url(name, "/page/0") for name in hosts]
    settings = {**FLEET, "ROBOTSTXT_OBEY": True, "POLITE_KEYS": known_rules(records.limits)}
    settings["POLITE_OVERLOAD_PAUSE"] = OVERLOAD_PAUSE  # the judges hold each 429 to it
    cables, crawlers, runs = {}, {}, {}
    for name in ("victim", "near", "far"):
        cables[name] = cable = virtual_redis.cable(redis_server.url)
        crawlers[name], runs[name] = crawl.start(
            records.start_urls, Stamped, **settings, REDIS_URL=cable.url, WORKER=name
        )
    cables["far"].round_trip = 0.02

    await crawl.sleep(5)
    for cable in cables.values():
        cable.is_cut = True
    records.freezes.append((clock.monotonic(), clock.monotonic() + 10))
    await crawl.sleep(10)
    for cable in cables.values():
        cable.is_cut = False
    await crawl.sleep(3)
    await crawl.until(
        lambda: any(h.headers["x-worker"] == "victim" for h in site.hits if not h.end)
    )
    records.kills["victim"] = clock.monotonic()
    records.outcomes["victim"] = crawlers["victim"].spider.outcomes()
    die(crawlers.pop("victim"), cables["victim"])
    client.config_set("maxmemory", 1)
    await crawl.sleep(5)
    client.config_set("maxmemory", 0)
    assert client.unlink(*client.keys(f"{PREFIX}queue:*"))
    await crawl.sleep(35)  # the victim's leases end meanwhile

    records.ended = clock.monotonic()
    for crawler in crawlers.values():
        crawl.close(crawler, "shutdown")
    for name, done in runs.items():
        records.outcomes.setdefault(name, (await done).outcomes())
    records.saved = saved_urls(client)
    records.visits = {name: host.visits() for name, host in hosts.items()}
    assert [fault for judge in judges.JUDGES.values() for fault in judge(records)] == []
    for trouble in ("is unreachable", "its maxmemory", "lost track of", "fell silent"):
        assert trouble in caplog.text


@pytest.mark.wall_clock
def test_real_workers_lose_nothing_under_faults(tmp_path):
    """The other judges go by times, which a machine that stalls would spoil."""
    require("redis-server", "redis-server")
    records = run(tmp_path, seconds=8, seed=3, host_count=KINDS_OF_HOST)
    assert [*judges.lost(records), *judges.crashed(records)] == []
    assert records.kills
    assert records.freezes
    assert records.failovers
    assert records.full_spells
    assert any(records.outcomes.values())


def visit(start, took=0.1, *, page=0, worker="w0", transit=0.0, **rest):
    path = "robots.txt" if page is None else f"page/{page}"
    return Visit(f"http://a.test/{path}", worker, start - transit, start, start + took, **rest)


def faults(judge, limits, *visits, **rest):
    return list(judge(Records(limits={"a": limits}, visits={"a": list(visits)}, **rest)))


@pytest.mark.parametrize(
    ("max_load", "next_at", "circumstances", "is_early"),
    [
        pytest.param(50, 8.2, {}, False, id="after the wait"),
        pytest.param(50, 8.0, {}, True, id="just within it"),
        pytest.param(50, 0.2, {}, True, id="one lane has no news in transit"),
        pytest.param(50, 4.5, {"freezes": [(0, 4)]}, True, id="nor in a freeze"),
        pytest.param(300, 0.2, {}, False, id="news in transit"),
        pytest.param(300, 2.0, {}, True, id="news that has arrived"),
        pytest.param(300, 4.5, {"freezes": [(0, 4)]}, False, id="news held up by a freeze"),
        pytest.param(300, 6.0, {"freezes": [(0, 4)]}, True, id="well after the thaw"),
        pytest.param(300, 4.5, {"freezes": [(2, 4)]}, True, id="a later freeze"),
        pytest.param(300, 4.5, {"failovers": [(0, 4)]}, False, id="news held up by a failover"),
        pytest.param(300, 6.0, {"failovers": [(0, 4)]}, True, id="well after the failover"),
        pytest.param(50, 4.5, {"failovers": [(0, 4)]}, True, id="one lane in a failover"),
        pytest.param(300, 4.5, {"full_spells": [(0, 4)]}, True, id="a full Redis takes news"),
        pytest.param(50, 6.0, {"kills": {"w0": 0.2}}, False, id="killed before it could tell"),
        pytest.param(50, 6.0, {"kills": {"w0": 3.0}}, True, id="killed after it had told"),
        pytest.param(50, 6.0, {"kills": {"w2": 0.2}}, True, id="another was killed"),
    ],
)
def test_only_physics_excuses_a_request_in_a_stated_wait(
    max_load, next_at, circumstances, is_early
):
    visits = visit(0, status=429, wait=8), visit(next_at, worker="w1")
    found = faults(judges.early_after_a_refusal, Limits(max_load), *visits, **circumstances)
    assert len(found) == is_early


@pytest.mark.parametrize("limits", [Limits(interval=1), Limits(crawl_delay=1)])
def test_a_short_gap_is_early_unless_transit_explains_it(limits):
    judge = judges.early_for_an_interval
    robots = visit(-5, page=None)
    assert not faults(judge, limits, robots, visit(0), visit(1))
    assert faults(judge, limits, robots, visit(0), visit(0.95))
    assert not faults(judge, limits, robots, visit(0, transit=0.3), visit(0.7))
    assert faults(judge, limits, robots, visit(0), visit(0.7, transit=0.3))


def test_a_crawl_delay_counts_from_robots_txt():
    judge, limits = judges.early_for_an_interval, Limits(crawl_delay=1)
    assert faults(judge, limits, visit(0, page=None), visit(0.5))
    assert not faults(judge, limits, visit(0, page=None, status=503), visit(0.5))
    assert not faults(judge, limits, visit(0, page=None), visit(0.5, page=None))


def test_a_short_rest_or_a_lane_too_many_exceeds_the_load():
    judge = judges.over_a_load
    assert not faults(judge, Limits(25), visit(0, 1), visit(4))
    assert faults(judge, Limits(25), visit(0, 1), visit(3.9))
    assert not faults(judge, Limits(200), visit(0, 1), visit(0.1, 1), visit(1))
    assert faults(judge, Limits(200), visit(0, 1), visit(0.1, 1), visit(0.9))


def test_a_quota_is_exceeded_unless_a_killed_worker_spent_it_unseen():
    judge, limits = judges.over_a_quota, Limits(quota=(2, 10))
    spent = visit(0, window=1), visit(3, window=1, worker="w1")
    assert not faults(judge, limits, *spent, visit(10, window=2))
    assert faults(judge, limits, *spent, visit(9, window=1))
    assert not faults(judge, limits, *spent, visit(9, window=1), kills={"w1": 3.05})
    assert faults(judge, limits, *spent, visit(9, window=1), kills={"w1": 6})


def test_a_hidden_limit_may_be_met_but_not_leaned_on():
    judge, limits = judges.over_a_hidden_limit, Limits(hidden_rate=1)
    served = [visit(n) for n in range(100)]
    assert not faults(judge, limits, *served, *[visit(0, status=429)] * 10)
    assert faults(judge, limits, *served, *[visit(0, status=429)] * 30)


@pytest.mark.parametrize(
    ("more_outcomes", "circumstances", "is_lost"),
    [
        pytest.param([], {}, True, id="nowhere"),
        pytest.param([Event("page", 1, NOT_FETCHED)], {}, False, id="callback"),
        pytest.param([Event("error", 1, NOT_FETCHED)], {}, False, id="errback"),
        pytest.param([], {"saved": {NOT_FETCHED}}, False, id="saved"),
        pytest.param([], {"kills": {"w0": 1}}, True, id="died with its worker"),
        pytest.param([], {"kills": {"w0": 1}, "saved": {visit(0).url}}, False, id="comes again"),
        pytest.param([], {"saved": {visit(0).url}}, True, id="both done and saved"),
        pytest.param(
            [],
            {"logs": {"w0": "1 requests did not reach it"}, "saved": {visit(0).url}},
            False,
            id="closed before Redis heard",
        ),
    ],
)
def test_a_link_must_end_somewhere(more_outcomes, circumstances, is_lost):
    parent = visit(0, links=(NOT_FETCHED,))
    outcomes = {"w0": [Event("page", 0, parent.url)], "w1": more_outcomes}
    found = faults(judges.lost, Limits(), parent, outcomes=outcomes, **circumstances)
    assert len(found) == is_lost


def test_a_start_url_or_a_fetched_page_with_no_outcome_is_lost():
    assert faults(judges.lost, Limits(), start_urls=[NOT_FETCHED])
    assert faults(judges.lost, Limits(), visit(0))


def test_a_request_that_no_queue_leads_to_is_not_saved(redis_server):
    client, prefix = redis_server.client, "polite:frontier:job:requests:"
    client.hset(f"{prefix}meta", "format", 1)
    client.hset(f"{prefix}requests", "1", pickle.dumps({"url": NOT_FETCHED}))
    client.zadd(f"{prefix}queue:a.test", {"1": 0})
    assert saved_urls(client) == set()
    client.zadd(f"{prefix}waiting", {"a.test": 0})
    assert saved_urls(client) == {NOT_FETCHED}


def test_a_silent_fleet_does_not_pass():
    assert not faults(judges.stalled, Limits(), visit(30), ended=60, saved={NOT_FETCHED})
    assert faults(judges.stalled, Limits(), visit(1), ended=60, saved={NOT_FETCHED})
    assert not faults(judges.stalled, Limits(), visit(1), ended=60)
    assert faults(judges.stalled, Limits(), ended=10)


def test_a_worker_may_end_only_by_our_hand_and_without_a_traceback():
    traceback = "[scrapy.core.engine] ERROR: Oops\nTraceback (most recent call last):\n"
    closed = {"w0": "shutdown"}
    assert not faults(judges.crashed, Limits(), logs={"w0": ""}, close_reasons=closed)
    assert not faults(judges.crashed, Limits(), logs={"w0": ""}, kills={"w0": 1})
    assert faults(judges.crashed, Limits(), logs={"w0": ""})
    assert faults(judges.crashed, Limits(), logs={"w0": ""}, close_reasons={"w0": "finished"})
    assert faults(judges.crashed, Limits(), logs={"w0": traceback}, close_reasons=closed)


def test_a_tool_must_fetch_its_own_page_and_none_of_the_fleets():
    assert not faults(judges.meddled, Limits(), visit(0), tools={"check0": True})
    assert faults(judges.meddled, Limits(), visit(0), tools={"check0": False})
    assert faults(judges.meddled, Limits(), visit(0, worker="check0"), tools={"check0": True})


@pytest.mark.parametrize(
    ("ending", "objector"),
    [
        (Ending("finished", 0), None),
        (Ending("polite_queue_lost", 9, ("polite_queue_lost",)), None),
        (Ending("finished", 1), judges.finished_with_pages_missing),
        (Ending(None, 0, has_hung=True), judges.hung),
        (Ending("finished", 0, has_hung=True), judges.hung),
        (Ending(None, 9), judges.closed_for_another_reason),
        (Ending("shutdown", 9, ("polite_queue_lost",)), judges.closed_for_another_reason),
        (Ending("polite_queue_lost", 0), judges.closed_for_another_reason),
    ],
)
def test_a_finite_crawl_must_fetch_every_page_or_say_why_not(ending, objector):
    objectors = [judge for judge in judges.ENDING_JUDGES.values() if list(judge({"a": [ending]}))]
    assert objectors == ([objector] if objector else [])


@pytest.mark.wall_clock
def test_a_finite_crawl_counts_the_pages_that_it_missed(tmp_path):
    """At a depth of one, it fetches each host's first page and the two that it links to."""

    def shallow(crawl):
        crawl.end(crawl.start({"DEPTH_LIMIT": 1}), "finished")

    assert run_finite_crawl(tmp_path, shallow, seed=1) == [Ending("finished", 400 - 4 * 3)]


def test_memory_may_grow_only_while_it_warms_up():
    assert not faults(judges.leaked, Limits(), memory=[min(80 + n, 100) for n in range(100)])
    assert faults(judges.leaked, Limits(), memory=[80 + n / 5 for n in range(100)])


def test_a_seed_fixes_the_hosts():
    assert draw_limits(Random(1)) == draw_limits(Random(1)) != draw_limits(Random(2))
