"""scrapy_polite.RedisScheduler with real Redis: in this process, and in workers that get killed."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import scrapy
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.dupefilters import BaseDupeFilter
from scrapy.utils.request import fingerprint
from scrapy_redis import queue as stock_queues
from scrapy_redis.dupefilter import RFPDupeFilter
from scrapy_redis.spiders import RedisSpider

from scrapy_polite import Throttle
from scrapy_polite.frontier.messages import Reply as SyncReply
from scrapy_polite.frontier.poller import Poller
from scrapy_polite.frontier.spares import Overflow
from tests.support.crawls import QUIET, AllAtOnce, Recorder
from tests.support.site import Reply
from tests.support.workers import wait_until

# Scrapy 2.14 warns of scrapy-redis's own spider.
pytestmark = pytest.mark.filterwarnings("ignore:scrapy_redis.spiders.RedisMixin .*start_requests")


@pytest.fixture
def fleet(redis_server):
    return {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}


def frontier_keys(redis_server):
    stores_own = (b"polite:key:", b"polite:waiting:")  # these expire by themselves
    return [key for key in redis_server.client.scan_iter() if not key.startswith(stores_own)]


def serve_links(site, urls, other=lambda _: Reply()):
    site.behave = lambda hit: Reply(body="\n".join(urls)) if hit.path == "/" else other(hit)
    return [site.url("index", "/")]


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
    requests, options = [Request(url) for url in [*urls, urls[1]]], {"CLOSESPIDER_TIMEOUT": 3}
    spider = await crawl.run(requests, AllAtOnce, **fleet, **options, DUPEFILTER_CLASS=Faulty)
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
    kept = redis_server.client.hvals("polite:frontier:recorder:requests:set_aside")
    assert kept == [b"not a pickle"]
    assert "cannot be read" in caplog.text


@ensureDeferred
async def test_delays_retries_and_unserializable_requests(site, crawl, fleet):
    """A delayed request lets its key go on, and one that cannot be stored is fetched here."""
    site.behave = lambda hit: Reply(502 if site.paths() == ["/flaky"] else 200)
    late = Request(site.url("a", "/late"), priority=9, meta={"polite_delay": 1.5})
    odd = Request(site.url("b", "/odd"), meta={"function": lambda: None, "polite_delay": 0.3})
    spider = await crawl.run([late, site.url("a", "/flaky"), odd, odd.copy()], **fleet)
    assert Counter(site.paths()) == {"/flaky": 2, "/odd": 1, "/late": 1}
    assert spider.pages[-1] == late.url


class FromRedis(RedisSpider, Recorder):
    name = "recorder"

    def make_request_from_data(self, data):
        return Request(json.loads(data)["url"])

    def closed(self, reason):
        self.server.connection_pool.disconnect()


@ensureDeferred
async def test_a_redis_spider_reads_start_urls_while_a_key_is_held(
    site, crawl, fleet, redis_server
):
    """New work is not kept waiting by a backlog, and a forget from outside ends the hold."""
    site.behave = lambda _: Reply(429, {"Retry-After": "600"}) if len(site.hits) == 1 else Reply()
    held, well = site.url("held", "/"), site.url("well", "/")
    redis_server.client.lpush("recorder:start_urls", json.dumps({"url": held}))
    crawler, done = crawl.start(spider=FromRedis, **fleet, MAX_IDLE_TIME_BEFORE_CLOSE=1)
    await crawl.until(lambda: site.hits)
    redis_server.client.lpush("recorder:start_urls", json.dumps({"url": well}))
    await crawl.until(lambda: crawler.spider.pages == [well])
    with Throttle.from_settings(fleet, "held.test") as throttle:
        throttle.forget()
    assert (await done).pages == [well, held]


@ensureDeferred
async def test_a_bad_start_url_costs_no_other(site, crawl, fleet, redis_server, caplog):
    """It is logged, and the rest of its batch is fetched."""
    urls = site.pages("a", 2)
    entries = [json.dumps({"url": url}) for url in (urls[0], "no scheme", urls[1])]
    redis_server.client.rpush("recorder:start_urls", *entries)
    limits = {"CLOSESPIDER_PAGECOUNT": 2, "CLOSESPIDER_TIMEOUT": 5}
    assert sorted((await crawl.run(spider=FromRedis, **fleet, **limits)).pages) == urls
    assert "Missing scheme" in caplog.text


class ReadsAsItCloses(FromRedis):
    def pop_list_queue(self, key, count):
        found = super().pop_list_queue(key, count)
        self.has_read = True
        wait_until(lambda: self.crawler.engine._slot.closing)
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
    """Both workers close with our reason, and a later run fetches the pages."""
    site.behave = lambda _: Reply(503, {"Retry-After": "3"})
    urls, persist = site.pages("a", 5), {**fleet, "SCHEDULER_PERSIST": True}
    for done in [crawl.run(urls, **persist, POLITE_MAX_HOLD=1) for _ in range(2)]:
        spider = await done
        assert (spider.errors, spider.stats["finish_reason"]) == ([], "polite_gave_up")
    site.behave = lambda _: Reply()
    assert sorted((await crawl.run(**persist)).pages) == urls
    assert site.gaps()[0] > 2.9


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
    site.behave = lambda _: Reply(503, {"Retry-After": "600"})
    requests = [Request(url, meta={"value": value}) for url in site.pages("a", 3)]
    options = {"SCHEDULER_PERSIST": True, "SCHEDULER_SERIALIZER": serializer, "POLITE_MAX_HOLD": 1}
    spider = await crawl.run(requests, **fleet, **options, CLOSESPIDER_TIMEOUT=10)
    assert (len(spider.errors), len(site.hits)) == (3, 1)
    assert spider.stats["finish_reason"] == "polite_gave_up"


@ensureDeferred
async def test_an_idle_worker_stays_while_a_peer_holds_a_lease(site, crawl, fleet, redis_server):
    """A late worker shares in what the slow page yields, and only the last one out clears."""
    urls = [url for number in range(4) for url in site.pages(f"h{number}", 15)]
    index, page = Reply(body="\n".join(urls), latency=1), Reply(latency=0.1)
    site.behave = lambda hit: index if hit.path == "/" else page
    # With one place it leaves keys free, so the late worker has no race to win.
    first = crawl.run([site.url("index", "/")], **fleet, DOWNLOAD_DELAY=0.1, CONCURRENT_REQUESTS=1)
    await crawl.until(lambda: site.hits)
    late = await crawl.run(**fleet, DOWNLOAD_DELAY=0.1)
    assert late.pages
    assert sorted([*(await first).pages[1:], *late.pages]) == sorted(urls)
    assert not frontier_keys(redis_server)


@ensureDeferred
async def test_a_worker_that_leaves_early_does_not_clear_the_queue(site, crawl, fleet):
    """What it held goes back, and its peer finishes the crawl."""
    urls = site.pages("a", 12)
    stays = crawl.run(urls, **fleet, DOWNLOAD_DELAY=0.1)
    leaves = await crawl.run(**fleet, DOWNLOAD_DELAY=0.1, CLOSESPIDER_TIMEOUT=0.5)
    assert sorted((await stays).pages + leaves.pages) == sorted(urls)


@ensureDeferred
async def test_a_paused_worker_gives_back_what_it_has_not_begun(site, crawl, fleet):
    """Its peer waits neither for the key nor for the request."""
    urls = site.pages("a", 3)
    requests = [Request(url, meta={"polite_delay": 0.2}) for url in urls]
    paused, done = crawl.start(requests, **fleet)
    await crawl.until(lambda: crawl.stat(paused, "scheduler/enqueued") == len(urls))
    paused.engine.pause()
    await crawl.until(
        lambda: crawl.scheduler(paused)._at_hand or crawl.stat(paused, "scheduler/dequeued")
    )
    peer = await crawl.run(**fleet, CLOSESPIDER_TIMEOUT=5)
    paused.engine.unpause()
    await crawl.close(paused)
    assert sorted(peer.pages + (await done).pages) == urls
    assert peer.stats["finish_reason"] == "finished"


def test_the_shell_is_no_worker(site, fleet, redis_server, tmp_path):
    """It fetches its own request, and neither takes from the fleet's queue nor clears it."""
    redis_server.client.zadd("default:requests", {b"theirs": 0})
    settings = {**fleet, **QUIET, "ADDONS": '{"scrapy_polite.Addon": 100}'}
    options = [f"--set={name}={value}" for name, value in settings.items()]
    url = site.url("a", "/").replace("a.test", "127.0.0.1")
    command = [sys.executable, "-m", "scrapy", "shell", *options, url, "-c", "response.status"]
    assert subprocess.check_output(command, cwd=tmp_path, timeout=30).strip() == b"200"
    assert frontier_keys(redis_server) == [b"default:requests"]


