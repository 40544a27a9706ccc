"""The policy alone crawls one modelled site, for the sweeps that `engine` is too slow for."""

from __future__ import annotations

from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from typing import Any

from scrapy.settings import Settings

from benchmarks.simulation.site import ENDLESS, Reply, Site, Tally, starting_time
from scrapy_polite.config import Config
from scrapy_polite.hints import NO_HINTS, Hints
from scrapy_polite.policy import answers, settling, turns
from scrapy_polite.policy.state import KeyState

# A timer never fires on the dot, and a clock that did would stall on rounding errors.
MIN_LATENESS = 1e-6


def configured(**settings: Any) -> Config:
    """What a crawl makes of Scrapy's defaults and these settings."""
    return Config.from_settings(Settings(settings))


class Crawl:
    """Its queue has no end, so the retries, which go last, never leave.

    Change its site between runs.
    """

    def __init__(self, site: Site, seed: int = 0, **settings: Any) -> None:
        self.site = site
        self._config = configured(**settings)
        self._rule = self._config.keys.default.rule
        self._random = Random(seed)
        self.now = starting_time(self._random)
        self.state = KeyState(born=self.now)
        self._pages = count(1)
        self._in_flight: list[tuple[float, int, answers.Answer]] = []

    def run(self, seconds: float = inf, pages: float = inf) -> Tally:
        """Crawl until that much time has passed, or that many pages were accepted."""
        began, accepted, refused = self.now, 0, 0
        ends_at = began + seconds
        while self.now < ends_at and accepted < pages:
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

    def _send_what_may_go(self) -> float:
        """Return when to ask again."""
        while True:
            page = next(self._pages)
            ask = turns.Ask(lane=str(page))
            (self.state,), turn = turns.depart(self._rule, (self.state,), ask, self.now)
            if not isinstance(turn, turns.Go):
                wait = turn.ask_again_in if isinstance(turn, turns.Wait) else turn.retry_in
                return self.now + wait + MIN_LATENESS
            reply = self.site.serve(page, self.now, self._random)
            reading, took = self._read(reply), reply.took
            answer = answers.Answer(reading, ask.lane, self.now, took, page, waiting=ENDLESS)
            heappush(self._in_flight, (self.now + took, page, answer))

    def _read(self, reply: Reply) -> answers.Reading:
        if not reply.status:
            return answers.Reading(answers.Kind.FAILED)
        hints = NO_HINTS if reply.retry_after is None else Hints(retry_after=reply.retry_after)
        config = self._config
        return answers.read(reply.status, hints, config.overload_codes, config.retry_codes)

    def _settle_next(self) -> answers.Answer:
        self.now, _, answer = heappop(self._in_flight)
        self.state, _ = settling.settle(self._rule, self.state, answer, self.now)
        return answer
