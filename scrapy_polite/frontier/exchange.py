"""A worker's side of ``sync.lua``: all that it has to say goes to Redis in one call.

The loop adds to the outbox, and the link's thread empties it. A message that got no reply is sent
again unchanged, and Redis answers a repeat from memory.
"""

from __future__ import annotations

import json
import logging
import random
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from redis import RedisError
from scrapy import Request
from scrapy.settings import BaseSettings
from scrapy_redis import defaults

from scrapy_polite.errors import FormatError
from scrapy_polite.stores.redis import Connection

logger = logging.getLogger("scrapy_polite")

FORMAT = 1
MAX_PUSHES = 500
MAX_INHERITED = 200
SURVEY_EVERY = 1.0
MAX_RANK = 2**53  # Redis's scores are doubles


class Names(NamedTuple):
    """The Redis keys of one spider's frontier."""

    prefix: str
    inherited: str  # scrapy-redis's own queue
    seen: str

    @classmethod
    def of(cls, settings: BaseSettings, store_prefix: str, spider: str) -> Names:
        queue, seen = (
            (settings.get(name) or getattr(defaults, name)) % {"spider": spider}
            for name in ("SCHEDULER_QUEUE_KEY", "SCHEDULER_DUPEFILTER_KEY")
        )
        return cls(f"{store_prefix}frontier:{queue}:", queue, seen)


@dataclass(slots=True)
class Push:
    request: Request | None  # None for one of scrapy-redis's that cannot be read
    data: bytes  # empty for one that cannot be serialized, which is only checked for a duplicate
    key: str = ""
    delay: float = 0.0
    fingerprint: str | bytes = ""
    inherited: str | None = None
    needs_check: bool = False  # by a dupefilter that the script cannot stand in for
    is_duplicate: bool = False

    def fields(self) -> dict[str, Any]:
        rank = max(-MAX_RANK, min(-self.request.priority, MAX_RANK)) if self.request else 0
        optional = {
            "delay": self.delay,
            "inherited": self.inherited,
            "unreadable": self.request is None,
        }
        # The rank goes as text, since Lua would write a number back with only 14 digits.
        return {"key": self.key, "rank": str(rank), **{k: v for k, v in optional.items() if v}}


class Done(NamedTuple):
    id: str
    how: Literal["done", "unreadable", "returned"] = "done"


class Report(NamedTuple):
    key: str
    free_at: float  # on time.monotonic()
    is_given_up: bool
    probe: float | None


class Leased(NamedTuple):
    id: str
    key: str
    data: bytes


@dataclass
class Reply:
    pushes: list[Push] = field(default_factory=list)
    leased: list[Leased] = field(default_factory=list)
    set_aside: list[bytes] = field(default_factory=list)
    inherited: list[tuple[str, bytes]] = field(default_factory=list)
    held_keys: list[str] = field(default_factory=list)
    total: int = 0
    pending: int = 0  # the total, less the requests of given-up keys
    free_keys: int = 0
    peers: int = 0
    reclaimed: int = 0
    next_in: float | None = None
    had_news: bool = False  # whether the message said anything
    found_due: bool = False  # whether this call was the first since a wait ended
    was_emptied: bool = False


