"""How long ``scrapy polite summary`` takes over a month of nights."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from scrapy.settings import Settings

from benchmarks.harness import servers
from benchmarks.harness.contenders import ADDON
from benchmarks.harness.crawl import Job, run_alone
from benchmarks.harness.site import Site
from benchmarks.report import Bench, Result, Target
from scrapy_polite.config import Config
from scrapy_polite.reporting.runs import KEEP_FOR, RUN, hour_name
from scrapy_polite.stores import open_records
from scrapy_polite.stores.records import Record

NIGHTS, MINUTES = 30, 30
_QUESTIONS = {
    "Last night": [],
    "All 30 nights": ["--since", "31d"],
    "One site, 30 nights": ["site-7.test", "--since", "31d"],
}


def summary(bench: Bench) -> Result:
    runs, rows = bench.size(300, 20), {}
    with Site() as site, servers.redis(bench.folder) as redis:
        stores = {
            "SQLite": f"sqlite:///{bench.folder}/store.db",
            "Redis": f"redis://127.0.0.1:{redis.port}",
        }
        for name, url in stores.items():
            run_alone(bench.folder, Job({**ADDON, "POLITE_STORE": url}, site.pages("a", 5)))
            settings = Settings({"POLITE_STORE": url})
            with closing(open_records(settings, Config.from_settings(settings))) as backend:
                (text,) = backend.read_records(RUN).values()
                for night in range(NIGHTS):
                    backend.put_records(list(_night(json.loads(text), night, runs)))
            rows[name] = {what: _seconds(url, arguments) for what, arguments in _QUESTIONS.items()}
    return Result(
        "A month of nights",
        f"A real crawl's record is copied to make {runs} runs a night for {NIGHTS} nights. Each "
        f"has two sites and lasts {MINUTES} minutes. The seconds are the whole command's, with "
        "Python's start, as the best of three.",
        rows,
        targets=[Target("The slowest answer", max(max(r.values()) for r in rows.values()), 1.5)],
    )


def _night(real: dict[str, Any], night: int, runs: int) -> Iterator[Record]:
    for number in range(runs):
        started = time.time() - night * 86400 - 3600 - 60 * number
        sites = f"site-{number}.test", f"files-{number}.test"
        minutes = [[int(started // 60) + minute, 100, 0] for minute in range(MINUTES)]
        record = real | {
            "spider": f"spider-{number}",
            "started": started,
            "written": started + 60 * MINUTES,
            "keys": [real["keys"][0] | {"key": site} for site in sites],
            "minutes": dict.fromkeys(sites, minutes),
        }
        name = f"{RUN}{hour_name(started)}:{night}-{number}"
        yield Record(name, json.dumps(record, separators=(",", ":")), KEEP_FOR)


def _seconds(store: str, arguments: list[str]) -> float:
    command = [sys.executable, "-m", "scrapy", "polite", "summary", f"-sPOLITE_STORE={store}"]
    times = []
    for _ in range(3):
        began = time.monotonic()
        subprocess.run([*command, *arguments], check=True, capture_output=True)
        times.append(time.monotonic() - began)
    return min(times)
