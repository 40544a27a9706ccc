"""Prints a row for each kind of mishap, and exits with 1 if any kind is short of the laws."""

from __future__ import annotations

from benchmarks import virtual_time

virtual_time.install()  # before anything imports Scrapy

# ruff: noqa: E402
import json
import logging
import sys
from argparse import ArgumentParser
from collections import Counter
from statistics import median

from benchmarks.harness import in_memory
from benchmarks.harness.crawl import Settings
from benchmarks.simulation.tables import print_head, print_row
from benchmarks.twins import laws
from benchmarks.twins.mishaps import MISHAPS
from benchmarks.twins.trial import Trial, try_out

KINDS = {kind.__name__: kind for kind in MISHAPS}


def print_trace(name: str, seed: int, settings: Settings) -> bool:
    """Print the package's log and every request, and return whether every law was kept."""
    logging.basicConfig(format="%(asctime)s %(message)s", stream=sys.stdout)
    logging.getLogger("scrapy_polite").setLevel(logging.INFO)
    trial = in_memory.run(try_out(KINDS[name], seed, settings))
    for hit in trial.ours.hits:
        print(f"{hit.at:10.3f} {hit.status:3} {hit.url}")
    print(f"{name} {seed}: {trial}")
    return not trial.broken


def print_table(names: list[str], seeds: range, settings: Settings) -> bool:
    """Return whether every kind is ok. Each broken situation is described on standard error."""
    logging.disable()
    print_head("Kind", "Verdict", "Keep every law", "Broken", "Time over allowed: median", "Worst")
    are_ok, kept = [], 0
    for name in names:
        trials = [_tried(name, seed, settings) for seed in seeds]
        broken = [trial.broken for trial in trials]
        counts = Counter(law for each in broken for law in each)
        times = [trial.time_over_allowed for trial in trials]
        are_ok.append(laws.hold_for_a_kind(broken))
        kept += broken.count({})
        print_row(
            f"`{name}`",
            "ok" if are_ok[-1] else "short",
            f"{broken.count({})} of {len(seeds)}",
            ", ".join(f"{law} {count}" for law, count in counts.most_common()),
            f"{median(times):.2f}",
            f"{max(times):.1f}",
        )
    print_row("All", f"{sum(are_ok)} ok", f"{kept} of {len(seeds) * len(names)}", "", "", "")
    return all(are_ok)


def _tried(name: str, seed: int, settings: Settings) -> Trial:
    trial = in_memory.run(try_out(KINDS[name], seed, settings))
    if trial.broken:
        print(f"  {name} {seed}: {trial}", file=sys.stderr)
    return trial


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.twins", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of: {', '.join(KINDS)}")
    parser.add_argument("--seeds", default="0-19", help="FIRST-LAST, or one seed with its trace")
    parser.add_argument("-s", dest="settings", action="append", default=[], metavar="NAME=JSON")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"no kind is named {min(unknown)}")
    try:
        settings = {n: json.loads(v) for n, _, v in (s.partition("=") for s in options.settings)}
    except ValueError:
        parser.error("""a setting is NAME=JSON, as in RETRY_TIMES=5 or POLITE_CANARY='"/0"'""")
    first, is_range, last = options.seeds.partition("-")
    last = last if is_range else first
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last)):
        parser.error("the seeds are one number, or a range such as 0-19")
    names = options.kinds or list(KINDS)
    in_memory.set_up_command()
    if is_range:
        return int(not print_table(names, range(int(first), int(last) + 1), settings))
    are_kept = [print_trace(name, int(first), settings) for name in names]
    return int(not all(are_kept))


if __name__ == "__main__":
    sys.exit(main())
