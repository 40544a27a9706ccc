"""A RedisSpider outside a fleet."""

import json

import pytest
from pytest_twisted import ensureDeferred
from scrapy_redis.spiders import RedisSpider

from tests.support.crawls import ADDON, Recorder
from tests.support.site import Reply, come_back_in

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:scrapy_redis"),
    pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning"),
]
THEIR_SCHEDULER = {
    "SCHEDULER": "scrapy_redis.scheduler.Scheduler",
    "DUPEFILTER_CLASS": "scrapy_redis.dupefilter.RFPDupeFilter",
}


class FromRedis(RedisSpider, Recorder):
    redis_batch_size = 2


@pytest.mark.parametrize("settings", [{}, ADDON, THEIR_SCHEDULER], ids=["pair", "addon", "theirs"])
@ensureDeferred
async def test_a_held_host_does_not_stop_the_start_urls(site, crawl, redis_server, settings):
    """The spider is never idle, and yet the other hosts' URLs are read and fetched."""
    site.behave = lambda hit: come_back_in(3000) if hit.host == "held" else Reply()
    urls = site.pages("held", 3) + site.pages("well", 4)
    redis_server.client.rpush("recorder:start_urls", *(json.dumps({"url": url}) for url in urls))
    crawler, done = crawl.start(spider=FromRedis, REDIS_URL=redis_server.url, **settings)
    await crawl.until(lambda: len(crawler.spider.pages) == 4)
    await crawl.close(crawler)
    assert sorted((await done).pages) == site.pages("well", 4)
