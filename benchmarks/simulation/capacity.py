"""Sites with visitors of their own: how fast "auto" crawls, and how much longer those wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks.simulation.crawl import MIN_LATENESS, OVERLOAD_CODES, RETRY_CODES
from benchmarks.simulation.limiters import TokenBucket
from benchmarks.simulation.servers import FirstCome, Sharing
from benchmarks.simulation.tables import print_head, print_row, starred
from scrapy_polite.hints import NO_HINTS
from scrapy_polite.policy import answers, settling, turns
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState

SECONDS = 1200.0
AUTO = Rule(finds_load=True, concurrency=32)
EIGHT, STOCK = replace(AUTO, concurrency=8), Rule(max_load=None)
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


class Run:
    """One crawl with no end of pages. With no rule there is no crawl, only the same visitors."""

    def __init__(self, site: Site, rule: Rule | None, seed: int, seconds: float = SECONDS) -> None:
        self.state = KeyState()
        self._site, self._rule, self._seconds = site, rule, seconds
        self._server = (Sharing if site.shares else FirstCome)(site.workers)
        self._visitors, self._random = Random(seed), Random(-seed - 1)
        self._limiter = TokenBucket(site.rate_limit, 10) if site.rate_limit < inf else None
        self._pages = count()
        self._answers: list[tuple[float, int, float, int]] = []  # when, page, departure, status

    def outcome(self, most_pages: float = inf) -> Outcome:
        site, server = self._site, self._server
        now = visit_at = waited = 0.0
        ask_at = 0.0 if self._rule else inf
        visits = pages = 0
        while now < self._seconds and pages < most_pages:
            done_at, back_at = server.next_done_at(), self._answers[0][0] if self._answers else inf
            now = min(visit_at, done_at, back_at, ask_at)
            if now == done_at:
                page, since = server.finish(now)
                if page is None:
                    visits, waited = visits + 1, waited + now - since + site.round_trip
                else:
                    heappush(self._answers, (now + site.round_trip, page, since, 200))
            elif now == visit_at:
                server.arrive(now, self._work(self._visitors), (None, now))
                is_rush = site.rush and 1 / 3 < now / self._seconds < 2 / 3
                busy = site.rush if site.rush and is_rush else site.busy
                visit_at += self._visitors.expovariate(busy * site.workers / site.work)
            else:
                if now == back_at:
                    pages += self._settle(now)
                ask_at = self._send_what_may_go(now)
        return Outcome(pages / now, waited / max(visits, 1))

    def _work(self, random: Random) -> float:
        spread = self._site.spread
        return self._site.work * random.lognormvariate(-(spread**2) / 2, spread)

    def _settle(self, now: float) -> bool:
        assert self._rule
        _, page, departed, status = heappop(self._answers)
        reading = answers.read(status, NO_HINTS, OVERLOAD_CODES, RETRY_CODES)
        answer = answers.Answer(reading, str(page), departed, now - departed, page)
        self.state, _ = settling.settle(self._rule, self.state, answer, now)
        return status == 200

    def _send_what_may_go(self, now: float) -> float:
        assert self._rule
        site = self._site
        while True:
            free_at, _, spare_lanes = turns.outlook(self._rule, self.state, now)
            if not spare_lanes:
                break
            if free_at > now:
                return free_at + MIN_LATENESS
            page = next(self._pages)
            (self.state,), _ = turns.depart(self._rule, (self.state,), turns.Ask(str(page)), now)
            is_crowd = len(self.state.lanes) > site.connection_limit
            if is_crowd or (self._limiter and self._limiter.admit(now)):
                heappush(self._answers, (now + site.round_trip, page, now, 429))
            elif self._random.random() < site.cdn:
                heappush(self._answers, (now + site.round_trip, page, now, 200))
            else:
                weight = 3 if site.block and page // site.block % 2 else 1
                self._server.arrive(now, weight * self._work(self._random), (page, now))
        return inf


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
    at_fifty = Run(site, Rule(concurrency=32), seed).outcome()
    best, loads = at_fifty.rate, [x for x in FIXED_LOADS[1:] if x <= 100 * site.connection_limit]
    while loads and at_fifty.wait <= 1.1 * alone:  # a bisection
        middle = len(loads) // 2
        outcome = Run(site, replace(AUTO, finds_load=False, max_load=loads[middle]), seed).outcome()
        if outcome.wait <= 1.1 * alone:
            best, loads = max(best, outcome.rate), loads[middle + 1 :]
        else:
            loads = loads[:middle]
    return Baseline(alone, at_fifty.wait / alone, best)


def report(seeds: Sequence[int]) -> None:
    print_head("20 minutes", "Pages/s", "Of the best fixed load", "Visitors wait", "At a fixed 50")
    shares = []
    for name, site in SITES.items():
        # The best load hardly depends on the seed, and finding it takes several crawls.
        _, at_fifty, best_rate = baseline(site, seeds[0])
        runs = [(Run(site, AUTO, s).outcome(), Run(site, None, s).outcome().wait) for s in seeds]
        rate, wait = min(run.rate for run, _ in runs), max(run.wait / alone for run, alone in runs)
        share = rate / best_rate
        shares += [run.rate / best_rate for run, _ in runs]
        print_row(
            name,
            f"{rate:.1f}",
            starred(f"{share:.0%}", share >= 0.4),
            starred(f"{wait:.2f}", wait <= max(1.15, at_fifty + 0.1)),
            f"{at_fifty:.2f}",
        )
    mean = geometric_mean(shares)
    print_row("geometric mean of all runs", "", starred(f"{mean:.0%}", mean >= 0.7), "", "")


def short_job(site: Site, pages: int, seed: int) -> tuple[float, float]:
    """The time as a multiple of stock Scrapy's, and how many times as long the visitors wait."""
    ours, stock = (Run(site, rule, seed).outcome(pages) for rule in (EIGHT, STOCK))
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
