"""How each contender treats a site, and what the crawl pays for that in time and pages."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil, inf
from random import Random

from scrapy.settings import default_settings

from benchmarks.harness import servers
from benchmarks.harness.contenders import OURS, PEERS
from benchmarks.harness.crawl import Settings
from benchmarks.harness.site import Hit, Reply, Site
from benchmarks.race import Track, one_host, race
from benchmarks.report import Bench, Result, spelled

IDEAL = "stock, ideal delay"
NO_IDEAL_NOTE = "The ideal delay is 0, which is stock."
LATENCY = 0.02
# A request that arrives this soon after a refusal may have left before the refusal came back.
IN_TRANSIT = 0.1
SEED = 8  # its first 300 draws hold 6 stray errors, exactly 2%


def retry_after(bench: Bench) -> Result:
    pages, allowed, window = bench.size(150, 50), 30, 4

    def limiter() -> Callable[[Hit], Reply]:
        window_ends, spent = 0.0, 0

        def behave(hit: Hit) -> Reply:
            nonlocal window_ends, spent
            if hit.start >= window_ends:
                window_ends, spent = hit.start + window, 0
            spent += 1
            if spent <= allowed:
                return Reply(latency=LATENCY)
            return Reply(429, {"Retry-After": str(ceil(window_ends - hit.start))}, LATENCY)

        return behave

    def early(hits: list[Hit]) -> int:
        """Within one window, a request after a refusal is refused too."""
        count, first_refusal = 0, inf
        for hit in hits:
            first_refusal = min(first_refusal, hit.end) if hit.status == 429 else inf
            count += hit.start > first_refusal + IN_TRANSIT
        return count

    ideal = _steady(1.02 * window / allowed)
    finishes = race(bench, _all(ideal), lambda: one_host(limiter(), pages), 90)
    return Result(
        "Retry-After",
        f"{pages} pages of a site that allows {allowed} requests in {window} s, and answers any "
        f"more with 429 and Retry-After. A request is early if it arrives in that wait, more than "
        f"{IN_TRANSIT} s after the refusal.",
        {
            name: {
                "Early requests": early(finish.hits),
                "Refused": _count(finish.hits, 429),
                "Lost pages": finish.lost,
                "Seconds": finish.seconds,
            }
            for name, finish in finishes.items()
        },
        [_ideal_note(ideal)],
        charted=("Early requests", "Lost pages", "Seconds"),
    )


def sick_hosts(bench: Bench) -> Result:
    healthy, pages, sick, backlog, wait, latency = 10, 20, 4, 60, 30, 0.1
    most_seconds = 15

    def behave(hit: Hit) -> Reply:
        if hit.host.startswith("sick"):
            return Reply(503, {"Retry-After": str(wait)}, latency)
        return Reply(latency=latency)

    @contextmanager
    def hosts(sick: int) -> Iterator[Track]:
        with Site(behave) as site:
            yield Track(
                [url for n in range(healthy) for url in site.pages(f"well{n}", pages)],
                lambda: site.hits,
                [url for n in range(sick) for url in site.pages(f"sick{n}", backlog)],
            )

    ideal = {"DOWNLOAD_SLOTS": {f"sick{n}.test": {"delay": wait} for n in range(sick)}}
    # One at a time: the fastest of these crawls hardly wait.
    rows = {}
    for name, settings in _all(ideal).items():
        alone, beside = (
            race(bench, {name: settings}, partial(hosts, count), most_seconds)[name]
            for count in (0, sick)
        )
        rows[name] = {
            "Seconds alone": alone.seconds,
            "Seconds beside sick hosts": beside.seconds,
            "Requests to sick hosts": _count(beside.hits, 503),
        }
    return Result(
        "Healthy hosts beside sick ones",
        f"{pages} pages from each of {healthy} healthy hosts that answer in {latency} s. Queued "
        f"before them are {backlog} pages of each of {sick} hosts that answer 503 with "
        f"Retry-After: {wait}. The clock stops with the last healthy page, or at {most_seconds} s.",
        rows,
        [f"{_ideal_note(ideal)} Requests that wait in a slot still fill CONCURRENT_REQUESTS."],
        charted=("Requests to sick hosts", "Seconds alone", "Seconds beside sick hosts"),
    )


def hidden_limit(bench: Bench) -> Result:
    pages, rate, burst = bench.size(900, 150), 20, 5
    most_seconds = bench.size(120, 40)

    @contextmanager
    def nginx() -> Iterator[Track]:
        with servers.nginx(bench.folder, rate, burst) as server:
            urls = [f"http://a.test:{server.port}/page/{n}" for n in range(pages)]
            yield Track(urls, lambda: server.hits)

    ideal = _steady(1 / rate)
    return Result(
        "A hidden limit",
        f"{pages} pages from nginx with `limit_req` at {rate} a second and a burst of {burst}. It "
        f"refuses with a bare 429. At the limit the crawl takes {pages / rate:g} s. The clock "
        f"stops {most_seconds} s after the last contender has started.",
        {
            name: {
                "Refused": _count(finish.hits, 429),
                "Lost pages": finish.lost,
                "Fetched": _count(finish.hits, 200),
                "Seconds": finish.seconds,
            }
            for name, finish in race(bench, _all(ideal), nginx, most_seconds).items()
        },
        [_ideal_note(ideal)],
        charted=("Refused", "Lost pages", "Seconds"),
    )


def outage(bench: Bench) -> Result:
    pages, before, seconds = 150, 20, bench.size(10, 4)

    def failing() -> Callable[[Hit], Reply]:
        starts: list[float] = []

        def behave(hit: Hit) -> Reply:
            starts.append(hit.start)
            is_down = len(starts) > before and hit.start < starts[before] + seconds
            return Reply(502 if is_down else 200, latency=LATENCY)

        return behave

    # Retries go to the back of the queue, so none is lost if the first round outlasts the outage.
    ideal = _steady(1.1 * seconds / (pages - before))
    finishes = race(bench, _all(ideal), lambda: one_host(failing(), pages), 60)
    return Result(
        "An outage",
        f"{pages} pages of a site that answers 502 for {seconds} s after the first {before}.",
        {
            name: {
                "Requests while down": _count(finish.hits, 502),
                "Lost pages": finish.lost,
                "Seconds": finish.seconds,
            }
            for name, finish in finishes.items()
        },
        [_ideal_note(ideal)],
        charted=("Requests while down", "Lost pages", "Seconds"),
    )


def dead_pages(bench: Bench) -> Result:
    pages = bench.size(300, 60)
    dead = {f"/page/{n}" for n in range(25, pages, 50)}

    def behave(hit: Hit) -> Reply:
        return Reply(502 if hit.path in dead else 200, latency=LATENCY)

    return Result(
        "A few dead pages",
        f"{pages} pages of a healthy site that answers in {LATENCY} s. Every 50th page always "
        f"answers 502, so no contender can lose fewer than {len(dead)}.",
        _beside_a_clean_site(bench, lambda: behave, pages),
        [NO_IDEAL_NOTE],
        charted=("Lost pages", "Seconds without errors", "Seconds"),
    )


def stray_errors(bench: Bench) -> Result:
    pages, share = bench.size(300, 60), 0.02

    def flaky() -> Callable[[Hit], Reply]:
        draws = Random(SEED)  # so the n-th request of every contender gets the same answer
        return lambda _: Reply(503 if draws.random() < share else 200, latency=LATENCY)

    return Result(
        "Stray errors",
        f"{pages} pages of a site that answers in {LATENCY} s. Each request has a {share:.0%} "
        "chance of a bare 503, whatever the pace.",
        _beside_a_clean_site(bench, flaky, pages),
        [NO_IDEAL_NOTE],
        charted=("Lost pages", "Seconds without errors", "Seconds"),
    )


def _beside_a_clean_site(
    bench: Bench, untidy: Callable[[], Callable[[Hit], Reply]], pages: int
) -> dict[str, dict[str, float]]:
    """Two races, so that what the errors cost shows apart from each contender's usual pace."""
    contenders = {**OURS, **PEERS}
    clean = race(bench, contenders, lambda: one_host(lambda _: Reply(latency=LATENCY), pages), 60)
    return {
        name: {
            "Requests": len(finish.hits),
            "Errors": sum(hit.status >= 500 for hit in finish.hits),
            "Lost pages": finish.lost,
            "Seconds without errors": clean[name].seconds,
            "Seconds": finish.seconds,
        }
        for name, finish in race(bench, contenders, lambda: one_host(untidy(), pages), 60).items()
    }


def _all(ideal: Settings) -> dict[str, Settings]:
    return {**OURS, **PEERS, IDEAL: ideal}


def _steady(delay: float) -> Settings:
    has_jitter = hasattr(default_settings, "DOWNLOAD_DELAY_JITTER")  # from Scrapy 2.19
    steady = {"DOWNLOAD_DELAY_JITTER": 0} if has_jitter else {"RANDOMIZE_DOWNLOAD_DELAY": False}
    return {"DOWNLOAD_DELAY": round(delay, 3), **steady}


def _ideal_note(ideal: Settings) -> str:
    return f"The ideal delay, which takes knowing the site beforehand: {spelled(ideal)}."


def _count(hits: list[Hit], status: int) -> int:
    return sum(hit.status == status for hit in hits)
