"""Runs the chaos, prints each judge's finding, and fails if a promise was broken."""

from __future__ import annotations

import json
import shutil
import signal
import sys
from argparse import ArgumentParser
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.chaos.finite_faults import run_finite_crawls
from benchmarks.chaos.judges import ENDING_JUDGES, JUDGES, memory_growth
from benchmarks.chaos.records import Records
from benchmarks.chaos.run import run
from benchmarks.harness.crawl import CrawlError
from benchmarks.harness.servers import Missing

MIN_SECONDS, MAX_SECONDS = 15, 7200
MAX_SHOWN = 10


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--only", choices=["long", "finite"], help="default: both parts")
    arguments = parser.parse_args()
    if not MIN_SECONDS <= arguments.seconds <= MAX_SECONDS:
        parser.error(f"--seconds must be from {MIN_SECONDS} to {MAX_SECONDS}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no frozen Redis is left

    folder = Path(mkdtemp(prefix="chaos-"))
    is_sound = True
    try:
        if arguments.only != "finite":
            is_sound &= _long_part(folder, arguments.seconds, arguments.seed)
        if arguments.only != "long":
            is_sound &= _finite_part(folder, arguments.seed)
    except (CrawlError, Missing) as error:
        sys.exit(f"The run failed: {error}")
    if not is_sound:
        print(f"The records and the workers' logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


def _long_part(folder: Path, seconds: int, seed: int) -> bool:
    records = run(folder, seconds, seed)
    (folder / "records.json").write_text(json.dumps(asdict(records), default=sorted))
    print(f"Seed {seed}, {seconds} s.", _summary(records))
    return _report({promise: list(judge(records)) for promise, judge in JUDGES.items()})


def _finite_part(folder: Path, seed: int) -> bool:
    endings = run_finite_crawls(folder, seed)
    for fault, of_fault in endings.items():
        told = (f"{ending.reason} ({ending.missing} missing)" for ending in of_fault)
        print(f"{fault}: {', '.join(told)}")
    return _report({promise: list(judge(endings)) for promise, judge in ENDING_JUDGES.items()})


def _report(findings: dict[str, list[str]]) -> bool:
    for promise, faults in findings.items():
        print(f"BROKEN {promise}: {len(faults)} found" if faults else f"ok     {promise}")
        for fault in faults[:MAX_SHOWN]:
            print(f"         {fault}")
    sys.stdout.flush()
    return not any(findings.values())


def _summary(records: Records) -> str:
    visits = [visit for of_host in records.visits.values() for visit in of_host]
    kinds = Counter(event.kind for events in records.outcomes.values() for event in events)
    frozen = sum(thawed - frozen for frozen, thawed in records.freezes)
    full = sum(until - since for since, until in records.full_spells)
    memory = "Memory is measured only on Linux."
    if records.memory:
        growth = memory_growth(records)
        memory = f"The spared worker ended at {records.memory[-1]:.0f} MB ({growth:+.1f} MB)."
    return (
        f"{len(records.kills)} kills, {len(records.freezes)} freezes of {frozen:.0f} s in all, "
        f"{len(records.failovers)} failovers.\n"
        f"{len(records.full_spells)} spells at maxmemory of {full:.0f} s in all, "
        f"{len(records.deleted_keys)} deletions of {sum(records.deleted_keys)} keys in all, "
        f"{len(records.tools)} tools.\n"
        f"{len(records.visits)} hosts saw {len(visits):,} requests, "
        f"hung up on {sum(not visit.status for visit in visits):,} "
        f"and answered {sum(visit.status >= 400 for visit in visits):,} with an error.\n"
        f"{kinds['page']:,} callbacks, {kinds['error']:,} errbacks, "
        f"{len(records.saved):,} requests saved. {memory}"
    )


if __name__ == "__main__":
    sys.exit(main())
