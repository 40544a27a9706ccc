"""Sites with a limit that they do not state: how much of it is used, and how often it refuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.harness.in_memory import run
from benchmarks.simulation import engine
from benchmarks.simulation.limiters import FixedWindow, Limiter, SlidingWindow, TokenBucket
from benchmarks.simulation.policy_loop import Crawl
from benchmarks.simulation.site import HOUR, Site, Tally
from benchmarks.simulation.tables import print_head, print_row, starred

RATES = (0.2, 0.5, 1, 5, 50)
NGINX_RATES, NGINX_BURSTS = (10, 20, 50), (0, 1, 5, 10)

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
    """A site so quick that even half a request in flight would go well over its limit."""
    return Site(limiter=LIMITERS[limiter](rate), latency=min(0.1, 0.15 / rate))


def nginx(rate: float, burst: int, status: int) -> Site:
    """``limit_req`` on the same machine."""
    return Site(limiter=TokenBucket(rate, burst), latency=0.003, jitter=0.001, status=status)


async def crawl_nginx(rate: int, burst: int, status: int, seed: int, **settings: Any) -> Tally:
    """Half a minute's worth of pages."""
    site = nginx(rate, burst, status)
    return (await engine.crawl(site, seed, pages=30 * rate, **settings)).tally()


def meets_target(tally: Tally, limit: float) -> bool:
    """What an hour at the default settings should reach."""
    return tally.rate >= 0.9 * limit and tally.refused <= 90


def _worst(tallies: Sequence[Tally], limit: float) -> str:
    share = min(tally.rate for tally in tallies) / limit
    return f"{share:.0%}, {max(tally.refused for tally in tallies)}"


def report(seeds: Sequence[int]) -> None:
    print_head("One hour", *(f"{rate}/s" for rate in RATES))
    for limiter in LIMITERS:
        cells = []
        for rate in RATES:
            tallies = [Crawl(limited_site(limiter, rate), seed=seed).run(HOUR) for seed in seeds]
            is_met = all(meets_target(tally, rate) for tally in tallies)
            cells.append(starred(_worst(tallies, rate), is_met))
        print_row(limiter, *cells)

    for status in (429, 503):
        print_head(
            f"30 s worth of pages from nginx, {status}", *(f"{rate}/s" for rate in NGINX_RATES)
        )
        for burst in NGINX_BURSTS:
            cells = [
                _worst([run(crawl_nginx(rate, burst, status, s), s) for s in seeds], rate)
                for rate in NGINX_RATES
            ]
            print_row(f"burst {burst}", *cells)
