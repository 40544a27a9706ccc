"""What the tests of the Redis scheduler have in common."""

import json

from scrapy import Request
from scrapy_redis.spiders import RedisSpider

from tests.support import crawls
from tests.support.site import Reply
from tests.support.workers import wait_until

PREFIX = "polite:frontier:recorder:requests:"
# Scrapy 2.14 warns of scrapy-redis's own spider.
OLD_START_REQUESTS = "ignore:scrapy_redis.spiders.RedisMixin .*start_requests"


class FromRedis(RedisSpider, crawls.Recorder):
    name = "recorder"

    def make_request_from_data(self, data):
        return Request(json.loads(data)["url"])

    def closed(self, reason):
        self.server.connection_pool.disconnect()


def fleet_at(url, **settings):
    return {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": url, **settings}


def frontier_keys(redis_server):
    # These expire by themselves.
    stores_own = (b"polite:key:", b"polite:waiting:", b"polite:run:", b"polite:alive:")
    return [key for key in redis_server.client.scan_iter() if not key.startswith(stores_own)]


def serve_links(site, urls, other=lambda _: Reply()):
    site.behave = lambda hit: Reply(body="\n".join(urls)) if hit.path == "/" else other(hit)
    return [site.url("index", "/")]


def at_hit(site, number, action):
    """Does something while the site is answering that request."""

    def behave(_):
        if len(site.hits) == number:
            action()
        return Reply()

    site.behave = behave


def start_again(redis_server):
    """Returns once Redis has read its data, since virtual time would not wait for that."""
    redis_server.start()
    wait_until(lambda: not redis_server.client.info("persistence")["loading"])


def die(crawler, cable):
    """To Redis and its peers, this crawl is as good as killed."""
    cable.is_cut = True
    crawls.close(crawler)
