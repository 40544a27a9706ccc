"""What one process pays in CPU time, memory and open files."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from statistics import median

from benchmarks.harness import memory
from benchmarks.harness.contenders import ADDON, OURS
from benchmarks.harness.crawl import Crawl, Job, Settings, release_together, run_alone
from benchmarks.harness.servers import Missing
from benchmarks.harness.site import Hit, Reply, Site
from benchmarks.report import Bench, Result, Target, spelled

MAX_FILES = 1024
NO_LOAD = "pair, no max_load"


def overhead(bench: Bench) -> Result:
    hosts, pages, turns = 8, bench.size(250, 100), bench.size(5, 2)
    unlimited = {"POLITE_MAX_LOAD": 0}
    contenders = {"stock": {}, **OURS, NO_LOAD: {**OURS["pair"], **unlimited}}
    costs: dict[str, list[float]] = {name: [] for name in contenders}
    with Site() as site:
        urls = [url for n in range(hosts) for url in site.pages(f"h{n}", pages)]
        for _ in range(turns):
            for name, settings in contenders.items():
                crawl = run_alone(bench.folder, Job(settings, urls))
                costs[name].append(1e6 * _cpu_per_page(crawl, since="released"))
    return Result(
        "CPU per page",
        f"{pages} pages from each of {hosts} hosts that answer at once. No max_load is "
        f"{spelled(unlimited)}. The contenders take {turns} turns each. Other work on the "
        "machine only adds time, so the best turns are compared. Python's start is left out.",
        {
            name: {"Best, µs": min(of_one), "Median, µs": median(of_one), "Worst, µs": max(of_one)}
            for name, of_one in costs.items()
        },
        targets=[
            Target(f"The {name}'s CPU over stock's", min(costs[name]) / min(costs["stock"]), 1.2)
            for name in OURS
        ],
    )


def many_hosts(bench: Bench) -> Result:
    few, many, pages = bench.size(20_000, 2_000), bench.size(200_000, 20_000), bench.size(1500, 400)
    plain_queue = {"SCHEDULER_PRIORITY_QUEUE": "scrapy.pqueues.ScrapyPriorityQueue"}

    def measure(settings: Settings, hosts: int) -> dict[str, float]:
        with Site(_closing) as site:
            job = Job({**settings, "CLOSESPIDER_PAGECOUNT": pages}, backlog=(_url(site), hosts, 1))
            crawl = run_alone(bench.folder, job)
        queueing = (crawl.fact("queued")["cpu"] - crawl.fact("released")["cpu"]) / hosts
        fetching = _cpu_per_page(crawl, since="queued")
        return {
            "Queueing, µs": 1e6 * queueing,
            "Fetching, µs": 1e6 * fetching,
            "Pages per CPU second": 1 / (queueing + fetching),
        }

    stock, ours, ours_many = measure({}, few), measure(ADDON, few), measure(ADDON, many)
    rate = "Pages per CPU second"
    return Result(
        "Many hosts",
        f"One page of each host is queued, and then the first {pages:,} are fetched "
        "(`CLOSESPIDER_PAGECOUNT`), so this is the cost while the frontier is full. Pages per CPU "
        "second include queueing: each page is charged for one request queued and one fetched.",
        {
            f"stock, {few:,} hosts": stock,
            f"stock, plain queue, {few:,} hosts": measure(plain_queue, few),
            f"add-on, {few:,} hosts": ours,
            f"add-on, {many:,} hosts": ours_many,
        },
        [
            "Scrapy's default queue looks at every host for each request. The plain queue, "
            f"{spelled(plain_queue)}, does not, but neither does it pass over a busy host."
        ],
        [
            Target(f"{rate} over stock's, at {few:,} hosts", ours[rate] / stock[rate], 2, True),
            Target(f"Cost per page at {many:,} over {few:,}", ours[rate] / ours_many[rate], 1.3),
        ],
    )


def failing_queue(bench: Bench) -> Result:
    """The first few answers give the key up, and all that is queued for it then fails."""
    settings = {"POLITE_GIVE_UP_AFTER": 0.02, "POLITE_OVERLOAD_PAUSE": 0.05, "RETRY_TIMES": 0}
    return _scaling(
        bench,
        "Failing a given-up key's queue",
        f"One host answers 429 until it is given up ({spelled(settings)}).",
        settings,
        lambda _: Reply(429),
    )


def max_wait_queue(bench: Bench) -> Result:
    """Every request is within its max_wait, so each arrival finds a longer line."""
    settings = {"POLITE_KEYS": {"h0.test": {"interval": 1, "max_wait": 86400}}}
    return _scaling(
        bench,
        "Arrivals on a key with max_wait",
        f"One host's requests are queued ({spelled(settings)}), and a few are fetched.",
        {**settings, "CLOSESPIDER_PAGECOUNT": 3},
        lambda _: Reply(),
    )


def inner_keys(bench: Bench) -> Result:
    """Each request has a key of its own, and all of those wait for their host."""
    few, pages = bench.size(3000, 300), bench.size(1000, 100)
    settings = {"POLITE_KEYS": {"h0.test": {"per": "meta:page"}}, "CLOSESPIDER_PAGECOUNT": pages}
    rows: dict[str, dict[str, float]] = {name: {} for name in OURS}
    targets = []
    for name, row in rows.items():
        for count in (few, 10 * few):
            with Site() as site:
                job = Job(
                    {**OURS[name], **settings}, backlog=(_url(site), 1, count), numbers_pages=True
                )
                crawl = run_alone(bench.folder, job)
            seconds = crawl.fact("closed")["cpu"] - crawl.fact("released")["cpu"]
            row[f"µs each, of {count:,}"] = 1e6 * seconds / (count + pages)
        short, long = row.values()
        targets.append(Target(f"The {name}'s cost per request, 10 N over N", long / short, 1.5))
    method = f"The CPU time is per request queued or fetched, with {spelled(settings)}."
    return Result("Many inner keys", method, rows, targets=targets)


def _scaling(
    bench: Bench, title: str, method: str, settings: Settings, behave: Callable[[Hit], Reply]
) -> Result:
    few = bench.size(800, 200)
    rows: dict[str, dict[str, float]] = {name: {} for name in OURS}
    targets = []
    for name, row in rows.items():
        for count in (few, 10 * few):
            with Site(behave) as site:
                job = Job({**OURS[name], **settings}, backlog=(_url(site), 1, count))
                crawl = run_alone(bench.folder, job)
            seconds = crawl.fact("closed")["cpu"] - crawl.fact("released")["cpu"]
            row[f"µs each, of {count:,}"] = 1e6 * seconds / count
        short, long = row.values()
        targets.append(Target(f"The {name}'s cost per request, 10 N over N", long / short, 1.5))
    return Result(title, f"{method} The CPU time is per request queued.", rows, targets=targets)


def long_queue(bench: Bench) -> Result:
    hosts, pages = 100, bench.size(10_000, 200)
    crawls = _under_jobdir(bench, {"stock": {}, "add-on": ADDON}, hosts, pages)
    rows = {}
    for name, crawl in crawls.items():
        peak, seen = crawl.fact("closed")["peak_mb"], crawl.fact("queued")["seen_mb"]
        rows[name] = {
            "Queued": crawl.fact("queued")["length"],
            "Peak, MB": peak,
            "Dupefilter, MB": seen,
            "All else, MB": peak - seen,
        }
    what = f"Peak memory with {hosts * pages:,} requests queued"
    return Result(
        "A long queue under JOBDIR",
        f"{pages:,} pages of each of {hosts} hosts are queued, and a few are fetched. The peak is "
        "that of the whole process. The dupefilter is Scrapy's own, which keeps every "
        "fingerprint in memory: its part is the size of that set and its members.",
        rows,
        targets=[Target(what, rows["add-on"]["Peak, MB"], 300, form="{:.0f} MB")],
    )


def few_files(bench: Bench) -> Result:
    hosts = bench.size(100_000, 5_000)
    crawls = _under_jobdir(bench, {"stock": {}, "add-on": ADDON}, hosts, 1)
    rows: dict[str, dict[str, float]] = {}
    notes = []
    for name, crawl in crawls.items():
        rows[name] = {"Fetched": len(crawl.urls("page"))}
        if "Too many open files" in crawl.log:
            notes.append(f'{name.capitalize()} fails to queue them: "Too many open files".')
        else:
            rows[name]["Queued"] = crawl.fact("queued")["length"]
            rows[name]["Peak, MB"] = crawl.fact("closed")["peak_mb"]
    queued = rows["add-on"].get("Queued", 0)
    return Result(
        "Many hosts under JOBDIR",
        f"One page of each of {hosts:,} hosts is queued, and a few are fetched, in a process that "
        f"may have {MAX_FILES:,} files open.",
        rows,
        notes,
        [Target(f"Hosts queued with {MAX_FILES:,} files", queued, hosts, True, "{:,.0f}")],
    )


def _under_jobdir(
    bench: Bench, contenders: dict[str, Settings], hosts: int, pages: int
) -> dict[str, Crawl]:
    """Side by side, since no time is measured."""
    if not memory.IS_MEASURABLE:
        raise Missing("memory is measured only on Linux")
    with Site(_closing) as site, ExitStack() as stack:
        crawls = {}
        for name, settings in contenders.items():
            settings = {**settings, "JOBDIR": "job", "CLOSESPIDER_PAGECOUNT": 500}
            job = Job(settings, backlog=(_url(site), hosts, pages), most_files=MAX_FILES)
            crawls[name] = stack.enter_context(Crawl(bench.folder, job))
        release_together(list(crawls.values()))
        for crawl in crawls.values():
            crawl.wait(job.most_seconds)
    return crawls


def _closing(_: Hit) -> Reply:
    """Scrapy would keep a connection to every host open."""
    return Reply(headers={"Connection": "close"})


def _url(site: Site) -> str:
    return site.url("h{host}", "/page/{page}")


def _cpu_per_page(crawl: Crawl, since: str) -> float:
    closed = crawl.fact("closed")
    return float((closed["cpu"] - crawl.fact(since)["cpu"]) / closed["pages"])
