"""Sets every contender against a site of its own, all built alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from math import inf
from time import sleep

from benchmarks.harness.crawl import Crawl, Job, Settings, wait_until
from benchmarks.harness.site import Hit, Reply, Site
from benchmarks.report import Bench

# Some contenders begin with a burst, which should not take the CPU from another's.
STAGGER = 1.0


@dataclass
class Track:
    """One contender's site. The race is over once each of *urls* has an outcome."""

    urls: list[str]
    hits: Callable[[], list[Hit]]
    distractions: Sequence[str] = ()  # queued first, and not waited for


@dataclass
class Finish:
    hits: list[Hit]
    seconds: float  # infinite if it ran out of time
    lost: int  # the pages that it gave up on


@contextmanager
def one_host(behave: Callable[[Hit], Reply], pages: int) -> Iterator[Track]:
    with Site(behave) as site:
        yield Track(site.pages("a", pages), lambda: site.hits)


def race(
    bench: Bench,
    contenders: dict[str, Settings],
    build: Callable[[], AbstractContextManager[Track]],
    most_seconds: float,
) -> dict[str, Finish]:
    """All at the same time, which is fair only while they spend most of it waiting."""
    with ExitStack() as stack:
        runners = {}
        for name, settings in contenders.items():
            track = stack.enter_context(build())
            job = Job(settings, [*track.distractions, *track.urls])
            runners[name] = track, stack.enter_context(Crawl(bench.folder, job))
        running = list(runners.values())
        for _, crawl in running:
            crawl.wait_until_ready()
        for index, (_, crawl) in enumerate(reversed(running)):
            sleep(STAGGER if index else 0)
            crawl.release()

        def is_over() -> bool:
            for track, crawl in running[:]:
                if not crawl.is_running or (track.distractions and _seconds(track, crawl) < inf):
                    running.remove((track, crawl))
            return not running

        wait_until(is_over, most_seconds)
        return {name: _finish(track, crawl) for name, (track, crawl) in runners.items()}


def _finish(track: Track, crawl: Crawl) -> Finish:
    if not crawl.is_running:
        crawl.fact("closed")  # a crash is not a slow crawl
    lost = len(crawl.urls("error") & set(track.urls))
    return Finish(list(track.hits()), _seconds(track, crawl), lost)


def _seconds(track: Track, crawl: Crawl) -> float:
    ended = {event.url: event.at for event in crawl.events("page", "error")}
    if not all(url in ended for url in track.urls):
        return inf
    return max(ended[url] for url in track.urls) - crawl.events("released")[0].at
