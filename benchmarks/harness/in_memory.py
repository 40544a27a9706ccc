"""Runs the real Scrapy in this process on virtual time, against a site that is a function."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from scrapy import Request, Spider, exceptions, signals
from scrapy.crawler import Crawler, CrawlerRunner
from scrapy.http import Headers, Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet import error
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from benchmarks import virtual_time
from benchmarks.harness.crawl import Settings
from benchmarks.virtual_time import reactors
from benchmarks.virtual_time.machine import VirtualMachine
from scrapy_polite.stores.memory import budgets_of_the_process

T = TypeVar("T")

# What the HTTP handler raises. Older versions of Scrapy pass on Twisted's own errors.
ERRORS: dict[str, type[Exception]] = {
    "dropped": getattr(exceptions, "DownloadFailedError", error.ConnectionLost),
    "no connection": getattr(
        exceptions, "DownloadConnectionRefusedError", error.ConnectionRefusedError
    ),
    "no such name": getattr(exceptions, "CannotResolveHostError", error.DNSLookupError),
}
# These save CPU, and change nothing about when a request leaves.
LEAN: Settings = {
    "TELNETCONSOLE_ENABLED": False,
    "REMOTE_CONTROL_ENABLED": False,
    "MEMUSAGE_ENABLED": False,
    "COOKIES_ENABLED": False,
    "REFERER_ENABLED": False,
    "WARN_ON_GENERATOR_RETURN_VALUE": False,
    "CONCURRENT_ITEMS": 1,  # by default Scrapy starts 100 tasks for each response
    "DOWNLOAD_HANDLERS_BASE": {},
    "TWISTED_REACTOR": None,
}


def set_up_command() -> None:
    """A command calls this once, before `run`."""
    reactors.install("asyncio")
    gc.set_threshold(50_000)  # at the default, looking for garbage takes a good part of the time


def run(work: Coroutine[Any, Any, T], seed: int = 0) -> T:
    """For commands. A test awaits *work* itself.

    Each call has a new machine, so that no result depends on what ran before it.
    """
    loop = asyncio.get_event_loop()
    with VirtualMachine(seed).running():
        return loop.run_until_complete(Deferred.fromCoroutine(work).asFuture(loop))


def now() -> float:
    assert virtual_time.running, "on the wall clock these crawls would take hours"
    return virtual_time.running.now


async def sleep(seconds: float) -> None:
    """For the coroutines that Scrapy runs."""
    from twisted.internet import reactor

    await maybe_deferred_to_future(deferLater(reactor, seconds))


def announce_headers(crawler: Crawler, request: Request, headers: Headers, took: float) -> None:
    """Do what the HTTP handler does when the headers of a response have arrived."""
    request.meta["download_latency"] = took
    crawler.signals.send_catch_log(
        signals.headers_received,
        headers=headers,
        body_length=0,
        request=request,
        spider=crawler.spider,
    )


async def crawl(
    spider: type[Spider],
    download: Callable[[Crawler, Request], Awaitable[Response]],
    settings: Settings,
) -> Crawler:
    """Crawl to the end, with *download* in place of the HTTP handler, and nothing remembered."""

    class Handler:
        lazy = False

        async def download_request(self, request: Request) -> Response:
            return await download(crawler, request)

        async def close(self) -> None:
            pass

    budgets_of_the_process.cache_clear()
    runner = CrawlerRunner(LEAN | {"DOWNLOAD_HANDLERS": {"http": Handler}} | settings)
    crawler = runner.create_crawler(spider)
    await runner.crawl(crawler)
    return crawler
