"""A retry gets its backoff whoever made it."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy.downloadermiddlewares.retry import RetryMiddleware, get_retry_request
from scrapy.utils.defer import maybe_deferred_to_future

from tests.support import crawls
from tests.support.crawls import ADDON, THROTTLE, FileSpider, Recorder, files_settings
from tests.support.site import Reply, about, rests, script

EMPTY = Reply(body="")


class RetriesEmptyPages(Recorder):
    nap, query = 0, ""

    async def parse(self, response):
        if not response.body:
            await maybe_deferred_to_future(crawls.sleep(self.nap))
            retry = get_retry_request(response.request, spider=self)
            yield retry.replace(url=retry.url + self.query)


class OwnRetry(RetryMiddleware):
    def process_response(self, request, response):
        if response.body or request.url.startswith("data:"):
            return response
        return get_retry_request(request, spider=self.crawler.spider)


@pytest.mark.parametrize("query", ["", "?again"])
@pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
@ensureDeferred
async def test_a_retry_by_scrapys_own_function(site, crawl, set_up, query):
    """The waits grow, even if the callback changes the URL."""
    site.behave = script(EMPTY, EMPTY)
    spider = type("Spider", (RetriesEmptyPages,), {"query": query})
    await crawl.run(site.pages("a", 1), spider, **set_up)
    first, second = rests(site.hits)
    assert (1 < first < 2, 2 < second < 3) == (True, True)


@pytest.mark.parametrize("spider", [Recorder, FileSpider], ids=["page", "file"])
@pytest.mark.parametrize("set_up", ["pair", "addon"])
@ensureDeferred
async def test_a_retry_by_the_projects_middleware(site, crawl, tmp_path, set_up, spider):
    """That goes for the files of an item too."""
    site.behave = script(EMPTY)
    settings = {"DOWNLOADER_MIDDLEWARES": {**THROTTLE, OwnRetry: 550}, **files_settings(tmp_path)}
    if set_up == "addon":
        settings |= {"DOWNLOADER_MIDDLEWARES": {OwnRetry: 550}, **ADDON}
    await crawl.run(site.pages("a", 1), spider, **settings)
    assert [1 < rest < 2 for rest in rests(site.hits)] == [True]


@ensureDeferred
async def test_time_that_the_project_has_slept_counts(site, crawl):
    """The retry of a callback that has waited longer than the backoff does not wait again."""
    site.behave = script(EMPTY)
    napping = type("Napping", (RetriesEmptyPages,), {"nap": 3})
    spider = await crawl.run(site.pages("a", 1), napping)
    assert rests(site.hits) == about([3])
    assert "polite/wait_count/backoff" not in spider.stats


@ensureDeferred
async def test_a_changed_retry_keeps_its_count_beside_other_pages(site, crawl):
    """Their callbacks overlap, so its count could pass for one that it inherited."""
    site.behave = lambda _: EMPTY

    class Changes(Recorder):
        async def parse(self, response):
            await maybe_deferred_to_future(crawls.sleep(5 + 5 * int(response.url[-1])))
            if retry := get_retry_request(response.request, spider=self):
                yield retry.replace(url=retry.url.replace("/page", "/again/page"))

    await crawl.run(site.pages("a", 6), Changes)
    assert len(site.hits) == 18
