"""What each contender's care costs in time, on a healthy site that could take more."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from random import Random
from statistics import median

from benchmarks.harness.contenders import OURS, PEERS
from benchmarks.harness.crawl import Settings
from benchmarks.harness.site import Hit, Reply
from benchmarks.race import one_host, race
from benchmarks.report import Bench, Result, Target, spelled

# Stock Scrapy does not keep to a slot's concurrency when there is no delay.
EIGHT = {"CONCURRENT_REQUESTS": 8}
LATENCY, SPREAD = 0.2, 0.3
_CONTENDERS = {**OURS, "stock": PEERS["stock"], "AutoThrottle": PEERS["AutoThrottle"]}


def short_jobs(bench: Bench) -> Result:
    jobs, seeds = (bench.size(50, 20), bench.size(200, 40)), range(bench.size(3, 1))

    def large_site(seed: int) -> Callable[[Hit], Reply]:
        draws = Random(seed)
        return lambda _: Reply(latency=LATENCY * draws.lognormvariate(0, SPREAD))

    rows: dict[str, dict[str, float]] = {name: {} for name in _CONTENDERS}
    for pages in jobs:
        runs = [_seconds(bench, partial(large_site, seed), pages) for seed in seeds]
        for name, row in rows.items():
            row[f"Seconds for {pages} pages"] = median(run[name] for run in runs)
    return _over_stock(
        "Short jobs",
        f"A large site that answers in about {LATENCY} s, with a log-normal spread of {SPREAD}. "
        f"Each figure is the median of {len(seeds)} seeds.",
        rows,
        at_most=2,
    )


def files(bench: Bench) -> Result:
    count, takes = bench.size(40, 8), 2
    seconds = _seconds(bench, lambda: lambda _: Reply(latency=0.02, body_takes=takes), count)
    return _over_stock(
        "Large files",
        f"{count} files that begin at once and take {takes} s each.",
        {name: {"Seconds": taken} for name, taken in seconds.items()},
        at_most=1.6,
    )


def fast_site(bench: Bench) -> Result:
    pages, latency = bench.size(200, 60), 0.02
    rows = {}
    for name, settings in _with_eight().items():  # one at a time, since these hardly wait
        site = partial(one_host, lambda _: Reply(latency=latency), pages)
        finish = race(bench, {name: settings}, site, 60)[name]
        busy = sum(hit.end - hit.start for hit in finish.hits)
        rows[name] = {
            "Mean in flight": busy / finish.seconds,
            "Lost pages": finish.lost,
            "Seconds": finish.seconds,
        }
    return Result(
        "A fast, healthy site",
        f"{pages} pages of a site that answers in {latency} s, with {spelled(EIGHT)}.",
        rows,
        charted=("Mean in flight", "Lost pages", "Seconds"),
    )


def _with_eight() -> dict[str, Settings]:
    return {name: {**settings, **EIGHT} for name, settings in _CONTENDERS.items()}


def _seconds(
    bench: Bench, build: Callable[[], Callable[[Hit], Reply]], pages: int
) -> dict[str, float]:
    finishes = race(bench, _with_eight(), lambda: one_host(build(), pages), 120)
    return {name: finish.seconds for name, finish in finishes.items()}


def _over_stock(
    title: str, method: str, rows: dict[str, dict[str, float]], at_most: float
) -> Result:
    """The targets are for the last column."""
    last = {name: [*row.values()][-1] for name, row in rows.items()}
    targets = [
        Target(f"The {name}'s time over stock's", last[name] / last["stock"], at_most)
        for name in OURS
    ]
    return Result(title, f"{method} All have {spelled(EIGHT)}.", rows, targets=targets)
