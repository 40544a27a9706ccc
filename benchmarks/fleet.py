"""What a fleet asks of Redis, and how much of a budget it uses."""

from __future__ import annotations

from contextlib import ExitStack

from benchmarks.harness import servers
from benchmarks.harness.contenders import FLEET, SCRAPY_REDIS
from benchmarks.harness.crawl import Crawl, Job, Settings, release_together
from benchmarks.harness.relay import Relay
from benchmarks.harness.site import Hit, Reply, Site
from benchmarks.report import Bench, Result, Target, spelled

LATENCY = 0.02
MAX_SECONDS = 120
TRIPS, REDIS_CPU = "Round trips per request", "Redis CPU per request, µs"
SHARE = "Share of the key's budget used"
MAX_TRIPS = 4
_COUNTING = (
    "Redis has `appendonly yes`, and `REDIS_URL` names it. A round trip is a reply that Redis "
    "wrote (`total_writes_processed`), so a script or a pipeline is one, whatever is in it. "
    "Queueing and idle polls count."
)


def busy_fleet(bench: Bench) -> Result:
    workers, hosts, pages = 3, 200, bench.size(25, 6)
    rows = {
        name: _crawl(bench, settings, workers, hosts, pages)[0]
        for name, settings in {"scrapy-redis": SCRAPY_REDIS, "fleet": FLEET}.items()
    }
    ours = rows["fleet"]
    return Result(
        "A busy fleet",
        f"{workers} workers fetch {pages} pages from each of {hosts} hosts that answer in "
        f"{LATENCY} s. {_COUNTING} scrapy-redis shares only its queue, and no limit.",
        rows,
        [
            f"Fleet: {spelled(FLEET)}. scrapy-redis: {spelled(SCRAPY_REDIS)}.",
            f"Redis runs commands on one core. At {ours[REDIS_CPU]:.0f} µs a request, that core is "
            f"full at about {round(1e6 / ours[REDIS_CPU], -2):,.0f} requests a second. This is "
            "arithmetic, not a measurement, and it holds for a crawl as busy as this one.",
        ],
        [Target(TRIPS, ours[TRIPS], MAX_TRIPS)],
    )


def one_key(bench: Bench) -> Result:
    workers, pages, interval = 8, bench.size(200, 80), 0.1
    settings = {**FLEET, "DOWNLOAD_DELAY": interval}
    row, hits = _crawl(bench, settings, workers, 1, pages)
    return Result(
        "A fleet on one key",
        f"{workers} workers fetch {pages} pages from one host that answers in {LATENCY} s. "
        f"{_COUNTING}",
        {"fleet": row},
        [f"Fleet: {spelled(settings)}."],
        [
            Target(TRIPS, row[TRIPS], MAX_TRIPS),
            Target(SHARE, _share(hits, interval), 0.9, True, "{:.1%}"),
        ],
    )


def distant_redis(bench: Bench) -> Result:
    pages, interval, round_trip = bench.size(300, 60), 0.1, 0.02
    settings = {**FLEET, "DOWNLOAD_DELAY": interval}
    crawls = {
        name: _crawl(bench, settings, workers, 1, pages, round_trip)
        for name, workers in {"one worker": 1, "three workers": 3}.items()
    }
    return Result(
        "A distant Redis",
        f"{pages} pages are fetched from one host that answers in {LATENCY} s. A relay adds "
        f"{round_trip} s to each round trip to Redis.",
        {name: row for name, (row, _) in crawls.items()},
        [f"Fleet: {spelled(settings)}."],
        [
            Target(f"{SHARE}, {name}", _share(hits, interval), 0.92, True, "{:.1%}")
            for name, (_, hits) in crawls.items()
        ],
    )


def _share(hits: list[Hit], interval: float) -> float:
    return (len(hits) - 1) * interval / (hits[-1].start - hits[0].start)


def _crawl(
    bench: Bench, settings: Settings, workers: int, hosts: int, pages: int, round_trip: float = 0
) -> tuple[dict[str, float], list[Hit]]:
    with ExitStack() as stack:
        redis = stack.enter_context(servers.redis(bench.folder))
        site = stack.enter_context(Site(lambda _: Reply(latency=LATENCY)))
        urls = [site.url(f"h{n % hosts}", f"/page/{n // hosts}") for n in range(hosts * pages)]
        settings = {**settings, **redis.settings}
        if round_trip:
            relay = stack.enter_context(Relay(redis.port, round_trip))
            settings["REDIS_URL"] = f"redis://127.0.0.1:{relay.port}/0"
        jobs = [Job(settings, urls[n::workers]) for n in range(workers)]
        crawls = [stack.enter_context(Crawl(bench.folder, job)) for job in jobs]
        for crawl in crawls:
            crawl.wait_until_ready()
        before = redis.client.info()
        release_together(crawls)
        for crawl in crawls:
            crawl.wait(MAX_SECONDS)
            crawl.fact("closed")
        after = redis.client.info()

    def per_request(*counters: str) -> float:
        return float(sum(after[name] - before[name] for name in counters) / len(site.hits))

    return {
        "Requests": len(site.hits),
        "Requests a second": len(site.hits) / (site.hits[-1].end - site.hits[0].start),
        TRIPS: per_request("total_writes_processed"),
        REDIS_CPU: 1e6 * per_request("used_cpu_user", "used_cpu_sys"),
    }, site.hits
