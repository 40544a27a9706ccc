"""The real Scrapy, with the add-on, crawls one modelled site."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Any

import scrapy
from scrapy.crawler import Crawler
from scrapy.http import Headers, Response

from benchmarks.harness import in_memory
from benchmarks.harness.contenders import ADDON
from benchmarks.simulation.site import ENDLESS, HOUR, Reply, Site, Tally, starting_time
from scrapy_polite import signals

DAY = 24 * HOUR


@dataclass
class Log:
    answers: list[tuple[float, int]] = field(default_factory=list)  # each one's time and status
    seconds: float = 0.0
    is_given_up: bool = False

    def tally(self, since: float = 0.0, until: float | None = None) -> Tally:
        until = self.seconds if until is None else until
        statuses = [status for at, status in self.answers if since < at <= until]
        return Tally(statuses.count(200), len(statuses) - statuses.count(200), until - since)


async def crawl(
    site: Site,
    seed: int = 0,
    *,
    pages: int | None = None,
    seconds: float = DAY,
    changes: Mapping[float, Callable[[], object]] | None = None,
    **settings: Any,
) -> Log:
    """Its queue has *pages* pages, or no end. Each of the *changes* is called at its second."""
    random, to_come = Random(seed), sorted((changes or {}).items())
    started_at = starting_time(random)

    async def serve(page: int, now: float) -> Reply:
        while to_come and to_come[0][0] <= now:
            to_come.pop(0)[1]()
        reply = site.serve(page, started_at + now, random)
        await in_memory.sleep(reply.took)
        return reply

    return await crawl_from(serve, pages=pages, seconds=seconds, **settings)


async def crawl_from(
    serve: Callable[[int, float], Awaitable[Reply]],
    *,
    pages: int | None = None,
    seconds: float = DAY,
    **settings: Any,
) -> Log:
    """*serve* gets a page and the seconds since the start, and returns when the reply arrives."""
    log, began, numbers = Log(), in_memory.now(), count(1)

    def next_request() -> scrapy.Request:
        return scrapy.Request(f"http://site.test/{next(numbers)}")

    async def download(crawler: Crawler, request: scrapy.Request) -> Response:
        if pages is None and not request.meta.get("retry_times"):
            assert crawler.engine
            crawler.engine.crawl(next_request())
        reply = await serve(int(request.url.rpartition("/")[2]), in_memory.now() - began)
        log.answers.append((in_memory.now() - began, reply.status))
        if not reply.status:
            raise in_memory.ERRORS["dropped"]
        headers = Headers({} if reply.retry_after is None else {"Retry-After": reply.retry_after})
        in_memory.announce_headers(crawler, request, headers, reply.took)
        return Response(request.url, reply.status, headers)

    def note_giving_up() -> None:
        log.is_given_up = True

    class Spider(scrapy.Spider):
        name = "simulation"

        async def start(self) -> AsyncIterator[scrapy.Request]:
            self.crawler.signals.connect(note_giving_up, signals.give_up)
            for _ in range(ENDLESS if pages is None else pages):
                yield next_request()

        def parse(self, response: Response) -> None:
            pass

    await in_memory.crawl(Spider, download, ADDON | {"CLOSESPIDER_TIMEOUT": seconds} | settings)
    log.seconds = min(in_memory.now() - began, seconds)
    return log
