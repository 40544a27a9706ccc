"""The spider of every crawl: it does the job in its working folder, and records each outcome."""

from __future__ import annotations

import json
import resource
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler
from scrapy.http import Response

from benchmarks.harness.crawl import QUIET, Job
from benchmarks.harness.memory import peak_mb


def _to_loopback(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Every name resolves to 127.0.0.1, so that no crawl can leave this machine."""
    return lambda _host, *args, **kwargs: resolve("127.0.0.1", *args, **kwargs)


socket.getaddrinfo = _to_loopback(socket.getaddrinfo)
socket.gethostbyname = _to_loopback(socket.gethostbyname)

JOB = Job(**json.loads(Path("job.json").read_text()))
signal.alarm(JOB.most_seconds)
if JOB.most_files:
    resource.setrlimit(resource.RLIMIT_NOFILE, (JOB.most_files, JOB.most_files))


class JobSpider(Spider):
    name = "job"
    custom_settings = dict({**QUIET, **JOB.settings}.items())

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Line by line, so that a kill loses none.
        self._events = Path("events.jsonl").open("a", buffering=1)  # noqa: SIM115
        self._pages = 0

    @classmethod
    def from_crawler(cls, crawler: Crawler, *args: Any, **kwargs: Any) -> Any:
        spider = super().from_crawler(crawler, *args, **kwargs)
        if JOB.stamp:
            crawler.signals.connect(spider._stamp, signals.request_reached_downloader)
        return spider

    async def start(self) -> AsyncIterator[Request]:
        self._record("ready")
        sys.stdin.read()
        self._record("released", cpu=time.process_time())
        if JOB.backlog:
            self._queue_backlog(*JOB.backlog)
        for url in JOB.urls:
            yield Request(url, errback=self.failed)

    def parse(self, response: Response, **_: Any) -> Iterator[Request]:
        for line in response.body.decode().splitlines():
            if line.startswith("http://"):
                yield Request(line, errback=self.failed)
        self._pages += 1
        self._record("page", response.url)

    def failed(self, failure: Any) -> None:
        self._record("error", failure.request.url, type=failure.type.__name__)

    def closed(self, reason: str) -> None:
        cpu = time.process_time()
        self._record("closed", reason=reason, pages=self._pages, cpu=cpu, peak_mb=peak_mb())

    def _queue_backlog(self, template: str, hosts: int, pages: int) -> None:
        """Never yields to the loop, so the CPU time of queueing and of fetching stay apart."""
        engine: Any = self.crawler.engine
        for page in range(pages):
            for host in range(hosts):
                url, meta = (
                    template.format(host=host, page=page),
                    {"page": page} if JOB.numbers_pages else None,
                )
                engine.crawl(Request(url, errback=self.failed, meta=meta))
        scheduler = getattr(engine, "scheduler", None) or engine._slot.scheduler
        # In newer versions the public attribute makes a copy, which would count toward the peak.
        seen = getattr(scheduler.df, "_fingerprints", None) or scheduler.df.fingerprints
        seen_mb = (sys.getsizeof(seen) + len(seen) * sys.getsizeof(next(iter(seen)))) / 1e6
        self._record("queued", cpu=time.process_time(), length=len(scheduler), seen_mb=seen_mb)

    def _stamp(self, request: Request) -> None:
        request.headers["X-Worker"] = JOB.stamp
        request.headers["X-Left"] = repr(time.monotonic())

    def _record(self, kind: str, url: str = "", **facts: Any) -> None:
        self._events.write(json.dumps([kind, time.monotonic(), url, facts]) + "\n")
