"""scrapy_polite.RedisScheduler in crawls of this process that share a real Redis."""

import json
from collections import Counter

import pytest
import scrapy
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.dupefilters import BaseDupeFilter
from scrapy.utils.request import fingerprint
from scrapy_redis import queue as stock_queues
from scrapy_redis.dupefilter import RFPDupeFilter

from benchmarks import virtual_time
from scrapy_polite import Throttle
from tests.support.crawls import AllAtOnce, Recorder
from tests.support.shared_queue import (
    OLD_START_REQUESTS,
    PREFIX,
    FromRedis,
    at_hit,
    die,
    fleet_at,
    frontier_keys,
    serve_links,
    start_again,
)
from tests.support.site import Reply, about, come_back_in, keeps_interval, script

pytestmark = pytest.mark.filterwarnings(OLD_START_REQUESTS)


@pytest.fixture
def fleet(redis_server):
    return fleet_at(redis_server.url)


class AsksRedisItself(RFPDupeFilter):
    def request_seen(self, request):
        return not self.server.sadd(self.key, request.url.rstrip("/"))


@ensureDeferred
async def test_duplicates_are_dropped_and_identical_dont_filter_requests_are_not(
    site, crawl, fleet
):
    """The shared dupefilter works, with its signal, and scrapy-redis's stats are kept."""
    urls, dropped = site.pages("a", 3), []
    twins = [Request(site.url("a", "/twin"), dont_filter=True) for _ in range(2)]
    crawler, done = crawl.start([*urls, urls[0], *twins], **fleet)
    on_drop = lambda request: dropped.append(request.url)  # noqa: E731
    crawler.signals.connect(on_drop, scrapy.signals.request_dropped)
    spider = await done
    assert sorted(spider.pages) == [*urls, twins[0].url, twins[1].url]
    assert dropped == [urls[0]]
    assert spider.stats["scheduler/enqueued/redis"] == spider.stats["scheduler/dequeued/redis"] == 5


@ensureDeferred
async def test_a_projects_own_dupefilter_decides(site, crawl, fleet, redis_server):
    """Its request_seen is asked, and it is cleared with the queue."""
    urls = [site.url("a", "/x"), site.url("a", "/x/")]
    spider = await crawl.run(urls, **fleet, DUPEFILTER_CLASS=AsksRedisItself)
    assert spider.pages == urls[:1]
    assert not frontier_keys(redis_server)


class BinaryFingerprints(RFPDupeFilter):
    def request_fingerprint(self, request):
        return fingerprint(request)


class MadeForScrapy(BaseDupeFilter):
    def open(self):
        self.seen = set()

    def request_seen(self, request):
        was_seen = request.url in self.seen
        self.seen.add(request.url)
        return was_seen

    def log(self, request, spider):
        pass


@pytest.mark.parametrize("kind", [BinaryFingerprints, MadeForScrapy])
@ensureDeferred
async def test_other_dupefilters_work(site, crawl, fleet, kind):
    """A fingerprint may be bytes, and a dupefilter that expects open() gets it."""
    urls = site.pages("a", 2)
    spider = await crawl.run(urls * 2, **fleet, DUPEFILTER_CLASS=kind, REDIS_DECODE_RESPONSES=True)
    assert spider.pages == urls


class Faulty(AsksRedisItself):
    def request_seen(self, request):
        if request.url.endswith("/0"):
            raise KeyError("in request_seen")
        return super().request_seen(request)

    def log(self, request, spider):
        raise KeyError("in log")


@ensureDeferred
async def test_a_dupefilters_errors_strand_no_request(site, crawl, fleet, caplog):
    """They are logged, and a request that could not be judged counts as new."""
    urls = site.pages("a", 2)
    requests = [Request(url) for url in [*urls, urls[1]]]
    spider = await crawl.run(requests, AllAtOnce, **fleet, DUPEFILTER_CLASS=Faulty)
    assert (spider.pages, spider.stats["finish_reason"]) == (urls, "finished")
    assert "in request_seen" in caplog.text
    assert "in log" in caplog.text


@ensureDeferred
async def test_huge_priorities_keep_their_order_within_a_key(site, crawl, fleet):
    """A timestamp can be a priority, and any odd string a key."""
    priorities = [-(10**30), -(10**15) - 1, -(10**15), 0, 10**15, 10**15 + 1, 10**30]
    urls, meta = site.pages("a", len(priorities)), {"polite_key": "a b\n:é"}
    requests = [Request(u, priority=p, meta=meta) for u, p in zip(urls, priorities, strict=True)]
    assert (await crawl.run(requests, AllAtOnce, **fleet)).pages == urls[::-1]


