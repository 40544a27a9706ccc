"""A frozen, restarted or emptied store loses no request and causes no burst."""

import signal
import sqlite3
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.stores import redis as redis_store
from scrapy_polite.stores import sqlite as sqlite_store
from scrapy_polite.stores.swapping import Unreachable
from tests.support.servers import free_port
from tests.support.site import Reply
from tests.support.workers import wait_until


@pytest.mark.parametrize("mishap", ["freeze", "restart", "flush"])
@ensureDeferred
async def test_real_crawlers_ride_out_redis(site, crawl, redis_server, monkeypatch, caplog, mishap):
    """Two crawlers fetch every page once, one at a time, and the loop runs meanwhile."""
    monkeypatch.setattr(redis_store, "TIMEOUT", 0.3)
    site.behave = lambda _: Reply(latency=0.03)
    settings = {"POLITE_STORE": redis_server.url, "POLITE_MAX_LOAD": 50}
    crawls = [crawl.run(site.pages("a", 5), **settings) for _ in range(2)]
    await crawl.until(lambda: len(site.hits) >= 3)
    if mishap == "flush":
        redis_server.client.flushall()
    else:
        redis_server.freeze() if mishap == "freeze" else redis_server.kill()
        await crawl.until(lambda: caplog.text.count("is unreachable, so requests wait") >= 2)
        assert len(site.hits) < 10
        redis_server.thaw() if mishap == "freeze" else redis_server.start()
    assert [len((await done).pages) for done in crawls] == [5, 5]
    assert len(site.hits) == 10
    if mishap != "flush":  # there, a lane may be lost before its owner can put it back
        assert min(site.gaps()) >= 0.05


@ensureDeferred
async def test_a_locked_file_is_waited_for(site, crawl, tmp_path, monkeypatch, caplog):
    """Requests wait, with a warning, for as long as another process keeps the file locked."""
    monkeypatch.setattr(sqlite_store, "BUSY_TIMEOUT", 0.05)
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        done = crawl.run(site.pages("a", 2), POLITE_STORE=f"sqlite:///{tmp_path}/db")
        await crawl.until(lambda: "database is locked" in caplog.text)
        assert not site.hits
    assert len((await done).pages) == 2


@ensureDeferred
async def test_a_lost_reply_costs_no_lane(site, crawl, tmp_path, monkeypatch):
    """A departure that the store took, but whose reply never came, does not block its own retry."""
    swap, lost = sqlite_store.SqliteBackend.swap, []

    def lose_first_write(backend, swaps, *times):
        reply = swap(backend, swaps, *times)
        if reply.found is None and swaps[0].new and not lost:
            lost.append(reply)
            raise Unreachable("timed out")
        return reply

    monkeypatch.setattr(sqlite_store.SqliteBackend, "swap", lose_first_write)
    store = f"sqlite:///{tmp_path}/db"
    spider = await crawl.run(site.pages("a", 2), POLITE_STORE=store, POLITE_LEASE=600)
    assert lost
    assert len(spider.pages) == 2


@ensureDeferred
async def test_a_store_that_stays_away_closes_the_crawl(site, crawl, tmp_path):
    """After POLITE_GIVE_UP_AFTER the crawl closes with its own reason, and its queue is saved."""
    store = f"redis://127.0.0.1:{free_port()}/0"
    job = {"JOBDIR": str(tmp_path), "POLITE_GIVE_UP_AFTER": 0.2}
    spider = await crawl.run(site.pages("a", 3), POLITE_STORE=store, **job)
    assert spider.stats["finish_reason"] == "polite_store_unreachable"
    assert not site.hits
    assert sorted((await crawl.run(**job)).pages) == site.pages("a", 3)


@ensureDeferred
async def test_a_bypass_needs_no_store(site, crawl):
    """A request with polite_bypass is sent although the store is away."""
    request = Request(site.url("a", "/"), meta={"polite_bypass": True})
    spider = await crawl.run([request], POLITE_STORE=f"redis://127.0.0.1:{free_port()}/0")
    assert spider.pages == [request.url]


@ensureDeferred
async def test_ctrl_c_does_not_wait_for_a_frozen_store(site, crawl, worker, redis_server, tmp_path):
    """One SIGINT ends the crawl while Redis is frozen, and a resume fetches just what was left."""
    pages, job = site.pages("a", 6), tmp_path / "job"
    site.behave = lambda _: (len(site.hits) == 2 and redis_server.freeze()) or Reply()
    first = worker(pages, POLITE_STORE=redis_server.url, JOBDIR=job, POLITE_SHUTDOWN_GRACE=600)
    wait_until(lambda: len(site.hits) == 2)
    first.process.send_signal(signal.SIGINT)
    assert first.finish().summary["reason"] == "shutdown"
    second = await crawl.run(JOBDIR=str(job))
    assert sorted(first.pages + second.pages) == pages
