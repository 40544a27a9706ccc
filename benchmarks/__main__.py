"""Measures scrapy-polite beside its peers, and prints the figures as markdown."""

from __future__ import annotations

import signal
import sys
import time
from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import costs, fleet, manners, nights, report, speed, visitors
from benchmarks.harness.contenders import OURS, PEERS
from benchmarks.harness.crawl import CrawlError
from benchmarks.harness.servers import Missing
from benchmarks.report import Bench, Measurement, Result

CASES: dict[str, Measurement] = {
    case.__name__: case
    for case in (
        manners.retry_after,
        manners.sick_hosts,
        manners.hidden_limit,
        manners.outage,
        manners.dead_pages,
        manners.stray_errors,
        speed.fast_site,
        speed.short_jobs,
        speed.files,
        visitors.spare_capacity,
        costs.overhead,
        costs.many_hosts,
        costs.failing_queue,
        costs.max_wait_queue,
        costs.inner_keys,
        costs.long_queue,
        costs.few_files,
        fleet.busy_fleet,
        fleet.one_key,
        fleet.distant_redis,
        nights.summary,
    )
}


def main() -> int:
    """A missed target is a finding. Only a case that could not be measured is a failure."""
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--quick", action="store_true", help="scale every case down, to try it")
    parser.add_argument(
        "--chart", type=Path, default="output/benchmarks.png", metavar="PATH", help="%(default)s"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}. Choose from: {', '.join(CASES)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left

    print(report.opening({**OURS, **PEERS}, arguments.quick), end="", flush=True)
    results, has_failed = [], False
    for name in arguments.names or CASES:
        began = time.monotonic()
        try:
            with TemporaryDirectory(prefix="benchmark-") as folder:
                results.append(CASES[name](Bench(Path(folder), arguments.quick)))
            print(report.section(results[-1]), end="", flush=True)
        except Missing as why:
            print(f"## {name}\n\nSkipped: {why}.\n", flush=True)
        except CrawlError as error:
            print(f"## {name}\n\nFailed. {error}\n", flush=True)
            has_failed = True
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    _draw([result for result in results if result.charted or result.plotted], arguments.chart)
    return int(has_failed)


def _draw(results: list[Result], path: Path) -> None:
    if results and find_spec("matplotlib"):
        from benchmarks.chart import draw, plot

        if charted := [result for result in results if result.charted]:
            draw(charted, path)
        for result in results:
            if result.plotted:
                plot(result, path.with_name("visitors.png"))
        print(f"The charts are in {path.parent}", file=sys.stderr)
    elif results:
        print("No chart was drawn, since matplotlib is not installed", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
