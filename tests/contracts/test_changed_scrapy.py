"""A Scrapy that lacks a private part never leads to an unthrottled crawl."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy.core.downloader import Downloader
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.utils.defer import deferred_from_coro
from twisted.internet.defer import inlineCallbacks

from tests.support.crawls import PAIR
from tests.support.site import about


class Slotless(Downloader):
    async def _enqueue_request(self, request):
        return await self.handlers.download_request_async(request)

    def __init__(self, crawler):
        super().__init__(crawler)
        del self.slots

    def close(self):
        pass


class Uncounted(Downloader):
    def __init__(self, crawler):
        super().__init__(crawler)
        del self.total_concurrency

    def needs_backout(self):
        return False


class Tableless(RobotsTxtMiddleware):
    def __init__(self, crawler):
        pass

    def process_request(self, request):
        pass


@ensureDeferred
async def test_the_gate_does_without_slots(site, crawl, caplog):
    """Every page is fetched within the limits, after one warning."""
    spider = await crawl.run(
        site.pages("a", 4),
        DOWNLOADER=Slotless,
        DOWNLOAD_DELAY=2,
        SCHEDULER_PRIORITY_QUEUE="scrapy.pqueues.ScrapyPriorityQueue",
    )
    assert len(spider.pages) == 4
    assert site.gaps() == about([2, 2, 2])
    assert caplog.text.count("slots are out of reach") == 1


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"DOWNLOADER": Uncounted}, "total_concurrency"),
        ({"DOWNLOADER_MIDDLEWARES": {**PAIR, Tableless: 99}}, "_parsers"),
    ],
)
@ensureDeferred
async def test_a_part_that_is_needed_stops_the_crawl(site, crawl, caplog, settings, part):
    """Nothing is sent, and the crawl closes cleanly with a message that names the part."""
    spider = await crawl.run(site.pages("a", 3), **settings)
    assert not site.hits
    assert spider.stats["finish_reason"] == "polite_unsupported_scrapy"
    assert f"{part}, which Scrapy" in caplog.text
    assert "close failure" not in caplog.text


class AroundTheMiddlewareHook(Downloader):
    """Keeps every name, but calls the chain of middlewares as it was at the start."""

    def __init__(self, crawler):
        super().__init__(crawler)
        self._chain = self.middleware.download_async

    @inlineCallbacks
    def fetch(self, request):
        self.active.add(request)
        try:
            return (yield deferred_from_coro(self._chain(self._enqueue_request, request)))
        finally:
            self.active.remove(request)


class AroundTheHandlerHook(Downloader):
    def __init__(self, crawler):
        super().__init__(crawler)
        self._enqueue_request = self.handlers.download_request_async


@pytest.mark.parametrize(
    ("downloader", "hook", "most_hits"),
    [
        (AroundTheMiddlewareHook, "middleware.download_async", 0),
        (AroundTheHandlerHook, "handlers.download_request_async", 1),
    ],
)
@ensureDeferred
async def test_a_hook_that_is_no_longer_called_stops_the_crawl(
    site, crawl, caplog, downloader, hook, most_hits
):
    """The error names it. Only the second can be known as late as the first answer."""
    spider = await crawl.run(site.pages("a", 5), DOWNLOADER=downloader, DOWNLOAD_DELAY=0.5)
    assert len(site.hits) == most_hits
    assert spider.stats["finish_reason"] == "polite_unsupported_scrapy"
    assert f"{hook}, which Scrapy" in caplog.text
