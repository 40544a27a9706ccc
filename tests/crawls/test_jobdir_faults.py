"""A JOBDIR that fails is ridden out or refused by name, and never ends as "finished"."""

import json
import pickle
import resource
import signal
import sqlite3
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from twisted.internet.task import Clock

from scrapy_polite.errors import FormatError
from scrapy_polite.frontier.disk_queues import DiskQueues, read_lengths
from scrapy_polite.frontier.order import FIFO, Order
from scrapy_polite.policy.settling import impose_hold
from scrapy_polite.stores.memory import MemoryStore
from tests.support.crawls import ADDON, AllAtOnce, Recorder
from tests.support.site import Reply
from tests.support.workers import wait_until

QUEUE = "polite-queue.sqlite"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "job"


@pytest.fixture
def job(folder):
    return {**ADDON, "JOBDIR": str(folder), "POLITE_MAX_LOAD": 0}


def limit_files(worker, size):
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("ending", ["room", "Ctrl-C", "kill", "giving up"])
def test_a_full_disk_loses_nothing(site, worker, job, ending):
    """No file can grow while a page's links are queued. Whatever comes next, all are fetched."""
    urls, started = site.pages("a", 100), []

    def behave(hit):
        if len(site.hits) == 1:
            wait_until(lambda: started)
            limit_files(started[0], 40_000)  # the log stays smaller than that
        return Reply(body="\n".join(urls) if hit.path == "/" else "ok")

    site.behave = behave
    options = {"LOG_LEVEL": "WARNING", "POLITE_GIVE_UP_AFTER": 0.5 * (ending == "giving up")}
    started.append(first := worker([site.url("a", "/")], **job, **options))
    wait_until(lambda: "waits for room" in first.log)
    if ending == "room":
        limit_files(first, resource.RLIM_INFINITY)
    elif ending != "giving up":
        first.process.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
    first.finish()
    if ending != "kill":
        reasons = {"room": "finished", "Ctrl-C": "shutdown", "giving up": "polite_queue_full"}
        assert first.summary["reason"] == reasons[ending]
    second = worker(**job).finish()
    assert set(first.pages + second.pages) >= set(urls)
    assert (second.summary["reason"], bool(second.pages)) == ("finished", ending != "room")


async def save_queue(crawl, site, job):
    crawler, done = crawl.start(site.pages("a", 300), **job, DOWNLOAD_DELAY=0.2)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued") == 300)
    crawler.spider.state["page"] = 7
    crawl.close(crawler)
    await done


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("newer", "in format 99"),
        ("in use", "another crawl"),
        ("empty", "is empty.*start over"),
        ("no journal", "-wal file is gone.*start over"),
        ("no database", "damaged.*start over"),
        ("cut short", "damaged.*start over"),
        ("overwritten", "damaged.*start over"),
    ],
)
@ensureDeferred
async def test_a_refused_start_changes_nothing(site, crawl, job, folder, fault, message):
    """The error says why and what to do, and spider.state is still whole."""
    await save_queue(crawl, site, job)
    path, site.hits[:] = folder / QUEUE, []
    data = path.read_bytes()
    half = len(data) // 2
    damaged = {
        "empty": b"",
        "no database": b"x" * 5000,
        "cut short": data[:half],
        "overwritten": data[:half] + b"\xff" * 9000 + data[half + 9000 :],
    }
    path.write_bytes(damaged.get(fault, data))
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        if fault == "newer":
            db.execute("PRAGMA user_version = 99")
            db.close()
        elif fault == "no journal":  # which leaves a file with no tables
            db.executescript("DROP TABLE requests; PRAGMA user_version = 0")
            db.close()
        elif fault == "in use":
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        names = "spider.state", "polite-state.jsonl", "requests.seen"
        before = [(folder / name).read_bytes() for name in names]
        with pytest.raises(FormatError, match=message):
            await crawl.run(site.pages("b", 1), **job)
    assert [(folder / name).read_bytes() for name in names] == before
    assert (pickle.loads(before[0]), site.hits) == ({"page": 7}, [])


