"""How max_load "auto" finds a load, and what a user sees of it."""

import html
import json

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.policy.state import KeyState
from scrapy_polite.reporting.tally import describe_load
from tests.support.commands import in_this_process
from tests.support.site import Reply, about, most_at_once
from tests.support.world import Outcome, World

OK = Outcome(took=0.1)


def found(world):
    return world.state_of("a").capacity


@ensureDeferred
async def test_the_load_that_was_found_is_shown(site, crawl, caplog, tmp_path):
    """The log, the report and `status` all give it, with what stops it from rising."""
    caplog.set_level("INFO")
    site.behave = lambda _: Reply(latency=0.03)
    store, report = f"sqlite:///{tmp_path}/store.db", tmp_path / "report.html"
    settings = {"POLITE_STORE": store, "POLITE_REPORT_FILE": report, "LOGSTATS_INTERVAL": 0.2}
    await crawl.run(site.pages("a", 60), CONCURRENT_REQUESTS_PER_DOMAIN=2, **settings)
    words = "2 in flight (the most that the project's settings allow)"
    assert words in caplog.messages[-2]  # the closing table
    assert f"has {words}" in caplog.text
    assert words in html.unescape(report.read_text("utf-8"))
    status = in_this_process(tmp_path, "polite", "status", "--json", f"-sPOLITE_STORE={store}")
    (row,) = json.loads(status.stdout)["keys"]
    assert describe_load(row["load"], row["load_limit"] or "") == words


@pytest.mark.parametrize(("load", "at_once"), [("auto", 4), (100, 1)])
@ensureDeferred
async def test_a_slow_body_is_load_only_under_a_number(site, crawl, load, at_once):
    """Under "auto" it counts against the concurrency alone."""
    site.behave = lambda _: Reply(body_takes=0.8)
    await crawl.run(site.pages("a", 6), POLITE_MAX_LOAD=load, CONCURRENT_REQUESTS_PER_DOMAIN=4)
    assert most_at_once(site.hits) == at_once


def test_a_suspended_process_earns_no_rest(clock):
    """At this ceiling, two seconds of the site's own time would earn a rest of over a minute."""
    gentle = {"AUTOTHROTTLE_ENABLED": True, "AUTOTHROTTLE_TARGET_CONCURRENCY": 0.02}
    world = World([Outcome(), Outcome(took=0.5), Outcome()], **gentle)
    world.send(0).send(1, at=10).at(10.01, clock.sleep, 2).send(2, at=11)
    assert 12 < world.run().starts[2] < 30


def test_lucky_answers_and_heavier_pages_do_not_pin_it():
    """Neither a remembered minimum nor an old average is what a spell is compared with."""

    def behave(flight):
        return Outcome(took=0.001 if flight.page == 30 else 0.1 if flight.page < 150 else 0.5)

    world = World(behave).send_many(900).run()
    assert (found(world).load, found(world).limit) == (800, "concurrency")


def test_it_starts_with_one_then_two_and_then_the_concurrency():
    """The rule's ceiling is reached in the third round."""
    world = World([OK], POLITE_KEYS={"a": {"concurrency": 6}}).send_many(300).run()
    assert world.starts[:10] == about([0, 0.1, 0.1, *[0.2] * 6, 0.3])
    assert most_at_once(world.flights) == 6


def test_it_falls_within_a_few_rounds_on_a_small_site():
    """The site has one worker, so each request waits for all that are before it."""

    def behave(flight):
        free_at = max([flight.start, *(each.end for each in world.flights[:-1])])
        return Outcome(took=free_at + 0.1 - flight.start)

    world = World(behave)
    assert most_at_once(world.send_many(100).run().flights[30:]) <= 2


def test_it_does_not_rise_while_another_limit_binds():
    """The interval leaves nothing to measure, and is never broken."""
    world = World([OK], DOWNLOAD_DELAY=0.19).send_many(300).run()
    assert found(world).load <= 200
    assert world.starts[-1] >= 299 * 0.19


def test_a_hold_changes_nothing_that_it_has_found():
    """After an outage of a minute, the key is back at its load within a second."""
    world = World(lambda flight: Outcome(502, 0.1) if 5 <= flight.start < 65 else OK)
    back = [each for each in world.send_many(500).run().flights if each.start > 65]
    assert most_at_once([each for each in back if each.start < back[0].start + 1]) == 8
    assert found(world).load == 800


def test_a_load_that_is_remembered_is_soon_tested_upward():
    """The site was slow in a crowd, and an hour later it no longer is."""

    def behave(flight):
        crowd = sum(each.end > flight.start for each in world.flights[:-1])
        return Outcome(took=0.1 * (1 + crowd * (flight.start < 3600)))

    world = World(behave)
    world.send_many(100).send_many(300, at=3600).run()
    assert most_at_once(world.flights[50:100]) <= 2 < most_at_once(world.flights[100:])


def test_a_key_that_is_asked_one_page_at_a_time_gets_no_record():
    """A broad crawl has many such keys, which all share one empty value."""
    assert found(World([OK]).send_many(2).send(2, at=1).run()) is KeyState().capacity


def test_our_own_busy_loop_does_not_lower_it(clock):
    """The answers seem six times as slow, but only because they wait for our process."""
    world = World([Outcome(took=0.05)])
    for stall in range(200):
        world.at(0.12 + stall * 0.3, clock.sleep, 0.29)
    assert found(world.send_many(400).run()).load == 800


def test_one_hiccup_of_the_site_does_not_lower_it():
    """It delays all of the first crowded round."""
    world = World(lambda flight: Outcome(took=1 if 3 <= flight.page < 11 else 0.1))
    assert found(world.send_many(100).run()).load == 800
