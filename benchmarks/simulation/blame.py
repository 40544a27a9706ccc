"""Healthy sites with dead pages and stray errors, bad minutes, bans and long windows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from math import inf
from random import Random
from typing import Any

from benchmarks.harness.in_memory import run
from benchmarks.simulation import engine
from benchmarks.simulation.hidden_limits import LIMITERS, limited_site
from benchmarks.simulation.limiters import Banning, FixedWindow, Limiter, SlidingWindow
from benchmarks.simulation.policy_loop import Crawl
from benchmarks.simulation.site import HOUR, Site, Tally
from benchmarks.simulation.tables import print_head, print_row, starred

LATENCY = 0.25  # about 28 pages a second at the default settings
PAGES = 1000
ERRORS = (500, 502, 503)
SOME_LIMITERS = (
    "bucket, no burst",
    "bucket, burst 5",
    "fixed window, 10 s",
    "sliding window, 60 s",
)
PLACES = ("scattered", "first", "in the middle", "last")


@cache
def clean_rate(seed: int, seconds: float, **settings: Any) -> float:
    return Crawl(Site(latency=LATENCY), seed, **settings).run(seconds).rate


async def clean_seconds(seed: int) -> float:
    return (await engine.crawl(Site(latency=LATENCY), seed, pages=PAGES)).tally().seconds


async def seconds_with_dead_pages(place: str, share: float, error: int, seed: int) -> float:
    """They are infinite if a good page is lost."""
    size = round(share * PAGES)
    first = {"first": 1, "in the middle": PAGES // 2, "last": PAGES - size + 1}.get(place)
    pages = range(1, PAGES + 1)
    dead = set(range(first, first + size) if first else Random(seed).sample(pages, size))
    log = await engine.crawl(Site(latency=LATENCY, dead=dead, error=error), seed, pages=PAGES)
    return log.tally().seconds if log.tally().accepted == PAGES - size else inf


def rate_with_strays(
    share: float, error: int, seed: int, seconds: float = HOUR, **settings: Any
) -> float:
    site = Site(latency=LATENCY, stray_share=share, error=error)
    return Crawl(site, seed, **settings).run(seconds).rate / clean_rate(seed, seconds, **settings)


async def bad_minute(error: int, seed: int, **settings: Any) -> tuple[float, float]:
    """The share of the clean rate that is sent in it, and accepted in the third minute after."""
    site = Site(latency=LATENCY, error=error)
    changes = {
        120.0: partial(setattr, site, "stray_share", 0.3),
        180.0: partial(setattr, site, "stray_share", 0),
    }
    log = await engine.crawl(site, seed, seconds=330, changes=changes, **settings)
    usual, during = log.tally(0, 120).rate, log.tally(120, 180)
    return (during.accepted + during.refused) / 60 / usual, log.tally(300, 330).rate / usual


def limit_with_strays(limiter: str, rate: float, status: int, seed: int) -> float:
    site = limited_site(limiter, rate)
    site.status, site.stray_share = status, 0.01
    return Crawl(site, seed=seed).run(HOUR).rate / rate


async def refusals_at_any_pace(share: float, pages: int, seed: int, **settings: Any) -> Tally:
    site = Site(latency=LATENCY, stray_share=share, error=429)
    return (await engine.crawl(site, seed, pages=pages, **settings)).tally()


def banning(
    limiter: str, rate: float, ban: float, hours: float, seed: int, status: int = 429
) -> tuple[float, int]:
    """The share of the limit that was used, and the number of bans."""
    site = limited_site(limiter, rate)
    site.status = status
    site.limiter = bans = Banning(LIMITERS[limiter](rate), ban)
    return Crawl(site, seed=seed).run(hours * HOUR).rate / rate, bans.bans


async def long_window(limiter: Limiter, pages: int, seed: int) -> tuple[int, bool, float]:
    """The pages lost, whether the key was given up, and the share of the limit used."""
    log = await engine.crawl(Site(limiter=limiter, latency=LATENCY), seed, pages=pages)
    tally = log.tally()
    return pages - tally.accepted, log.is_given_up, tally.rate / limiter.rate


def report(seeds: Sequence[int]) -> None:
    print_head("Extra seconds for dead pages", *map(str, ERRORS))
    clean = {seed: run(clean_seconds(seed), seed) for seed in seeds}
    for place, share in [("scattered", 0.01), *((place, 0.05) for place in PLACES)]:
        sends = 1 + 2 * share  # the dead pages' own retries are not counted as extra
        costs = [
            max(
                run(seconds_with_dead_pages(place, share, e, s), s) - sends * clean[s]
                for s in seeds
            )
            for e in ERRORS
        ]
        print_row(f"{share:.0%}, {place}", *(starred(f"{c:.0f}", c <= 30) for c in costs))

    print_head("Share of the clean rate", *map(str, ERRORS))
    for share in (0.002, 0.02, 0.05):
        rates = [min(rate_with_strays(share, e, s) for s in seeds) for e in ERRORS]
        print_row(f"{share:.1%} random", *(starred(f"{r:.0%}", r >= 0.85) for r in rates))
    minutes = [[run(bad_minute(error, seed), seed) for seed in seeds] for error in ERRORS]
    during = [max(sent for sent, _ in runs) for runs in minutes]
    after = [min(rate for _, rate in runs) for runs in minutes]
    print_row("sent in a bad minute", *(starred(f"{r:.0%}", r <= 0.5) for r in during))
    print_row("two minutes after it", *(starred(f"{r:.0%}", r >= 0.8) for r in after))

    columns = [(rate, status) for status in (429, 503) for rate in (1, 5)]
    print_head("A limit, and 1% random 503s", *(f"{r}/s by {s}" for r, s in columns))
    for limiter in SOME_LIMITERS:
        used = [min(limit_with_strays(limiter, *column, s) for s in seeds) for column in columns]
        print_row(limiter, *(starred(f"{u:.0%}", u >= 0.8) for u in used))

    cases = [(rate, *case) for case in ((60, 1), (600, 4)) for rate in (1, 5)]
    for how, status in (("bans", 429), ("bans that drop connections", 0)):
        print_head(f"Share of the limit, {how}", *(f"{r}/s, {ban} s" for r, ban, _ in cases))
        for limiter in SOME_LIMITERS:
            cells = []
            for case in cases:
                runs = [banning(limiter, *case, seed, status) for seed in seeds]
                least, bans = min(used for used, _ in runs), max(bans for _, bans in runs)
                cells.append(starred(f"{least:.0%}, {bans}", least >= 0.7 and bans <= 9))
            print_row(limiter, *cells)

    print_head("Seconds and refusals, with 429s at any pace", "200 pages", "2,000 pages")
    for share in (0.02, 0.15):
        worst = [
            max(
                (run(refusals_at_any_pace(share, pages, s), s) for s in seeds),
                key=lambda t: t.seconds,
            )
            for pages in (200, 2000)
        ]
        print_row(f"{share:.0%}", *(f"{t.seconds:.0f} s, {t.refused}" for t in worst))

    print_head("Four windows' worth of pages", "Lost", "Given up", "Share of the limit")
    for name, kind in (("fixed", FixedWindow), ("sliding", SlidingWindow)):
        for limit, window in ((100, 900), (1000, 3600)):
            ends = [run(long_window(kind(limit / window, window), 4 * limit, s), s) for s in seeds]
            lost, is_given_up = max(end[0] for end in ends), any(end[1] for end in ends)
            print_row(
                f"{name} window, {limit} in {window} s",
                starred(str(lost), not lost),
                starred("yes" if is_given_up else "no", not is_given_up),
                f"{min(end[2] for end in ends):.0%}",
            )