class Exchange:
    """The Redis scheduler fills `outbox` and sets `want`, and the poller calls `sync`."""

    def __init__(
        self, connection: Connection, names: Names, dupefilter: Any, options: dict[str, Any]
    ) -> None:
        self.outbox: deque[Push | Done | Report] = deque()
        self.want = 0
        self.wants_inherited = True
        self.is_leaving = False
        self.has_left = False
        self.is_behind = False  # the last message had to leave something for the next
        self._connection = connection
        self.names = names
        self._dupefilter = dupefilter
        self._options = {**options, "worker": secrets.token_hex(6)}
        source = files(__package__).joinpath("sync.lua").read_text(encoding="utf-8")
        self._script = connection.client.register_script(source)
        self._number = 0
        self._born: str | None = None
        self._held: dict[str, bool] = {}  # whether each is a suspect
        self._taken: list[Push | Done | Report] = []
        self._message: dict[str, Any] | None = None
        self._surveyed_at = 0.0

    def sync(self) -> Reply:
        """Blocks, and raises Unreachable with nothing lost."""
        with self._connection.reaching() as client:
            if self._message is None:
                self._message = self._compose()
            pushes = [item for item in self._taken if isinstance(item, Push)]
            sent = [push for push in pushes if not push.is_duplicate]
            parts = [part for push in sent for part in (push.data, push.fingerprint)]
            text, *requests = self._script(self.names, [json.dumps(self._message), *parts])
            told = json.loads(text)
            if "format" in told:
                raise FormatError.newer(f"The queue {self.names.prefix}", told["format"], FORMAT)
            if told.get("cleared") and hasattr(self._dupefilter, "clear"):
                self._dupefilter.clear()
            inherited = self._read_inherited(client, told.get("inherited"))
        for index in told["dropped"]:
            sent[index].is_duplicate = True
        leased = [
            Leased(lease[0], lease[1], data)
            for lease, data in zip(told["leased"], requests, strict=False)
        ]
        self._held.update((lease[0], lease[2]) for lease in told["leased"])
        reply = Reply(
            pushes=pushes,
            leased=leased,
            set_aside=requests[len(leased) :],
            inherited=inherited,
            held_keys=told.get("held_keys", []),
            total=told.get("total", 0),
            pending=told.get("pending", 0) + ("inherited" in told),
            free_keys=told.get("free", 0),
            peers=told.get("peers", 0),
            reclaimed=told.get("reclaimed", 0),
            next_in=told.get("next_in"),
            had_news=bool(self._taken),
            found_due="found_due" in told,
            was_emptied=self._born not in (None, told["born"]),
        )
        if leased:
            self.want = 0  # until the engine asks again
        self.has_left = self._message["leaves"]
        self._born, self._message, self._taken = told["born"], None, []
        return reply

    def _compose(self) -> dict[str, Any]:
        # In order, so that a request's lease never ends before what it yielded is queued. The
        # first message takes nothing, since it may clear the dupefilter.
        while self.outbox and len(self._taken) < MAX_PUSHES and self._number:
            self._taken.append(self.outbox.popleft())
        self.is_behind = bool(self.outbox)
        pushes = [item for item in self._taken if isinstance(item, Push)]
        for push in pushes:
            if push.needs_check:
                # If this times out the mark may still be made, so it is never asked twice.
                push.needs_check = False
                push.is_duplicate = self._is_seen(push.request)
        held = list(self._held)
        ended = [item for item in self._taken if isinstance(item, Done)]
        for done in ended:
            self._held.pop(done.id, None)
        self._number += 1
        now = time.monotonic()
        message = {
            **self._options,
            "number": self._number,
            "pushes": [push.fields() for push in pushes if not push.is_duplicate],
            "done": [done.id for done in ended if done.how == "done"],
            "unreadable": [done.id for done in ended if done.how == "unreadable"],
            "returned": [done.id for done in ended if done.how == "returned"],
            "reports": {r.key: _report(r, now) for r in self._taken if isinstance(r, Report)},
            "held": held,
            "want": 0 if self.is_leaving else self.want,
            "takes_suspect": not any(self._held.values()),
            "leaves": self.is_leaving and not self.outbox,
        }
        if now - self._surveyed_at > SURVEY_EVERY:
            self._surveyed_at, message["survey"] = now, random.random()
        return message

    def _is_seen(self, request: Request | None) -> bool:
        try:
            return bool(self._dupefilter.request_seen(request))
        except RedisError:
            raise
        except Exception:
            logger.exception("The dupefilter failed on a request, which is taken to be new")
            return False

    def _read_inherited(self, client: Any, kind: str | None) -> list[tuple[str, bytes]]:
        """Only a look: each is removed by the call that queues it here."""
        if kind is None or not self.wants_inherited or self.is_leaving:
            return []
        if kind == "zset":
            found = client.zrange(self.names.inherited, 0, MAX_INHERITED - 1)
        else:
            found = client.lrange(self.names.inherited, -MAX_INHERITED, -1)[::-1]
        self.wants_inherited = not found
        return [(kind, data) for data in found]


def _report(report: Report, now: float) -> dict[str, Any]:
    fields = {"free_in": max(report.free_at - now, 0), "given_up": report.is_given_up}
    return fields if report.probe is None else {**fields, "probe": report.probe}


def read_queue_lengths(
    connection: Connection, store_prefix: str, keys: list[str]
) -> dict[str, int]:
    """How many requests each key has queued, over all the spiders that use this Redis. Blocks."""
    with connection.reaching() as client:
        metas = client.scan_iter(match="*frontier:*:meta", count=1000)
        prefixes = {name.decode(errors="replace").removesuffix("meta") for name in metas}
        lengths = dict.fromkeys(keys, 0)
        for prefix in prefixes:
            if prefix.startswith(f"{store_prefix}frontier:"):
                pipeline = client.pipeline(transaction=False)
                for key in keys:
                    pipeline.zcard(f"{prefix}queue:{key}")
                for key, length in zip(keys, pipeline.execute(), strict=True):
                    lengths[key] += length
    return lengths
