"""What a worker of a fleet tells Redis, and what it is told."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from scrapy import Request

OF_THE_PROJECT, OF_SCRAPY_REDIS = "project", "scrapy-redis"  # the two kinds of fingerprint
MAX_RANK = 2**53  # Redis's scores are doubles


@dataclass(slots=True)
class Push:
    """A request for Redis to queue."""

    request: Request | None  # None for a repeat, or an inherited request that cannot be read
    data: bytes  # empty if it cannot be serialized: Redis then only says whether it is a duplicate
    key: str = ""
    priority: int = 0
    delay: float = 0.0
    # The request's fingerprint of each kind. Only Redis knows which kind it has been keeping.
    fingerprints: dict[str, str | bytes] = field(default_factory=dict)
    inherited: str | None = None  # the Redis type of scrapy-redis's queue, if it comes from there
    serial: int = 0  # counts this worker's pushes
    needs_check: bool = False  # by a dupefilter that the script cannot stand in for
    is_duplicate: bool = False
    is_repeat: bool = False  # Redis took it once, and then fell back to older data

    def fingerprint(self, kind: str) -> str | bytes:
        return self.fingerprints.get(kind) or self.fingerprints.get(OF_SCRAPY_REDIS, "")

    def fields(self) -> dict[str, Any]:
        rank = max(-MAX_RANK, min(-self.priority, MAX_RANK))
        optional = {
            "delay": self.delay,
            "inherited": self.inherited,
            "unreadable": self.request is None and not self.is_repeat,
        }
        # The rank goes as text, since Lua would write a number back with only 14 digits.
        return {"key": self.key, "rank": str(rank), **{k: v for k, v in optional.items() if v}}


class Done(NamedTuple):
    """The end of a request's lease."""

    id: str
    how: Literal["done", "unreadable", "returned"] = "done"
    first_push: int = 0  # no push with a lower serial can have come from this request


class Report(NamedTuple):
    """When Redis may hand out the key's next request."""

    key: str
    free_at: float  # on the monotonic clock
    is_given_up: bool
    probe: float | None

    def fields(self, now: float) -> dict[str, Any]:
        fields = {"free_in": max(self.free_at - now, 0), "given_up": self.is_given_up}
        return fields if self.probe is None else {**fields, "probe": self.probe}


Item = Push | Done | Report


class Leased(NamedTuple):
    id: str
    key: str
    data: bytes


@dataclass
class Reply:
    """What the scheduler and the poller learn from one call of the script."""

    pushes: list[Push] = field(default_factory=list)  # queued now, or found to be duplicates
    leased: list[Leased] = field(default_factory=list)
    set_aside: list[bytes] = field(default_factory=list)
    inherited: list[tuple[str, bytes]] = field(default_factory=list)
    held_keys: list[str] = field(default_factory=list)
    fingerprints: str = ""  # the kind that the set of seen requests holds
    total: int = 0
    pending: int = 0  # the total, less the requests of given-up keys
    free_keys: int = 0
    peers: int = 0
    reclaimed: int = 0
    next_in: float | None = None
    had_news: bool = False  # whether the message said anything
    found_due: bool = False  # whether this call was the first since a wait ended
    is_lost: bool = False  # Redis has lost requests that no worker can queue again
    has_set_aside: bool = False  # some worker has set a request aside, and nothing else is lost
    is_mending: bool = False  # Redis has lost track of requests, which are being queued again
    full_for: float | None = None  # while Redis has no room: how long the queue has stood still
