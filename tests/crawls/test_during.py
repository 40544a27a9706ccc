"""A rule's `during` binds a running crawl on the minute. Time begins on a Tuesday, at 00:00."""

import json
import logging
import re

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite import Throttle
from tests.support.crawls import ADDON
from tests.support.site import Reply, most_at_once
from tests.support.world import UNREACHABLE, Outcome, World

either = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
OK = [Outcome(took=0.1)]


def rules(entries, name="a", **fields):
    return {"POLITE_KEYS": {name: {"during": entries, **fields}}}


def between(starts, first, last):
    return [start for start in starts if first <= start < last]


def resumes_at(starts, moment):
    return 0 <= min(start for start in starts if start >= moment - 0.01) - moment < 0.2


@either
@pytest.mark.parametrize("name", ["a", "a/*"])
def test_a_slower_rate_binds_in_its_hours_only(set_up, name):
    settings = rules({"00:01-00:03 UTC": {"rate": "1/50s"}}, name, rate="1/s")
    starts = World(OK, **set_up, **settings).send_many(100).run().starts
    assert len(between(starts, 0, 58.5)) == 59
    assert between(starts, 59, 179) == pytest.approx([108, 158], abs=0.2)
    assert resumes_at(starts, 180)
    assert starts[-1] == pytest.approx(218, abs=0.3)


@either
def test_a_hold_ignores_max_hold_and_stops_no_other_host(set_up, caplog):
    """It is logged at both ends, and the closing table gives its share of the run."""
    caplog.set_level(logging.INFO)
    settings = rules({"Mon 23:00-03:00 UTC": "hold"}, max_hold=60) | {"LOGSTATS_INTERVAL": 3600}
    world = World(OK, **set_up, **settings).send_many(5).send_many(5, "b", at=100).run()
    assert min(world.starts_of("a")) == pytest.approx(3 * 3600, abs=0.01)
    assert max(world.starts_of("b")) < 101
    assert (len(world.endings), world.refusals, world.stats["finish_reason"]) == (
        10,
        [],
        "finished",
    )
    assert re.search(r"a is held for another 2 h 59 min, until \S+ \(during\)", caplog.text)
    assert re.search(r"Waiting: 5 .* is held for 2 h more.*\(during\).* 2 h\n", caplog.text)
    assert re.search(r"\na .* 2 h 59 min +100% ", caplog.text)


@either
def test_a_hold_that_begins_stops_a_running_crawl(set_up):
    settings = rules({"00:01-00:02 UTC": "hold"})
    starts = World([Outcome(took=1)], **set_up, **settings).send_many(600).run().starts
    assert between(starts, 57, 59)
    assert not between(starts, 59, 120)
    assert resumes_at(starts, 120)


@either
def test_a_quota_of_some_hours_ends_with_them(set_up):
    settings = rules({"00:00-05:00 UTC": {"quota": "3/day"}}) | {"LOGSTATS_INTERVAL": 0}
    world = World(OK, **set_up, **settings).send_many(6).run()
    assert len(between(world.starts, 0, 5 * 3600 - 1)) == 3
    assert resumes_at(world.starts, 5 * 3600)
    assert (len(world.flights), world.refusals) == (6, [])


@pytest.mark.parametrize("fields", [{"concurrency": 1}, {"max_load": 100}], ids=str)
def test_a_lower_load_leaves_no_mark(fields):
    settings = rules({"00:01-00:05 UTC": fields})
    flights = World([Outcome(took=1)], **settings).send_many(1000).run().flights
    assert most_at_once([each for each in flights if 60 <= each.start < 299]) == 1
    assert len([each for each in flights if 300 <= each.start < 330]) > 0.7 * 8 * 30


@either
def test_closing_does_not_wait_for_the_hours(set_up):
    world = World(OK, **set_up, **rules({"00:00-05:00 UTC": "hold"}))
    world.send_many(3).send(9, is_direct=True).at(5, world.close).run()
    assert (world.flights, world.now < 7) == ([], True)


def test_a_fleet_keeps_the_hours_by_the_stores_clock(start_fleet, clock):
    entries = {"00:01-00:02 UTC": {"rate": "1/10s"}, "00:02-00:03 UTC": "hold"}
    fleet = start_fleet(3, skews=(0, 900, -900), **rules(entries, "a.test", rate="1/s"))
    late = clock.now
    fleet.send_each(30)
    fleet.run(215)
    starts = [start + late for start in fleet.starts]
    assert len(between(starts, 0, 59)) > 55
    assert len(between(starts, 60, 119)) in (5, 6)
    assert not between(starts, 119.1, 179.99)
    assert resumes_at(starts, 180)
    assert len(starts) == 90


@ensureDeferred
async def test_a_redis_queue_waits_for_the_hours(site, crawl, redis_server, clock):
    fleet = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    settings = rules({"00:00-00:02 UTC": "hold"}, "a.test")
    crawler, done = crawl.start(site.pages("a", 5), **fleet, **settings)
    await crawl.sleep(119)
    assert (site.hits, crawl.parked(crawler) <= 1) == ([], True)
    assert len((await done).pages) == 5
    assert clock.now < 130


@ensureDeferred
async def test_processes_share_the_hours_and_a_deleted_rule_binds_no_more(site, crawl, project):
    settings = rules({"00:00-06:00 UTC": {"rate": "1/min"}}, "a.test")
    runs = [crawl.run(site.pages("a", 4)[n::2], **settings) for n in range(2)]
    for done in runs:
        await done
    assert min(site.gaps()) > 59.9
    await crawl.run(site.pages("a", 2))
    assert site.hits[-1].start - site.hits[3].start < 5


