"""Redis as it is run in production. A fault is ridden out, or the crawl does not say "finished"."""

import json
import pickle
from contextlib import ExitStack, closing

import pytest
import scrapy
from pytest_twisted import ensureDeferred
from redis import ResponseError
from scrapy import Request
from scrapy.exceptions import DontCloseSpider

from benchmarks.chaos.saved_queue import saved_urls
from benchmarks.harness.relay import Relay
from scrapy_polite.stores.redis import Connection
from tests.support.crawls import Recorder
from tests.support.servers import RedisServer, free_port
from tests.support.shared_queue import (
    OLD_START_REQUESTS,
    PREFIX,
    FromRedis,
    at_hit,
    fleet_at,
    start_again,
)
from tests.support.site import Reply, come_back_in
from tests.support.workers import ROOT, wait_until

pytestmark = pytest.mark.filterwarnings(OLD_START_REQUESTS)


@pytest.fixture
def fleet(redis_server):
    return fleet_at(redis_server.url, SCHEDULER_PERSIST=True)


@pytest.fixture
def start_redis(tmp_path_factory):
    with ExitStack() as stack:

        def start(*options):
            server = RedisServer(tmp_path_factory.mktemp("redis"), *options)
            stack.callback(server.kill)
            return server

        yield start


def two_hosts(site):
    return site.pages("a", 5) + site.pages("b", 5)


async def save_queue(crawl, site, fleet):
    """Leaves 10 requests in Redis, less those that the run fetched, which it returns."""
    crawler, done = crawl.start(two_hosts(site), **fleet, DOWNLOAD_DELAY=0.5)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued") == 10)
    crawl.close(crawler)
    return (await done).pages


@ensureDeferred
async def test_workers_follow_a_failover(site, crawl, start_redis):
    """The old primary stays up as a replica, and the address now leads to the new one."""
    old = start_redis("--repl-diskless-sync-delay", "0")
    new = start_redis("--replicaof", "127.0.0.1", str(old.port))
    wait_until(lambda: old.client.info().get("slave0", {}).get("state") == "online")

    def fail_over():
        old.client.execute_command("FAILOVER")
        wait_until(lambda: new.client.info()["role"] == "master")
        address.target = new.port

    at_hit(site, 5, fail_over)
    with Relay(old.port) as address:
        spider = await crawl.run(two_hosts(site), **fleet_at(f"redis://127.0.0.1:{address.port}"))
    assert set(spider.pages) == set(two_hosts(site))
    assert (spider.stats["finish_reason"], old.client.info()["role"]) == ("finished", "slave")


@pytest.mark.parametrize(
    "evicted", ["queue:*", "free waiting", "places", "leased:* workers", "reply:*", "[flpqw]*"]
)
@ensureDeferred
async def test_an_evicted_index_is_built_again(site, crawl, fleet, redis_server, evicted):
    """Only the requests themselves cannot be, so every page is fetched."""
    fetched, client = await save_queue(crawl, site, fleet), redis_server.client

    def evict():
        for pattern in evicted.split():
            client.unlink("nothing", *client.keys(PREFIX + pattern))

    at_hit(site, len(site.hits) + 3, evict)
    spider = await crawl.run(**fleet)
    assert {*fetched, *spider.pages} == set(two_hosts(site))
    assert spider.stats["finish_reason"] == "finished"


@pytest.mark.parametrize("evicted", ["requests", "requests meta", "requests places"])
@ensureDeferred
async def test_evicted_requests_are_never_finished(
    site, crawl, fleet, redis_server, evicted, caplog
):
    """Every run says so, until the user starts over or accepts the loss as the log explains."""
    await save_queue(crawl, site, fleet)
    redis_server.client.unlink(*(PREFIX + name for name in evicted.split()))
    for _ in range(2):
        assert (await crawl.run(**fleet)).stats["finish_reason"] == "polite_queue_lost"
    assert f"HDEL {PREFIX}meta lost" in caplog.text
    if evicted == "requests":
        redis_server.client.hdel(f"{PREFIX}meta", "lost")
        assert (await crawl.run(**fleet)).stats["finish_reason"] == "finished"
    again = await crawl.run(two_hosts(site), **fleet, SCHEDULER_FLUSH_ON_START=True)
    assert (len(again.pages), again.stats["finish_reason"]) == (10, "finished")


@pytest.mark.parametrize(("policy", "warns"), [("allkeys-lru", True), ("noeviction", False)])
@ensureDeferred
async def test_a_policy_that_can_evict_the_queue_gets_a_warning(
    crawl, fleet, redis_server, caplog, policy, warns
):
    """It comes at the start, and names the policy to use."""
    redis_server.client.config_set("maxmemory-policy", policy)
    await crawl.run(**fleet)
    assert ("Set it to noeviction" in caplog.text) == warns


