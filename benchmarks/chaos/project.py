"""A Scrapy project in one file: the settings, and the spiders that some faults need."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from scrapy import Request, signals
from scrapy.http import Response
from scrapy_redis.spiders import RedisSpider

from benchmarks.harness import spider

SPIDER_MODULES = [__name__]


class WithContract(spider.JobSpider):
    """For the tools. It has the workers' name, and so their queue."""

    def checked(self, response: Response) -> None:
        pass

    checked.__doc__ = "".join(f"@url {url}\n" for url in spider.JOB.urls)


class FromRedis(spider.JobSpider, RedisSpider):  # type: ignore[misc]
    """Never closes by itself, since more start URLs may come."""

    name = "from_redis"

    def make_request_from_data(self, data: bytes) -> Request:
        return Request(data.decode())


class Repeater(spider.JobSpider):
    """Schedules its first URL again whenever it is idle."""

    name = "repeater"

    async def start(self) -> AsyncIterator[Any]:
        self.crawler.signals.connect(self._repeat, signals.spider_idle)
        async for request in super().start():
            yield request

    def _repeat(self) -> None:
        assert self.crawler.engine
        self.crawler.engine.crawl(Request(spider.JOB.urls[0]))
