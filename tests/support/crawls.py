"""A real crawl in this process, at the shipped defaults, on the test's reactor and clock."""

import scrapy
from pytest_twisted import blockon
from scrapy.crawler import CrawlerRunner
from scrapy.utils.defer import deferred_from_coro
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater

from benchmarks import virtual_time
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.stores.memory import budgets_of_the_process

NO_STOCK_RETRY = {"scrapy.downloadermiddlewares.retry.RetryMiddleware": None}
RETRY = {**NO_STOCK_RETRY, "scrapy_polite.BackoffRetryMiddleware": 550}
THROTTLE = {**NO_STOCK_RETRY, "scrapy_polite.ThrottleMiddleware": 950}
PAIR = {**RETRY, **THROTTLE}
ADDON = {"ADDONS": {"scrapy_polite.Addon": 100}}

QUIET = {"TELNETCONSOLE_ENABLED": False, "REMOTE_CONTROL_ENABLED": False}
# Scrapy starts this many tasks for each response. Its default of 100 costs most of a test's CPU.
LEAN = {"CONCURRENT_ITEMS": 1}


def time_limit():
    """Only a hang takes this long, however busy the machine is."""
    return 6 * 3600 if virtual_time.running else 300


class Recorder(scrapy.Spider):
    """Fetches URLs or Requests, follows the URLs in each body, and records every outcome."""

    name = "recorder"

    def __init__(self, requests=(), **kwargs):
        super().__init__(**kwargs)
        self.requests = requests
        self.responses = []
        self.failures = []

    async def start(self):
        for request in self.requests:
            if isinstance(request, str):
                request = scrapy.Request(request)
            yield request.replace(errback=request.errback or self.failed)

    def parse(self, response):
        self.responses.append(response)
        for line in response.body.decode(errors="replace").splitlines():
            if line.startswith("http://"):
                yield scrapy.Request(line, errback=self.failed)

    def failed(self, failure):
        self.failures.append(failure)

    @property
    def pages(self):
        return [response.url for response in self.responses]

    @property
    def errors(self):
        return [failure.value for failure in self.failures]

    @property
    def stats(self):
        return self.crawler.stats.get_stats()


def sleep(seconds):
    from twisted.internet import reactor

    return deferLater(reactor, seconds)


async def settle():
    """Let the loop run all that is due now, and what that sets off."""
    from twisted.internet import reactor

    for _ in range(20):
        await sleep(0)
    # Twisted reads the clock once for a whole run of timers. If a test ended within such a run, the
    # next test's timers would be compared with the old clock's time, and would all ring at once.
    loop, after_timers = getattr(reactor, "_asyncioEventloop", None), Deferred()
    (loop.call_soon if loop else reactor.callFromThread)(after_timers.callback, None)
    await after_timers


async def until(condition):
    """Looks less often as the wait grows, so it may return a hundredth of the wait late."""
    waited = 0.0
    while not condition():
        if waited > time_limit():
            raise TimeoutError("the condition never came true")
        waited += (pause := max(waited / 100, 0.002))
        await sleep(pause)


def start(requests=(), spider=Recorder, *, is_same_process=False, **settings):
    """Return the crawler, and a Deferred that fires with its spider once the crawl has ended.

    Unless *is_same_process*, it knows nothing of the crawls before it.
    """
    from twisted.internet import reactor

    if not is_same_process:
        budgets_of_the_process.cache_clear()

    base = {**QUIET, **LEAN, "TWISTED_REACTOR": None}
    if "ADDONS" not in settings:
        base["DOWNLOADER_MIDDLEWARES"] = PAIR
    runner = CrawlerRunner({**base, **settings})
    crawler = runner.create_crawler(spider)
    done = runner.crawl(crawler, requests=requests).addTimeout(time_limit(), reactor)
    return crawler, done.addCallback(lambda _: crawler.spider)


def run(requests=(), spider=Recorder, **settings):
    return start(requests, spider, **settings)[1]


def finish(coroutine):
    """For plain tests: run the loop until the coroutine has its result."""
    return blockon(Deferred.fromCoroutine(coroutine))


def close(crawler, reason="cancelled"):
    """Begin to close, as the CLOSESPIDER_* settings do."""
    return deferred_from_coro(crawler.engine.close_spider_async(reason=reason))


def stat(crawler, name):
    return crawler.stats.get_value(name, 0)


def in_downloader(crawler):
    """How many requests are in the middlewares or in flight."""
    return len(crawler.engine.downloader.active)


def parked(crawler):
    crawl = Runtime.of(crawler).crawl
    return crawl.trips.parked() if crawl else 0


def scheduler(crawler):
    return crawler.engine._slot.scheduler


class Component:
    """A base for pipelines and middlewares that need their crawler."""

    @classmethod
    def from_crawler(cls, crawler):
        component = cls()
        component.crawler = crawler
        return component


class IdleAddon:
    def update_settings(self, settings):
        settings.set("IDLE", True, "addon")


class FileSpider(Recorder):
    """Hands its URLs to the files pipeline, which ``files_settings`` switches on."""

    async def start(self):
        yield scrapy.Request("data:,")

    def parse(self, response):
        yield {"file_urls": self.requests}


def files_settings(folder):
    return {"ITEM_PIPELINES": {"scrapy.pipelines.files.FilesPipeline": 1}, "FILES_STORE": folder}


class AllAtOnce(Recorder):
    """Queues every request before the first one leaves."""

    async def start(self):
        for request in self.requests:
            self.crawler.engine.crawl(request.replace(errback=self.failed))
        return
        yield
