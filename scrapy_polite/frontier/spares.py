"""The requests that a worker keeps at hand, in case Redis has no room for them or loses them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from scrapy_polite._util.machine import machine
from scrapy_polite.frontier.messages import Done, Item, Push

OFFER_EVERY = 0.5
# With this many pushes waiting for room, the worker takes no requests, which would yield more.
MAX_OVERFLOW = 50_000
MAX_HISTORY_BYTES = 3_000_000
BYTES_PER_PUSH = 300  # what a push takes up beside its data


class Overflow:
    """The pushes that a full Redis has refused, and the leases that must not end before them.

    The exchange keeps them here, and offers them to Redis again from time to time.
    """

    def __init__(self) -> None:
        self._items: deque[Push | Done] = deque()
        self._last_serial = 0
        self._offered_at = 0.0
        self._progress_at: float | None = None
        self._total = 0

    def __bool__(self) -> bool:
        return bool(self._items)

    @property
    def is_too_long(self) -> bool:
        return len(self._items) >= MAX_OVERFLOW

    def add(self, pushes: Iterable[Push]) -> None:
        for push in pushes:
            self._items.append(push)
            self._last_serial = max(self._last_serial, push.serial)

    def holds_back(self, item: Item) -> bool:
        """Keep back a "done" message if its request may have yielded one of the refused pushes.

        The request then stays leased, so it is fetched again if this worker dies with the pushes.
        """
        if not (self._items and isinstance(item, Done) and item.how == "done"):
            return False
        if may_be_parent := item.first_push <= self._last_serial:
            self._items.append(item)
        return may_be_parent

    def take_if_due(self, most: int) -> list[Item]:
        if not self._items or machine().monotonic() - self._offered_at < OFFER_EVERY:
            return []
        return [self._items.popleft() for _ in range(min(most, len(self._items)))]

    def put_back(self, items: Sequence[Push | Done]) -> None:
        self._items.extendleft(reversed(items))
        self._offered_at = machine().monotonic()

    def stuck_for(self, total: int) -> float | None:
        """How long the queue's *total* has stood still while something waits here."""
        if self._progress_at is None or total != self._total:
            self._progress_at = machine().monotonic()
        self._total = total
        if self._items:
            return machine().monotonic() - self._progress_at
        self._progress_at = None
        return None


class History:
    """The latest pushes that Redis took. The exchange sends them again if Redis loses them."""

    def __init__(self) -> None:
        self.last = 0  # the number of the latest message that queued anything
        self._pushes: deque[tuple[int, Push]] = deque()
        self._bytes = 0
        self._forgotten_up_to = 0

    def add(self, number: int, pushes: Iterable[Push]) -> None:
        for push in pushes:
            # An inherited request needs no copy: the older snapshot has it in scrapy-redis's queue.
            if push.data and not (push.is_duplicate or push.inherited):
                self.last = number
                self._pushes.append((number, replace(push, request=None, is_repeat=True)))
                self._bytes += len(push.data) + BYTES_PER_PUSH
        while self._bytes > MAX_HISTORY_BYTES:
            self._forgotten_up_to, push = self._pushes.popleft()
            self._bytes -= len(push.data) + BYTES_PER_PUSH

    def take_after(self, number: int) -> tuple[list[Push], bool]:
        """The pushes sent after message *number*, and whether none of them has been forgotten."""
        pushes = []
        while self._pushes and self._pushes[-1][0] > number:
            pushes.append(push := self._pushes.pop()[1])
            self._bytes -= len(push.data) + BYTES_PER_PUSH
        is_whole = self._forgotten_up_to <= number
        self.last, self._forgotten_up_to = number, min(self._forgotten_up_to, number)
        return pushes[::-1], is_whole