@ensureDeferred
async def test_an_emptied_redis_is_not_reported_as_finished(site, crawl, fleet, redis_server):
    """The crawl closes with a reason that says what happened."""
    done = crawl.run(site.pages("a", 20), **fleet, DOWNLOAD_DELAY=0.3)
    await crawl.until(lambda: len(site.hits) == 2)
    redis_server.client.flushall()
    assert (await done).stats["finish_reason"] == "polite_queue_lost"


@ensureDeferred
async def test_a_newer_queue_is_refused_by_name(site, crawl, fleet, redis_server, caplog):
    """Nothing is sent, and nothing in Redis is changed."""
    redis_server.client.hset("polite:frontier:recorder:requests:meta", "format", 4)
    spider = await crawl.run(site.pages("a", 1), **fleet)
    assert "is in format 4" in caplog.text
    assert (spider.pages, len(frontier_keys(redis_server))) == ([], 1)


@ensureDeferred
async def test_a_redis_that_stays_away_closes_the_crawl(site, crawl, fleet, redis_server, caplog):
    """The reason is ours, and the log counts the requests that never reached it."""
    redis_server.kill()
    spider = await crawl.run(site.pages("a", 2), **fleet, POLITE_GIVE_UP_AFTER=0.5)
    assert spider.stats["finish_reason"] == "polite_store_unreachable"
    assert "2 requests did not reach it" in caplog.text


