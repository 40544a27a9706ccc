"""The real gate, store and policy, with a scripted site, on a virtual clock."""

from dataclasses import dataclass
from types import SimpleNamespace

from scrapy import Request
from scrapy.settings import BaseSettings, default_settings
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from scrapy_polite import Throttled, meta
from scrapy_polite.config import Config
from scrapy_polite.gate import Gate
from scrapy_polite.hints import NO_HINTS, Hints, Quota
from scrapy_polite.line import Trip
from scrapy_polite.policy.answers import Kind, Reading, read
from scrapy_polite.stores.memory import MemoryStore

START = 10_000.0
TIMEOUT = 0  # in place of a status
# Loading all of Scrapy's defaults would take longer than most of these crawls.
_DEFAULTS = {
    "CONCURRENT_REQUESTS_PER_DOMAIN": 8,
    "RETRY_HTTP_CODES": default_settings.RETRY_HTTP_CODES,
}


@dataclass
class Outcome:
    status: int = 200
    took: float = 0.0
    retry_after: float | None = None
    quota: tuple[int, float] | None = None  # remaining, and seconds to the reset


@dataclass
class Flight:
    """Times are seconds from the start."""

    key: str
    page: int
    tries: int
    start: float
    outcome: Outcome | None = None

    @property
    def end(self):
        return self.start + self.outcome.took


class _Journal:
    def __init__(self):
        self.notices = []

    def notice(self, key, notice):
        self.notices.append(notice)

    def __getattr__(self, _):
        return lambda *args, **kwargs: None


class World:
    """*behave* gives each Flight its Outcome. The last of a list of them is repeated."""

    def __init__(self, behave=(), **settings):
        self.clock = Clock()
        self.clock.advance(START)
        self.config = Config.from_settings(BaseSettings({**_DEFAULTS, **settings}))
        self.flights, self.refusals = [], []
        self._behave = behave if callable(behave) else self._in_turn(list(behave) or [Outcome()])
        journal = _Journal()
        self.notices = journal.notices
        places = settings.get("CONCURRENT_REQUESTS", 16)
        self.gate = Gate(self.config, MemoryStore(self.clock), self.clock, journal, lambda: places)

    @property
    def now(self):
        return self.clock.seconds() - START

    @property
    def starts(self):
        return [round(flight.start, 6) for flight in self.flights]

    def send(self, page, key="a", *, tries=0, priority=0, at=0.0):
        request = Request(f"http://{key}/{page}", priority=priority)
        trip = Trip(request, self.config.keys.route(key), tries, {}, (), decided=Deferred())
        trip.decided.addCallback(lambda _: self._decided(trip, page))
        self.clock.callLater(max(at - self.now, 0), self.gate.enter, trip)
        return self

    def send_many(self, count, key="a"):
        for page in range(count):
            self.send(page, key)
        return self

    def run(self):
        while calls := self.clock.getDelayedCalls():
            self.clock.advance(max(calls[0].getTime() - self.clock.seconds(), 0))
        return self

    def _in_turn(self, outcomes):
        return lambda _: outcomes[min(len(self.flights), len(outcomes)) - 1]

    def _decided(self, trip, page):
        if isinstance(error := trip.outcome, Throttled):
            self.refusals.append(SimpleNamespace(page=page, at=self.now, error=error))
            return
        flight = Flight(trip.route.key, page, trip.tries, self.now)
        self.flights.append(flight)
        flight.outcome = outcome = self._behave(flight)
        trip.took = outcome.took
        page_id = meta.page_id(trip.request)
        self.clock.callLater(outcome.took, self.gate.settle, trip, self._read(outcome), page_id)

    def _read(self, outcome):
        if outcome.status == TIMEOUT:
            return Reading(Kind.FAILED)
        hints = NO_HINTS
        if outcome.retry_after is not None or outcome.quota:
            hints = Hints(outcome.retry_after, (Quota(*outcome.quota),) if outcome.quota else ())
        return read(outcome.status, hints, self.config.overload_codes, self.config.retry_codes)
