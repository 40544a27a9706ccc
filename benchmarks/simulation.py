"""Crawls models of rate limiters with the real policy, on a virtual clock.

``python -m benchmarks.simulation`` prints the share of each limit that a crawl used and how many
of its requests were refused, each the worst over a few seeds. It takes about ten minutes.
"""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import ceil, inf
from random import Random
from typing import NamedTuple

from benchmarks.limiters import FixedWindow, Limiter, SlidingWindow, TokenBucket
from scrapy_polite.hints import NO_HINTS, Hints
from scrapy_polite.policy import answers, settling, turns
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState

HOUR = 3600.0
RATES = (0.2, 0.5, 1, 5, 50)
NGINX_RATES, NGINX_BURSTS = (10, 20, 50), (0, 1, 5, 10)
OVERLOAD_CODES = (429, 500, 503)
# A timer never fires on the dot, and a clock that did would stall on rounding errors.
MIN_LATENESS = 1e-6


@dataclass(kw_only=True)
class Site:
    limiter: Limiter
    latency: float  # the median; a tenth of it is the way to the limiter
    latency_spread: float = 0.3  # the standard deviation of its logarithm
    jitter: float = 0.0  # up to this much is added to each timer, and again to the way there
    status: int = 429
    states_retry_after: bool = False
    stray_share: float = 0.0  # of the requests get a 503 whatever the rate
    down_until: float = 0.0  # all requests get a 503 before then

    def respond(self, now: float, random: Random) -> answers.Reading:
        status, hints = 200, NO_HINTS
        if now < self.down_until or random.random() < self.stray_share:
            status = 503
        elif wait := self.limiter.admit(now):
            status = self.status
            if self.states_retry_after:
                hints = Hints(retry_after=ceil(wait))
        return answers.read(status, hints, OVERLOAD_CODES, retry_codes=())


class Tally(NamedTuple):
    accepted: int
    refused: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.accepted / self.seconds

    @property
    def refused_share(self) -> float:
        return self.refused / (self.accepted + self.refused)


class Crawl:
    """One worker with an endless line of pages for one key. Change its site between runs."""

    def __init__(self, site: Site, rule: Rule | None = None, seed: int = 0) -> None:
        self.site = site
        self.rule = rule or Rule()
        self.state = KeyState()
        self._random = Random(seed)
        self.now = HOUR * (1 + self._random.random())  # anywhere in a fixed window
        self._pages = count()
        self._in_flight: list[tuple[float, int, answers.Answer]] = []
        self._arrived_at = 0.0

    def run(self, seconds: float = inf, pages: float = inf) -> Tally:
        """Crawl until that much time has passed, or that many pages were accepted."""
        began, accepted, refused = self.now, 0, 0
        ends_at = began + seconds
        while self.now < ends_at and accepted < pages:
            ask_at = min(self._send_what_may_go(), ends_at)
            if not self._in_flight or ask_at < self._in_flight[0][0]:
                self.now = ask_at
            elif self._settle_next().kind is answers.Kind.FINE:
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
        while len(self._in_flight) < self.rule.lanes:
            page = next(self._pages)
            ask = turns.Ask(lane=str(page))
            (self.state,), outcome = turns.depart(self.rule, (self.state,), ask, self.now)
            if isinstance(outcome, turns.Go):
                self._send(page)
                continue
            wait = outcome.ask_again_in if isinstance(outcome, turns.Wait) else outcome.retry_in
            return self.now + wait + MIN_LATENESS + self._random.uniform(0, self.site.jitter)
        return inf

    def _send(self, page: int) -> None:
        site, random = self.site, self._random
        way_there = site.latency * random.uniform(0.05, 0.15) + random.uniform(0, site.jitter)
        took = way_there + 0.9 * site.latency * random.lognormvariate(0, site.latency_spread)
        self._arrived_at = max(self._arrived_at, self.now + way_there)
        reading = site.respond(self._arrived_at, random)
        answer = answers.Answer(reading, str(page), self.now, took, page)
        heappush(self._in_flight, (self.now + took, page, answer))

    def _settle_next(self) -> answers.Reading:
        self.now, _, answer = heappop(self._in_flight)
        self.state, _ = settling.settle(self.rule, self.state, answer, self.now)
        return answer.reading


# No window can be shorter than the time that one request is allowed.
LIMITERS: dict[str, Callable[[float], Limiter]] = {
    "bucket, no burst": lambda rate: TokenBucket(rate, 0),
    "bucket, burst 1": lambda rate: TokenBucket(rate, 1),
    "bucket, burst 5": lambda rate: TokenBucket(rate, 5),
    "bucket, burst of 60 s": lambda rate: TokenBucket(rate, 60 * rate),
    "fixed window, 1 s": lambda rate: FixedWindow(rate, max(1, 1 / rate)),
    "fixed window, 10 s": lambda rate: FixedWindow(rate, 10),
    "fixed window, 60 s": lambda rate: FixedWindow(rate, 60),
    "sliding window, 1 s": lambda rate: SlidingWindow(rate, max(1, 1 / rate)),
    "sliding window, 10 s": lambda rate: SlidingWindow(rate, 10),
    "sliding window, 60 s": lambda rate: SlidingWindow(rate, 60),
}


def limited_site(limiter: str, rate: float) -> Site:
    """A site so quick that the default ``max_load`` would let us go well over its limit."""
    return Site(limiter=LIMITERS[limiter](rate), latency=min(0.1, 0.15 / rate))


def crawl_nginx(rate: float, burst: int, seed: int, status: int = 429) -> Tally:
    """Half a minute's worth of pages from ``limit_req`` on the same machine."""
    site = Site(limiter=TokenBucket(rate, burst), latency=0.003, jitter=0.001, status=status)
    return Crawl(site, Rule(overload_pause=0.25), seed).run(pages=30 * rate)


def meets_target(tally: Tally, limit: float) -> bool:
    """What an hour with the default rule should reach."""
    if limit < 1:
        return tally.rate >= 0.8 * limit and tally.refused <= 15
    return tally.rate >= 0.9 * limit and tally.refused_share <= 0.005


def _worst(tallies: Sequence[Tally], limit: float) -> str:
    share = min(tally.rate for tally in tallies) / limit
    return f"{share:.0%}, {max(tally.refused for tally in tallies)}"


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _print_head(title: str, rates: Sequence[float]) -> None:
    _print_row(title, *(f"{rate}/s" for rate in rates))
    _print_row("---", *("---:" for _ in rates))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="crawls for each cell")
    seeds = range(parser.parse_args().seeds)

    print("Share of the limit used, and requests refused. A star marks a missed target.\n")
    _print_head("One hour", RATES)
    for limiter in LIMITERS:
        cells = []
        for rate in RATES:
            tallies = [Crawl(limited_site(limiter, rate), seed=seed).run(HOUR) for seed in seeds]
            is_met = all(meets_target(tally, rate) for tally in tallies)
            cells.append(_worst(tallies, rate) + ("" if is_met else " *"))
        _print_row(limiter, *cells)

    print()
    _print_head("30 s of nginx", NGINX_RATES)
    for burst in NGINX_BURSTS:
        cells = [
            _worst([crawl_nginx(rate, burst, seed) for seed in seeds], rate) for rate in NGINX_RATES
        ]
        _print_row(f"burst {burst}", *cells)


if __name__ == "__main__":
    main()
