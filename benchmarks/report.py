"""What a measurement returns, and its form in markdown."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.harness.crawl import QUIET, Settings


@dataclass(frozen=True)
class Bench:
    """What every measurement is given."""

    folder: Path
    is_quick: bool

    def size(self, full: int, quick: int) -> int:
        return quick if self.is_quick else full


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    bound: float
    is_least: bool = False
    form: str = "{:.2f}"

    @property
    def is_met(self) -> bool:
        return self.measured >= self.bound if self.is_least else self.measured <= self.bound


@dataclass
class Result:
    title: str
    method: str
    rows: dict[str, dict[str, float]]  # by contender, then by column; infinite if out of time
    notes: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    charted: Sequence[str] = ()  # columns, in each of which less is better
    plotted: tuple[str, str] | None = None  # two columns, to draw against each other


Measurement = Callable[[Bench], Result]


def number(value: float) -> str:
    if value == float("inf"):
        return "out of time"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"


def spelled(settings: Settings) -> str:
    return ", ".join(f"`{name}={json.dumps(value)}`" for name, value in settings.items()) or "none"


def opening(contenders: dict[str, Settings], is_quick: bool) -> str:
    scale = "**Scaled down by `--quick`: these figures are not for quoting.**" if is_quick else ""
    return _paragraphs(
        "# Benchmarks",
        scale,
        _table(["Machine", ""], _machine().items()),
        f"Every crawl is a process of its own, on loopback, with {spelled(QUIET)}. "
        "Any other setting that is not a default is named here or with its case. Both recipes "
        "wait for as long as Retry-After says, or else 1 s and then 2 s, with jitter. A page is "
        "lost if it ends in the errback.",
        _table(["Contender", "Settings"], ((n, spelled(s)) for n, s in contenders.items())),
    )


def section(result: Result) -> str:
    columns = list(dict.fromkeys(column for row in result.rows.values() for column in row))
    rows = (
        [name, *(number(row[column]) if column in row else "" for column in columns)]
        for name, row in result.rows.items()
    )
    return _paragraphs(
        f"## {result.title}",
        result.method,
        _table(["", *columns], rows),
        *result.notes,
        _targets(result.targets) if result.targets else "",
    )


def _targets(targets: Sequence[Target]) -> str:
    rows = (
        (
            target.what,
            target.form.format(target.measured),
            f"at {'least' if target.is_least else 'most'} {target.form.format(target.bound)}",
            "met" if target.is_met else "**missed**",
        )
        for target in targets
    )
    return _table(["Figure", "Measured", "Target", ""], rows)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _paragraphs(*texts: str) -> str:
    return "".join(f"{text}\n\n" for text in texts if text)


def _machine() -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = model[1]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return {
        "Hardware": f"{os.cpu_count()} cores of {processor}, {memory:.0f} GiB",
        "System": f"{platform.system()} {platform.release()}",
        "Load average at the start": f"{os.getloadavg()[0]:.1f}",
        "Versions": ", ".join(_versions()),
    }


def _versions() -> Iterable[str]:
    yield f"Python {platform.python_version()}"
    for package in ("scrapy-polite", "Scrapy", "Twisted", "scrapy-redis", "redis", "hiredis"):
        with suppress(PackageNotFoundError):
            yield f"{package} {version(package)}"
    for program in filter(shutil.which, ("redis-server", "nginx")):
        said = subprocess.run([program, "-v"], capture_output=True, text=True)
        if found := re.search(r"\d+\.\d+\.\d+", said.stdout + said.stderr):
            yield f"{program} {found[0]}"
