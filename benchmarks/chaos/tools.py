"""Runs ``scrapy check``, ``parse`` and ``fetch`` in the fleet's project, while the fleet crawls."""

from __future__ import annotations

from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from benchmarks.harness.crawl import Crawl, Job, Settings
from benchmarks.harness.site import Site

PROJECT = "benchmarks.chaos.project"


class Tools:
    """Each tool gets one page of a site that the fleet does not crawl."""

    def __init__(self, stack: ExitStack, folder: Path, settings: Settings) -> None:
        self._stack = stack
        self._folder = folder
        self._settings = settings
        self._site = stack.enter_context(Site())
        self._commands = cycle(["check", "parse", "fetch"])
        self._started: dict[str, Crawl] = {}

    def start_next(self) -> None:
        command = next(self._commands)
        name = f"{command}{len(self._started)}"
        url = self._site.url("tool", f"/{name}")
        arguments = [command, "job"] if command == "check" else [command, "--spider=job", url]
        job = Job(self._settings, [url], stamp=name, project=PROJECT, command=arguments)
        self._started[name] = self._stack.enter_context(Crawl(self._folder, job))

    def results(self, seconds: float) -> dict[str, bool]:
        """Whether each has fetched its page and ended well, given that much more time."""
        for crawl in self._started.values():
            crawl.wait(seconds)
        return {
            name: crawl.process.returncode == 0 and f"/{name}" in self._site.paths()
            for name, crawl in self._started.items()
        }
