"""One worker crawling one modelled site, with the real policy, probes and backoff."""

from __future__ import annotations

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import ceil, inf
from random import Random
from typing import NamedTuple

from benchmarks.simulation.limiters import Limiter, Unlimited
from scrapy_polite.gate.line import pick_probe
from scrapy_polite.hints import NO_HINTS, Hints
from scrapy_polite.policy import answers, settling, turns
from scrapy_polite.policy.backoff import Backoff
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState

HOUR = 3600.0
OVERLOAD_CODES = (429, 500, 503)
RETRY_CODES = (408, 429, 500, 502, 503, 504)
RETRY_TIMES = 2
ENDLESS = 5000  # how many pages wait in a queue with no end
# A timer never fires on the dot, and a clock that did would stall on rounding errors.
MIN_LATENESS = 1e-6


@dataclass(kw_only=True)
class Site:
    limiter: Limiter = field(default_factory=Unlimited)
    latency: float  # the median; a tenth of it is the way to the limiter
    latency_spread: float = 0.3  # the standard deviation of its logarithm
    jitter: float = 0.0  # up to this much is added to each timer, and again to the way there
    status: int = 429  # of the limiter's refusals; 0 drops the connection
    states_retry_after: bool = False
    error: int = 503  # the status of the three kinds of failure below
    stray_share: float = 0.0  # of the requests fail whatever the rate
    dead: Container[int] = ()  # the pages that always fail
    down_until: float = 0.0  # all requests fail before then
    _arrived_at: float = 0.0

    def serve(self, page: int, now: float, random: Random) -> tuple[answers.Reading, float]:
        """The answer to a request that leaves now, and how long it takes."""
        way_there = self.latency * random.uniform(0.05, 0.15) + random.uniform(0, self.jitter)
        took = way_there + 0.9 * self.latency * random.lognormvariate(0, self.latency_spread)
        self._arrived_at = max(self._arrived_at, now + way_there)
        return self.respond(page, self._arrived_at, random), took

    def respond(self, page: int, now: float, random: Random) -> answers.Reading:
        status, hints = 200, NO_HINTS
        if now < self.down_until or random.random() < self.stray_share or page in self.dead:
            status = self.error
        elif wait := self.limiter.admit(now):
            status = self.status
            if self.states_retry_after:
                hints = Hints(retry_after=ceil(wait))
        if not status:
            return answers.Reading(answers.Kind.FAILED)
        return answers.read(status, hints, OVERLOAD_CODES, RETRY_CODES)


class Tally(NamedTuple):
    accepted: int
    refused: int  # every request that failed
    seconds: float

    @property
    def rate(self) -> float:
        return self.accepted / self.seconds

    @property
    def refused_share(self) -> float:
        return self.refused / (self.accepted + self.refused)


class Crawl:
    """Its queue has *pages* pages, or no end. Retries go last.

    Change its site between runs.
    """

    def __init__(
        self, site: Site, rule: Rule | None = None, seed: int = 0, pages: int | None = None
    ) -> None:
        self.site = site
        self.rule = rule or Rule()
        self.lost: list[int] = []  # pages that used up their tries
        self.is_given_up = False
        self._random = Random(seed)
        self.now = HOUR * (1 + self._random.random())  # anywhere in a fixed window
        self.state = KeyState(born=self.now)
        self._endless = count(1) if pages is None else None
        self._fresh = deque(range(1, 1 + (pages or 0)))
        self._retries: list[tuple[float, int, int]] = []  # when each is due, its tries and its page
        self._lanes = count()
        self._in_flight: list[tuple[float, int, answers.Answer]] = []

    def run(self, seconds: float = inf, pages: float = inf) -> Tally:
        """Crawl until that much time has passed, that many pages were accepted, or the end."""
        began, accepted, refused = self.now, 0, 0
        ends_at = began + seconds
        while self.now < ends_at and accepted < pages and self._has_work():
            ask_at = min(self._send_what_may_go(), ends_at)
            if not self._in_flight or ask_at < self._in_flight[0][0]:
                self.now = ask_at
            elif self._settle_next().reading.kind is answers.Kind.FINE:
                accepted += 1
            else:
                refused += 1
        return Tally(accepted, refused, self.now - began)

    def idle(self, seconds: float) -> None:
        """Have nothing to ask for."""
        while self._in_flight:
            self._settle_next()
        self.now += seconds

    def _has_work(self) -> bool:
        return bool(self._endless or self._fresh or self._retries or self._in_flight)

    def _send_what_may_go(self) -> float:
        """Return when to ask again."""
        while True:
            if self._endless and not self._fresh:
                self._fresh.append(next(self._endless))
            if not self._fresh and not (self._retries and self._retries[0][0] <= self.now):
                return self._retries[0][0] if self._retries else inf
            lane = next(self._lanes)
            ask = turns.Ask(lane=str(lane))
            (self.state,), reply = turns.depart(self.rule, (self.state,), ask, self.now)
            if not isinstance(reply, turns.Go):
                self.is_given_up |= isinstance(reply, turns.GiveUp)
                wait = reply.ask_again_in if isinstance(reply, turns.Wait) else reply.retry_in
                return self.now + wait + MIN_LATENESS + self._random.uniform(0, self.site.jitter)
            self._send(lane)

    def _send(self, lane: int) -> None:
        tries = 0
        if not self._fresh:
            _, tries, page = heappop(self._retries)
        elif (position := self.state.probe_position) is None:
            page = self._fresh.popleft()
        else:
            self._fresh.remove(page := pick_probe(self._fresh, lambda _: 0, position))
        reading, took = self.site.serve(page, self.now, self._random)
        waiting = ENDLESS if self._endless else len(self._fresh) + len(self._retries)
        answer = answers.Answer(reading, str(lane), self.now, took, page, tries, waiting=waiting)
        heappush(self._in_flight, (self.now + took, lane, answer))

    def _settle_next(self) -> answers.Answer:
        self.now, _, answer = heappop(self._in_flight)
        self.state, settlement = settling.settle(self.rule, self.state, answer, self.now)
        status, tries = answer.reading.status, answer.tries
        is_retried = status in (0, *RETRY_CODES) and tries < RETRY_TIMES
        if is_retried or settlement.keeps_try:
            due = self.now + Backoff().wait(tries, self._random.random())
            heappush(self._retries, (due, min(tries + 1, RETRY_TIMES), answer.page))
        elif status != 200:
            self.lost.append(answer.page)
        return answer
