"""Runs one crawl as a ``scrapy`` process, and reads back what it did."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

Settings = dict[str, Any]

ROOT = Path(__file__).parents[2]
# Every crawl has these. Debug logging would cost more than anything that is measured.
QUIET: Settings = {
    "LOG_LEVEL": "INFO",
    "TELNETCONSOLE_ENABLED": False,
    "REMOTE_CONTROL_ENABLED": False,
}
MAX_START_TIME = 90.0


class CrawlError(Exception):
    """A crawl did not get far enough to be judged."""


@dataclass
class Job:
    """What the spider is to do."""

    settings: Settings
    urls: Sequence[str] = ()
    # A URL with {host} and {page} in it, and how many of each. All are queued before any is sent.
    backlog: tuple[str, int, int] | None = None
    numbers_pages: bool = False  # each request of the backlog has its {page} in meta
    most_files: int | None = None
    stamp: str | None = None  # if set, each request tells the site this name and when it left
    most_seconds: int = 900  # the process then ends itself, even if its parent is gone
    # A settings module, and a Scrapy command to run with it instead of ``runspider``.
    project: str | None = None
    command: Sequence[str] = ()


@dataclass
class Event:
    kind: str
    at: float  # on the machine's monotonic clock, like the sites' records
    url: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


class Crawl:
    """The process starts at once, and crawls from ``release()`` on."""

    def __init__(self, parent: Path, job: Job) -> None:
        folder = Path(mkdtemp(prefix=f"{job.stamp or 'crawl'}-", dir=parent))
        self._events, self._log = folder / "events.jsonl", folder / "log.txt"
        self._events.touch()
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        # A proxy from the environment would take the traffic off this machine.
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        if job.project:
            environment["SCRAPY_SETTINGS_MODULE"] = job.project
        command = job.command or ["runspider", str(Path(__file__).with_name("spider.py"))]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "scrapy", *command],
                cwd=folder,
                env={**environment, "PYTHONPATH": str(ROOT)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def __enter__(self) -> Crawl:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def wait_until_ready(self) -> None:
        wait_until(lambda: self.events("ready") or not self.is_running, MAX_START_TIME)
        self.fact("ready")

    def release(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def wait(self, seconds: float) -> None:
        """Wait for the process to end, and kill it if it has not in time."""
        wait_until(lambda: not self.is_running, seconds)
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.release()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    @property
    def log(self) -> str:
        return self._log.read_text()

    def events(self, *kinds: str) -> list[Event]:
        whole_lines = self._events.read_text().split("\n")[:-1]
        events = (Event(*json.loads(line)) for line in whole_lines)
        return [event for event in events if event.kind in kinds]

    def urls(self, kind: str) -> set[str]:
        return {event.url for event in self.events(kind)}

    def fact(self, kind: str) -> dict[str, Any]:
        """What the spider noted at a step that every crawl must reach."""
        if not (events := self.events(kind)):
            raise CrawlError(f"A crawl never got to {kind!r}. Its log ends:\n{self.log[-2000:]}")
        return events[0].facts


def release_together(crawls: Sequence[Crawl]) -> None:
    """Python's start takes a second of CPU, which must not fall into another's measurement."""
    for crawl in crawls:
        crawl.wait_until_ready()
    for crawl in crawls:
        crawl.release()


def run_alone(parent: Path, job: Job) -> Crawl:
    with Crawl(parent, job) as crawl:
        crawl.release()
        crawl.wait(job.most_seconds)
    return crawl


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
