"""One real Scrapy crawl of a situation, and the site's record of it."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import scrapy
from scrapy.crawler import Crawler
from scrapy.http import Headers, Response, TextResponse

from benchmarks.harness import in_memory
from benchmarks.harness.contenders import ADDON, PAIR
from benchmarks.harness.crawl import Settings
from benchmarks.twins.world import Hit, Job, Mishap

SET_UPS: dict[str, Settings] = {"stock": {}, "addon": ADDON, "pair": PAIR}
TIME_LIMIT: Settings = {"CLOSESPIDER_TIMEOUT": 3 * 3600}
FAILURE_TAKES = 0.02


@dataclass
class Record:
    hits: list[Hit] = field(default_factory=list)
    got: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    seconds: float = 0.0
    reason: str = ""


async def crawl(job: Job, mishap: Mishap, set_up: str, settings: Settings) -> Record:
    mishap = deepcopy(mishap)  # a limiter must not remember the other twin's requests
    record, asked, began = Record(), Counter[str](), in_memory.now()

    async def download(crawler: Crawler, request: scrapy.Request) -> Response:
        url = request.url
        hit = Hit(url, int(url.rpartition("/")[2]), in_memory.now() - began, asked[url])
        asked[url] += 1
        record.hits.append(hit)
        reply = mishap.reply(hit, record.hits)
        latency = job.latency * random.Random(f"{url} {job}").lognormvariate(0, job.spread)
        await in_memory.sleep(latency if reply.status == 200 and not reply.error else FAILURE_TAKES)
        hit.answered_at = in_memory.now() - began
        if reply.error:
            raise in_memory.ERRORS[reply.error]
        hit.status, headers = reply.status, Headers(reply.headers)
        if reply.status in (429, 503):
            hit.wait = float(reply.headers.get("Retry-After", 0))
        in_memory.announce_headers(crawler, request, headers, hit.answered_at - hit.at)
        if reply.body_takes:
            await in_memory.sleep(reply.body_takes)
        body = b"page" if reply.is_page else b"notice"
        return TextResponse(url, reply.status, headers, body, encoding="utf-8")

    class Spider(scrapy.Spider):
        name = "twin"

        def request(self, page: int) -> scrapy.Request:
            return scrapy.Request(mishap.url(page), self.got, errback=self.failed, meta={"n": page})

        async def start(self) -> AsyncIterator[scrapy.Request]:
            for page in job.first_pages():
                yield self.request(page)

        def got(self, response: Response) -> Iterator[scrapy.Request]:
            if response.body == b"page":
                record.got.add(page := response.meta["n"])
                yield from map(self.request, job.links(page))

        def failed(self, failure: Any) -> None:
            record.failed.add(failure.request.meta["n"])

    random.seed(str(job))
    settings = TIME_LIMIT | job.settings | SET_UPS[set_up] | settings
    crawler = await in_memory.crawl(Spider, download, settings)
    assert crawler.stats
    record.seconds = in_memory.now() - began
    record.reason = crawler.stats.get_value("finish_reason")
    return record
