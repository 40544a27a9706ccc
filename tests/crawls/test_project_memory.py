"""With no POLITE_STORE, a process has one budget for a site, and a project remembers it."""

import json
import sqlite3
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy.cmdline import execute

from scrapy_polite.stores.memory import budgets_of_the_process
from tests.support.site import Reply, about, come_back_in, rests, script


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Makes the working folder a Scrapy project, and gives the path of its memory."""
    (tmp_path / "scrapy.cfg").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRAPY_SETTINGS_MODULE", "")
    return tmp_path / ".scrapy" / "polite.sqlite"


@pytest.fixture
def polite(capsys):
    """Runs the command on the test's clock. As in a new process, it knows only what files say."""

    def run(*arguments):
        budgets_of_the_process.cache_clear()
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            execute(["scrapy", "polite", *arguments])
        printed = capsys.readouterr()
        assert ended.value.code == 0, printed
        return printed.out

    return run


def remembered_keys(path):
    with closing(sqlite3.connect(path)) as db:
        return [key for (key,) in db.execute("SELECT key FROM polite_keys")]


@pytest.mark.parametrize(("store", "hits"), [(None, 1), ("memory", 2)])
@ensureDeferred
async def test_a_wait_asked_of_one_crawler_binds_the_others(site, crawl, store, hits):
    """Only "memory" gives each crawl a budget of its own."""
    site.behave = script(come_back_in(9999))
    await crawl.run(site.pages("a", 1), POLITE_STORE=store)
    await crawl.run(site.pages("a", 1), POLITE_STORE=store, is_same_process=True)
    assert len(site.hits) == hits


@ensureDeferred
async def test_crawlers_of_one_process_take_turns(site, crawl):
    """Together they keep the concurrency, and each is woken by the others' answers."""
    site.behave = lambda _: Reply(latency=0.2)
    urls, one = site.pages("a", 5), {"CONCURRENT_REQUESTS_PER_DOMAIN": 1}
    crawls = [crawl.run(urls, **one, is_same_process=n > 0) for n in range(3)]
    assert [len((await done).pages) for done in crawls] == [5, 5, 5]
    assert rests(site.hits) == about([0] * 14)


@ensureDeferred
async def test_the_next_run_obeys_a_hold_until_it_is_forgotten(
    site, crawl, project, polite, caplog
):
    """The log says how to forget it, and the commands need no flag."""
    caplog.set_level("INFO")
    site.behave = script(come_back_in(9999))
    await crawl.run(site.pages("a", 1))
    assert [error.reason for error in (await crawl.run(site.pages("a", 1))).errors] == ["max_hold"]
    assert "To drop that: scrapy polite forget a.test" in caplog.text
    (row,) = json.loads(polite("status", "--json"))["keys"]
    assert (row["key"], row["hold"]["status"]) == ("a.test", 429)

    polite("forget", "a.test")
    assert len((await crawl.run(site.pages("a", 1))).pages) == 1
    polite("hold", "a.test", "1s")
    assert project.exists()


@ensureDeferred
async def test_the_next_run_starts_at_the_load_that_was_found(site, crawl, project):
    """Only its first request goes alone. A host that was asked once is not worth a row."""
    site.behave = lambda _: Reply(latency=0.15)
    await crawl.run([*site.pages("a", 24), *site.pages("b", 1)])
    assert remembered_keys(project) == ["polite:key:a.test"]
    site.hits.clear()
    await crawl.run(site.pages("a", 4))
    assert [hit.start - site.hits[0].start for hit in site.hits] == about([0, 0.15, 0.15, 0.15])


@ensureDeferred
async def test_crawls_that_close_together_are_all_remembered(site, crawl, project):
    """Each writes through a connection of its own, as processes do."""
    site.behave = lambda _: come_back_in(9999)
    for done in [crawl.run(site.pages(f"h{n}", 1)) for n in range(4)]:
        await done
    assert sorted(remembered_keys(project)) == [f"polite:key:h{n}.test" for n in range(4)]


@pytest.mark.parametrize("trouble", ["damaged", "no folder"])
@ensureDeferred
async def test_an_unfit_folder_costs_one_line(site, crawl, project, caplog, trouble):
    """The crawl goes on, and what it found there is left as it was."""
    in_the_way = project if trouble == "damaged" else project.parent
    in_the_way.parent.mkdir(exist_ok=True)
    in_the_way.write_text("not a database, " * 20)
    site.behave = script(come_back_in(10))
    assert len((await crawl.run(site.pages("a", 3))).pages) == 3
    assert caplog.text.count("goes on without the project's memory") == 1
    assert in_the_way.read_text() == "not a database, " * 20


@pytest.mark.parametrize("is_in_project", [True, False])
@ensureDeferred
async def test_nothing_is_written_outside_a_project_or_with_memory(
    site, crawl, project, is_in_project
):
    """Not even a hold is."""
    if not is_in_project:
        (project.parents[1] / "scrapy.cfg").unlink()
    site.behave = script(come_back_in(9999))
    await crawl.run(site.pages("a", 1), POLITE_STORE="memory" if is_in_project else None)
    assert not project.parent.exists()


@pytest.mark.parametrize("by", ["another run", "an operator"])
@ensureDeferred
async def test_a_jobdir_hides_no_later_hold(site, crawl, project, polite, by):
    """The resumed crawl knows the host, and must still hear what has happened since."""
    await crawl.run(site.pages("a", 1), JOBDIR="job")
    if by == "an operator":
        polite("hold", "a.test", "1h")
    else:
        site.behave = script(come_back_in(3000))
        await crawl.run(site.pages("a", 1), RETRY_TIMES=0)
    impatient = {"POLITE_KEYS": {"a.test": {"max_wait": 10}}}
    spider = await crawl.run([site.url("a", "/new")], JOBDIR="job", **impatient)
    assert [error.reason for error in spider.errors] == ["max_wait"]


@ensureDeferred
async def test_a_hold_that_is_forgotten_in_a_jobdir_stays_forgotten(site, crawl, project, polite):
    """The project's memory has the same hold, from the same run."""
    site.behave = script(come_back_in(3000))
    await crawl.run(site.pages("a", 1), JOBDIR="job", RETRY_TIMES=0)
    polite("forget", "a.test", "-sJOBDIR=job")
    assert len((await crawl.run([site.url("a", "/new")], JOBDIR="job")).pages) == 1
    assert rests(site.hits) == about([0])
