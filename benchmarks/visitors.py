"""A real server with visitors of its own: the crawl's rate against how long those wait."""

from __future__ import annotations

import asyncio
import time
from contextlib import ExitStack
from random import Random
from statistics import fmean

from benchmarks.harness import servers
from benchmarks.harness.application import WORK
from benchmarks.harness.contenders import PAIR, PEERS
from benchmarks.harness.crawl import Crawl, Job, Settings, release_together
from benchmarks.report import Bench, Result, Target

WORKERS, BUSY = 6, 0.3
RATE, WAIT = "Pages a second", "Visitors wait, times as long"
AUTO = 'pair, "auto"'


def spare_capacity(bench: Bench) -> Result:
    seconds = bench.size(120, 10)
    contenders: dict[str, Settings] = {
        "stock": {},
        "AutoThrottle": PEERS["AutoThrottle"],
        **{f"pair, {load}": {**PAIR, "POLITE_MAX_LOAD": load} for load in (50, 200, 300, 400)},
        AUTO: PAIR,
    }
    with ExitStack() as stack:
        # Side by side, each on a server of its own, and one more server that nobody crawls.
        ports = [
            stack.enter_context(servers.gunicorn_behind_nginx(bench.folder, WORKERS))
            for _ in range(len(contenders) + 1)
        ]
        crawls = [
            stack.enter_context(Crawl(bench.folder, Job(settings, _pages(port, 60 * seconds))))
            for settings, port in zip(contenders.values(), ports, strict=False)
        ]
        release_together(crawls)
        began = time.monotonic()
        *waits, alone = asyncio.run(_visit_all(ports, seconds))
        pages = [sum(e.at < began + seconds for e in crawl.events("page")) for crawl in crawls]
    rows = {
        name: {RATE: count / seconds, WAIT: wait / alone}
        for name, count, wait in zip(contenders, pages, waits, strict=True)
    }
    return Result(
        "A site with visitors",
        f"gunicorn with {WORKERS} sync workers behind nginx, and pages that take about {WORK} s. "
        f"Visitors arrive at random and keep the workers {BUSY:.0%} busy, for {seconds} s. Their "
        "mean wait is compared with that of the same visits to a server that nobody crawls. A "
        "number beside the pair is its `POLITE_MAX_LOAD`.",
        rows,
        targets=[Target('How much longer visitors wait under "auto"', rows[AUTO][WAIT], 1.15)],
        plotted=(RATE, WAIT),
    )


def _pages(port: int, count: int) -> list[str]:
    return [f"http://a.test:{port}/page/{n}" for n in range(count)]


async def _visit_all(ports: list[int], seconds: float) -> list[float]:
    """Each server's mean wait. All get the same visits at the same moments."""
    random, ends_at = Random(1), time.monotonic() + seconds
    visits: list[asyncio.Future[list[float]]] = []
    due = time.monotonic()
    while (due := due + random.expovariate(BUSY * WORKERS / WORK)) < ends_at:
        await asyncio.sleep(due - time.monotonic())
        visits.append(asyncio.gather(*(_visit(port, len(visits)) for port in ports)))
    return [fmean(waits) for waits in zip(*await asyncio.gather(*visits), strict=True)]


async def _visit(port: int, number: int) -> float:
    began = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"GET /visit/{number} HTTP/1.0\r\n\r\n".encode())
    await asyncio.wait_for(reader.read(), 30)
    writer.close()
    return time.monotonic() - began