@ensureDeferred
async def test_persist_and_flush_on_start(site, crawl, fleet, redis_server):
    """A persisted crawl is remembered until a flush, and one that is not leaves nothing."""
    urls, persist = site.pages("a", 2), {**fleet, "SCHEDULER_PERSIST": True}
    assert len((await crawl.run(urls, **persist)).pages) == 2
    assert len((await crawl.run(urls, **persist)).pages) == 0
    assert len((await crawl.run(urls, **fleet, SCHEDULER_FLUSH_ON_START=True)).pages) == 2
    assert not frontier_keys(redis_server)


@pytest.mark.parametrize("kind", ["PriorityQueue", "FifoQueue", "LifoQueue"])
@ensureDeferred
async def test_a_scrapy_redis_queue_is_taken_over(site, crawl, fleet, redis_server, kind, caplog):
    """Its requests are fetched in its order, and one that cannot be read is kept and reported."""
    queue = getattr(stock_queues, kind)(redis_server.client, Recorder(), "%(spider)s:requests")
    urls = site.pages("a", 4)
    for number, url in enumerate(urls):
        queue.push(Request(url, priority=-number if kind == "PriorityQueue" else 0))
    queue._encode_request = lambda _: b"not a pickle"
    queue.push(Request(urls[0]))
    spider = await crawl.run(**fleet, SCHEDULER_QUEUE_CLASS=f"scrapy_redis.queue.{kind}")
    assert spider.pages == (urls[::-1] if kind == "LifoQueue" else urls)
    kept = redis_server.client.hvals(f"{PREFIX}set_aside")
    assert kept == [b"not a pickle"]
    assert "cannot be read" in caplog.text


@ensureDeferred
async def test_delays_retries_and_unserializable_requests(site, crawl, fleet):
    """A delayed request lets its key go on, and one that cannot be stored is fetched here."""
    site.behave = lambda hit: Reply(502 if site.paths() == ["/flaky"] else 200)
    late = Request(site.url("a", "/late"), priority=9, meta={"polite_delay": 60})
    odd = Request(site.url("b", "/odd"), meta={"function": lambda: None, "polite_delay": 30})
    await crawl.run([late, site.url("a", "/flaky"), odd, odd.copy()], **fleet)
    assert site.paths() == ["/flaky", "/flaky", "/odd", "/late"]
    assert [hit.start - site.hits[0].start for hit in site.hits[2:]] == about([30, 60])


@ensureDeferred
async def test_a_redis_spider_reads_start_urls_while_a_key_is_held(
    site, crawl, fleet, redis_server
):
    """New work is not kept waiting by a backlog, and a forget from outside ends the hold."""
    site.behave = script(come_back_in(600))
    held, well = site.url("held", "/"), site.url("well", "/")
    redis_server.client.lpush("recorder:start_urls", json.dumps({"url": held}))
    crawler, done = crawl.start(spider=FromRedis, **fleet, MAX_IDLE_TIME_BEFORE_CLOSE=1)
    await crawl.until(lambda: site.hits)
    redis_server.client.lpush("recorder:start_urls", json.dumps({"url": well}))
    await crawl.until(lambda: crawler.spider.pages == [well])
    with Throttle.from_settings(fleet, "held.test") as throttle:
        throttle.forget()
    assert (await done).pages == [well, held]
    assert site.hits[-1].start - site.hits[0].end < 600


@ensureDeferred
async def test_a_bad_start_url_costs_no_other(site, crawl, fleet, redis_server, caplog):
    """It is logged, and the rest of its batch is fetched."""
    urls = site.pages("a", 2)
    entries = [json.dumps({"url": url}) for url in (urls[0], "no scheme", urls[1])]
    redis_server.client.rpush("recorder:start_urls", *entries)
    spider = await crawl.run(spider=FromRedis, **fleet, MAX_IDLE_TIME_BEFORE_CLOSE=10)
    assert sorted(spider.pages) == urls
    assert "Missing scheme" in caplog.text


class ReadsAsItCloses(FromRedis):
    def pop_list_queue(self, key, count):
        found = super().pop_list_queue(key, count)
        self.has_read = True
        virtual_time.running.sleep(1)  # this is a thread, so the loop goes on
        return found


