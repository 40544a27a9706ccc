"""A frozen, restarted or emptied store loses no request and causes no burst."""

import sqlite3
from contextlib import closing

import pytest
import redis
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttle
from tests.support.fleet import KEY
from tests.support.servers import free_port
from tests.support.shared_queue import start_again
from tests.support.site import about, keeps_interval
from tests.support.world import Outcome


@pytest.mark.parametrize("mishap", ["cut off", "restart", "flush"])
@ensureDeferred
async def test_real_crawlers_ride_out_redis(
    site, crawl, redis_server, virtual_redis, caplog, mishap
):
    """Two crawlers fetch every page once, at their interval, and nothing while Redis is away."""
    cable = virtual_redis.cable(redis_server.url)
    runs = [crawl.run(site.pages("a", 5), POLITE_STORE=cable.url, DOWNLOAD_DELAY=1) for _ in "ab"]
    await crawl.until(lambda: len(site.hits) == 3)
    if mishap == "flush":
        redis_server.client.flushall()
    else:
        cable.is_cut = mishap == "cut off"
        if mishap == "restart":
            redis_server.kill()
        await crawl.sleep(40)
        assert caplog.text.count("is unreachable, so requests wait") == 2
        assert len(site.hits) == 3
        cable.is_cut = False
        if mishap == "restart":
            start_again(redis_server)
    assert [len((await done).pages) for done in runs] == [5, 5]
    assert len(site.hits) == 10
    assert keeps_interval(site.hits, 1)


@ensureDeferred
async def test_a_locked_file_is_waited_for(site, crawl, tmp_path, monkeypatch, caplog):
    """Requests wait, with a warning, for as long as another process keeps the file locked."""
    # SQLite's own wait for a lock goes by the wall clock.
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **kw: connect(*a, **{**kw, "timeout": 0}))
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        done = crawl.run(site.pages("a", 2), POLITE_STORE=f"sqlite:///{tmp_path}/db")
        await crawl.sleep(60)
        assert "database is locked" in caplog.text
        assert not site.hits
    assert len((await done).pages) == 2


@ensureDeferred
async def test_a_lost_reply_costs_no_lane(site, crawl, clock, redis_server, monkeypatch):
    """A departure that the store took, but whose reply never came, does not block its own retry."""
    evalsha, lost_at = redis.Redis.evalsha, []

    def lose_first_write(client, *arguments):
        reply = evalsha(client, *arguments)
        if not lost_at and client.exists("polite:key:a.test"):
            lost_at.append(clock.monotonic())
            raise redis.TimeoutError("Timeout reading from socket")
        return reply

    monkeypatch.setattr(redis.Redis, "evalsha", lose_first_write)
    assert len((await crawl.run(site.pages("a", 2), POLITE_STORE=redis_server.url)).pages) == 2
    assert site.hits[0].start - lost_at[0] == about(0.25)  # the pause before the next attempt


@ensureDeferred
async def test_a_store_that_stays_away_closes_the_crawl(site, crawl, tmp_path, caplog):
    """After POLITE_GIVE_UP_AFTER the crawl closes with its own reason, and its queue is saved."""
    store = f"redis://127.0.0.1:{free_port()}/0"
    job = {"JOBDIR": str(tmp_path), "POLITE_GIVE_UP_AFTER": 30}
    spider = await crawl.run(site.pages("a", 3), POLITE_STORE=store, **job)
    assert spider.stats["finish_reason"] == "polite_store_unreachable"
    assert "has been unreachable for 30 s" in caplog.text
    assert not site.hits
    assert sorted((await crawl.run(**job)).pages) == site.pages("a", 3)


@ensureDeferred
async def test_a_bypass_needs_no_store(site, crawl):
    """A request with polite_bypass is sent although the store is away."""
    request = Request(site.url("a", "/"), meta={"polite_bypass": True})
    spider = await crawl.run([request], POLITE_STORE=f"redis://127.0.0.1:{free_port()}/0")
    assert spider.pages == [request.url]


def take_snapshot(client):
    return {name: client.get(name) for name in client.keys("polite:key:*")}


@pytest.fixture(params=["emptied", "older snapshot"])
def lose(request):
    """Makes Redis lose all that it took since the snapshot, or all that it has."""

    def lose(client, snapshot):
        client.flushall()
        if request.param == "older snapshot":
            client.mset(snapshot)

    return lose


def test_a_loss_causes_no_burst(start_fleet, lose):
    """The interval holds across the loss, and every request still leaves."""
    fleet = start_fleet(4, DOWNLOAD_DELAY=1)
    fleet.send_each(4)
    fleet.run(1.5)
    snapshot = take_snapshot(fleet.redis)
    fleet.run(4.6)
    lose(fleet.redis, snapshot)
    fleet.run(25)
    assert len(fleet.flights) == 16
    assert min(fleet.gaps) >= 1


def test_a_hold_survives_a_loss(start_fleet, lose):
    """Workers put back a hold that the store has lost, so that it binds a newcomer too."""
    fleet = start_fleet(2, DOWNLOAD_DELAY=1)
    fleet[0].send_pages(2)
    fleet.run(0.5)
    snapshot = take_snapshot(fleet.redis)
    fleet.handle().hold(60)
    fleet.run(5)
    lose(fleet.redis, snapshot)
    fleet.run(2)
    fleet[1].send_pages()
    fleet.run(60)
    assert len(fleet.flights) == 3
    assert fleet.starts[1] >= 60


def test_a_lane_that_was_lost_counts_again(start_fleet):
    """A transfer that a newcomer found no trace of is back in the store at its next renewal."""
    fleet = start_fleet(2, POLITE_MAX_LOAD=100, POLITE_LEASE=3)
    fleet.behave = lambda visit: Outcome(took=0.1 if visit.worker else 9)
    fleet[0].send_pages()
    fleet.run(0.1)
    fleet.redis.flushall()
    fleet[1].send_pages()
    fleet.run(2)
    fleet[1].send_pages()
    fleet.run(30)
    assert fleet.starts[2] >= 9


def test_a_lane_that_was_given_back_does_not_return(start_fleet):
    """A worker frees its own lane if another one put it back from an older memory."""
    fleet = start_fleet(2, POLITE_MAX_LOAD=100)
    fleet.behave = lambda _: Outcome(took=1)
    fleet[0].send_pages()
    fleet.run(0.5)
    Throttle.from_crawler(fleet[1].crawler, KEY).next_free_in()
    fleet.run(1)
    fleet.redis.flushall()
    Throttle.from_crawler(fleet[1].crawler, KEY).next_free_in()
    fleet.run(0.5)
    fleet[0].send_pages()
    fleet.run(1)
    assert len(fleet.flights) == 2


def test_turns_that_passed_in_a_freeze_are_not_made_up(start_fleet):
    """Nothing leaves while the store is frozen, and the interval holds once it thaws."""
    fleet = start_fleet(4, DOWNLOAD_DELAY=1)
    fleet.send_each(3)
    fleet.run(2.5)
    for worker in fleet.workers:
        worker.cable.is_cut = True
    fleet.run(100)
    assert len(fleet.flights) == 3
    for worker in fleet.workers:
        worker.cable.is_cut = False
    fleet.run(20)
    assert len(fleet.flights) == 12
    assert min(fleet.gaps) >= 1
