"""A worker's side of ``sync.lua``: all that it has to say goes to Redis in one call.

The loop adds to the outbox, and the link's thread empties it. A message that got no reply is sent
again unchanged, and Redis answers a repeat from memory.
"""

from __future__ import annotations

import json
import logging
import random
from collections import Counter, deque
from contextlib import suppress
from importlib.resources import files
from typing import Any

from redis import RedisError
from scrapy import Request

from scrapy_polite._util.machine import machine
from scrapy_polite.errors import FormatError
from scrapy_polite.frontier.messages import Done, Item, Leased, Push, Reply, Report
from scrapy_polite.frontier.redis_names import Names
from scrapy_polite.frontier.spares import History, Overflow
from scrapy_polite.reporting.census import SAMPLED_KEYS
from scrapy_polite.stores.redis import Connection
from scrapy_polite.stores.swapping import Unreachable

logger = logging.getLogger("scrapy_polite")

FORMAT = 3
MAX_PUSHES = 500
MAX_INHERITED = 200
SURVEY_EVERY = 1.0


class Exchange:
    """The Redis scheduler fills `outbox` and sets `want`, and the poller calls `sync`."""

    def __init__(
        self, connection: Connection, names: Names, dupefilter: Any, options: dict[str, Any]
    ) -> None:
        self.outbox: deque[Item] = deque()
        self.overflow = Overflow()
        self.want = 0  # how many requests the engine could start now
        self.wants_inherited = True
        self.is_leaving = False
        self.has_left = False
        self.is_behind = False  # the last message had to leave something for the next
        self._connection = connection
        self.names = names
        self._dupefilter = dupefilter
        self._options = {**options, "worker": machine().unique_name(6)}
        source = files(__package__).joinpath("sync.lua").read_text(encoding="utf-8")
        self._script = connection.script(source)
        self._number = 0
        self._fingerprints = ""  # whose fingerprints Redis holds, as the first reply tells
        self._born: str | None = None  # tells this queue from an earlier queue of the same name
        self._held: dict[str, bool] = {}  # our leases, and whether each request is a suspect
        self._taken: list[Item] = []  # the items of the message that is on its way
        self._is_overflow_taken = False
        self._history = History()
        self._is_lost = False
        self._message: dict[str, Any] | None = None
        self._surveyed_at = 0.0

    def sync(self) -> Reply:
        """Blocks, and raises Unreachable with nothing lost."""
        prefix, *other_names = self.names
        with self._connection.reaching(f"{prefix}*", *other_names) as client:
            while "rolled_back_to" in (told := (answer := self._send())[0]):
                self._repeat_after(told["rolled_back_to"])
            if "format" in told:
                raise FormatError.newer(f"The queue {prefix}", told["format"], FORMAT)
            if told.get("cleared") and hasattr(self._dupefilter, "clear"):
                self._dupefilter.clear()
            inherited = self._read_inherited(client, told.get("inherited"))
        return self._take_in(*answer, inherited)

    def sample_keys(self) -> list[str] | None:
        """The keys that are free last, and the first keys that are free now. Blocks."""
        with suppress(Unreachable), self._connection.reaching() as client:
            found = client.zrevrange(f"{self.names.prefix}waiting", 0, SAMPLED_KEYS - 1)
            found += client.zrange(f"{self.names.prefix}free", 0, SAMPLED_KEYS - 1)
            keys = [key.decode(errors="replace") for key in found if key]
            lengths = self.names.queue_lengths(client, keys)
            return [key for key in keys if lengths[key]] or keys
        return None

    def _send(self) -> tuple[dict[str, Any], list[bytes]]:
        if self._message is None:
            self._message = self._compose()
        kind, pushes = self._fingerprints, self._sent_pushes()
        parts = [part for push in pushes for part in (push.data, push.fingerprint(kind))]
        text, *requests = self._script(self.names, [json.dumps(self._message), *parts])
        return json.loads(text), requests

    def _sent_pushes(self) -> list[Push]:
        return [item for item in self._taken if isinstance(item, Push) and not item.is_duplicate]

    def _repeat_after(self, number: int) -> None:
        """Redis has lost our messages after message *number*, and has not acted on the latest."""
        pushes, is_whole = self._history.take_after(number)
        self._is_lost |= not is_whole
        if self._is_overflow_taken:
            self.overflow.put_back([item for item in self._taken if not isinstance(item, Report)])
            self._taken = []
        self.outbox.extendleft(reversed([*pushes, *self._taken]))
        self._message, self._taken = None, []
        if pushes:
            logger.warning(
                "Redis was flushed or has older data, so %d requests are queued again", len(pushes)
            )

    def _take_in(
        self, told: dict[str, Any], requests: list[bytes], inherited: list[tuple[str, bytes]]
    ) -> Reply:
        """*told* is the script's JSON, and *requests* are the requests that it names."""
        assert self._message
        sent = self._sent_pushes()
        for index in told["dropped"]:
            sent[index].is_duplicate = True
        refused = [sent[index] for index in told.get("no_room", ())]
        decided = self._keep_for_later(refused) if refused else self._taken
        pushes = [item for item in decided if isinstance(item, Push)]
        if self._born != told["born"]:  # what we had queued before was for another queue
            self._history = History()
        self._history.add(self._number, pushes)
        for item in decided:
            if isinstance(item, Done):
                self._held.pop(item.id, None)
        leased = [
            Leased(lease[0], lease[1], data)
            for lease, data in zip(told["leased"], requests, strict=False)
        ]
        self._held.update((lease[0], lease[2]) for lease in told["leased"])
        self._fingerprints = told.get("fingerprints", self._fingerprints)
        reply = Reply(
            fingerprints=self._fingerprints,
            pushes=[push for push in pushes if not push.is_repeat],
            leased=leased,
            inherited=inherited,
            set_aside=requests[len(leased) :],
            held_keys=told.get("held_keys", []),
            total=told.get("total", 0),
            pending=told.get("pending", 0) + ("inherited" in told) + self._has_repeats(),
            free_keys=told.get("free", 0),
            peers=told.get("peers", 0),
            reclaimed=told.get("reclaimed", 0),
            next_in=told.get("next_in"),
            had_news=bool(self._taken),
            found_due="found_due" in told,
            is_lost="is_lost" in told,
            has_set_aside="has_set_aside" in told,
            is_mending="is_mending" in told,
            full_for=self.overflow.stuck_for(told.get("total", 0)),
        )
        if leased:
            self.want = 0  # until the engine asks again
        has_room_again = self._is_overflow_taken and not refused and bool(self.overflow)
        self.is_behind |= reply.is_mending or has_room_again or bool(refused and self.outbox)
        self.has_left = self._message["leaves"]
        self._born, self._message, self._taken, self._is_lost = told["born"], None, [], False
        return reply

    def _has_repeats(self) -> bool:
        """Whether pushes wait here to be sent again. The queue must not seem empty meanwhile."""
        first = self.outbox[0] if self.outbox else None
        return bool(self.overflow) or (isinstance(first, Push) and first.is_repeat)

    def _keep_for_later(self, refused: list[Push]) -> list[Item]:
        """Redis had no room for these pushes, and so has ended no lease as done.

        Returns the items that Redis has acted on.
        """
        ids = set(map(id, refused))
        undecided = [
            item
            for item in self._taken
            if isinstance(item, Push | Done)
            and (id(item) in ids or (isinstance(item, Done) and item.how == "done"))
        ]
        if self._is_overflow_taken:
            self.overflow.put_back(undecided)
        else:
            self.overflow.add(refused)
            self.outbox.extendleft(item for item in undecided if isinstance(item, Done))
        ids.update(map(id, undecided))
        return [item for item in self._taken if id(item) not in ids]

    def _take(self) -> None:
        """Take the next items in order, so that no lease ends before its links are queued."""
        if not self._taken:
            self._taken = self.overflow.take_if_due(MAX_PUSHES)
            self._is_overflow_taken = bool(self._taken)
        while self.outbox and len(self._taken) < MAX_PUSHES and not self._is_overflow_taken:
            if not self.overflow.holds_back(item := self.outbox.popleft()):
                self._taken.append(item)

    def _compose(self) -> dict[str, Any]:
        if self._number:  # the first message takes nothing, since it may clear the dupefilter
            self._take()
        self.is_behind = bool(self.outbox)
        for push in self._sent_pushes():
            if push.needs_check:
                # If this times out the mark may still be made, so we never ask twice.
                push.needs_check = False
                push.is_duplicate = self._is_seen(push.request)
        ended = [item for item in self._taken if isinstance(item, Done)]
        still_held = self._held.keys() - {done.id for done in ended}
        self._number += 1
        now = machine().monotonic()
        message = {
            **self._options,
            "number": self._number,
            "pushed": self._history.last,
            "is_lost": self._is_lost,
            "pushes": [push.fields() for push in self._sent_pushes()],
            "done": [done.id for done in ended if done.how == "done"],
            "unreadable": [done.id for done in ended if done.how == "unreadable"],
            "returned": [done.id for done in ended if done.how == "returned"],
            "reports": {r.key: r.fields(now) for r in self._taken if isinstance(r, Report)},
            "held": list(self._held),
            "want": 0 if self.is_leaving or self.overflow.is_too_long else self.want,
            "takes_suspect": not any(self._held[lease] for lease in still_held),
            "leaves": self.is_leaving and not self.outbox,
        }
        if self._born:
            message["born"] = self._born
        if now - self._surveyed_at > SURVEY_EVERY:
            self._surveyed_at, message["survey"] = now, random.random()
        return message

    def _is_seen(self, request: Request | None) -> bool:
        try:
            return bool(self._dupefilter.request_seen(request))
        except RedisError as error:
            if "maxmemory" in str(error):
                return False  # it cannot be marked, and a second fetch is better than none
            raise
        except Exception:
            logger.exception("The dupefilter failed on a request, which is taken to be new")
            return False

    def _read_inherited(self, client: Any, kind: str | None) -> list[tuple[str, bytes]]:
        """Look into scrapy-redis's queue. The script removes each request as it takes it over."""
        if kind is None or not self.wants_inherited or self.is_leaving:
            return []
        if kind == "zset":
            found = client.zrange(self.names.inherited, 0, MAX_INHERITED - 1)
        else:
            found = client.lrange(self.names.inherited, -MAX_INHERITED, -1)[::-1]
        self.wants_inherited = not found
        return [(kind, data) for data in found]


def read_queue_lengths(
    connection: Connection, store_prefix: str, keys: list[str]
) -> dict[str, int]:
    """How many requests each key has queued, over all the spiders that use this Redis. Blocks."""
    lengths = Counter[str]()
    with connection.reaching() as client:
        for names in Names.find_all(client, store_prefix):
            lengths.update(names.queue_lengths(client, keys))
    return lengths
