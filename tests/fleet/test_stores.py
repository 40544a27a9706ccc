"""One contract for the memory, SQLite and Redis stores, and what the shared ones keep."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy.settings import Settings
from scrapy.utils.defer import deferred_from_coro
from twisted.internet.defer import Deferred, gatherResults

from scrapy_polite import Throttle
from scrapy_polite._util.clock import LoopClock
from scrapy_polite.config import Config
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.errors import FormatError
from scrapy_polite.policy.breaker import Breaker, Opening
from scrapy_polite.policy.limit import Limit
from scrapy_polite.policy.lockout import Exits, Lockout
from scrapy_polite.policy.quota import Window
from scrapy_polite.policy.state import KEEP_FOR, Hold, KeyState, Lane, Pace, Turn
from scrapy_polite.stores import open_backend, swapping
from scrapy_polite.stores.memory import MemoryStore
from scrapy_polite.stores.shared import SharedStore
from scrapy_polite.stores.sqlite import SqliteBackend
from scrapy_polite.stores.swapping import Swap, Swapper
from scrapy_polite.stores.table import StateTable
from tests.support.site import about

pytestmark = pytest.mark.reactor


def backend_of(url, **more):
    settings = Settings({"POLITE_STORE": url, **more})
    return open_backend(settings, Config.from_settings(settings))


def url_of(kind, request):
    if kind == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite:///{request.getfixturevalue('tmp_path')}/new/folder/polite.db"


@pytest.fixture(params=["sqlite", "redis"])
def url(request):
    return url_of(request.param, request)


@pytest.fixture(params=["memory", "sqlite", "redis"])
def connect(request):
    """Opens one more worker's view of the same store."""
    if request.param == "memory":
        store = MemoryStore(LoopClock())
        return lambda: store
    url = url_of(request.param, request)
    return lambda: SharedStore(backend_of(url), LoopClock(), None, pytest.fail)


def update(store, keys, change):
    from twisted.internet import reactor

    result = Deferred()
    store.update(keys, change, result.callback)
    return result.addTimeout(30, reactor)


def close(*stores):
    return gatherResults([deferred_from_coro(store.close()) for store in stores])


def read(store, key):
    return update(store, [key], lambda states, _: (states, states[0]))


def add_one(states, _now):
    return [state._replace(latency=state.latency + 1) for state in states], states[0].latency


@ensureDeferred
async def test_a_state_comes_back_as_it_was_written(connect):
    """Every field survives, under any key's name, and is seen by another worker."""
    writer, reader, key = connect(), connect(), "bücher:*[1] \n"
    written = KeyState(
        born=1.5,
        departed=time.time(),
        spacing=Pace(0.1, "interval"),
        lanes=(Lane("w.1", "w", 2, 3),),
        rests=(4.0, 5.0),
        turns=(Turn("w", 6),),
        hold=Hold(7, "retry-after", 429, 8),
        breaker=Breaker("open", opening=Opening(10, 2), ports=("https",), has_answered=True),
        limit=Limit(429, low=4, high=5, rise_time=9),
        quota=(Window(0, 11, 12),),
        exits=Exits((Lockout("p:1", 13, 14, 2, 15),), ("p:2",), ("p:3",)),
    )
    assert writer.peek(key) is None
    await update(writer, [key], lambda *_: ([written], None))
    assert writer.peek(key)._replace(revision=0) == written
    assert (await read(reader, key))._replace(revision=0) == written
    assert (await read(reader, "another")).departed == 0
    await close(writer, reader)


@ensureDeferred
async def test_updates_apply_in_order(connect):
    """More updates than fit in a batch take effect in the order of the calls."""
    store = connect()
    assert await gatherResults([update(store, ["k"], add_one) for _ in range(150)]) == [*range(150)]
    await close(store)


@ensureDeferred
async def test_updates_are_atomic(connect):
    """Racing workers lose no update, and change two keys together."""
    stores = [connect() for _ in range(4)]

    async def race(store):
        return [await update(store, ["a", "b"], add_one) for _ in range(20)]

    seen = await gatherResults([Deferred.fromCoroutine(race(store)) for store in stores])
    assert sorted(number for numbers in seen for number in numbers) == [*range(80)]
    assert (await read(stores[0], "b")).latency == 80
    await close(*stores)


@ensureDeferred
async def test_closing_applies_what_is_pending(connect):
    """An update that was made just before closing is not lost."""
    first, second = connect(), connect()
    first.edit("k", lambda state, _: state._replace(latency=7))
    await close(first)
    assert (await read(second, "k")).latency == 7
    await close(second)


@ensureDeferred
async def test_time_is_the_stores(connect, clock):
    """A change is given the store's time, although the worker's own clock is set a day back."""
    store, before = connect(), clock.time()
    clock.clock_error = -86400
    now = await update(store, ["k"], lambda states, now: (states, now))
    assert [now, store.now()] == about([before, before])
    await close(store)


def test_a_late_write_is_refused(url):
    """A call that was held up past its moment changes nothing."""
    with closing(backend_of(url)) as backend:
        assert backend.swap([Swap("k", "", "text", 60)], 0, time.time() - 1).found == [""]
        assert backend.keys() == []


