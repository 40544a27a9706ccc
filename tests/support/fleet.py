"""Real crawls in this process that share a real Redis, and one site in memory.

A plain test gets a fleet from the ``start_fleet`` fixture. It gives the workers requests, lets time
pass with `Fleet.run`, and looks at the flights. The fixture closes the workers afterwards.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, pairwise

from pytest_twisted import blockon
from twisted.internet.defer import Deferred, ensureDeferred, gatherResults

from benchmarks import virtual_time
from scrapy_polite import Throttle
from tests.support import crawls
from tests.support.site import most_at_once
from tests.support.world import Flight, Outcome, Timed, World

KEY = "a.test"
OK = Outcome(took=0.01)


def answer(status, **fields):
    return Outcome(status, OK.took, **fields)


@dataclass
class Visit(Flight):
    """A flight, with the number of the worker that sent it."""

    worker: int = 0


class Fleet(Timed):
    """Set ``behave`` to a function that gives each Visit its Outcome.

    *skews* are the errors of the workers' clocks, and *trips* their round trips to Redis. The
    settings are as for a World. Times are seconds from the moment when all workers were open.
    """

    def __init__(self, redis_server, virtual_redis, size, skews=(), trips=(), **settings):
        self.behave = lambda _: OK
        self.flights, self.workers = [], []
        self.redis = redis_server.client
        self._settings = {**settings, "POLITE_STORE": redis_server.url}
        self._virtual_redis = virtual_redis
        self._clock = virtual_time.running
        self._began, self._pages, self._handles = 0.0, count(1), ExitStack()
        for number in range(size):
            self.add_worker(skews[number] if skews else 0, trips[number] if trips else None)
        self._began = self._clock.now

    def __getitem__(self, number):
        return self.workers[number]

    @property
    def gaps(self):
        """They are rounded to 0.1 ms, since each turn of the loop takes a microsecond."""
        return [round(later - earlier, 4) for earlier, later in pairwise(self.starts)]

    @property
    def most_in_flight(self):
        return most_at_once(self.flights)

    def add_worker(self, skew=0, round_trip=None):
        cable = self._virtual_redis.cable(self._settings["POLITE_STORE"])
        cable.round_trip = round_trip or cable.round_trip
        worker = Member(self, len(self.workers), cable, self._settings)
        self.workers.append(worker)
        # A crawl reads the time of day as it opens, and goes by the monotonic clock from then on.
        self._clock.clock_error = skew
        worker.open()
        return worker

    def handle(self, key=KEY):
        """As an operator's, in another process."""
        return self._handles.enter_context(Throttle.from_settings(self._settings, key))

    def new_page(self):
        return next(self._pages)

    def send_each(self, how_many, key=KEY):
        for worker in self.workers:
            worker.send_pages(how_many, key)

    def run(self, seconds):
        blockon(crawls.sleep(seconds))

    def run_until(self, condition):
        crawls.finish(crawls.until(condition))

    def close(self):
        self._handles.close()
        for worker in self.workers:
            worker.close()
        blockon(gatherResults([worker.done for worker in self.workers]))


class Member(World):
    """One worker of a fleet. It stays open until it is closed, and takes requests at any time."""

    def __init__(self, fleet, number, cable, settings):
        super().__init__(self._visit, **{**settings, "POLITE_STORE": cable.url})
        self.cable = cable
        self._fleet, self._number = fleet, number
        self._opened = Deferred()
        self._is_closed = self._is_killed = False

    @property
    def now(self):
        return self._fleet.now

    def open(self):
        self.done = self.start()
        self.done.addErrback(lambda error: error if self._opened.called else self._fail(error))
        blockon(self._opened)
        blockon(ensureDeferred(crawls.settle()))

    def send_pages(self, how_many=1, key=KEY, **options):
        """As `send`, for pages that no worker has been given before."""
        for _ in range(how_many):
            self.send(self._fleet.new_page(), key, **options)

    def at(self, moment, function, *args):
        assert moment <= self.now, "let the time pass with Fleet.run"
        function(*args)
        return self

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            super().close()

    def kill(self):
        """From now on, neither Redis nor the site hears from this worker."""
        self.cable.is_cut = self._is_killed = True
        self.close()

    def follow_plan(self):
        self._opened.callback(None)
        return Deferred()

    def drop_plan(self):
        self._is_closed = True

    def _fail(self, error):
        self._is_closed = True
        self._opened.errback(error)

    def _visit(self, flight):
        if self._is_killed:
            return OK
        visit = Visit(**vars(flight), worker=self._number)
        self._fleet.flights.append(visit)
        visit.outcome = self._fleet.behave(visit)
        return visit.outcome