@ensureDeferred
async def test_a_start_on_a_full_disk_leaves_no_stub(site, crawl, job, monkeypatch):
    """The next start would take it for a queue that has lost its requests."""
    await crawl.run(site.pages("a", 1), **job)
    with monkeypatch.context() as patch:
        patch.setattr(
            "scrapy_polite.frontier.disk_queues._SCHEMA_1",
            "PRAGMA query_only = 1; CREATE TABLE t (x);",
        )
        with pytest.raises(FormatError, match="cannot be opened"):
            await crawl.run(**job)
    assert len((await crawl.run(site.pages("b", 1), **job)).pages) == 1


def test_a_resume_on_a_full_disk_waits_for_room(site, worker, job, folder):
    """The killed crawl's journal cannot be merged into the queue file, until there is room."""
    urls = site.pages("a", 300)
    site.behave = lambda hit: Reply(body="\n".join(urls) if hit.path == "/" else "ok")
    first = worker([site.url("a", "/")], **job, DOWNLOAD_DELAY=600, LOGSTATS_INTERVAL=0.2)
    wait_until(lambda: "Waiting: 300 requests" in first.log)
    first.kill()
    (folder / "polite-state.jsonl").unlink()
    second = worker(**job, LOG_LEVEL="WARNING")
    limit_files(second, 60_000)  # in good time, since the worker has yet to import Scrapy
    wait_until(lambda: "waits for room" in second.log)
    limit_files(second, resource.RLIM_INFINITY)
    assert set(second.finish().pages) >= set(urls)


@ensureDeferred
async def test_an_empty_spider_state_does_not_break_every_run(site, crawl, job, folder):
    """That is what a full disk leaves of it."""
    folder.mkdir()
    (folder / "spider.state").touch()
    assert (await crawl.run(site.pages("a", 1), **job)).state == {}


@ensureDeferred
async def test_an_unreadable_request_is_not_finished(site, crawl, job, folder, caplog):
    """The others are fetched, and so is that one once the spider has its callback back."""

    class Old(Recorder):
        def renamed(self, response):
            self.responses.append(response)

    folder.mkdir()
    with closing(DiskQueues(folder / QUEUE, old := Old())) as queues:
        queues.push("a.test", Request(site.url("a", "/old"), old.renamed), Order(FIFO, FIFO))
    spider = await crawl.run(site.pages("a", 2), **job)
    assert (len(spider.pages), spider.stats["finish_reason"]) == (2, "polite_queue_lost")
    assert "1 saved requests could not be read" in caplog.text
    assert (await crawl.run([], Old, **job)).pages == [site.url("a", "/old")]


@ensureDeferred
async def test_damage_during_the_crawl_closes_it(site, crawl, job, caplog):
    """The queue's rows vanish under the running crawl."""
    crawler, done = crawl.start(site.pages("a", 50), **job, DOWNLOAD_DELAY=0.1)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued") == 50)
    crawl.scheduler(crawler)._jobdir.queues._db.execute("DELETE FROM requests")
    assert (await done).stats["finish_reason"] == "polite_queue_lost"
    assert "is damaged" in caplog.text


def resume_and_kill(site, worker, job):
    """A resumed crawl queues links, and is killed before it has fetched them. Returns those."""
    links = site.pages("late", 5)
    bodies = {"/": site.url("a", "/more"), "/more": "\n".join(links)}
    site.behave = lambda hit: Reply(body=bodies.get(hit.path, "die"))
    start = [site.url("a", "/")]
    assert worker(start, **job, CLOSESPIDER_PAGECOUNT=1).finish().pages == start
    assert worker(**job).finish().pages == [site.url("a", "/more")]
    site.behave = lambda hit: Reply(body=bodies.get(hit.path, "ok"))
    return links


def test_a_journal_that_was_not_lost_raises_no_alarm(site, worker, job, folder):
    """Any SQLite client merges the journal and deletes it."""
    links = resume_and_kill(site, worker, job)
    assert read_lengths(folder / QUEUE) == {"late.test": len(links)}
    assert not (folder / f"{QUEUE}-wal").exists()
    assert sorted(worker(**job).finish().pages) == links


