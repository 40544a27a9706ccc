from inspect import signature

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.downloadermiddlewares.retry import get_retry_request

from tests.support.crawls import PAIR, RETRY
from tests.support.servers import free_port
from tests.support.site import Reply, script


@ensureDeferred
async def test_a_failure_is_retried_until_it_succeeds(site, crawl):
    """Two 500s cost two tries, and the third answer reaches the callback."""
    site.behave = script(500, 500)
    spider = await crawl.run(site.pages("a", 1))
    assert spider.pages == site.pages("a", 1)
    assert spider.stats["retry/count"] == 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "RETRY_TIMES": "1",
            "RETRY_HTTP_CODES": "404,429,502",
            "RETRY_PRIORITY_ADJUST": "-7",
            "RETRY_EXCEPTIONS": [],
        },
    ],
    ids=str,
)
@ensureDeferred
async def test_it_does_what_scrapys_own_does(site, crawl, settings):
    """For statuses, exceptions and meta keys, the tries, priorities and stats equal Scrapy's."""
    site.behave = lambda hit: Reply(int(hit.path[1:]), hang_up=hit.path == "/0")
    statuses = [0, 200, 403, 404, 429, 500, 501]
    metas = [{"dont_retry": True}, {"max_retry_times": 3}, {"priority_adjust": 5}]
    refused = f"http://refused.test:{free_port()}/"

    async def outcome(middlewares):
        requests = [refused, *(site.url(f"s{status}", f"/{status}") for status in statuses)]
        for n, meta in enumerate(metas):
            requests += [Request(site.url(f"m{n}-{s}", f"/{s}"), meta=meta) for s in (0, 502)]
        spider = await crawl.run(requests, DOWNLOADER_MIDDLEWARES=middlewares, **settings)
        failures = {
            failure.request.url: (
                failure.type,
                failure.request.priority,
                failure.request.meta.get("retry_times"),
            )
            for failure in spider.failures
        }
        stats = {name: n for name, n in spider.stats.items() if name.startswith("retry/")}
        return spider.pages, failures, stats

    stock = await outcome({})
    assert await outcome(RETRY) == stock
    assert await outcome(PAIR) == stock


@ensureDeferred
async def test_retries_can_be_switched_off(site, crawl):
    """With RETRY_ENABLED off, the first failure is reported."""
    site.behave = script(503)
    spider = await crawl.run(site.pages("a", 1), RETRY_ENABLED=False)
    assert (len(site.hits), len(spider.errors)) == (1, 1)


if "give_up_log_level" in signature(get_retry_request).parameters:

    @ensureDeferred
    async def test_the_give_up_log_level_is_kept(site, crawl, caplog):
        """The setting gives the level of the last line, and the meta key overrides it."""
        site.behave = lambda _: Reply(502)
        loud = Request(site.url("b", "/"), meta={"give_up_log_level": "CRITICAL"})
        await crawl.run([site.url("a", "/"), loud], RETRY_GIVE_UP_LOG_LEVEL="WARNING")
        levels = [r.levelname for r in caplog.records if r.getMessage().startswith("Gave up retry")]
        assert sorted(levels) == ["CRITICAL", "WARNING"]


@pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])
@ensureDeferred
async def test_no_response_raises(site, crawl, middlewares):
    """Odd statuses and absurd headers end as responses, and never as our exceptions."""
    values = ["-1", "nan", "1e999", "9" * 400, "\xff\xfe", "", "Mon, 99 Foo 99999", '"a";r=;t']
    names = ["Retry-After", "RateLimit", "X-RateLimit-Remaining", "X-RateLimit-Reset", "Date"]
    replies = [
        Reply(status, dict.fromkeys(names, value)) for status in (403, 429, 999) for value in values
    ]
    site.behave = lambda hit: replies[int(hit.host[1:])]
    spider = await crawl.run(
        [site.url(f"h{n}", "/") for n in range(len(replies))],
        DOWNLOADER_MIDDLEWARES=middlewares,
        HTTPERROR_ALLOW_ALL=True,
        RETRY_TIMES=0,  # or a retry would be turned away for the absurd wait
    )
    assert (len(spider.responses), spider.errors) == (len(replies), [])


@pytest.mark.parametrize(("attribute", "sends"), [(False, 1), (True, 2), ("True", 2)])
@ensureDeferred
async def test_polite_idempotent_is_not_passed_on_with_the_meta(site, crawl, attribute, sends):
    """A search may be repeated, and the order that follows it only if the spider says so."""

    class Shopping(crawl.Recorder):
        polite_idempotent = attribute

        def parse(self, response):
            if response.url.endswith("/search"):
                yield Request(site.url("a", "/order"), method="POST", meta=response.meta)

    site.behave = script(521, 200, 521)
    search = Request(site.url("a", "/search"), method="POST", meta={"polite_idempotent": True})
    await crawl.run([search], Shopping)
    assert site.paths() == ["/search"] * 2 + ["/order"] * sends
