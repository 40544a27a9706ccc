"""Real gates and swappers that share one store, with a simulated site, on a virtual clock."""

import random
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from math import inf
from types import SimpleNamespace

from scrapy import Request
from scrapy.settings import Settings
from twisted.internet.task import Clock

from scrapy_polite import Throttle
from scrapy_polite._util.clock import Timers
from scrapy_polite.config import Config
from scrapy_polite.gate.gate import Gate
from scrapy_polite.gate.line import Permit, Ticket
from scrapy_polite.hints import NO_HINTS
from scrapy_polite.policy.answers import Answer, read
from scrapy_polite.stores import swapping
from scrapy_polite.stores.base import Store
from scrapy_polite.stores.swapping import Swapped, Swapper

EPOCH = 1_000_000.0
ROUND_TRIP = 0.001
KEY = "a.test"


@dataclass
class Visit:
    worker: int
    key: str
    page: int
    exit: str | None
    start: float
    end: float = inf


class Backend:
    name = "virtual"

    def __init__(self, clock):
        self.texts, self.calls, self.is_frozen = {}, 0, False
        self._clock = clock

    def swap(self, swaps, earliest, latest):
        self.calls += 1
        now, found = EPOCH + self._clock.seconds(), [self.texts.get(s.key, "") for s in swaps]
        if not earliest <= now <= latest or found != [swap.expected for swap in swaps]:
            return Swapped(now, found)
        self.texts.update((swap.key, swap.new) for swap in swaps if swap.new)
        return Swapped(now, None)


class _Store(Store):
    """SharedStore without the thread."""

    name, is_shared = "virtual", True

    def __init__(self, backend, clock, trip):
        """With a *trip*, an update takes half of it to arrive, and its reply the other half."""
        self._swapper, self._clock, self._pending = Swapper(backend), clock, []
        self._trip = trip

    def round_trip(self):
        return self._trip

    delay = round_trip

    def update(self, keys, change, then):
        if not self._pending:
            self._clock.callLater(self._trip / 2 or ROUND_TRIP, self._apply)
        self._pending.append(((keys, change), then))

    def _apply(self):
        if self._swapper.backend.is_frozen:
            self._clock.callLater(0.25, self._apply)
            return
        batch, self._pending = self._pending, []
        results = self._swapper.apply([update for update, _ in batch])
        if self._trip:
            self._clock.callLater(self._trip / 2, self._reply, batch, results)
        else:
            self._reply(batch, results)

    def _reply(self, batch, results):
        for (_, then), result in zip(batch, results, strict=True):
            then(result)

    def peek(self, key):
        return self._swapper.seen.get(key)

    def now(self):
        return self._swapper.now()

    async def close(self):
        pass


class _Silent:
    def __getattr__(self, _name):
        return lambda *args, **kwargs: None


class Member:
    """One worker. It is also its own clock, which may be wrong, and which stops if it is killed."""

    def __init__(self, fleet, number, skew, trip=0.0):
        self.is_killed = False
        self._fleet, self._number, self._skew = fleet, number, skew
        self.gate = Gate(
            fleet.config, _Store(fleet.backend, self, trip), Timers(self), _Silent(), lambda: 16
        )

    def seconds(self):
        return EPOCH + self._fleet.clock.seconds() + self._skew

    def callLater(self, delay, function, *args):
        return self._fleet.clock.callLater(delay, lambda: self.is_killed or function(*args))

    def send(self, how_many=1, key=KEY, page=None, **options):
        """*key* is a host, with a path if need be. The options are the request's."""
        route, tickets = self._fleet.config.keys.route(Request(f"http://{key}", **options)), []
        for _ in range(how_many):
            ticket = Ticket(route, route.key, exits=route.terms.exits)
            if route.terms.rule.max_wait:
                ticket.deadline = self.seconds() + route.terms.rule.max_wait
            self.gate.enter(ticket, partial(self._leave, ticket, page or next(self._fleet.pages)))
            tickets.append(ticket)
        return tickets

    def _leave(self, ticket, page, permit):
        fleet = self._fleet
        if not isinstance(permit, Permit):
            fleet.errors[ticket] = permit
        else:
            fleet.permits[ticket] = permit
            self.gate.lanes.note_sending(permit)
            visit = Visit(self._number, ticket.key, page, permit.go.exit, fleet.now)
            fleet.visits.append(visit)
            took = fleet.latency(visit)
            self.callLater(took, self._come_back, permit, visit, took)

    def _come_back(self, permit, visit, took):
        visit.end = self._fleet.now
        answer, config = self._fleet.answer(visit), self._fleet.config
        status, hints = answer if isinstance(answer, tuple) else (answer, NO_HINTS)
        reading = read(status, hints, config.overload_codes, config.retry_codes)
        gate = self.gate
        answer = Answer(
            reading,
            permit.lane,
            permit.go.departed,
            took,
            visit.page,
            exit=visit.exit,
            waiting=len(gate.lines.get(visit.key, ())),
            uptime=gate.uptime(),
        )
        gate.release(permit, answer)


class Fleet:
    """Set ``latency`` and ``answer`` (a status, or one with hints) to functions of a Visit."""

    def __init__(self, monkeypatch, size, skews=None, trips=None, **settings):
        self.permits, self.errors = {}, {}  # by ticket
        self.clock, self.visits, self.pages = Clock(), [], count(1)
        self.latency, self.answer = lambda _: 0.01, lambda _: 200
        self.config = Config.from_settings(Settings({"POLITE_MAX_LOAD": 50, **settings}))
        self.backend = Backend(self.clock)
        # No clock of a worker's is anywhere near the store's.
        time = SimpleNamespace(monotonic=self.clock.seconds, time=lambda: 3 * EPOCH)
        monkeypatch.setattr(swapping, "time", time)
        monkeypatch.setattr("scrapy_polite.gate.lanes.random", random.Random(1))
        self.workers = [
            Member(self, n, skews[n] if skews else 0, trips[n] if trips else 0) for n in range(size)
        ]

    def handle(self, key=KEY):
        return Throttle(Swapper(self.backend), key, self.config.keys)

    def __getitem__(self, number):
        return self.workers[number]

    @property
    def now(self):
        return self.clock.seconds()

    def send_each(self, how_many):
        return [ticket for worker in self.workers for ticket in worker.send(how_many)]

    def run(self, seconds):
        end = self.now + seconds
        while self.clock.calls and (due := self.clock.calls[0].getTime()) <= end:
            self.clock.advance(max(due - self.now, 0))
        self.clock.advance(max(end - self.now, 0))

    def starts(self):
        return [visit.start for visit in self.visits]

    def gaps(self):
        return [round(later - earlier, 6) for earlier, later in pairwise(self.starts())]

    def most_in_flight(self):
        return max(sum(v.start <= start < v.end for v in self.visits) for start in self.starts())