@ensureDeferred
async def test_explain_status_and_the_handle_show_the_hours(site, crawl, project, polite):
    entries = {"00:00-00:10 UTC": "hold", "Sat-Sun Europe/Berlin": {"rate": "1/2s"}}
    settings = rules(entries, "a.test", bandwidth="2 MB/s")
    option = f"POLITE_KEYS={json.dumps(settings['POLITE_KEYS'])}"
    _, done = crawl.start(site.pages("a", 3), **settings)
    await crawl.sleep(60)
    status, explained = polite("status", "-s", option), polite("explain", "a.test", "-s", option)
    with Throttle.from_settings(settings, "a.test") as throttle:
        free_in, pause = throttle.next_free_in(), throttle.will_pause_till()
    await done
    assert re.search(r"a\.test .* 3  9 min left \(during\)", status)
    assert "In force on a.test: 00:00-00:10 UTC (hold)\n" in status
    assert "a.test during 00:00-00:10 UTC (hold): in force now" in explained
    assert "a.test during Sat-Sun Europe/Berlin (rate=1/2s): not in force now" in explained
    assert re.search(r"bandwidth +2000 kB/s", explained)
    assert (round(free_in), pause % 86400) == (540, 600)


def test_hours_that_would_be_faster_get_a_warning(caplog):
    world = World(OK, **rules({"00:00-06:00 UTC": {"rate": "5/s"}}, rate="1/s")).send_many(2).run()
    assert world.starts[1] >= 1
    assert "00:00-06:00 UTC (rate=5/s) has no effect" in caplog.text


@pytest.mark.parametrize(
    ("lines", "holds"),
    [
        ("Visit-time: 0600-0845", ["08:45-06:00 UTC"]),
        ("visit-time: 22:00 - 04:00 UTC", ["04:00-22:00 UTC"]),
        (
            "Visit-time: 0100-0300\nVisit-time: 0200 0400\nVisit-time: 2000-2400",
            ["04:00-20:00 UTC", "00:00-01:00 UTC"],
        ),
        ("Visit-time: 0000-2400", []),
        ("Visit-time: at night", []),
        ("Disallow: /x\nUser-agent: other\nVisit-time: 0600-0845", []),
    ],
)
@ensureDeferred
async def test_a_visit_time_gets_one_line_with_a_rule_that_works(site, crawl, caplog, lines, holds):
    """It binds nothing by itself, and once the rule is pasted the line is gone."""
    caplog.set_level(logging.INFO)
    site.behave = lambda _: Reply(body=f"User-agent: *\n{lines}")
    await crawl.run(site.pages("a", 3), ROBOTSTXT_OBEY=True)
    assert site.hits[-1].start - site.hits[0].start < 5
    said = re.findall(r"has a Visit-time.*POLITE_KEYS: (.*)", caplog.text)
    expected = {"a.test": {"during": dict.fromkeys(holds, "hold")}}
    assert [*map(json.loads, said)] == [expected] * bool(holds)
    if holds == ["04:00-22:00 UTC"]:
        await crawl.run(site.pages("a", 1), ROBOTSTXT_OBEY=True, POLITE_KEYS=said[0])
        assert caplog.text.count("has a Visit-time") == 1


@pytest.mark.parametrize("status", [UNREACHABLE, 503])
def test_a_hold_does_not_use_up_the_time_that_a_failing_site_gets(status):
    """Maintenance often begins before its hours, and ends after them."""
    settings = rules({"00:01-02:00 UTC": "hold"}, rate="1/s") | {"LOGSTATS_INTERVAL": 0}
    world = World(
        lambda flight: Outcome(status if 50 < flight.start < 7230 else 200, 0.1), **settings
    )
    assert [ending.status for ending in world.send_many(55).run().endings] == [200] * 55


@ensureDeferred
async def test_a_visit_time_keeps_to_its_host_and_keeps_its_rule(site, crawl, caplog):
    caplog.set_level(logging.INFO)
    site.behave = lambda _: Reply(body="User-agent: *\nVisit-time: 0600-0845")
    await crawl.run(
        site.pages("a", 1), ROBOTSTXT_OBEY=True, POLITE_KEYS={"*.test": {"rate": "9/s"}}
    )
    assert 'with the fields of the rule *.test added: {"a.test": {"during"' in caplog.text


@ensureDeferred
async def test_a_redis_queue_forgets_the_hold_of_a_deleted_rule(site, crawl, redis_server, clock):
    fleet = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    fleet["SCHEDULER_PERSIST"] = True
    settings = rules({"00:00-01:00 UTC": "hold"}, "a.test")
    await crawl.run(site.pages("a", 5), **fleet, **settings, CLOSESPIDER_TIMEOUT=10)
    assert site.hits == []
    assert (len((await crawl.run([], **fleet)).pages), clock.now < 30) == (5, True)


def test_the_hours_bind_all_values_of_a_per_together():
    world = World(OK, **rules({"00:00-00:01 UTC": {"rate": "1/10s"}}, per="meta:team", rate="9/s"))
    for team in "xyz":
        world.send_many(3, team=team)
    assert len(between(world.run().starts, 0, 59.9)) == 6