@pytest.mark.parametrize("remembers", [True, False])
@ensureDeferred
async def test_a_restart_from_an_older_snapshot(site, crawl, start_redis, remembers):
    """The worker queues again what the snapshot lacks, or else does not report "finished"."""
    server = start_redis("--appendonly", "no")
    meta = {} if remembers else {"ballast": bytes(1_000_000)}  # it remembers its last 3 MB

    def restart():
        server.kill()
        start_again(server)

    at_hit(site, 4, restart)
    settings = fleet_at(server.url, SCHEDULER_IDLE_BEFORE_CLOSE=5)
    crawler, done = crawl.start([site.url("index", "/")], **settings)
    await crawl.sleep(1)
    server.client.save()
    for url in two_hosts(site):
        crawler.engine.crawl(Request(url, meta=meta))
    spider = await done
    assert spider.stats["finish_reason"] == ("finished" if remembers else "polite_queue_lost")
    assert (set(spider.pages) >= set(two_hosts(site))) == remembers


@ensureDeferred
async def test_a_full_redis_is_drained(site, crawl, fleet, redis_server, caplog):
    """It is over its maxmemory for the whole run, and is not called unreachable."""
    fetched = await save_queue(crawl, site, fleet)
    redis_server.client.config_set("maxmemory", 1)
    spider = await crawl.run(two_hosts(site), **fleet)
    assert sorted(fetched + spider.pages) == sorted(two_hosts(site))
    assert spider.stats["finish_reason"] == "finished"
    assert "unreachable" not in caplog.text


@pytest.mark.parametrize("gets_room", [True, False])
@ensureDeferred
async def test_links_that_find_no_room_are_not_lost(
    site, crawl, fleet, redis_server, caplog, gets_room
):
    """They wait in the worker while other pages go on. Their page stays queued until they are."""
    links, client = site.pages("late", 3), redis_server.client
    fetched = await save_queue(crawl, site, fleet)
    index = next(url for url in site.pages("a", 5) if url not in fetched)

    def behave(hit):
        # A page that is answered before the links are queued might be their source, and stays too.
        # So the other host is slow until then, which leaves some of its pages for afterwards.
        is_slow = hit.host == "b" and "reached its maxmemory" not in caplog.text
        is_index = site.url(hit.host, hit.path) == index
        return Reply(body="\n".join(links) * is_index, latency=0.5 * is_slow)

    site.behave = behave
    client.config_set("maxmemory", 1)
    crawler, done = crawl.start(**fleet, POLITE_GIVE_UP_AFTER=30)
    await crawl.until(lambda: "reached its maxmemory" in caplog.text)
    await crawl.until(lambda: len(fetched + crawler.spider.pages) == 10)
    if not gets_room:
        assert (await done).stats["finish_reason"] == "polite_queue_full"
        assert 0 < client.hlen(f"{PREFIX}requests") < 10 - len(fetched)
    client.config_set("maxmemory", 0)
    spider = await (done if gets_room else crawl.run(**fleet))
    assert set(spider.pages) >= set(links)
    assert spider.stats["finish_reason"] == "finished"


@ensureDeferred
async def test_more_links_than_one_message_holds_wait_for_room(
    site, crawl, fleet, redis_server, caplog
):
    """Once there is room, all of them are queued, and only then is their page done."""
    client, links = redis_server.client, [site.url("late", f"/{n}") for n in range(520)]

    def behave(hit):
        if hit.host == "late":
            return come_back_in(3000)
        client.config_set("maxmemory", 1)
        return Reply(body="\n".join(links))

    site.behave = behave
    crawler, done = crawl.start([site.url("index", "/")], **fleet)
    await crawl.sleep(2)
    assert "reached its maxmemory" in caplog.text
    assert saved_urls(client) == {site.url("index", "/")}
    client.config_set("maxmemory", 0)
    await crawl.sleep(2)
    await crawl.close(crawler)
    await done
    assert saved_urls(client) == set(links)


@pytest.mark.parametrize("stays_open", [False, True])
@ensureDeferred
async def test_a_duplicate_from_spider_idle_is_no_livelock(
    site, crawl, fleet, redis_server, stays_open
):
    """The crawl ends, as in Scrapy. One that is kept open does not ask Redis each time."""
    idles = []

    def schedule_again():
        idles.append(crawler.engine.crawl(Request(site.url("a", "/"))))
        if stays_open and len(idles) < 200:
            raise DontCloseSpider

    crawler, done = crawl.start([site.url("a", "/")], **fleet)
    crawler.signals.connect(schedule_again, scrapy.signals.spider_idle)
    assert (await done).stats["finish_reason"] == "finished"
    assert redis_server.client.info("commandstats")["cmdstat_evalsha"]["calls"] < 150


