"""A JOBDIR that fails is ridden out or refused by name, and never ends as "finished"."""

import json
import pickle
import resource
import shutil
import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.dupefilters import RFPDupeFilter
from twisted.internet.task import Clock

from scrapy_polite.errors import FormatError
from scrapy_polite.frontier.disk_queues import DiskQueues, read_lengths
from scrapy_polite.frontier.jobdir import RETRY_EVERY
from scrapy_polite.frontier.order import FIFO, Order
from scrapy_polite.policy.settling import impose_hold
from scrapy_polite.stores.memory import MemoryStore
from tests.support import crawls
from tests.support.crawls import ADDON, AllAtOnce, Recorder
from tests.support.site import Reply, about, script

QUEUE = "polite-queue.sqlite"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "job"


@pytest.fixture
def job(folder):
    return {**ADDON, "JOBDIR": str(folder)}


@pytest.fixture
def full_disk(monkeypatch):
    """Within ``with full_disk(size)``, the system lets no file of this process grow past *size*."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would leave such a file torn
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextmanager
    def limited(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

    return limited


class Mortal(Recorder):
    """A kill leaves only what has reached the operating system, and so does a copy of the files.

    A body of "die" kills it in that page's callback, and a body of "item" gives an item.
    """

    remains = None

    def die(self):
        folder = self.settings["JOBDIR"]
        self.remains = shutil.copytree(folder, f"{folder}-killed")
        crawls.close(self.crawler)

    def parse(self, response):
        if self.remains:
            return []
        if response.text == "die":
            return self.die()
        return [*super().parse(response), *[{"url": response.url}] * (response.text == "item")]


async def killed(done):
    """Wait for a Mortal's crawl to end, and put its JOBDIR back as it was at the kill."""
    spider = await done
    assert spider.remains
    shutil.rmtree(spider.settings["JOBDIR"])
    shutil.move(spider.remains, spider.settings["JOBDIR"])
    return spider


@pytest.mark.parametrize("ending", ["room", "shutdown", "kill", "giving up"])
@ensureDeferred
async def test_a_full_disk_loses_nothing(site, crawl, clock, job, full_disk, caplog, ending):
    """No file can grow while a page's links are queued. Whatever comes next, all are fetched."""
    urls = site.pages("a", 20)
    links = Reply(latency=0.1, body="\n".join(urls))
    site.behave = lambda hit: links if hit.path == "/" else Reply()
    crawler, done = crawl.start([site.url("a", "/")], Mortal, **job)
    await crawl.until(lambda: site.hits)
    with full_disk(40_000):
        await crawl.sleep(60)
        assert "waits for room" in caplog.text
        assert len(site.hits) == 1
        if ending == "shutdown":
            await crawl.close(crawler, "shutdown")
        elif ending == "giving up":
            await done
            assert 900 < clock.monotonic() - site.hits[0].end < 900 + 2 * RETRY_EVERY
    if ending == "kill":
        crawler.spider.die()
        await killed(done)
    else:
        await done
        reasons = {"room": "finished", "shutdown": "shutdown", "giving up": "polite_queue_full"}
        assert crawl.stat(crawler, "finish_reason") == reasons[ending]
    second = await crawl.run(**job)
    assert set(crawler.spider.pages + second.pages) >= set(urls)
    assert (second.stats["finish_reason"], bool(second.pages)) == ("finished", ending != "room")


async def save_queue(crawl, site, job):
    site.behave = lambda _: Reply(latency=1)
    crawler, done = crawl.start(map(Request, site.pages("a", 300)), AllAtOnce, **job)
    await crawl.until(lambda: site.hits)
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
async def test_a_start_on_a_full_disk_leaves_no_stub(site, crawl, job, full_disk):
    """The next start would take it for a queue that has lost its requests."""
    await crawl.run(site.pages("a", 1), **job)
    with full_disk(0), pytest.raises(FormatError, match="cannot be opened"):
        await crawl.run(**job)
    assert len((await crawl.run(site.pages("b", 1), **job)).pages) == 1


@ensureDeferred
async def test_a_resume_on_a_full_disk_waits_for_room(site, crawl, job, full_disk, caplog):
    """The killed crawl's journal cannot be merged into the queue file, until there is room."""
    urls = site.pages("a", 20)
    site.behave = script(Reply(headers={"Retry-After": "10"}, body="\n".join(urls)))
    crawler, done = crawl.start([site.url("a", "/")], Mortal, **job)
    await crawl.sleep(5)
    crawler.spider.die()
    await killed(done)
    with full_disk(4096):
        _, done = crawl.start(**job)
        await crawl.sleep(60)
    assert "waits for room" in caplog.text
    assert len(site.hits) == 1
    assert sorted((await done).pages) == sorted(urls)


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


