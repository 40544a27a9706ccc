"""All that a chaos run leaves for the judges. Times are on the machine's monotonic clock."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ceil

from benchmarks.harness.crawl import Event


@dataclass(frozen=True)
class Limits:
    """What one host allows, whether the user or the host says so."""

    max_load: int = 50
    interval: float = 0.0
    crawl_delay: float = 0.0
    quota: tuple[int, int] | None = None  # requests, and the seconds of their window
    hidden_rate: float = 0.0
    asks_to_wait: bool = False

    @property
    def lanes(self) -> int:
        return ceil(self.max_load / 100)


@dataclass
class Visit:
    """One request, as its host saw it."""

    url: str
    worker: str
    left: float  # by the worker's stamp, which shows how long the request was in transit
    start: float  # a busy machine makes this late, never early
    end: float  # taken before the answer is written, so no worker can have had it sooner
    status: int = 200  # 0 if the host hung up
    wait: float = 0.0  # how long the answer obliges the fleet to stay away
    window: int | None = None  # the quota window that counted it
    links: tuple[str, ...] = ()

    @property
    def is_robots(self) -> bool:
        return self.url.endswith("/robots.txt")


@dataclass
class Records:
    began: float = 0.0
    ended: float = 0.0
    limits: dict[str, Limits] = field(default_factory=dict)  # by host, as are the visits
    visits: dict[str, list[Visit]] = field(default_factory=dict)
    start_urls: list[str] = field(default_factory=list)
    freezes: list[tuple[float, float]] = field(default_factory=list)
    failovers: list[tuple[float, float]] = field(default_factory=list)
    full_spells: list[tuple[float, float]] = field(default_factory=list)
    deleted_keys: list[int] = field(default_factory=list)  # how many, each time
    tools: dict[str, bool] = field(default_factory=dict)  # whether each did its own work
    kills: dict[str, float] = field(default_factory=dict)  # by worker, as are the next three
    outcomes: dict[str, list[Event]] = field(default_factory=dict)
    logs: dict[str, str] = field(default_factory=dict)
    close_reasons: dict[str, str] = field(default_factory=dict)
    saved: set[str] = field(default_factory=set)
    memory: list[float] = field(default_factory=list)  # MB of the worker that is never killed


@dataclass
class Ending:
    """How one process of a finite crawl ended."""

    reason: str | None  # None if it gave none
    missing: int  # the site's pages that had reached no callback once its peers had ended too
    expected: tuple[str, ...] = ("finished",)  # what the docs promise under this fault
    has_hung: bool = False