@ensureDeferred
async def test_a_redis_spider_closes_when_its_queue_is_lost(site, crawl, fleet, redis_server):
    """It would otherwise wait for start URLs for ever."""
    client = redis_server.client
    client.rpush("recorder:start_urls", *(json.dumps({"url": url}) for url in two_hosts(site)))
    at_hit(site, 3, client.flushall)
    assert (await crawl.run(spider=FromRedis, **fleet)).stats[
        "finish_reason"
    ] == "polite_queue_lost"


@pytest.mark.parametrize("role", ["POLITE_STORE", "REDIS_URL"])
@ensureDeferred
async def test_a_cluster_is_refused_by_name(site, crawl, start_redis, caplog, role):
    """Nothing is sent, even to the one host that it could have served."""
    node = start_redis("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    settings = fleet_at(node.url) if role == "REDIS_URL" else {role: node.url}
    spider = await crawl.run(site.pages("a", 1), **settings)
    assert (spider.stats["finish_reason"], site.hits) == ("polite_store_unreachable", [])
    assert "Redis Cluster" in caplog.text


def test_a_script_returns_its_error(redis_server):
    """Redis 6 garbles an error that a script raises, so a failover would pass for a bad login."""
    with closing(Connection.from_url(redis_server.url)) as connection:
        redis_server.client.set("text", "a")
        with pytest.raises(ResponseError, match=r"WRONGTYPE.*\(at LLEN text\)$"):
            connection.script("return call('LLEN', 'text')")()


def documented_acl():
    text = (ROOT / "docs" / "set-ups.md").read_text("utf-8")
    rights = text.split("ACL SETUSER crawler")[1].split("```")[0].replace("SPIDER", "recorder")
    return rights.replace("PASSWORD", "s3cret").split()


@pytest.mark.parametrize(
    ("lacking", "named"),
    [
        (None, None),
        ("+zpopmin", "+zpopmin"),
        ("+set", "+set"),
        ("+time", "(at TIME"),
        ("+evalsha", "evalsha"),
        ("~recorder:*", "~recorder:dupefilter"),
        ("~polite:*", "~polite:"),
    ],
)
@ensureDeferred
async def test_an_acl_that_lacks_a_right_is_told_which(
    site, crawl, redis_server, caplog, lacking, named
):
    """The rights that the docs list are enough, and a missing one is named without the password."""
    rights = [right for right in documented_acl() if right != lacking]
    redis_server.client.execute_command("ACL", "SETUSER", "crawler", *rights)
    url = redis_server.url.replace("//", "//crawler:s3cret@")
    spider = await crawl.run(site.pages("a", 2), **fleet_at(url))
    assert spider.stats["finish_reason"] == ("polite_store_unreachable" if named else "finished")
    messages = "".join(record.message for record in caplog.records if "polite" in record.name)
    assert (named or "") in messages
    assert "s3cret" not in messages


@ensureDeferred
async def test_an_idle_worker_waits_for_as_long_as_it_is_told(
    site, crawl, clock, fleet, redis_server
):
    """Under SCHEDULER_IDLE_BEFORE_CLOSE it stays for what another process queues meanwhile."""
    crawler, done = crawl.start(**fleet, SCHEDULER_IDLE_BEFORE_CLOSE=600)
    await crawl.until(lambda: redis_server.client.hget(f"{PREFIX}meta", "synced"))
    request = pickle.dumps(Request(site.url("a", "/")).to_dict())
    redis_server.client.zadd("recorder:requests", {request: 0})
    await crawl.until(lambda: crawler.spider.pages)
    crawl.close(crawler)
    assert (await done).stats["finish_reason"] == "cancelled"
    since = clock.now
    spider = await crawl.run(**fleet, SCHEDULER_IDLE_BEFORE_CLOSE=10)
    # It notices at its next poll, and those are at most 0.6 s apart.
    assert 10 <= clock.now - since <= 10.6
    assert spider.stats["finish_reason"] == "finished"


@pytest.mark.parametrize("remedy", ["accept the loss", "start over"])
@ensureDeferred
async def test_a_queue_that_cannot_be_read_is_not_finished(
    site, crawl, fleet, redis_server, caplog, remedy
):
    """Its errback was renamed, and every run says so until the user does as the log explains."""
    await save_queue(crawl, site, fleet)
    renamed = type("Renamed", (scrapy.Spider,), {"name": "recorder"})
    for spider in renamed, Recorder:
        caplog.clear()
        stats = (await crawl.run([], spider, **fleet)).crawler.stats
        assert stats.get_value("finish_reason") == "polite_queue_lost"
        (advice,) = [line for line in caplog.messages if "SCHEDULER_FLUSH_ON_START" in line]
        assert f"{PREFIX}set_aside" in advice
        assert "Redis has lost" not in caplog.text
    if remedy == "accept the loss":
        redis_server.client.execute_command(*advice.split()[-3:])
    again = await crawl.run(
        two_hosts(site), **fleet, SCHEDULER_FLUSH_ON_START=remedy == "start over"
    )
    assert again.stats["finish_reason"] == "finished"
    assert len(again.pages) == (10 if remedy == "start over" else 0)


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@ensureDeferred
async def test_every_worker_knows_of_a_request_that_was_set_aside(site, crawl, redis_server):
    """They fetch the rest first, and a queue that is not persisted leaves the next crawl clean."""
    settings = fleet_at(redis_server.url, DOWNLOAD_DELAY=0.1)
    runs = [crawl.start(two_hosts(site), **settings, SCHEDULER_IDLE_BEFORE_CLOSE=1) for _ in "ab"]
    await crawl.until(lambda: redis_server.client.zcard(f"{PREFIX}workers") == 2)
    runs[0][0].engine.crawl(Request(site.url("c", "/"), meta={"odd": Unreadable()}))
    spiders = [await done for _, done in runs]
    assert [spider.stats["finish_reason"] for spider in spiders] == ["polite_queue_lost"] * 2
    assert {page for spider in spiders for page in spider.pages} == set(two_hosts(site))
    assert (await crawl.run(site.pages("a", 1), **settings)).stats["finish_reason"] == "finished"


@ensureDeferred
async def test_a_redis_spider_outlives_a_request_that_was_set_aside(
    site, crawl, fleet, redis_server
):
    """It still takes start URLs, and gives our reason once it has been idle for its own limit."""
    client, idles = redis_server.client, []
    client.zadd("recorder:requests", {b"not a pickle": 0})
    crawler, done = crawl.start(spider=FromRedis, **fleet, MAX_IDLE_TIME_BEFORE_CLOSE=20)
    on_idle = lambda: idles.append(client.exists(f"{PREFIX}set_aside"))  # noqa: E731
    crawler.signals.connect(on_idle, scrapy.signals.spider_idle)
    await crawl.until(lambda: any(idles))
    client.rpush("recorder:start_urls", json.dumps({"url": site.url("a", "/")}))
    await crawl.until(lambda: crawler.spider.pages)
    assert (await done).stats["finish_reason"] == "polite_queue_lost"


@ensureDeferred
async def test_a_request_that_is_set_aside_hides_no_loss(site, crawl, fleet, redis_server, caplog):
    """The log still says that Redis has lost requests."""
    await save_queue(crawl, site, fleet)
    redis_server.client.unlink(f"{PREFIX}requests")
    redis_server.client.zadd("recorder:requests", {b"not a pickle": 0})
    await crawl.run(**fleet)
    assert "is set aside" in caplog.text
    assert "since Redis has lost requests" in caplog.text


@ensureDeferred
async def test_a_late_workers_flush_costs_its_peer_no_page(site, crawl, fleet):
    """The peer queues its requests again."""
    settings = {**fleet, "SCHEDULER_FLUSH_ON_START": True, "DOWNLOAD_DELAY": 0.1}
    crawler, done = crawl.start(two_hosts(site), **settings)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued") == 10)
    late = await crawl.run(**settings)
    assert {*late.pages, *(await done).pages} == set(two_hosts(site))


@ensureDeferred
async def test_a_worker_that_slept_through_the_end_reports_no_loss(
    site, crawl, redis_server, virtual_redis
):
    """Its peer took it for dead, finished the queue and cleared it."""
    urls, cable = site.pages("a", 4), virtual_redis.cable(redis_server.url)
    site.behave = lambda _: Reply(latency=1)
    sleeper = crawl.run(urls, **fleet_at(cable.url))
    await crawl.until(lambda: site.hits)
    cable.is_cut = True
    peer = await crawl.run(**fleet_at(redis_server.url))
    assert sorted(peer.pages) == urls
    assert not redis_server.client.exists(f"{PREFIX}meta")
    cable.is_cut = False
    assert (await sleeper).stats["finish_reason"] == "finished"