@ensureDeferred
async def test_start_urls_read_while_closing_go_back(site, crawl, fleet, redis_server):
    """They are in Redis again, in their order."""
    entries = [json.dumps({"url": url}).encode() for url in site.pages("a", 3)]
    redis_server.client.rpush("recorder:start_urls", *entries)
    crawler, done = crawl.start(spider=ReadsAsItCloses, **fleet)
    await crawl.until(lambda: hasattr(crawler.spider, "has_read"))
    crawl.close(crawler)
    await done
    assert redis_server.client.lrange("recorder:start_urls", 0, -1) == entries


@pytest.mark.parametrize("robots", [False, True])
@ensureDeferred
async def test_held_keys_cost_a_worker_nothing(site, crawl, fleet, robots):
    """More keys are held than it has download places, and it still fetches the rest."""
    site.behave = lambda hit: Reply(
        200 if hit.host == "well" else 503, {"Retry-After": "0" if hit.host == "well" else "600"}
    )
    sick = [url for number in range(5) for url in site.pages(f"sick{number}", 3)]
    options = {"CONCURRENT_REQUESTS": 2, "ROBOTSTXT_OBEY": robots, "CLOSESPIDER_ITEMCOUNT": 1}
    crawler, done = crawl.start(sick + site.pages("well", 5), **fleet, **options)
    await crawl.until(lambda: len(crawler.spider.pages) == 5)
    crawler.signals.send_catch_log(scrapy.signals.item_scraped, item={}, spider=crawler.spider)
    await done
    assert sum(hit.status == 503 for hit in site.hits) == 5


@ensureDeferred
async def test_a_given_up_key_stays_in_a_persisted_queue(site, crawl, fleet):
    """Both workers close with our reason, and a later run waits for the rest of the hold."""
    site.behave = script(come_back_in(7300, 503))
    urls, persist = site.pages("a", 5), {**fleet, "SCHEDULER_PERSIST": True}
    for done in [crawl.run(urls, **persist) for _ in range(2)]:
        spider = await done
        assert (spider.errors, spider.stats["finish_reason"]) == ([], "polite_gave_up")
    await crawl.sleep(7280)
    assert sorted((await crawl.run(**persist, POLITE_MAX_HOLD=7300)).pages) == urls
    assert site.gaps()[0] == about(7300)


@pytest.mark.parametrize(
    ("serializer", "value"),
    [("pickle", lambda: None), ("marshal", Counter())],
    ids=["pickle", "own"],
)
@ensureDeferred
async def test_a_given_up_request_that_cannot_be_stored_fails(
    site, crawl, fleet, serializer, value
):
    """Its errback is told, since the fleet's serializer could not keep it for a later run."""
    site.behave = lambda _: come_back_in(7300, 503)
    requests = [Request(url, meta={"value": value}) for url in site.pages("a", 3)]
    options = {"SCHEDULER_PERSIST": True, "SCHEDULER_SERIALIZER": serializer}
    spider = await crawl.run(requests, **fleet, **options)
    assert (len(spider.errors), len(site.hits)) == (3, 1)
    assert spider.stats["finish_reason"] == "polite_gave_up"


@ensureDeferred
async def test_an_idle_worker_stays_while_a_peer_holds_a_lease(site, crawl, fleet, redis_server):
    """A late worker shares in what the slow page yields, and only the last one out clears."""
    urls = [url for number in range(4) for url in site.pages(f"h{number}", 4)]
    index, page = Reply(body="\n".join(urls), latency=10), Reply(latency=1)
    site.behave = lambda hit: index if hit.path == "/" else page
    # With one place it leaves keys free, so the late worker has no race to win.
    first = crawl.run([site.url("index", "/")], **fleet, CONCURRENT_REQUESTS=1)
    await crawl.until(lambda: site.hits)
    late = await crawl.run(**fleet)
    assert late.pages
    assert sorted([*(await first).pages[1:], *late.pages]) == sorted(urls)
    assert not frontier_keys(redis_server)


@ensureDeferred
async def test_a_worker_that_leaves_early_does_not_clear_the_queue(site, crawl, fleet):
    """What it queued stays, and its peer finishes the crawl."""
    urls = site.pages("a", 8)
    first = crawl.run(urls, **fleet, DOWNLOAD_DELAY=1, CLOSESPIDER_TIMEOUT=3)
    await crawl.until(lambda: site.hits)
    stays = await crawl.run(**fleet, DOWNLOAD_DELAY=1)
    leaves = await first
    assert leaves.stats["finish_reason"] == "closespider_timeout"
    assert sorted(stays.pages + leaves.pages) == urls


