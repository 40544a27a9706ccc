"""With no POLITE_STORE, a process has one budget for a site, and a project remembers it."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.stores import sqlite
from tests.support.site import Reply, about, come_back_in, rests, script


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
    spider = await crawl.run(site.pages("a", 1))
    assert [error.reason for error in spider.errors] == ["max_hold"]
    assert spider.stats["finish_reason"] == "polite_gave_up"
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


@ensureDeferred
async def test_an_unfit_folder_costs_one_line(site, crawl, project, caplog):
    """The crawl goes on under its rule, and what it found there is left as it was."""
    project.parent.write_text("not a folder")
    spider = await crawl.run(site.pages("a", 3), POLITE_KEYS={"a.test": {"rate": "1/5s"}})
    assert (len(spider.pages), site.gaps()) == (3, about([5, 5]))
    assert caplog.text.count("does not count other processes' requests") == 1
    assert project.parent.read_text() == "not a folder"


@pytest.mark.parametrize("part", ["file", "state"])
@ensureDeferred
async def test_damage_is_set_aside(site, crawl, project, caplog, part):
    """The run that meets the damage saves its hold all the same, and the next has no warning."""
    await crawl.run()
    if part == "file":
        project.write_text("not a database, " * 20)
    else:
        with closing(sqlite3.connect(project)) as db, db:
            db.execute("INSERT INTO polite_keys VALUES ('polite:key:a.test', '{\"for', 1e12)")
    site.behave = script(come_back_in(9999))
    await crawl.run(site.pages("a", 1))
    assert project.with_suffix(".sqlite.damaged").exists() == (part == "file")
    caplog.clear()
    await crawl.run(site.pages("a", 1))
    assert (len(site.hits), "project's file" in caplog.text) == (1, False)


@ensureDeferred
async def test_a_newer_file_is_left_alone(site, crawl, project, caplog):
    await crawl.run()
    with closing(sqlite3.connect(project)) as db, db:
        db.execute("INSERT INTO polite_format VALUES (99)")
    site.behave = script(come_back_in(10))
    assert len((await crawl.run(site.pages("a", 2))).pages) == 2
    # One warning is of the keys' states, and one of the run's record.
    assert (remembered_keys(project), caplog.text.count("Upgrade scrapy-polite")) == ([], 2)


@pytest.mark.parametrize("rules", [{}, {"a.test": {"rate": "1/s"}}], ids=["remembered", "live"])
@pytest.mark.parametrize("locked_for", [4, 100])
@ensureDeferred
async def test_a_lock_does_not_end_the_saving(site, crawl, project, monkeypatch, rules, locked_for):
    """A long one is not waited for, and what was learned meanwhile is saved once it ends."""
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT", 0)
    await crawl.run()
    site.behave = script(come_back_in(2), Reply(latency=locked_for), come_back_in(9999))
    with closing(sqlite3.connect(project, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        done = crawl.run(site.pages("a", 2), POLITE_KEYS=rules, CONCURRENT_REQUESTS=1)
        await crawl.sleep(locked_for)
        assert site.hits or locked_for == 4
    await done
    await crawl.run(site.pages("a", 1), POLITE_KEYS=rules)
    assert len(site.hits) == 3


@pytest.mark.parametrize("is_in_project", [True, False])
@ensureDeferred
async def test_no_key_is_saved_outside_a_project_or_with_memory(
    site, crawl, project, is_in_project
):
    """Not even a hold is."""
    if not is_in_project:
        (project.parents[1] / "scrapy.cfg").unlink()
    site.behave = script(come_back_in(9999))
    await crawl.run(site.pages("a", 1), POLITE_STORE="memory" if is_in_project else None)
    assert not (remembered_keys(project) if is_in_project else project.parent.exists())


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


@ensureDeferred
async def test_a_data_folder_that_another_process_has_just_made(site, crawl, project, monkeypatch):
    """On a project's first night, all of its jobs make that folder at once."""
    make = Path.mkdir

    def make_too_late(path, *args, **options):
        if path == project.parent and not path.exists():
            make(path)
        make(path, *args, **options)

    monkeypatch.setattr(Path, "mkdir", make_too_late)
    site.behave = script(come_back_in(9999))
    await crawl.run(site.pages("a", 1))
    assert len(remembered_keys(project)) == 1
