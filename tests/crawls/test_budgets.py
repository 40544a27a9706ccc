"""Inner keys, quotas and groups in real crawls, under each scheduler and store."""

import logging
from itertools import cycle

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttle
from tests.support.crawls import ADDON, PAIR, AllAtOnce, Recorder
from tests.support.site import Reply, come_back_in, keeps_interval

PER_KEY = {"api.test/search*": {"per": "header:X-Tenant"}}


@pytest.fixture(params=["pair", "addon", "jobdir", "sqlite", "fleet"])
def set_up(request, tmp_path):
    if request.param == "fleet":
        url = request.getfixturevalue("redis_server").url
        return {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": url}
    return {
        "pair": {},
        "addon": ADDON,
        "jobdir": {**ADDON, "JOBDIR": str(tmp_path)},
        "sqlite": {**ADDON, "POLITE_STORE": f"sqlite:///{tmp_path}/store.db"},
    }[request.param]


def searches(site, count, *tenants):
    return [
        Request(site.url("api", f"/search/{n}"), headers={"X-Tenant": tenant} if tenant else {})
        for n, tenant in zip(range(count), cycle(tenants))
    ]


def hold_first_tenant(site):
    site.behave = lambda hit: (
        come_back_in(600) if hit.headers.get("x-tenant") == "s3cret-a" else Reply()
    )


def with_middleware(set_up, kind):
    return {**set_up, "DOWNLOADER_MIDDLEWARES": {**({} if "ADDONS" in set_up else PAIR), kind: 400}}


@ensureDeferred
async def test_a_held_inner_key_blocks_no_sibling(site, crawl, set_up, caplog):
    """Its requests are first in the queue and more than CONCURRENT_REQUESTS, and all others go."""
    caplog.set_level(logging.DEBUG)
    hold_first_tenant(site)
    requests = [*searches(site, 40, "s3cret-a", "s3cret-b"), *site.pages("api", 10)]
    crawler, done = crawl.start(requests, **set_up, POLITE_KEYS=PER_KEY, CONCURRENT_REQUESTS=4)
    await crawl.until(lambda: crawl.stat(crawler, "response_received_count") == 30)
    crawl.close(crawler)
    spider = await done
    assert [hit.status for hit in site.hits].count(429) == 1
    assert "Holding api.test/search*#" in caplog.text
    assert "s3cret" not in caplog.text + repr(spider.stats)


class StampTenant:
    """Gives odd and even pages a credential each, after the scheduler has chosen their queue."""

    def process_request(self, request):
        request.headers["X-Tenant"] = f"s3cret-{'ab'[int(request.url[-1]) % 2]}"


@ensureDeferred
async def test_a_credential_from_a_middleware_blocks_no_sibling(site, crawl, set_up):
    """The requests of the held one move to its own queue."""
    hold_first_tenant(site)
    settings = with_middleware(set_up, StampTenant)
    crawler, done = crawl.start(searches(site, 30, None), **settings, POLITE_KEYS=PER_KEY)
    await crawl.until(lambda: crawl.stat(crawler, "response_received_count") == 15)
    crawl.close(crawler)
    await done
    assert [hit.status for hit in site.hits].count(429) == 1


class RotateTenant:
    def __init__(self):
        self.tenants = cycle("abc")

    def process_request(self, request):
        request.headers["X-Tenant"] = next(self.tenants)


@ensureDeferred
async def test_a_credential_that_changes_on_refresh_pays_for_itself(site, crawl):
    """A request that has waited may leave with another one, and then draws on that one's quota."""
    rules = {"api.test": {"per": "header:X-Tenant", "quota": "2/h", "max_wait": 60}}
    settings = with_middleware({}, RotateTenant)
    await crawl.run(searches(site, 20, None), **settings, POLITE_KEYS=rules)
    tenants = [hit.headers["x-tenant"] for hit in site.hits]
    assert len(tenants) >= 3
    assert max(map(tenants.count, tenants)) <= 2


@ensureDeferred
async def test_a_hold_on_the_host_binds_its_inner_keys_until_it_is_forgotten(site, crawl, set_up):
    """Their queues go on as soon as the operator has ended it."""
    site.behave = lambda _: come_back_in(600, 503) if len(site.hits) == 1 else Reply()
    crawler, done = crawl.start(searches(site, 6, "a", "b"), **set_up, POLITE_KEYS=PER_KEY)
    await crawl.until(lambda: crawl.stat(crawler, "retry/count"))
    await crawl.settle()
    assert len(site.hits) == 1
    Throttle.from_crawler(crawler, "api.test").forget()
    assert len((await done).pages) == 6


@ensureDeferred
async def test_the_hosts_own_queue_is_not_starved(site, crawl, set_up):
    """It takes turns with the keys within it."""
    requests = [*searches(site, 30, "a", "b"), *map(Request, site.pages("api", 5))]
    await crawl.run(requests, AllAtOnce, **set_up, POLITE_KEYS=PER_KEY, DOWNLOAD_DELAY=0.02)
    assert any(path.startswith("/page") for path in site.paths()[:25])
    assert keeps_interval(site.hits[1:], 0.01)


@ensureDeferred
async def test_a_crowd_of_siblings_waits_in_the_frontier(site, crawl):
    """They do not use up POLITE_MAX_PARKED, so another host still goes."""
    requests = [*searches(site, 80, *map(str, range(80))), Request(site.url("b", "/"), priority=-1)]
    settings = {"POLITE_MAX_PARKED": 30, "CONCURRENT_REQUESTS": 4, "DOWNLOAD_DELAY": 600}
    crawler, done = crawl.start(requests, AllAtOnce, **ADDON, **settings, POLITE_KEYS=PER_KEY)
    await crawl.until(lambda: any(hit.host == "b" for hit in site.hits))
    assert crawl.parked(crawler) <= 1
    crawl.close(crawler)
    await done


@ensureDeferred
async def test_a_crowd_with_a_max_wait_comes_to_an_end(site, crawl):
    """Such requests wait in the lobby however many they are."""
    rules = {"api.test": {"per": "header:X-Tenant", "max_wait": 60}}
    requests = searches(site, 40, *map(str, range(40)))
    spider = await crawl.run(requests, AllAtOnce, **ADDON, POLITE_KEYS=rules, DOWNLOAD_DELAY=0.01)
    assert len(spider.pages) == 40


@pytest.mark.parametrize("lasting", ["JOBDIR", "POLITE_STORE"])
def test_a_quota_outlasts_a_killed_run(site, worker, tmp_path, lasting):
    """The next run sends only what is left of it."""
    place = {"JOBDIR": tmp_path / "job", "POLITE_STORE": f"sqlite:///{tmp_path}/store.db"}[lasting]
    settings = {lasting: place, "POLITE_KEYS": {"a.test": {"quota": "5/day"}}, "POLITE_LEASE": 1}
    site.behave = lambda hit: Reply(body="die" if len(site.hits) == 3 else "ok")
    assert worker(site.pages("a", 3), **settings).finish().process.returncode < 0
    worker([site.url("a", f"/more/{n}") for n in range(5)], **settings).finish()
    assert len(site.hits) == 5


@pytest.mark.parametrize("grouping", ["domain", "ip"])
@ensureDeferred
async def test_a_group_is_held_together(site, crawl, set_up, grouping):
    """Once each host has answered, a refusal from one of them stops the others too."""

    class Later(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if len(self.responses) == 3:
                yield Request(site.url("a.shop", "/refused"), meta={"handle_httpstatus_all": True})
            elif response.status == 429:
                yield from (
                    Request(site.url(f"{h}.shop", "/late"), errback=self.failed) for h in "bc"
                )

    site.behave = lambda hit: come_back_in(9000) if hit.path == "/refused" else Reply()
    urls = [site.url(f"{host}.shop", "/") for host in "abc"]
    await crawl.run(urls, Later, **set_up, POLITE_GROUP_BY=grouping, RETRY_TIMES=0)
    assert site.paths() == ["/", "/", "/", "/refused"]


@ensureDeferred
async def test_no_credential_reaches_a_store_or_a_file(site, crawl, tmp_path, redis_server):
    """Nor does the login of a proxy after which a slot is named."""
    site.behave = lambda _: Reply(502)
    meta = {"who": "s3cret-m", "download_slot": "ann:s3cret@p.test:1"}
    requests = [request.replace(meta=meta) for request in searches(site, 2, "s3cret-h")]
    await crawl.run(
        requests,
        POLITE_KEYS={**PER_KEY, "api.test": {"per": "meta:who"}},
        POLITE_STORE=redis_server.url,
        POLITE_FAILURES_FILE=tmp_path / "failures.jsonl",
        POLITE_REPORT_FILE=tmp_path / "report.html",
        RETRY_TIMES=0,
    )
    stored = [(key, redis_server.client.get(key)) for key in redis_server.client.scan_iter()]
    files = [path.read_text("utf-8") for path in tmp_path.iterdir()]
    assert all("api.test/search*#" in text for text in (repr(stored), *files))
    assert "s3cret" not in repr(stored) + "".join(files)


@ensureDeferred
async def test_rules_that_cannot_bind_are_named(site, crawl, caplog):
    """A rule that no request used is named at close, and "*" at start unless it is per host."""
    await crawl.run([site.url("a", "/x")], POLITE_KEYS={"*": {}, "a.test/x": {}, "a.tset": {}})
    assert "used these rules in POLITE_KEYS: a.tset." in caplog.text
    assert '"per": "host"' in caplog.text
    caplog.clear()
    await crawl.run([site.url("a", "/x")], POLITE_KEYS={"*": {"per": "host"}})
    assert "POLITE_KEYS" not in "".join(
        r.message for r in caplog.records if r.levelname == "WARNING"
    )


@pytest.mark.parametrize(
    ("hosts", "advised"),
    [
        (["a.shop", "b.shop", "c.shop", "d.shop"], ['"domain"']),
        (["a", "b", "c"], ['"ip"']),
        (["a.shop", "b.shop"], []),
    ],
)
@ensureDeferred
async def test_hosts_that_refuse_together_get_advice(site, crawl, caplog, hosts, advised):
    """One line gives the setting to paste."""
    site.behave = lambda _: Reply(429)
    await crawl.run([site.url(host, "/") for host in hosts], RETRY_TIMES=0)
    lines = [line for line in caplog.messages if "set POLITE_GROUP_BY = " in line]
    assert [line.split()[-1] for line in lines] == advised
