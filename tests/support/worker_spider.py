"""The spider of a worker process: it runs the job in $WORKER_JOB, and records each outcome."""

import json
import os
import signal
import time
from pathlib import Path

import scrapy
from scrapy.utils.asyncio import create_looping_call

from tests.support import loopback

loopback.install()
JOB = json.loads(Path(os.environ["WORKER_JOB"]).read_text())
TICK = 0.05


class JobSpider(scrapy.Spider):
    name = "job"
    custom_settings = JOB["settings"]

    async def start(self):
        self._longest_stall, self._last_tick = 0.0, time.monotonic()
        self._ticker = create_looping_call(self._tick)
        self._ticker.start(TICK)
        self._record(event="started")
        for entry in JOB["requests"]:
            arguments = {"url": entry} if isinstance(entry, str) else entry
            yield scrapy.Request(**arguments, errback=self.failed)

    def parse(self, response):
        """A body's lines are URLs to follow, "item" for an item, or "die" to be killed here."""
        for line in response.body.decode().splitlines():
            if line == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if line == "item":
                yield {"url": response.url}
            if line.startswith("http://"):
                yield scrapy.Request(line, errback=self.failed)
        self._record(event="page", url=response.url)

    def failed(self, failure):
        self._record(event="error", url=failure.request.url, type=failure.type.__name__)

    def closed(self, reason):
        self._ticker.stop()
        stats = self.crawler.stats.get_stats()
        self._record(event="closed", reason=reason, stats=stats, longest_stall=self._longest_stall)

    def _tick(self):
        now = time.monotonic()
        self._longest_stall = max(self._longest_stall, now - self._last_tick - TICK)
        self._last_tick = now

    def _record(self, **event):
        with Path(JOB["events"]).open("a") as file:
            file.write(json.dumps(event, default=str) + "\n")
