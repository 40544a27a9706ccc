"""What earlier releases saved must open whole. Never edit a folder in formats/: add the next."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite import Throttle
from scrapy_polite.stores import codec
from tests.support.commands import in_this_process
from tests.support.crawls import Recorder
from tests.support.site import Site
from tests.support.workers import ROOT

SAVED = Path(__file__).parents[1] / "formats" / "1"
HELD_UNTIL = 4102444800.0
PREFIX = "polite:frontier:job:requests:"


class Job(Recorder):
    name = "job"


@pytest.fixture
def proxied():
    """The saved URLs name no port, so they are fetched with the site as their proxy."""
    with Site(proxies=1) as site:
        yield site, {"POLITE_PROXIES": [f"127.0.0.1:{site.ports[1]}"]}


def restore_sqlite(name, path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((SAVED / name).read_text())


def restore_redis(server, version="1"):
    for line in (SAVED.with_name(version) / "redis.jsonl").read_text().splitlines():
        command, *arguments = json.loads(line)
        server.client.execute_command(command, *(part.encode("latin-1") for part in arguments))


def check_queue(site, spider, *more):
    """Every sample has five requests: plain, urgent, tried once, delayed, and in flight."""
    assert [hit.path for hit in site.hits if hit.host == "saved"] == ["/tried", "/urgent", "/plain"]
    others = [hit.path for hit in site.hits if hit.host != "saved"]
    assert sorted(others) == sorted(["/delayed", "/leased", *more])
    tries = [response.url for response in spider.responses if response.meta.get("retry_times")]
    assert tries == ["http://saved.test/tried"]
    assert not [name for response in spider.responses for name in response.meta if "polite" in name]
    assert all(response.request.errback == spider.failed for response in spider.responses)


def check_store(settings):
    with Throttle.from_settings(settings, "held.test") as throttle:
        assert throttle.will_pause_till() == HELD_UNTIL
        assert list(throttle.locked_out()) == ["direct"]


def test_every_field_of_a_keys_state_is_read():
    """Written out again, a saved state has lost nothing."""
    line = (SAVED.with_name("4") / "polite-state.jsonl").read_text()
    state = codec.decode(line, "The fixture")
    assert json.loads(codec.encode(state, key="held.test")) == json.loads(line)


@pytest.mark.parametrize("path", ["1/jobdir/polite-state.jsonl", "2/polite-state.jsonl"])
def test_an_older_keys_state_is_migrated(path):
    """Its learned pace and its giving up go on, and all the rest stays as it was."""
    line = (SAVED.parent / path).read_text()
    state = codec.decode(line, "The fixture")
    old, new = json.loads(line), json.loads(codec.encode(state, key="held.test"))
    learned = max(old.pop("learning")["interval"], old.pop("trial", {"interval": 0})["interval"])
    health, breaker = old.pop("health"), state.breaker
    assert state.limit.interval == pytest.approx(learned)
    assert (breaker.down_since, breaker.opening.holds) == (health["down_since"], 2)
    assert (breaker.opening.gave_up_at, breaker.has_served) == (health["gave_up_at"], True)
    check_rest(old, new)


def check_rest(old, new):
    """Holds, quotas, lockouts and overrides are as they were."""
    for lane in old.get("lanes", ()):
        lane.pop("is_outlived", None)  # the breaker's last success tells that
    for name in old.keys() - {"format", "evidence", "breaker", "capacity"}:
        assert new[name] == old[name]


def test_a_keys_state_in_format_3_is_migrated():
    """Its open breaker and its learned rate go on."""
    line = (SAVED.with_name("3") / "polite-state.jsonl").read_text()
    old, state = json.loads(line), codec.decode(line, "The fixture")
    assert (state.breaker.is_open, state.breaker.opening.gave_up_at) == (True, 1598000007)
    assert (state.limit.refusal, state.limit.low, state.limit.high) == (429, 0.4, 0.5)
    check_rest(old, json.loads(codec.encode(state, key="held.test")))


@pytest.mark.parametrize(
    ("capacity", "load"),
    [({"limit": "latency"}, 300), ({"safe": 310}, None), ({"limit": "overload"}, None)],
    ids=str,
)
def test_a_load_that_holds_have_bounded_is_dropped(capacity, load):
    """A load that the latency has shown is kept."""
    saved = {"format": 3, "capacity": {"load": 300, "spells": [{"began": 1}], **capacity}}
    found = codec.decode(json.dumps(saved), "The state").capacity
    assert (found.load if found.spells else None) == load


@pytest.mark.parametrize(
    "scheduler", ["scrapy.core.scheduler.Scheduler", "scrapy_polite.Scheduler"]
)
@ensureDeferred
async def test_the_pairs_jobdir_resumes(proxied, crawl, tmp_path, scheduler):
    """Its requests are fetched, and its hold still binds."""
    site, settings = proxied
    spider = await crawl.run(
        ["http://held.test/"],
        Job,
        **settings,
        JOBDIR=str(shutil.copytree(SAVED / "jobdir", tmp_path / "job")),
        SCHEDULER=scheduler,
        SCHEDULER_PRIORITY_QUEUE="scrapy.pqueues.ScrapyPriorityQueue",
    )
    check_queue(site, spider)
    assert spider.stats["finish_reason"] == "polite_gave_up"


@pytest.mark.parametrize(("folder", "seen"), [("1", []), ("3", ["http://saved.test/seen"])])
@ensureDeferred
async def test_the_frontiers_jobdir_resumes(proxied, crawl, tmp_path, folder, seen):
    """It was saved by a crawl that was killed. From format 2 it also knows what was seen."""
    site, settings = proxied
    restore_sqlite(f"../{folder}/polite-queue.sql", tmp_path / "polite-queue.sqlite")
    options = {"JOBDIR": str(tmp_path), "SCHEDULER": "scrapy_polite.Scheduler"}
    check_queue(site, await crawl.run(seen, Job, **settings, **options))


@pytest.mark.parametrize("folder", ["1", "3"])
def test_the_sqlite_store_opens(tmp_path, folder):
    """Its hold and its lockout still run."""
    restore_sqlite(f"../{folder}/store.sql", tmp_path / "store.db")
    check_store({"POLITE_STORE": f"sqlite:///{tmp_path}/store.db"})


@ensureDeferred
async def test_redis_opens(proxied, crawl, redis_server):
    """The store's hold still runs, and a dead worker's queue is finished."""
    site, settings = proxied
    restore_redis(redis_server)
    check_store({"POLITE_STORE": redis_server.url})
    fleet = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    check_queue(site, await crawl.run([], Job, **settings, **fleet))


def test_the_redis_queue_has_a_sample_of_every_key(redis_server):
    """A key that is added to the list in sync.lua needs a new format, with a sample of its own."""
    restore_redis(redis_server, "3")
    script = (ROOT / "scrapy_polite" / "frontier" / "sync.lua").read_text("utf-8")
    listed = re.findall(r"^--   ([a-z_]+)", script, re.MULTILINE)
    saved = [key.decode().removeprefix(PREFIX) for key in redis_server.client.keys(f"{PREFIX}*")]
    assert {name.partition(":")[0] for name in saved} == set(listed)


@pytest.mark.parametrize("folder", ["2", "3"])
@ensureDeferred
async def test_the_later_redis_queues_open(proxied, crawl, redis_server, caplog, folder):
    """Each request is fetched once, and what was seen, set aside or lost is still known."""
    site, settings = proxied
    restore_redis(redis_server, folder)
    client = redis_server.client
    set_aside = client.hgetall(f"{PREFIX}set_aside")
    fleet = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    fleet |= {**settings, "SCHEDULER_PERSIST": True}
    spider = await crawl.run(["http://killer.test/killer"], Job, **fleet)
    check_queue(site, spider, "/free", "/given-up", "/stray", "/suspect")
    assert spider.stats["finish_reason"] == "polite_queue_lost"
    assert "Redis has lost track of some requests" in caplog.text
    assert client.hgetall(f"{PREFIX}set_aside") == set_aside
    client.hdel(f"{PREFIX}meta", "lost", "has_set_aside")
    spider = await crawl.run([], Job, **fleet)
    assert (spider.pages, spider.stats["finish_reason"]) == ([], "finished")


class ByUrl:
    def fingerprint(self, request):
        return request.url.encode()


@pytest.mark.parametrize("folder", ["1", "2"])
@ensureDeferred
async def test_a_redis_queue_keeps_its_kind_of_fingerprint(proxied, crawl, redis_server, folder):
    """Format 1 never used the project's fingerprinter, and format 2 always did."""
    site, settings = proxied
    restore_redis(redis_server, folder)
    if folder == "2":
        redis_server.client.delete("job:dupefilter")
        redis_server.client.sadd("job:dupefilter", "http://saved.test/plain")
    settings |= {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    settings |= {"SCHEDULER_PERSIST": True, "REQUEST_FINGERPRINTER_CLASS": ByUrl}
    for _ in range(2):
        await crawl.run(["http://saved.test/plain"], Job, **settings)
    assert site.paths().count("/plain") == 1

    await crawl.run(["http://saved.test/plain"], Job, **settings, SCHEDULER_FLUSH_ON_START=True)
    assert redis_server.client.smembers("job:dupefilter") == {b"http://saved.test/plain"}


@ensureDeferred
async def test_format_2_kept_what_was_set_aside_in_the_field_lost(proxied, crawl, redis_server):
    """It moves to a field of its own."""
    restore_redis(redis_server, "2")
    redis_server.client.hset(f"{PREFIX}meta", "lost", "set_aside")
    fleet = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    spider = await crawl.run([], Job, **fleet, **proxied[1], SCHEDULER_PERSIST=True)
    assert spider.stats["finish_reason"] == "polite_queue_lost"
    assert redis_server.client.hmget(f"{PREFIX}meta", "lost", "has_set_aside") == [None, b"1"]


@ensureDeferred
async def test_a_failure_file_replays(proxied, crawl):
    """Each request comes back with its method, body and meta."""
    _, settings = proxied
    spider = await crawl.run([], Job, **settings, POLITE_REPLAY_FILE=str(SAVED / "failures.jsonl"))
    sent = [(r.url, r.request.method, r.request.body, r.meta.get("page")) for r in spider.responses]
    assert sorted(sent) == [
        ("http://saved.test/plain", "POST", b"q=1", 2),
        ("http://saved.test/tried", "GET", b"", None),
    ]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_the_records_of_runs_open(tmp_path, redis_server, store):
    """One run was killed, one blocked and one slowed. Both stores keep the same names and texts."""
    restore_sqlite("../4/runs.sql", path := tmp_path / "store.db")
    with closing(sqlite3.connect(path)) as db:
        redis_server.client.mset(dict(db.execute("SELECT name, text FROM polite_records")))
    url = redis_server.url if store == "redis" else f"sqlite:///{path}"
    options = "polite", "summary", "--json", f"-sPOLITE_STORE={url}"
    runs = json.loads(in_this_process(tmp_path, *options).stdout)["runs"]
    assert [(run["reason"], run["keys"][0]["cause"]) for run in runs] == [
        ("killed", None),
        ("polite_gave_up", "blocked, status 403"),
        ("finished", "retry-after, status 429"),
    ]
    readme = (ROOT / "README.md").read_text("utf-8")
    for row in in_this_process(tmp_path, *options[:2], options[3]).stdout.splitlines()[2:]:
        assert row[:13] in readme  # the times between these are local
        assert row[25:] in readme
    site = json.loads(in_this_process(tmp_path, *options, "gazette.example").stdout)
    assert (site["requests"], site["refusals"], site["busiest_minute"]["requests"]) == (152, 2, 109)
