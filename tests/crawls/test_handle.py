"""The Throttle handle looks at one key, and steers it."""

import time

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttle
from tests.support.crawls import Recorder
from tests.support.fleet import KEY
from tests.support.servers import free_port
from tests.support.site import Reply


@ensureDeferred
async def test_a_running_crawl_obeys_a_handle_from_settings(site, crawl, redis_server):
    """It sends nothing under an hour's hold, and finishes after a forget."""
    settings = {"POLITE_STORE": redis_server.url}
    with Throttle.from_settings(settings, KEY) as throttle:
        throttle.hold(3600)
        done = crawl.run(site.pages("a", 2), **settings)
        await crawl.until(lambda: b"turns" in redis_server.client.get(f"polite:key:{KEY}"))
        assert not site.hits
        throttle.forget()
    assert len((await done).pages) == 2


class Steering(Recorder):
    @classmethod
    def from_crawler(cls, crawler, **kwargs):
        spider = super().from_crawler(crawler, **kwargs)
        spider.throttle = Throttle.from_crawler(crawler, KEY)
        crawler.settings.set("POLITE_LOCK_BASE", 600, "spider")
        return spider

    async def failed(self, failure):
        throttle = self.throttle
        await throttle.hold(900)
        self.seen = [
            await throttle.locked_out(),
            await throttle.available(),
            await throttle.next_free_in(),
            await throttle.will_pause_till() - time.time(),
        ]
        throttle.forget()
        yield Request(failure.request.url, dont_filter=True)


@pytest.mark.parametrize("store", ["memory", "sqlite:///{}/db"])
@ensureDeferred
async def test_a_spider_steers_its_own_key(site, crawl, tmp_path, store):
    """A handle made before the settings were final sees the lockout, and its forget ends it."""
    site.behave = lambda _: Reply(403 if len(site.hits) == 1 else 200)
    spider = await crawl.run(site.pages("a", 1), Steering, POLITE_STORE=store.format(tmp_path))
    about_900 = pytest.approx(900, abs=1)
    assert spider.seen == [{"direct": pytest.approx(600, abs=1)}, False, about_900, about_900]
    assert len(spider.pages) == 1


@ensureDeferred
async def test_a_spider_never_waits_for_good(crawl):
    """A call fails while the store is away, and once the crawl has closed it."""

    class Asking(Recorder):
        async def start(self):
            try:
                await Throttle.from_crawler(self.crawler, KEY).next_free_in()
            except ConnectionError as error:
                self.error = error
            return
            yield

    spider = await crawl.run(spider=Asking, POLITE_STORE=f"redis://127.0.0.1:{free_port()}/0")
    assert "has not answered" in str(spider.error)
    with pytest.raises(ConnectionError, match="from_settings"):
        Throttle.from_crawler(spider.crawler, KEY).locked_out()
