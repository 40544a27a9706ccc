"""A run takes over the facts that earlier runs have left, and nothing else."""

import json
import sqlite3
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.stores.sqlite import SqliteBackend
from tests.support.crawls import ADDON
from tests.support.site import Reply, Site, about, come_back_in, script

pytestmark = pytest.mark.usefixtures("project")
either = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
every_place = pytest.mark.parametrize(
    "place",
    [
        {},
        {"is_same_process": True},
        {"JOBDIR": "job", "POLITE_STORE": "memory", **ADDON},
        {"POLITE_STORE": "sqlite:///polite.db"},
    ],
    ids=["project", "process", "jobdir", "sqlite"],
)


def fresh(site, count=1):
    """Requests that no saved dupefilter has seen."""
    return [Request(url, dont_filter=True) for url in site.pages("a", count)]


@either
@pytest.mark.parametrize("wait", [600, 86400])
@pytest.mark.parametrize(
    "place",
    [{}, {"is_same_process": True}, {"POLITE_KEYS": {"a.test": {"rate": "100/s"}}}],
    ids=["remembered", "process", "live"],
)
@ensureDeferred
async def test_what_one_port_said_binds_only_that_port(
    site, crawl, clock, polite, set_up, place, wait
):
    """It still binds that port after the other has been crawled, and `status` still shows it."""
    site.behave = script(come_back_in(wait, 503))
    await crawl.run(fresh(site), **set_up, **place, RETRY_TIMES=0)
    with Site() as other:
        assert len((await crawl.run(fresh(other, 5), **set_up, **place)).pages) == 5
    assert clock.now < 10
    assert json.loads(polite("status", "--json"))["keys"][0]["hold"]["status"] == 503
    await crawl.run(fresh(site), **set_up, **place)
    assert site.gaps() == about([600] if wait == 600 else [])


@ensureDeferred
async def test_an_operators_hold_binds_every_port(site, crawl, polite):
    site.behave = script(come_back_in(10))
    await crawl.run(fresh(site), RETRY_TIMES=0)
    polite("hold", "a.test", "1h")
    with Site() as other:
        await crawl.run(fresh(other))
    assert other.hits[0].start - site.hits[0].start == pytest.approx(3600, abs=2)


@ensureDeferred
async def test_another_prefix_has_budgets_of_its_own(site, crawl):
    site.behave = script(come_back_in(86400))
    await crawl.run(fresh(site))
    spider = await crawl.run(fresh(site), POLITE_STORE_PREFIX="other:", is_same_process=True)
    assert len(spider.pages) == 1


@every_place
@pytest.mark.parametrize(
    "deleted",
    [
        {"POLITE_KEYS": {"a.test": {"quota": "1/day"}}},
        {"POLITE_KEYS": {"a.test": {"quota": "1/h"}}},
        {"POLITE_KEYS": {"a.test": {"rate": "1/h"}}},
        {"DOWNLOAD_DELAY": 3000},
        {"POLITE_EXTRA_REST": 3000},
        {"ROBOTSTXT_OBEY": True},
        {"ROBOTSTXT_OBEY": True, "POLITE_MAX_HOLD": 60},
    ],
    ids=str,
)
@ensureDeferred
async def test_a_setting_that_is_deleted_binds_no_more(site, crawl, clock, place, deleted):
    site.behave = lambda _: Reply(body="User-agent: *\nCrawl-delay: 3000")
    await crawl.run(fresh(site, 2), **place, **deleted, CLOSESPIDER_TIMEOUT=5)
    assert len(site.hits) == 1
    spider = await crawl.run(fresh(site, 3), **place)
    assert (spider.stats["finish_reason"], spider.failures) == ("finished", [])
    assert clock.now < 10


@ensureDeferred
async def test_a_deleted_pause_lasts_no_longer_than_our_own_holds(site, crawl):
    site.behave = script(503)
    await crawl.run(fresh(site), POLITE_OVERLOAD_PAUSE=3000, RETRY_TIMES=0)
    await crawl.run(fresh(site))
    assert site.gaps() == [pytest.approx(120, abs=2)]


@every_place
@ensureDeferred
async def test_a_quota_that_is_raised_allows_only_the_difference(site, crawl, place):
    for limit in (2, 2, 5):
        rules = {"a.test": {"quota": f"{limit}/day"}}
        spider = await crawl.run(fresh(site, 6), **place, POLITE_KEYS=rules)
        assert (len(site.hits), spider.stats["finish_reason"]) == (limit, "polite_gave_up")


@every_place
@ensureDeferred
async def test_a_clock_that_was_fast_lengthens_no_wait_and_loses_no_hold(site, crawl, clock, place):
    site.behave = script(come_back_in(2), come_back_in(600))
    for clock.clock_error in (5 * 3600, 0, 0):
        await crawl.run(fresh(site), **place, RETRY_TIMES=0)
    first, second = site.gaps()
    assert (2 <= first < 5, 600 <= second < 603) == (True, True)


@ensureDeferred
async def test_a_day_passes_between_runs_after_the_clock_was_a_year_fast(site, crawl, clock):
    """The file does not keep the wrong time for good."""
    rules = {"a.test": {"quota": "1/day"}}
    for clock.clock_error, pause in ((365 * 86400, 0), (0, 0), (0, 25 * 3600)):
        clock.sleep(pause)
        await crawl.run(fresh(site), POLITE_KEYS=rules)
    assert site.gaps() == [pytest.approx(25 * 3600, abs=5)]


@ensureDeferred
async def test_a_released_projects_memory_opens_with_its_holds(site, crawl, project, clock):
    """It names no port, so its hold binds all. A key named with a secret keeps its hold too."""
    hold = {"until": clock.time() + 86400, "cause": "retry-after", "status": 429, "stated": 86400}
    state = json.dumps({"format": 3, "born": clock.time(), "hold": hold})
    SqliteBackend(project, "").close()
    with closing(sqlite3.connect(project)) as db, db:
        for key in ("a.test", "api_key=abcdefgh"):
            db.execute("INSERT INTO polite_keys VALUES (?, ?, 1e12)", (f"polite:key:{key}", state))
    named = Request(site.url("b", "/"), meta={"polite_key": "api_key=abcdefgh"})
    spider = await crawl.run([*fresh(site), named])
    assert ([error.reason for error in spider.errors], site.hits) == (["max_hold"] * 2, [])


@ensureDeferred
async def test_a_ports_quota_comes_back_with_that_port(site, crawl):
    site.behave = script(Reply(headers={"RateLimit": '"day";r=1;t=1000'}))
    await crawl.run(fresh(site))
    with Site() as other:
        await crawl.run(fresh(other, 3))
    await crawl.run(fresh(site, 2))
    assert site.gaps() == pytest.approx([0, 1000], abs=3)


@ensureDeferred
async def test_overlapping_runs_on_two_ports_keep_both_holds(site, crawl):
    with Site(script(come_back_in(1000))) as other:
        site.behave = script(come_back_in(900))
        for done in [crawl.run(fresh(each), RETRY_TIMES=0) for each in (site, other)]:
            await done
    await crawl.run(fresh(site))
    assert site.gaps() == about([900])