@pytest.mark.parametrize("left", [100, None], ids=["cut short", "deleted"])
@pytest.mark.parametrize("enabled", [True, False], ids=["resumed", "handed back"])
def test_a_lost_journal_loses_no_page(site, worker, job, folder, enabled, left):
    """The links and their marks are lost together, so the links are found and queued again."""
    links, journal = resume_and_kill(site, worker, job), folder / f"{QUEUE}-wal"
    journal.write_bytes(journal.read_bytes()[:left]) if left else journal.unlink()
    resumed = worker(**job, POLITE_ENABLED=enabled).finish()
    assert sorted(resumed.pages) == [site.url("a", "/more"), *links]


@pytest.mark.parametrize("ending", ["finished", "handed back"])
@ensureDeferred
async def test_scrapy_gets_the_marks_with_the_jobdir(site, crawl, job, folder, ending):
    """What was seen under the add-on is still seen without it, and the other way round."""
    plain = {"JOBDIR": job["JOBDIR"], "DOWNLOADER_MIDDLEWARES": {}}
    await crawl.run(site.pages("a", 2), **plain)
    if ending == "finished":
        await crawl.run(site.pages("a", 5), **job)
    else:
        await crawl.run(
            site.pages("a", 5), AllAtOnce, **job, DOWNLOAD_DELAY=9, CLOSESPIDER_PAGECOUNT=1
        )
        await crawl.run(**job, POLITE_ENABLED=False)
    await crawl.run(site.pages("a", 6), **plain)
    assert sorted(site.paths()) == [f"/page/{n}" for n in range(6)]
    assert not list(folder.glob("polite-[qs][up]*"))


@pytest.mark.parametrize("queue", ["ScrapyPriorityQueue", "DownloaderAwarePriorityQueue"])
def test_plain_scrapy_fails_on_our_queue_and_says_what_to_do(site, worker, job, folder, queue):
    """Once the add-on is back, the crawl goes on with its requests and its spider.state."""
    urls = site.pages("a", 20)
    first = worker(urls, **job, DOWNLOAD_DELAY=0.05, CLOSESPIDER_PAGECOUNT=3).finish()
    state = (folder / "spider.state").read_bytes()
    plain = {"ADDONS": {}, "DOWNLOADER_MIDDLEWARES": {}, "JOBDIR": job["JOBDIR"]}
    second = worker(**plain, SCHEDULER_PRIORITY_QUEUE=f"scrapy.pqueues.{queue}")
    second.process.wait(30)
    assert "put scrapy_polite.Addon back in ADDONS" in second.log
    assert "(finished)" not in second.log
    assert sorted(first.pages + worker(**job).finish().pages) == sorted(urls)
    assert (folder / "spider.state").read_bytes() == state


def test_a_killed_crawl_remembers_its_last_departure(site, worker, job):
    """The next run does not send before the delay is over."""
    site.behave = lambda _: Reply(body="die" if len(site.hits) == 1 else "ok")
    worker(site.pages("a", 1), **job, DOWNLOAD_DELAY=600).finish()
    second = worker(**job, DOWNLOAD_DELAY=600, LOGSTATS_INTERVAL=0.2)
    wait_until(lambda: "Waiting: 1 request" in second.log)
    assert len(site.hits) == 1


def test_a_killed_crawl_has_the_items_of_its_finished_pages(site, worker, job, tmp_path):
    """The feed's buffer is flushed before a page counts as done."""
    urls, feed = site.pages("a", 30), tmp_path / "items.jsonl"
    site.behave = lambda _: Reply(body="die" if len(site.hits) == 20 else "item")
    for _ in range(2):
        worker(urls, **job, FEEDS={str(feed): {"format": "jsonl"}}).finish()
    assert {json.loads(line)["url"] for line in feed.read_text().splitlines()} == set(urls)


def test_a_limit_that_could_not_be_saved_tears_no_line(tmp_path, caplog):
    """The file is written afresh once it can be, and stays short however often a key changes."""
    clock, path = Clock(), tmp_path / "polite-state.jsonl"
    store = MemoryStore(clock, tmp_path)

    def hold(key):
        clock.advance(2)
        store.edit(key, lambda state, now: impose_hold(state, 5000, now))

    hold("a")
    path.unlink()
    path.mkdir()
    hold("b")
    assert "could not be saved" in caplog.text
    path.rmdir()
    path.write_text('{"format":2,"key":"to')
    for _ in range(1500):
        hold("c")
    assert len(path.read_text().splitlines()) < 1100
    assert all(map(MemoryStore(clock, tmp_path).peek, "abc"))
