"""Which budget a request draws on, through redirects and copied meta."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttled
from tests.support.crawls import PAIR, RETRY, Recorder
from tests.support.site import Reply, about, come_back_in, rests, script

PATTERN = {"POLITE_KEYS": {"*.test": {}}}


@pytest.mark.parametrize(
    ("meta", "attribute", "settings", "key"),
    [
        ({"polite_key": "meta", "download_slot": "slot"}, "spider", PATTERN, "meta"),
        ({"download_slot": "slot"}, "spider", PATTERN, "spider"),
        ({"download_slot": "slot"}, None, PATTERN, "slot"),
        ({}, None, PATTERN, "*.test"),
        ({}, None, {}, "a.test"),
    ],
)
@ensureDeferred
async def test_the_most_specific_name_is_the_key(site, crawl, meta, attribute, settings, key):
    """Meta wins over the spider, that over a chosen slot, that over a pattern, then the host."""
    site.behave = script(come_back_in(9000))
    named = type("Named", (Recorder,), {"polite_key": attribute})
    spider = await crawl.run([Request(site.url("a", "/"), meta=meta)], named, **settings)
    assert [error.key for error in spider.errors] == [key]


@pytest.mark.parametrize(
    ("meta", "is_refused"),
    [({}, True), ({"polite_key": "k"}, False), ({"download_slot": "s"}, False)],
)
@ensureDeferred
async def test_a_redirect_draws_on_its_new_host(site, crawl, meta, is_refused):
    """It meets the target host's hold, unless the user named the key."""
    site.behave = script(come_back_in(9000), Reply(302, {"Location": site.url("b", "/target")}))

    class Spider(Recorder):
        def failed(self, failure):
            self.failures.append(failure)
            if len(self.failures) == 1:
                yield Request(site.url("a", "/"), meta=meta, errback=self.failed)

    spider = await crawl.run([site.url("b", "/")], Spider)
    assert [type(error) for error in spider.errors] == [Throttled] * (1 + is_refused)
    assert ("/target" not in site.paths()) == is_refused


@pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])
@ensureDeferred
async def test_retry_after_delays_a_redirect(site, crawl, middlewares):
    """The redirected request waits as long as the 3xx asked, on another host too."""
    site.behave = script(Reply(302, {"Location": site.url("b", "/"), "Retry-After": "20"}))
    await crawl.run([site.url("a", "/")], DOWNLOADER_MIDDLEWARES=middlewares)
    assert rests(site.hits) == about([20])


@ensureDeferred
async def test_local_urls_and_bypasses_are_not_throttled(site, crawl, clock, tmp_path):
    """file: and data: URLs and polite_bypass go by a long interval, and touch no key."""
    (page := tmp_path / "page").write_text("ok")
    urls = [page.as_uri(), "data:,ok"] * 2
    requests = [Request(url, dont_filter=True) for url in urls]
    requests += [Request(url, meta={"polite_bypass": True}) for url in site.pages("a", 3)]
    spider = await crawl.run([*requests, site.url("a", "/paced")], DOWNLOAD_DELAY=3000)
    assert len(spider.pages) == 8
    assert clock.now == about(0)


@ensureDeferred
async def test_copied_meta_passes_nothing_of_ours_on(site, crawl):
    """With meta=response.meta, the next page has its own key, its own tries and no delay."""

    class Spider(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if len(self.responses) == 1:
                yield Request(site.url("b", "/"), meta=response.meta)

    site.behave = script(502, 502, 200, 502, 502)
    spider = await crawl.run([Request(site.url("a", "/"), meta={"polite_delay": 10})], Spider)
    assert [response.meta["retry_times"] for response in spider.responses] == [2, 2]
    for response in spider.responses:
        assert not [name for name in response.meta if "polite" in name]
        assert f"//{response.meta['download_slot']}:" in response.url