@ensureDeferred
async def test_a_paused_worker_gives_back_what_it_has_not_begun(site, crawl, fleet, redis_server):
    """Its peer waits neither for the key nor for the request."""
    urls, client = site.pages("a", 3), redis_server.client
    paused, done = crawl.start([Request(url, meta={"polite_delay": 2}) for url in urls], **fleet)
    await crawl.sleep(1)
    paused.engine.pause()
    await crawl.until(lambda: client.keys(f"{PREFIX}leased:*"))
    peer = await crawl.run(**fleet, CLOSESPIDER_TIMEOUT=10)
    paused.engine.unpause()
    assert (peer.pages, peer.stats["finish_reason"]) == (urls, "finished")
    assert (await done).pages == []


@ensureDeferred
async def test_an_emptied_redis_is_not_reported_as_finished(site, crawl, fleet, redis_server):
    """The crawl closes with a reason that says what happened."""
    at_hit(site, 2, redis_server.client.flushall)
    assert (await crawl.run(site.pages("a", 20), **fleet)).stats[
        "finish_reason"
    ] == "polite_queue_lost"


@ensureDeferred
async def test_a_newer_queue_is_refused_by_name(site, crawl, fleet, redis_server, caplog):
    """Nothing is sent, and nothing in Redis is changed."""
    redis_server.client.hset(f"{PREFIX}meta", "format", 4)
    spider = await crawl.run(site.pages("a", 1), **fleet)
    assert "is in format 4" in caplog.text
    assert (spider.pages, len(frontier_keys(redis_server))) == ([], 1)


@ensureDeferred
async def test_a_redis_that_stays_away_closes_the_crawl(
    site, crawl, redis_server, virtual_redis, caplog
):
    """The reason is ours, and the log counts the requests that never reached it."""
    cable = virtual_redis.cable(redis_server.url, is_cut=True)
    spider = await crawl.run(site.pages("a", 2), **fleet_at(cable.url))
    assert spider.stats["finish_reason"] == "polite_store_unreachable"
    assert "has been unreachable for 900 s" in caplog.text
    assert "2 requests did not reach it" in caplog.text


@ensureDeferred
async def test_a_request_that_keeps_killing_workers_is_set_aside(
    site, crawl, redis_server, virtual_redis, caplog
):
    """After three deaths it is kept, the other pages are fetched, and the crawl says so."""
    urls = [site.url("a", "/poison"), *site.pages("a", 3), *site.pages("b", 3)]

    def behave(hit):
        if hit.path == "/poison":
            die(crawler, cable)
        return Reply()

    start, pages = serve_links(site, urls, behave), set()
    for _ in range(4):
        assert "set aside" not in caplog.text
        cable = virtual_redis.cable(redis_server.url)
        crawler, done = crawl.start(start, **fleet_at(cable.url))
        pages.update((spider := await done).pages)
    assert site.paths().count("/poison") == 3
    assert "/poison> is set aside" in caplog.text
    assert spider.stats["finish_reason"] == "polite_queue_lost"
    assert "Pages are missing" in caplog.text
    assert pages >= {*start, *urls[1:]}
    assert redis_server.client.hlen(f"{PREFIX}set_aside") == 1


@pytest.mark.parametrize("how", ["cut off", "restarted"])
@ensureDeferred
async def test_workers_ride_out_an_absent_redis(
    site, crawl, clock, redis_server, virtual_redis, caplog, how
):
    """It is away for two leases. No worker is taken for dead, and the loop does not wait for it."""
    urls, cable = site.pages("a", 6) + site.pages("b", 6), virtual_redis.cable(redis_server.url)
    start = serve_links(site, urls, lambda _: Reply(latency=0.5))
    runs = [crawl.run(start, **fleet_at(cable.url), DOWNLOAD_DELAY=1) for _ in range(2)]
    await crawl.until(lambda: len(site.hits) > 4)
    cable.is_cut = how == "cut off"
    if how == "restarted":
        redis_server.kill()
    since = clock.now
    for _ in range(60):
        await crawl.sleep(1)
    assert clock.now - since == about(60)
    assert caplog.text.count("The queue in") >= 2
    cable.is_cut = False
    if how == "restarted":
        start_again(redis_server)
    spiders = [await done for done in runs]
    assert sorted(page for each in spiders for page in each.pages) == sorted(start + urls)
    assert [each.stats["finish_reason"] for each in spiders] == ["finished"] * 2
    assert keeps_interval([hit for hit in site.hits if hit.host == "a"], 1)
    assert "fell silent" not in caplog.text
