"""The real middlewares and all below them, with a scripted site, on a virtual clock."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

from scrapy import Request, Spider
from scrapy.http import Response
from scrapy.settings import BaseSettings, default_settings
from scrapy.signalmanager import SignalManager
from scrapy.statscollectors import StatsCollector
from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectError, ConnectionLost
from twisted.internet.task import Clock, deferLater

from scrapy_polite import BackoffRetryMiddleware, Throttled, ThrottleMiddleware
from scrapy_polite.crawl.runtime import Runtime
from tests.support.virtual_engine import VirtualEngine

MAX_FLIGHTS = 10_000
START = 10_000.0
TIMEOUT, UNREACHABLE, DROPPED = 0, 1, 2  # in place of a status
_ERRORS = {TIMEOUT: TimeoutError, UNREACHABLE: ConnectError, DROPPED: ConnectionLost}
CANARY = -1  # in place of a page
# Loading all of Scrapy's defaults would take longer than most of these crawls.
_DEFAULTS = {
    "CONCURRENT_REQUESTS": 16,
    "CONCURRENT_REQUESTS_PER_DOMAIN": 8,
    "POLITE_MAX_LOAD": 50,  # so that the times are easy to work out
    "POLITE_STORE": "memory",
    "RETRY_ENABLED": True,
    "RETRY_EXCEPTIONS": list(_ERRORS.values()),
    "RETRY_GIVE_UP_LOG_LEVEL": "DEBUG",
    "RETRY_HTTP_CODES": default_settings.RETRY_HTTP_CODES,
    "RETRY_PRIORITY_ADJUST": -1,
    "RETRY_TIMES": 0,
    "SCHEDULER": default_settings.SCHEDULER,
}


@dataclass
class Outcome:
    status: int = 200
    took: float = 0.0
    retry_after: float | None = None
    quota: tuple[int, float] | None = None  # remaining, and seconds to the reset
    headers: dict[str, str] = field(default_factory=dict)
    address: str | None = None


@dataclass
class Flight:
    """Times are seconds from the start."""

    key: str
    page: int
    tries: int
    start: float
    is_direct: bool = False
    url: str = ""
    outcome: Outcome | None = None

    @property
    def end(self):
        return self.start + self.outcome.took


class _Crawler:
    crawling = True

    def __init__(self, settings):
        self.settings, self.signals = settings, SignalManager(self)
        self.stats = StatsCollector(self)
        self.spider = Spider("virtual")
        self.spider.crawler = self
        self.logformatter = SimpleNamespace(download_error=None)


@contextmanager
def _without_asyncio():
    """Nothing here runs on the real loop, so Deferreds are awaited as they are."""
    with (
        patch("scrapy.utils.defer.is_asyncio_available", lambda: False),
        patch("scrapy_polite.crawl.closing.is_asyncio_available", lambda: False),
    ):
        yield


class World:
    """*behave* gives each Flight its Outcome. The last of a list of them is repeated.

    Requests are retried only if RETRY_TIMES is given.
    """

    def __init__(self, behave=(), *, throttle=True, **settings):
        self.clock = Clock()
        self.clock.advance(START)
        self.flights, self.endings, self.notices = [], [], []
        self._behave = behave if callable(behave) else self._in_turn(list(behave) or [Outcome()])
        self.crawler = crawler = _Crawler(BaseSettings(_DEFAULTS, "default"))
        crawler.settings.update(settings)
        runtime = Runtime(crawler, self.clock)
        runtime.journal.notice = lambda _, notice: self.notices.append(notice)
        kinds = [BackoffRetryMiddleware, ThrottleMiddleware][: 1 + throttle]
        self.middlewares = [kind(crawler) for kind in kinds]
        self.engine = crawler.engine = VirtualEngine(
            self.clock,
            self.middlewares,
            crawler.settings["CONCURRENT_REQUESTS"],
            self._transfer,
            self._ended,
        )
        self.crawl = runtime.attach()

    @property
    def now(self):
        return self.clock.seconds() - START

    @property
    def starts(self):
        return [round(flight.start, 6) for flight in self.flights]

    @property
    def events(self):
        return [notice.event for notice in self.notices if notice.event != "finding"]

    @property
    def refusals(self):
        return [ending for ending in self.endings if isinstance(ending.error, Throttled)]

    def starts_of(self, key):
        return [round(flight.start, 6) for flight in self.flights if flight.key == key]

    def send(self, page, key="a", *, tries=0, priority=0, at=0.0, is_direct=False, **meta):
        """*key* is a host, with a path if need be."""
        meta.update(page=page, retry_times=tries, is_direct=is_direct)
        request = Request(
            f"http://{key}/{page}", priority=priority, meta=meta, method=meta.get("method", "GET")
        )
        return self.at(at, self.engine.download if is_direct else self.engine.crawl, request)

    def send_many(self, count, key="a", **options):
        for page in range(count):
            self.send(page, key, **options)
        return self

    def at(self, moment, function, *args):
        self.clock.callLater(max(moment - self.now, 0), function, *args)
        return self

    def run(self):
        with _without_asyncio():
            while calls := self.clock.getDelayedCalls():
                self.clock.advance(max(calls[0].getTime() - self.clock.seconds(), 0))
        assert len(self.flights) <= MAX_FLIGHTS, "the crawl does not end"
        return self

    def _in_turn(self, outcomes):
        return lambda _: outcomes[min(len(self.flights), len(outcomes)) - 1]

    async def _transfer(self, request):
        meta, key = request.meta, request.url.removeprefix("http://").rpartition("/")[0]
        page, tries = meta.get("page", CANARY), meta.get("retry_times", 0)
        flight = Flight(key, page, tries, self.now, meta.get("is_direct", True), request.url)
        self.flights.append(flight)
        if len(self.flights) > MAX_FLIGHTS:
            self.clock.calls.clear()
            await Deferred()
        flight.outcome = outcome = self._behave(flight)
        await deferLater(self.clock, outcome.took)
        if outcome.status in _ERRORS:
            raise _ERRORS[outcome.status]
        headers = {} if outcome.retry_after is None else {"Retry-After": str(outcome.retry_after)}
        if outcome.quota:
            names = "X-RateLimit-Remaining", "X-RateLimit-Reset-After"
            headers.update(
                zip(names, (str(outcome.quota[0]), f"{outcome.quota[1]:f}"), strict=True)
            )
        headers |= outcome.headers
        return Response(request.url, outcome.status, headers, ip_address=outcome.address)

    def _ended(self, request, result):
        error = result if isinstance(result, Exception) else None
        status = 0 if error else result.status
        page = request.meta["page"]
        self.endings.append(SimpleNamespace(page=page, at=self.now, error=error, status=status))
