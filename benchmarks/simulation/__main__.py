"""Prints the simulation's tables. Each cell is the worst of its seeds, and a star marks a miss."""

from benchmarks import virtual_time

virtual_time.install()  # before anything imports Scrapy

# ruff: noqa: E402
import logging
from argparse import ArgumentParser

from benchmarks.harness import in_memory
from benchmarks.simulation import blame, capacity, hidden_limits

TABLES = {
    "hidden_limits": hidden_limits.report,
    "blame": blame.report,
    "capacity": capacity.report,
    "short_jobs": capacity.report_short_jobs,
}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(TABLES)}")
    parser.add_argument("--seeds", type=int, default=3, help="crawls for each cell")
    parser.add_argument("--first-seed", type=int, default=100, help="tuning used those below 100")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TABLES):
        parser.error(f"no table is named {min(unknown)}")
    logging.disable()
    in_memory.set_up_command()
    for name in arguments.names or TABLES:
        TABLES[name](range(arguments.first_seed, arguments.first_seed + arguments.seeds))


if __name__ == "__main__":
    main()
