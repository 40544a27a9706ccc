"""Runs three workers against the hosts, while it kills workers and troubles Redis.

The seed fixes the hosts, their outages and the faults. What each fault interrupts is up to the
machine, so two runs with one seed are alike but not the same.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import cycle
from math import ceil
from pathlib import Path
from random import Random
from time import monotonic, sleep
from typing import Literal

from benchmarks.chaos.hosts import HOSTS, OVERLOAD_PAUSE, Host, draw_limits
from benchmarks.chaos.records import Limits, Records
from benchmarks.chaos.saved_queue import saved_urls
from benchmarks.chaos.store import Store
from benchmarks.chaos.tools import Tools
from benchmarks.harness.contenders import FLEET
from benchmarks.harness.crawl import (
    MAX_START_TIME,
    Crawl,
    Job,
    Settings,
    release_together,
    wait_until,
)
from benchmarks.harness.memory import resident_mb
from benchmarks.harness.site import Site

WORKERS = 3
LEASE = 5
# No fault comes this near the end, so that the last one is seen to heal.
CALM = 3.0
# Deleted keys are built again only once the workers have run out of free keys.
CALM_AFTER_DELETION = 20.0
TOOL_EVERY = 45
MAX_CLOSING_TIME = 60
# The real rules, with waits short enough that a run meets each of them many times.
SETTINGS: Settings = {
    **FLEET,
    "ROBOTSTXT_OBEY": True,
    "POLITE_LEASE": LEASE,
    "POLITE_OVERLOAD_PAUSE": OVERLOAD_PAUSE,
    "POLITE_BACKOFF_BASE": 0.2,
    "POLITE_MAX_DELAY": 10,
}

Step = Literal[
    "kill", "freeze", "thaw", "fail over", "fill", "make room", "delete", "tool", "weigh"
]


def run(folder: Path, seconds: float, seed: int, host_count: int = HOSTS) -> Records:
    random = Random(seed)
    records = Records(limits=draw_limits(random, host_count))
    hosts = {
        name: Host(limits, Random(random.random()), seconds)
        for name, limits in records.limits.items()
    }
    workers: dict[str, Crawl] = {}
    with ExitStack() as stack:
        store = Store(stack, folder, records, Random(random.random()))
        site = stack.enter_context(Site(lambda hit: hosts[hit.host].answer(hit)))
        records.start_urls = [site.url(name, "/page/0") for name in hosts]
        settings = {**SETTINGS, **store.settings, "POLITE_KEYS": known_rules(records.limits)}
        tools = Tools(stack, folder, settings)

        def add_worker() -> Crawl:
            name = f"worker{len(workers)}"
            job = Job(settings, records.start_urls, stamp=name, most_seconds=ceil(seconds) + 300)
            workers[name] = stack.enter_context(Crawl(folder, job))
            return workers[name]

        def kill_a_worker() -> None:
            # The first worker is spared, since only a long life shows a leak.
            victim = random.choice([name for name in workers if name not in records.kills][1:])
            if workers[victim].is_running:  # or else it is the judges' to ask why not
                workers[victim].kill()
                records.kills[victim] = monotonic()
                add_worker().release()

        def weigh() -> None:
            if size := resident_mb(first[0].process.pid):
                records.memory.append(size)

        actions: dict[Step, Callable[[], None]] = {
            "kill": kill_a_worker,
            "freeze": store.freeze,
            "thaw": store.thaw,
            "fail over": store.fail_over,
            "fill": store.fill,
            "make room": store.make_room,
            "delete": store.delete_keys,
            "tool": tools.start_next,
            "weigh": weigh,
        }
        first = [add_worker() for _ in range(WORKERS)]
        release_together(first)
        # However slow the machine is, the faults must meet a fleet that is at work.
        wait_until(lambda: any(crawl.events("page") for crawl in first), MAX_START_TIME)
        records.began = calm_until = monotonic()
        for at, step in _draw_steps(random, seconds):
            sleep(max(records.began + at - monotonic(), 0))
            actions[step]()
            if step != "weigh":
                calm_until = monotonic() + CALM
        sleep(max(calm_until - monotonic(), 0))  # a slow failover makes the later steps late
        records.ended = monotonic()
        _stop([crawl for crawl in workers.values() if crawl.is_running])
        records.tools = tools.results(MAX_CLOSING_TIME)
        records.saved = saved_urls(store.primary.client)

    records.visits = {name: host.visits() for name, host in hosts.items()}
    for name, crawl in workers.items():
        records.outcomes[name], records.logs[name] = crawl.events("page", "error"), crawl.log
        for closed in crawl.events("closed"):
            records.close_reasons[name] = closed.facts["reason"]
    return records


def known_rules(limits: dict[str, Limits]) -> Settings:
    """What the user knows. The rest is for the fleet to find out from the hosts."""
    return {
        f"{name}.test": {"max_load": limit.max_load, "interval": limit.interval}
        for name, limit in limits.items()
    }


def _draw_steps(random: Random, seconds: float) -> list[tuple[float, Step]]:
    """Kills are drawn apart from the store's faults, so that some fall within those."""
    steps: list[tuple[float, Step]] = [(at + 1, "weigh") for at in range(ceil(seconds))]
    at = random.uniform(3, 8)
    while at < seconds - CALM:
        steps.append((at, "kill"))
        at += random.uniform(4, 20)
    steps += ((at, "tool") for at in range(TOOL_EVERY, ceil(seconds - CALM), TOOL_EVERY))
    return sorted([*steps, *_draw_store_faults(random, seconds)], key=lambda step: step[0])


def _draw_store_faults(random: Random, seconds: float) -> Iterator[tuple[float, Step]]:
    """One at a time and in turn. A short run has them closer together, to meet the first three."""
    # The longest outlast both the client's timeout and the lease.
    longest, widest_gap = min(1.5 * LEASE, seconds / 6), min(10, seconds / 12)
    turns: list[tuple[Step, Step | None]] = [
        ("freeze", "thaw"),
        ("fail over", None),
        ("fill", "make room"),
        ("delete", None),
    ]
    at = random.uniform(2, 3)
    for begin, end in cycle(turns):
        until = at + random.uniform(0.3, longest) if end else at
        if until >= seconds - CALM:
            return
        if begin != "delete" or at < seconds - CALM_AFTER_DELETION:
            yield at, begin
        if end:
            yield until, end
        at = until + random.uniform(widest_gap / 5, widest_gap)


def _stop(workers: list[Crawl]) -> None:
    for crawl in workers:
        crawl.wait_until_ready()  # before that, Ctrl-C is Python's to handle and not Scrapy's
    for crawl in workers:
        crawl.process.send_signal(signal.SIGINT)
    for crawl in workers:
        crawl.wait(MAX_CLOSING_TIME)
