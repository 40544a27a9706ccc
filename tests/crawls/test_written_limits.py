"""A limit that the user has written binds all of a project's processes together.

Each crawl here has budgets of its own, as a process has, so only the project's file joins them.
"""

import json

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.stores.sqlite import SqliteBackend
from tests.support.crawls import ADDON
from tests.support.site import Reply, about, come_back_in, keeps_interval, most_at_once, script
from tests.support.workers import wait_until

either = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])


async def together(crawl, urls, count=4, **settings):
    runs = [crawl.run(urls[n::count], **settings) for n in range(count)]
    return [page for done in runs for page in (await done).pages]


@either
@pytest.mark.parametrize("name", ["a.test", "a.test/page*", "*.test"])
@ensureDeferred
async def test_processes_share_a_rate(site, crawl, project, set_up, name):
    urls = site.pages("a", 24)
    pages = await together(crawl, urls, **set_up, POLITE_KEYS={name: {"rate": "4/s"}})
    assert sorted(pages) == sorted(urls)
    assert keeps_interval(site.hits, 0.25)
    assert site.hits[-1].start - site.hits[0].start < 7.5


@ensureDeferred
async def test_overlapping_runs_share_a_quota(site, crawl, project):
    await together(crawl, site.pages("a", 60), POLITE_KEYS={"a.test": {"quota": "30/day"}})
    assert len(site.hits) == 30


def test_a_killed_runs_requests_still_count(site, worker, tmp_path):
    (tmp_path / "scrapy.cfg").touch()
    rules = {"a.test": {"quota": "12/day", "rate": "10/s"}}
    first = worker(site.pages("a", 30), POLITE_KEYS=rules, POLITE_LEASE=1)
    wait_until(lambda: len(site.hits) >= 5)
    first.kill()
    worker(site.pages("a", 30), POLITE_KEYS=rules).finish()
    # The killed run may have counted requests that it did not live to send.
    assert 5 < len(site.hits) <= 12


@ensureDeferred
async def test_other_keys_stay_in_memory(site, crawl, project, monkeypatch, caplog):
    """So do those that only DOWNLOAD_DELAY paces. The opening line names both places."""
    caplog.set_level("INFO")
    swapped, swap = set(), SqliteBackend.swap
    monkeypatch.setattr(
        SqliteBackend,
        "swap",
        lambda self, swaps, *times: (
            swapped.update(s.key for s in swaps) or swap(self, swaps, *times)
        ),
    )
    urls = [*site.pages("a", 3), *site.pages("b", 6)]
    await crawl.run(urls, POLITE_KEYS={"a.test": {"rate": "1/s"}}, DOWNLOAD_DELAY=0.5)
    assert {key for key in swapped if key.endswith(".test")} == {"a.test"}
    assert keeps_interval([hit for hit in site.hits if hit.host == "b"], 0.5)
    assert f"store sqlite:///{project} for the keys with a limit of yours" in caplog.text


@ensureDeferred
async def test_a_host_that_becomes_live_keeps_its_hold_and_its_concurrency(site, crawl, project):
    """Its first pages are under no limit, and a later one joins it to a key that is."""
    site.behave = script(Reply(latency=5), come_back_in(20), Reply(latency=5))
    search = Request(site.url("a", "/search"), meta={"polite_delay": 2})
    rules = {"a.test/search": {"rate": "1/s"}}
    urls = [*site.pages("a", 3), search]
    spider = await crawl.run(urls, POLITE_KEYS=rules, CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert (len(spider.pages), most_at_once(site.hits)) == (4, 1)
    assert site.hits[-1].start - site.hits[1].end >= 20


@pytest.mark.parametrize("is_ruled_first", [True, False])
@ensureDeferred
async def test_a_hold_reaches_a_crawl_of_the_process_that_lacks_the_rule(
    site, crawl, project, is_ruled_first
):
    site.behave = script(come_back_in(60))
    rules = [{"a.test": {"rate": "9/s"}}, {}][:: 1 if is_ruled_first else -1]
    first = crawl.run(site.pages("a", 1), POLITE_KEYS=rules[0])
    later = [Request(site.url("a", "/later"), meta={"polite_delay": 5})]
    await crawl.run(later, POLITE_KEYS=rules[1], is_same_process=True)
    await first
    assert site.gaps()[0] == pytest.approx(60, abs=1)


@ensureDeferred
async def test_a_jobdir_keeps_a_copy(site, crawl, project):
    """A container may keep its JOBDIR and lose its project's file."""
    settings = {"POLITE_KEYS": {"a.test": {"quota": "3/day"}}, "JOBDIR": "job"}
    await crawl.run(site.pages("a", 2), **settings)
    project.unlink()
    await crawl.run(site.pages("a", 9), **settings)
    assert len(site.hits) == 3


@pytest.mark.parametrize("store", [None, "sqlite:///polite.db"])
@ensureDeferred
async def test_set_works_before_the_first_run(site, crawl, project, polite, store):
    """It binds all processes, as a rule does."""
    polite("set", "a.test", "rate=1/2s", *[f"-sPOLITE_STORE={store}"] * bool(store))
    await together(crawl, site.pages("a", 8), POLITE_STORE=store)
    assert (len(site.hits), keeps_interval(site.hits, 2)) == (8, True)


@ensureDeferred
async def test_commands_reach_a_running_crawls_live_key(site, crawl, project, polite):
    done = crawl.run(site.pages("a", 3), POLITE_KEYS={"a.test": {"rate": "1/10s"}})
    await crawl.sleep(5)
    assert json.loads(polite("status", "--json"))["keys"][0]["queue"] == 2
    polite("hold", "a.test", "55")
    await done
    assert site.gaps() == about([60, 10])


@pytest.mark.parametrize("rules", [{}, {"a.test": {"rate": "1/s"}}], ids=["none", "rate"])
@ensureDeferred
async def test_with_no_project_folder_the_log_says_so(crawl, caplog, rules):
    """That is how Scrapyd runs a spider."""
    caplog.set_level("INFO")
    await crawl.run(POLITE_KEYS=rules)
    assert "store memory, with no project's file" in caplog.text
    assert ("To count them, set POLITE_STORE" in caplog.text) == bool(rules)
