import time

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import PAIR, RETRY, THROTTLE
from tests.support.site import Reply, come_back_in, keeps_interval, rests, script


@ensureDeferred
async def test_retry_after_holds_other_pages_for_real(site, crawl, caplog):
    """The throttle alone holds the key, and one INFO line gives the key, status and length."""
    caplog.set_level("INFO")
    site.behave = script(come_back_in(0.3))
    await crawl.run(site.pages("a", 3), DOWNLOADER_MIDDLEWARES=THROTTLE)
    assert rests(site.hits)[0] >= 0.3
    (line,) = [record for record in caplog.records if record.getMessage().startswith("Holding")]
    assert line.levelname == "INFO"
    assert all(part in line.getMessage() for part in ("a.test", "429", " s "))


@pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])
@pytest.mark.parametrize(
    "headers", [{"Retry-After": "0.2"}, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "0.2"}]
)
@ensureDeferred
async def test_a_403_that_states_a_wait_is_a_rate_limit(site, crawl, middlewares, headers):
    """It is waited out and retried, although 403 is not among the retried statuses."""
    site.behave = script(Reply(403, headers))
    spider = await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares)
    assert spider.pages == site.pages("a", 1)
    assert rests(site.hits)[0] >= 0.2


@pytest.mark.parametrize(
    ("robots", "settings", "key"),
    [
        ("Crawl-delay: 0.2", {"DOWNLOAD_DELAY": 0.01}, None),
        ("Request-rate: 5/1s", {}, None),
        ("Crawl-delay: 0.01", {"DOWNLOAD_DELAY": 0.2}, None),
        ("Crawl-delay: 0.2", {}, "own"),
        ("Crawl-delay: 0.2", {"POLITE_KEYS": {"*.test": {}}}, None),
    ],
    ids=str,
)
@ensureDeferred
async def test_crawl_delay_is_a_floor_from_the_first_page(site, crawl, robots, settings, key):
    """The slower of robots.txt and the user binds under any key, counted from robots.txt itself."""
    site.behave = lambda _: Reply(body=f"User-agent: *\n{robots}\n")
    requests = [Request(url, meta={"polite_key": key and url}) for url in site.pages("a", 3)]
    sent = []

    class Clocked:
        def process_request(self, request):
            sent.append(time.monotonic())

    middlewares = {**PAIR, Clocked: 999}
    await crawl.run(requests, ROBOTSTXT_OBEY=True, DOWNLOADER_MIDDLEWARES=middlewares, **settings)
    assert len(site.hits) == 4
    assert site.hits[1].start - sent[0] >= 0.15
    assert keeps_interval(site.hits, 0.2)


@ensureDeferred
async def test_crawl_delay_binds_only_its_host(site, crawl):
    """A host with a long Crawl-delay does not slow another."""
    site.behave = lambda hit: Reply(body="User-agent: *\nCrawl-delay: 500" * (hit.host == "a"))
    requests = site.pages("a", 2) + site.pages("b", 5)
    spider = await crawl.run(requests, ROBOTSTXT_OBEY=True, CLOSESPIDER_PAGECOUNT=7)
    assert sorted(spider.pages) == site.pages("b", 5)
