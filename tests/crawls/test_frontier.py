"""scrapy_polite.Scheduler hands out only what can go, in Scrapy's order."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttle, Throttled
from tests.support import timers
from tests.support.crawls import ADDON, AllAtOnce
from tests.support.site import Reply, about

BREADTH_FIRST = {
    "SCHEDULER_MEMORY_QUEUE": "scrapy.squeues.FifoMemoryQueue",
    "SCHEDULER_DISK_QUEUE": "scrapy.squeues.PickleFifoDiskQueue",
}


@pytest.fixture(params=["memory", "disk"])
def place(request):
    return request.param


@pytest.fixture
def addon(place, tmp_path):
    return {**ADDON, "JOBDIR": str(tmp_path / "job")} if place == "disk" else ADDON


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "high b a s1 s2 low"), (BREADTH_FIRST, "high a b s1 s2 low")],
)
@ensureDeferred
async def test_a_keys_requests_leave_in_scrapys_order(site, crawl, addon, settings, expected):
    """Priority comes first, then the queue settings, with start requests after the others."""
    start = {"meta": {"is_start_request": True}}
    options = {"s1": start, "low": {"priority": -1}, "a": {}, "high": {"priority": 5}}
    options |= {"s2": start, "b": {}}
    requests = [Request(site.url("a", f"/{name}"), **extra) for name, extra in options.items()]
    await crawl.run(requests, AllAtOnce, **addon, **settings)
    assert site.paths() == [f"/{name}" for name in expected.split()]


@ensureDeferred
async def test_free_keys_go_by_priority_and_then_in_turn(site, crawl, addon):
    """With one download place, the most urgent key goes first and equal ones alternate."""
    requests = [Request(url) for host in "ab" for url in site.pages(host, 2)]
    requests.append(Request(site.url("urgent", "/"), priority=9))
    await crawl.run(requests, AllAtOnce, **addon, CONCURRENT_REQUESTS=1)
    assert [hit.host for hit in site.hits] == ["urgent", "a", "b", "a", "b"]


@ensureDeferred
async def test_duplicates_are_filtered_and_counted_as_in_scrapy(site, crawl, addon, place):
    """The dupefilter and the scheduler/* stats work as before."""
    urls = site.pages("a", 3)
    spider = await crawl.run([*urls, urls[0], Request(urls[1], dont_filter=True)], **addon)
    assert sorted(spider.pages) == sorted([*urls, urls[1]])
    assert spider.stats["dupefilter/filtered"] == 1
    for name in ("enqueued", "dequeued", f"enqueued/{place}", f"dequeued/{place}"):
        assert spider.stats[f"scheduler/{name}"] == 4


@ensureDeferred
async def test_a_held_backlog_stays_put_with_no_polling(site, crawl, addon):
    """With no parking at all, other hosts finish, and the engine then sleeps until a forget."""
    site.behave = lambda hit: Reply(429, {"Retry-After": "600"}) if hit.host == "held" else Reply()
    held, well = site.pages("held", 40), site.pages("well", 10)
    crawler, done = crawl.start(held + well, **addon, POLITE_MAX_PARKED=0, CONCURRENT_REQUESTS=2)
    await crawl.sleep(10.25)
    assert sorted(crawler.spider.pages) == well
    assert not crawler.engine._slot.inprogress
    # Only the monitor's two timers are left, and the ones for the end of the hold.
    assert [left for left in sorted(timers.ours().values()) if left < 500] == about([0.75, 49.75])
    assert crawler.engine._slot.nextcall._call is None
    assert crawler.stats.get_value("scheduler/dequeued") == len(well) + 1
    site.behave = lambda _: Reply()
    await Throttle.from_crawler(crawler, "held.test").forget()
    assert sorted((await done).pages) == sorted(held + well)


@ensureDeferred
async def test_the_engine_is_woken_when_a_key_frees_up(site, crawl, addon):
    """The interval is kept and its waits counted, and nothing waits for the engine's heartbeat."""
    spider = await crawl.run(site.pages("a", 4), **addon, POLITE_KEYS={"a.test": {"interval": 2}})
    assert len(spider.pages) == 4
    assert site.gaps() == about([2, 2, 2])
    assert sum(n for name, n in spider.stats.items() if name.startswith("polite/wait_count/")) == 3


@ensureDeferred
async def test_a_delayed_request_does_not_hold_up_its_key(site, crawl, addon):
    """polite_delay waits as data, although the request is first by priority."""
    late = Request(site.url("a", "/late"), priority=9, meta={"polite_delay": 1})
    spider = await crawl.run([late, *site.pages("a", 2)], **addon)
    assert site.paths()[-1] == "/late"
    assert site.gaps() == about([0, 1])
    assert not [key for key in spider.responses[-1].meta if "polite" in key]


@ensureDeferred
async def test_a_bad_delay_reaches_the_errback(site, crawl, addon):
    """The scheduler neither raises nor drops the request."""
    spider = await crawl.run([Request(site.url("a", "/"), meta={"polite_delay": "soon"})], **addon)
    assert "polite_delay" in str(spider.errors[0])


@ensureDeferred
async def test_a_probe_comes_from_beyond_a_run_of_broken_pages(site, crawl, addon):
    """Once three have failed, the next request is not their neighbour."""
    site.behave = lambda hit: Reply(502 if int(hit.path.rpartition("/")[2]) < 5 else 200)
    requests = [Request(url, meta={"is_start_request": True}) for url in site.pages("a", 20)]
    await crawl.run(requests, AllAtOnce, **addon, POLITE_MAX_LOAD=100)
    assert [hit.status for hit in site.hits[:4]] == [502, 502, 502, 200]


@ensureDeferred
async def test_a_cache_hit_does_not_wait_behind_a_hold(site, crawl, clock, tmp_path):
    """Cached pages of a held key are served while the rest wait."""
    cached = {**ADDON, "HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}
    urls = site.pages("a", 3)
    await crawl.run(urls, **cached)
    site.behave = lambda hit: Reply(headers={"Retry-After": "600"}, body="\n".join(urls))
    spider = await crawl.run([site.url("a", "/new")], **cached)
    assert len(spider.pages) == 4
    assert (len(site.hits), clock.now) == (4, about(0))


@ensureDeferred
async def test_a_given_up_key_fails_loudly_if_the_queue_is_not_saved(site, crawl):
    """Every request reaches the errback as Throttled."""
    site.behave = lambda _: Reply(429, {"Retry-After": "9000"})
    spider = await crawl.run(site.pages("a", 5), **ADDON)
    assert len(site.hits) == 1
    assert [type(error) for error in spider.errors] == [Throttled] * 5


@ensureDeferred
async def test_max_wait_counts_from_the_moment_of_queueing(site, crawl, clock):
    """A key with max_wait goes straight to the gate, which refuses what cannot make it."""
    keys = {"a.test": {"interval": 60, "max_wait": 30}}
    spider = await crawl.run(site.pages("a", 4), **ADDON, POLITE_KEYS=keys)
    assert len(spider.pages) == 1
    assert [error.reason for error in spider.errors] == ["max_wait"] * 3
    assert clock.now == about(0)


@ensureDeferred
async def test_a_key_that_is_not_valid_unicode_is_queued(site, crawl, addon):
    """Its lone surrogate is escaped."""
    spider = await crawl.run([Request(site.url("a", "/"), meta={"polite_key": "\ud800"})], **addon)
    assert len(spider.pages) == 1