def test_state_expires_by_itself(url, clock, request):
    """A key goes once it has been quiet for long enough, and never while a hold binds."""
    holds = {"brief": 1, "held": 3 * KEEP_FOR, "for ever": 1e300}
    for key, seconds in holds.items():
        with Throttle.from_settings({"POLITE_STORE": url}, key) as throttle:
            throttle.hold(seconds)
    if url.startswith("redis"):  # it expires keys by the wall clock
        client = request.getfixturevalue("redis_server").client
        kept = [key for key in holds if client.ttl(f"polite:key:{key}") > 2 * KEEP_FOR]
        assert client.ttl("polite:key:brief") > 0
    else:
        clock.sleep(2 * KEEP_FOR)
        with closing(backend_of(url)) as backend:
            kept = backend.keys()
    assert sorted(kept) == ["for ever", "held"]


def test_expired_rows_leave_the_file(tmp_path):
    """The next run deletes what has expired, so that the file does not grow for good."""
    for key, life in {"old": -1, "new": 60}.items():
        with closing(SqliteBackend(tmp_path / "db", "")) as backend:
            backend.swap([Swap(key, "", key, life)], 0, 1e12)
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert db.execute("SELECT state FROM polite_keys").fetchall() == [("new",)]


def test_a_prefix_keeps_projects_apart(url):
    """Projects with different prefixes see none of each other's keys, however alike they are."""
    prefixes = ["shop:", "shop:eu:", "sho*"]
    for number, prefix in enumerate(prefixes):
        settings = {"POLITE_STORE": url, "POLITE_STORE_PREFIX": prefix}
        with Throttle.from_settings(settings, f"host{number}") as throttle:
            throttle.hold(60)
    for number, prefix in enumerate(prefixes):
        with closing(backend_of(url, POLITE_STORE_PREFIX=prefix)) as backend:
            assert backend.keys() == [f"host{number}"]


def test_state_is_versioned_json(url):
    """What is stored is plain JSON that names its format."""
    with Throttle.from_settings({"POLITE_STORE": url}, "k") as throttle:
        throttle.hold(60)
    with closing(backend_of(url)) as backend:
        record = json.loads(backend.swap([Swap("k", "", "", 0)], 0, 0).found[0])
    assert (record["format"], record["hold"]["cause"]) == (4, "operator")


@pytest.mark.parametrize(
    ("text", "complaint"), [('{"format":99}', "is in format 99"), ("[1", "is damaged")]
)
@ensureDeferred
async def test_an_unreadable_state_is_refused_by_name(url, site, crawl, caplog, text, complaint):
    """The crawl closes, names the key and the fault, sends nothing, and leaves the state be."""
    with closing(backend_of(url)) as backend:
        backend.swap([Swap("a.test", "", text, 600)], 0, 1e12)
        spider = await crawl.run(site.pages("a", 1), POLITE_STORE=url)
        assert backend.swap([Swap("a.test", "", "", 0)], 0, 0).found == [text]
    assert spider.stats["finish_reason"] == "polite_store_unreachable"
    assert "The state of 'a.test'" in caplog.text
    assert complaint in caplog.text
    assert not site.hits


def test_a_newer_file_is_refused_by_name(tmp_path):
    """A SQLite file from a later version is refused at start."""
    SqliteBackend(tmp_path / "db", "").close()
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("UPDATE polite_format SET version = 3")
    with pytest.raises(FormatError, match=r"db is in format 3.*Upgrade"):
        SqliteBackend(tmp_path / "db", "")


def test_memory_is_bounded_but_keeps_what_binds():
    """A stream of hosts does not grow the table, and does not push a running hold out of it."""
    table = StateTable(100)
    table.put("held", KeyState(hold=Hold(1e6)), 0)
    for second in range(5000):
        table.put(f"host{second}", KeyState(second, second), second)
        assert len(table) <= 100
    assert "held" in table


def test_a_swapper_that_dropped_its_cache_reads_again(url):
    """Forgetting texts to stay small is not mistaken for a store that lost them."""
    with closing(backend_of(url)) as backend:
        swapper = Swapper(backend)
        assert swapper.apply([(["first"], add_one)]) == [0]
        for batch in range(swapping.CACHED_TEXTS // 1000 + 1):
            swapper.apply([([f"k{batch}-{n}"], add_one) for n in range(1000)])
        assert swapper.apply([(["first"], add_one)]) == [1]
    assert swapper.seen["first"].departed == 0
    assert len(swapper._texts) < swapping.CACHED_TEXTS


def test_a_gate_keeps_nothing_of_hosts_that_are_done(start_fleet):
    """No line is left once each host's requests have been answered, and no lease is renewed."""
    fleet = start_fleet(1, DOWNLOAD_DELAY=3, POLITE_LEASE=3)
    for host in range(100):
        fleet[0].send_pages(2, key=f"host{host}")
    fleet.run(10)
    assert len(fleet.flights) == 200
    assert not Runtime.of(fleet[0].crawler).crawl.gate.lines
    calls = fleet[0].cable.key_calls
    fleet.run(10)
    assert fleet[0].cable.key_calls == calls
