"""Sites with visitors of their own: how fast "auto" crawls, and how much longer those wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from benchmarks.simulation.limiters import TokenBucket
from benchmarks.simulation.policy_loop import MIN_LATENESS, configured
from benchmarks.simulation.servers import FirstCome, Sharing
from benchmarks.simulation.tables import print_head, print_row, starred
from scrapy_polite.config import Config
from scrapy_polite.hints import NO_HINTS
from scrapy_polite.policy import answers, settling, turns
from scrapy_polite.policy.state import KeyState

SECONDS = 1200.0
FIRST_MINUTE = 60.0
# At Scrapy's concurrency of 8, the larger sites could never be harmed.
ROOMY = {"CONCURRENT_REQUESTS": 32, "CONCURRENT_REQUESTS_PER_DOMAIN": 32}
AUTO, DEFAULTS = configured(**ROOMY), configured()
UNPACED = configured(POLITE_MAX_LOAD=0)  # it stands for stock Scrapy
JOBS = (50, 200, 1000)
FIXED_LOADS = (50, 70, 100, 140, 200, 280, 400, 560, 800, 1100, 1600, 2300, 3200)


@dataclass(frozen=True)
class Site:
    workers: int
    busy: float  # the share of the workers' time that visitors use
    spread: float = 0.5  # the standard deviation of the logarithm of a job's work
    round_trip: float = 0.03
    work: float = 0.25
    shares: bool = False  # processor sharing, and not first come, first served
    rush: float | None = None  # what `busy` is in the middle third of the time
    block: int = 0  # our pages are three times as heavy in every other block of this many
    cdn: float = 0.0  # the share of our pages that a cache answers, with no header that says so
    rate_limit: float = inf
    connection_limit: float = inf


class Outcome(NamedTuple):
    rate: float
    wait: float  # the visitors' mean
    later_wait: float  # of those who came after the first minute


class Origin:
    """A site at work. Its crawler calls `ask` for each page, and `step` at each `next_event_at`."""

    def __init__(self, site: Site, seed: int, seconds: float) -> None:
        self._site, self._seconds = site, seconds
        self._server = (Sharing if site.shares else FirstCome)(site.workers)
        self._visitors, self._random = Random(seed), Random(-seed - 1)
        self._limiter = TokenBucket(site.rate_limit, 10) if site.rate_limit < inf else None
        self._answers: list[tuple[float, int, float, int]] = []  # when, page, departure, status
        self._visit_at, self._in_flight = 0.0, 0
        self._waits: list[tuple[float, float]] = []  # when each visitor came, and for how long

    def visitors_wait(self, since: float = 0.0) -> float:
        return fmean([wait for came, wait in self._waits if came >= since] or [0.0])

    def ask(self, page: int, now: float) -> None:
        site = self._site
        self._in_flight += 1
        if self._in_flight > site.connection_limit or (self._limiter and self._limiter.admit(now)):
            heappush(self._answers, (now + site.round_trip, page, now, 429))
        elif self._random.random() < site.cdn:
            heappush(self._answers, (now + site.round_trip, page, now, 200))
        else:
            weight = 3 if site.block and page // site.block % 2 else 1
            self._server.arrive(now, weight * self._work(self._random), (page, now))

    def next_event_at(self) -> float:
        back_at = self._answers[0][0] if self._answers else inf
        return min(self._visit_at, self._server.next_done_at(), back_at)

    def step(self) -> tuple[int, float, int] | None:
        """If the event is an answer that reaches us, return its page, departure and status."""
        site, server, now = self._site, self._server, self.next_event_at()
        if now == server.next_done_at():
            page, since = server.finish(now)
            if page is None:
                self._waits.append((since, now - since + site.round_trip))
            else:
                heappush(self._answers, (now + site.round_trip, page, since, 200))
        elif now == self._visit_at:
            server.arrive(now, self._work(self._visitors), (None, now))
            is_rush = site.rush and 1 / 3 < now / self._seconds < 2 / 3
            busy = site.rush if site.rush and is_rush else site.busy
            self._visit_at += self._visitors.expovariate(busy * site.workers / site.work)
        else:
            self._in_flight -= 1
            return heappop(self._answers)[1:]
        return None

    def _work(self, random: Random) -> float:
        spread = self._site.spread
        return self._site.work * random.lognormvariate(-(spread**2) / 2, spread)


class Run:
    """The policy alone crawls pages with no end. With no *config* there are only the visitors."""

    def __init__(
        self, site: Site, config: Config | None, seed: int, seconds: float = SECONDS
    ) -> None:
        self._state = KeyState()
        self._origin, self._config, self._seconds = Origin(site, seed, seconds), config, seconds
        self._pages = count()

    def outcome(self, most_pages: float = inf) -> Outcome:
        now, pages = 0.0, 0
        ask_at = 0.0 if self._config else inf
        while now < self._seconds and pages < most_pages:
            event_at = self._origin.next_event_at()
            now = min(event_at, ask_at)
            if now < event_at:
                ask_at = self._send_what_may_go(now)
            elif answer := self._origin.step():
                pages += self._settle(*answer, now)
                ask_at = self._send_what_may_go(now)
        wait = self._origin.visitors_wait
        return Outcome(pages / now, wait(), wait(FIRST_MINUTE))

    def _settle(self, page: int, departed: float, status: int, now: float) -> bool:
        config = self._config
        assert config
        reading = answers.read(status, NO_HINTS, config.overload_codes, config.retry_codes)
        answer = answers.Answer(reading, str(page), departed, now - departed, page)
        self._state, _ = settling.settle(config.keys.default.rule, self._state, answer, now)
        return status == 200

    def _send_what_may_go(self, now: float) -> float:
        assert self._config
        rule = self._config.keys.default.rule
        while True:
            free_at, _, spare_lanes = turns.outlook(rule, self._state, now)
            if not spare_lanes:
                return inf
            if free_at > now:
                return free_at + MIN_LATENESS
            page = next(self._pages)
            (self._state,), _ = turns.depart(rule, (self._state,), turns.Ask(str(page)), now)
            self._origin.ask(page, now)


SITES = {
    "1 worker, 30% busy": Site(1, 0.3),
    "2 workers, 40% busy": Site(2, 0.4),
    "4 workers, 5% busy, spread 0.2": Site(4, 0.05, spread=0.2, round_trip=0.005),
    "4 workers, 80% busy": Site(4, 0.8),
    "8 workers, 30% busy, sharing": Site(8, 0.3, shares=True),
    "8 workers, 20% busy, spread 1": Site(8, 0.2, spread=1),
    "8 workers, 20% busy, 300 ms away": Site(8, 0.2, round_trip=0.3),
    "8 workers, a rush to 75%": Site(8, 0.2, rush=0.75),
    "16 workers, 60% busy, sharing, spread 1": Site(16, 0.6, spread=1, shares=True),
    "16 workers, weights in blocks": Site(16, 0.3, block=500),
    "16 workers, 30% from a CDN": Site(16, 0.3, cdn=0.3),
    "24 workers, 20% busy": Site(24, 0.2),
    "24 workers, a limit of 20/s": Site(24, 0.2, rate_limit=20),
    "24 workers, 6 connections": Site(24, 0.2, connection_limit=6),
    "64 workers, 10% busy": Site(64, 0.1, work=0.5),
}


class Baseline(NamedTuple):
    alone: float  # the visitors' wait with no crawl
    at_fifty: float  # how many times as long they wait at a fixed load of 50
    best_rate: float  # of the fixed loads that keep them within 1.1 times


def baseline(site: Site, seed: int) -> Baseline:
    alone = Run(site, None, seed).outcome().wait
    at_fifty = Run(site, configured(**ROOMY, POLITE_MAX_LOAD=50), seed).outcome()
    best, loads = at_fifty.rate, [x for x in FIXED_LOADS[1:] if x <= 100 * site.connection_limit]
    while loads and at_fifty.wait <= 1.1 * alone:  # a bisection
        middle = len(loads) // 2
        outcome = Run(site, configured(**ROOMY, POLITE_MAX_LOAD=loads[middle]), seed).outcome()
        if outcome.wait <= 1.1 * alone:
            best, loads = max(best, outcome.rate), loads[middle + 1 :]
        else:
            loads = loads[:middle]
    return Baseline(alone, at_fifty.wait / alone, best)


def report(seeds: Sequence[int]) -> None:
    waits = "Visitors wait", "After the first minute", "At a fixed 50"
    print_head("20 minutes", "Pages/s", "Of the best fixed load", *waits)
    shares = []
    for name, site in SITES.items():
        # The best load hardly depends on the seed, and finding it takes several crawls.
        _, at_fifty, best_rate = baseline(site, seeds[0])
        runs = [(Run(site, AUTO, s).outcome(), Run(site, None, s).outcome()) for s in seeds]
        rate = min(run.rate for run, _ in runs)
        wait = max(run.wait / alone.wait for run, alone in runs)
        later = max(run.later_wait / alone.later_wait for run, alone in runs)
        share = rate / best_rate
        shares += [run.rate / best_rate for run, _ in runs]
        print_row(
            name,
            f"{rate:.1f}",
            starred(f"{share:.0%}", share >= 0.4),
            f"{wait:.2f}",
            starred(f"{later:.2f}", later <= max(1.15, at_fifty + 0.1)),
            f"{at_fifty:.2f}",
        )
    mean = geometric_mean(shares)
    print_row("geometric mean of all runs", "", starred(f"{mean:.0%}", mean >= 0.7), "", "", "")


def short_job(site: Site, pages: int, seed: int) -> tuple[float, float]:
    """The time as a multiple of stock Scrapy's, and how many times as long the visitors wait."""
    ours, stock = (Run(site, config, seed).outcome(pages) for config in (DEFAULTS, UNPACED))
    alone = Run(site, None, seed, pages / ours.rate).outcome()
    return stock.rate / ours.rate, ours.wait / alone.wait


def report_short_jobs(seeds: Sequence[int]) -> None:
    """These are quick and depend on luck, so each seed stands for five."""
    print_head("Time over stock's, and the visitors' wait", *(f"{n:,} pages" for n in JOBS))
    for name, site in SITES.items():
        cells = []
        for pages in JOBS:
            runs = [short_job(site, pages, 5 * seed + n) for seed in seeds for n in range(5)]
            times, waits = zip(*runs, strict=True)
            cells.append(f"{median(times):.2f} ({max(times):.1f}), {median(waits):.2f}")
        print_row(name, *cells)