@pytest.mark.parametrize("rows", ["TRUE", "id % 2 = 0"], ids=["all", "some"])
@ensureDeferred
async def test_damage_during_the_crawl_closes_it(site, crawl, job, caplog, monkeypatch, rows):
    """Rows of the queue vanish under the running crawl."""
    # The crawl locks its file and caches the pages, so only its own connection can reach the rows.
    connect, opened = sqlite3.connect, []

    def connect_and_note(*args, **options):
        opened.append(connect(*args, **options))
        return opened[-1]

    monkeypatch.setattr(sqlite3, "connect", connect_and_note)
    site.behave = lambda _: Reply(latency=1)
    _, done = crawl.start(map(Request, site.pages("a", 10)), AllAtOnce, **job)
    await crawl.until(lambda: site.hits)
    (queue,) = opened
    queue.execute(f"DELETE FROM requests WHERE {rows}")
    assert (await done).stats["finish_reason"] == "polite_queue_lost"
    assert "is damaged" in caplog.text


async def resume_and_kill(site, crawl, job):
    """A resumed crawl queues links, and is killed before it has fetched them. Returns those."""
    links = site.pages("late", 5)
    bodies = {"/": site.url("a", "/more"), "/more": "\n".join(links)}
    site.behave = lambda hit: Reply(body=bodies.get(hit.path, "die"))
    start = [site.url("a", "/")]
    assert (await crawl.run(start, **job, CLOSESPIDER_PAGECOUNT=1)).pages == start
    assert (await killed(crawl.run([], Mortal, **job))).pages == [site.url("a", "/more")]
    site.behave = lambda hit: Reply(body=bodies.get(hit.path, "ok"))
    return links


@ensureDeferred
async def test_a_journal_that_was_not_lost_raises_no_alarm(site, crawl, job, folder):
    """Any SQLite client merges the journal and deletes it."""
    links = await resume_and_kill(site, crawl, job)
    assert read_lengths(folder / QUEUE) == {"late.test": len(links)}
    assert not (folder / f"{QUEUE}-wal").exists()
    assert sorted((await crawl.run(**job)).pages) == links


@pytest.mark.parametrize("left", [100, None], ids=["cut short", "deleted"])
@pytest.mark.parametrize("enabled", [True, False], ids=["resumed", "handed back"])
@ensureDeferred
async def test_a_lost_journal_loses_no_page(site, crawl, job, folder, enabled, left):
    """The links and their marks are lost together, so the links are found and queued again."""
    links, journal = await resume_and_kill(site, crawl, job), folder / f"{QUEUE}-wal"
    journal.write_bytes(journal.read_bytes()[:left]) if left else journal.unlink()
    resumed = await crawl.run(**job, POLITE_ENABLED=enabled)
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
            map(Request, site.pages("a", 5)),
            AllAtOnce,
            **job,
            CLOSESPIDER_PAGECOUNT=1,
            DOWNLOAD_DELAY=1,
        )
        assert (folder / QUEUE).exists()
        await crawl.run(**job, POLITE_ENABLED=False)
    await crawl.run(site.pages("a", 6), **plain)
    assert sorted(site.paths()) == [f"/page/{n}" for n in range(6)]
    assert not list(folder.glob("polite-[qs][up]*"))


@pytest.mark.parametrize("queue", ["ScrapyPriorityQueue", "DownloaderAwarePriorityQueue"])
@ensureDeferred
async def test_plain_scrapy_fails_on_our_queue_and_says_what_to_do(site, crawl, job, folder, queue):
    """Once the add-on is back, the crawl goes on with its requests and its spider.state."""
    urls = site.pages("a", 20)
    first = await crawl.run(map(Request, urls), AllAtOnce, **job, CLOSESPIDER_PAGECOUNT=3)
    state = (folder / "spider.state").read_bytes()
    filters = []

    class Noted(RFPDupeFilter):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            filters.append(self)

    plain = {"DOWNLOADER_MIDDLEWARES": {}, "JOBDIR": job["JOBDIR"], "DUPEFILTER_CLASS": Noted}
    with pytest.raises(OSError, match=r"put scrapy_polite\.Addon back in ADDONS"):
        await crawl.run(**plain, SCHEDULER_PRIORITY_QUEUE=f"scrapy.pqueues.{queue}")
    filters.pop().close("failed")  # after a failed start, Scrapy leaves requests.seen open
    assert sorted(first.pages + (await crawl.run(**job)).pages) == sorted(urls)
    assert (folder / "spider.state").read_bytes() == state


@ensureDeferred
async def test_a_killed_crawl_remembers_its_last_departure(site, crawl, job):
    """The next run sends when the delay is over."""
    site.behave = script(Reply(body="die"))
    paced = {**job, "POLITE_KEYS": {"a.test": {"interval": 600}}}
    await killed(crawl.run(site.pages("a", 1), Mortal, **paced))
    await crawl.sleep(100)
    await crawl.run(**paced)
    assert site.gaps() == about([600])


@ensureDeferred
async def test_a_killed_crawl_has_the_items_of_its_finished_pages(site, crawl, job, folder):
    """The feed's buffer is flushed before a page counts as done."""
    urls, feed = site.pages("a", 30), folder / "items.jsonl"
    site.behave = lambda _: Reply(body="die" if len(site.hits) == 20 else "item")
    job["FEEDS"] = {str(feed): {"format": "jsonl"}}
    await killed(crawl.run(urls, Mortal, **job))
    assert len((await crawl.run(urls, Mortal, **job)).pages) < len(urls)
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