@pytest.mark.parametrize("how", ["in a download", "in a callback", "with Ctrl-C"])
def test_nothing_is_lost_when_a_worker_dies(site, worker, fleet, how):
    """Whatever the first worker held is fetched by the second."""
    urls = [url for host in "ab" for url in site.pages(host, 8)]

    def behave(hit):
        if site.hits.index(hit) != 4:
            return Reply()
        return Reply(body="die") if how == "in a callback" else Reply(latency=60)

    options = {**fleet, "SCHEDULER_PERSIST": True, "POLITE_LEASE": 1, "POLITE_SHUTDOWN_GRACE": 0.1}
    first = worker(serve_links(site, urls, behave), **options)
    wait_until(lambda: len(site.hits) > 4)
    if how != "in a callback":
        first.process.send_signal(signal.SIGINT if how == "with Ctrl-C" else signal.SIGKILL)
    first.finish()
    second = worker(**options).finish()
    assert set(first.pages + second.pages) >= set(urls)
    assert second.summary["reason"] == "finished"


def test_a_request_that_keeps_killing_workers_is_set_aside(site, worker, fleet, redis_server):
    """After three deaths it is kept, the other pages are fetched, and the crawl says so."""
    urls = [site.url("a", "/poison"), *site.pages("a", 3), *site.pages("b", 3)]
    start = serve_links(site, urls, lambda hit: Reply(body="die" * (hit.path == "/poison")))
    workers = [worker(start, **fleet, POLITE_LEASE=0.5).finish() for _ in range(4)]
    assert site.paths().count("/poison") == 3
    assert "/poison> is set aside" in workers[-1].log
    assert workers[-1].summary["reason"] == "polite_queue_lost"
    assert "Pages are missing" in workers[-1].log
    assert {page for each in workers for page in each.pages} == {*start, *urls[1:]}
    assert redis_server.client.hlen("polite:frontier:job:requests:set_aside") == 1


@pytest.mark.parametrize("how", ["frozen", "restarted"])
def test_workers_ride_out_an_absent_redis(site, worker, fleet, redis_server, how):
    """Nothing is lost, and the loop does not wait for Redis."""
    urls = [url for host in "ab" for url in site.pages(host, 25)]
    options = {**fleet, "SCHEDULER_PERSIST": True, "DOWNLOAD_DELAY": 0.1, "POLITE_LEASE": 3}
    workers = [worker(serve_links(site, urls), **options) for _ in range(2)]
    wait_until(lambda: len(site.hits) > 10 and all(each.events("started") for each in workers))
    redis_server.freeze() if how == "frozen" else redis_server.kill()
    wait_until(lambda: all("is unreachable" in each.log for each in workers))
    time.sleep(2)  # so that the absence lasts past half of a lease
    redis_server.thaw() if how == "frozen" else redis_server.start()
    pages = [page for each in workers for page in each.finish().pages if "/page/" in page]
    assert set(pages) == set(urls)
    assert [each.summary["reason"] for each in workers] == ["finished"] * 2
    assert max(each.summary["longest_stall"] for each in workers) < 2


def test_idle_workers_leave_the_watch_to_one_and_poll_less(monkeypatch):
    """The winner of a race wakes at the next free time; a loser skips it, and backs off."""
    monkeypatch.setattr("scrapy_polite.frontier.poller.random.uniform", lambda *_: 1)
    exchange = SimpleNamespace(want=1, has_left=False, is_leaving=False, is_behind=False)
    exchange.overflow = Overflow()
    poller = Poller(exchange, None, 30, lambda _: None)

    def rest(**told):
        exchange.sync = lambda: SyncReply(**{"peers": 7, **told})
        return poller.work()

    assert [rest(next_in=0.1, found_due=True) for _ in range(2)] == [0.1, 0.1]
    assert [rest(next_in=0.1) for _ in range(3)] == [0.8, 0.1, 1.6]
    assert [rest(), rest(had_news=True), rest(peers=0)] == [1.6, 0.4, 0.4]
