import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.extensions.httpcache import FilesystemCacheStorage

from tests.support.crawls import ADDON, PAIR, RETRY
from tests.support.site import Reply, about, come_back_in, rests, script

either = pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])


@pytest.fixture
def cache(tmp_path):
    return {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}


@either
@ensureDeferred
async def test_a_retry_reaches_the_site_and_is_cached(site, crawl, cache, middlewares):
    """The retry waits and gets a real answer, which the next crawl finds in the cache."""
    site.behave = script(come_back_in(10))
    await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares, **cache)
    spider = await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares, **cache)
    assert [(page.status, page.flags) for page in spider.responses] == [(200, ["cached"])]
    assert rests(site.hits) == about([10])


@either
@ensureDeferred
async def test_a_hit_never_waits(site, crawl, clock, cache, middlewares):
    """Neither the interval nor polite_delay holds back a cached page, or the real one after it."""
    await crawl.run(site.pages("a", 3), **cache)
    hits = [Request(url, meta={"polite_delay": 3000}) for url in site.pages("a", 3)]
    spider = await crawl.run(
        [*hits, site.url("a", "/new")],
        DOWNLOADER_MIDDLEWARES=middlewares,
        DOWNLOAD_DELAY=3000,
        **cache,
    )
    assert (len(spider.pages), len(site.hits)) == (4, 4)
    assert clock.now == about(0)


@either
@ensureDeferred
async def test_a_cached_refusal_is_old_news(site, crawl, cache, middlewares):
    """A 429 from an earlier crawl holds nothing, and is retried at the site at once."""
    site.behave = script(come_back_in(3000))
    await crawl.run(site.pages("a", 1), RETRY_TIMES=0, **cache)
    spider = await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares, **cache)
    assert spider.pages == site.pages("a", 1)
    assert rests(site.hits) == about([0])


@ensureDeferred
async def test_an_offline_crawl_stays_offline(site, crawl, cache):
    """Under HTTPCACHE_IGNORE_MISSING not even a retry reaches the site."""
    site.behave = script(502)
    await crawl.run(site.pages("a", 1), RETRY_TIMES=0, **cache)
    spider = await crawl.run(site.pages("a", 1), HTTPCACHE_IGNORE_MISSING=True, **cache)
    assert (len(site.hits), spider.errors[0].response.status) == (1, 502)


@ensureDeferred
async def test_a_revalidation_is_a_real_request(site, crawl, cache):
    """A 304 frees its lane and is paced, although the spider gets a cached page."""
    site.behave = lambda hit: Reply(
        304 if "if-none-match" in hit.headers else 200,
        {"ETag": '"1"', "Cache-Control": "max-age=0"},
        body="",
    )
    cache["HTTPCACHE_POLICY"] = "scrapy.extensions.httpcache.RFC2616Policy"
    await crawl.run(site.pages("a", 2), **cache)
    spider = await crawl.run(site.pages("a", 2), POLITE_EXTRA_REST=10, **cache)
    assert (len(spider.pages), [hit.status for hit in site.hits]) == (2, [200, 200, 304, 304])
    assert rests(site.hits)[2] == about(10)


@pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
@pytest.mark.parametrize(("policy", "reads"), [("DummyPolicy", 1), ("RFC2616Policy", 2)])
@ensureDeferred
async def test_a_hit_is_read_as_seldom_as_can_be(site, crawl, cache, set_up, policy, reads):
    """Only a policy that goes by the entry's headers needs a look before the request is queued."""
    read = []

    class Counts(FilesystemCacheStorage):
        def retrieve_response(self, spider, request):
            read.append(request.url)
            return super().retrieve_response(spider, request)

    site.behave = lambda _: Reply(headers={"Cache-Control": "max-age=999999999"})
    cache["HTTPCACHE_POLICY"] = f"scrapy.extensions.httpcache.{policy}"
    await crawl.run(site.pages("a", 3), **cache)
    await crawl.run(site.pages("a", 3), **cache, **set_up, HTTPCACHE_STORAGE=Counts)
    assert (len(site.hits), len(read)) == (3, 3 * reads)
