"""A store that other workers use too, reached without ever blocking the loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Change, Store, T
from scrapy_polite.stores.link import CLOSING_TIME, Link
from scrapy_polite.stores.swapping import Backend, Swapper, Update

# Larger batches save round trips, but a single conflict repeats the whole batch.
MAX_IN_BATCH = 64


class SharedStore(Store):
    """Queues the gate's updates, which a thread then applies in batches."""

    is_shared = True

    def __init__(
        self,
        backend: Backend,
        clock: Clock,
        give_up_after: float | None,
        on_lost: Callable[[str], None],
        closing_time: float = CLOSING_TIME,
    ) -> None:
        self._closing_time = closing_time
        self.name = backend.name
        self._swapper = Swapper(backend)
        self._pending: deque[tuple[Update, Callable[[Any], None]]] = deque()
        self._link = Link(
            f"The store {backend.name}", self._work, backend.close, clock, give_up_after, on_lost
        )
        # Waiting for the end of the tick lets an answer and the next departure share a trip.
        self._send = Alarm(clock, self._link.nudge)

    def update(self, keys: Sequence[str], change: Change[T], then: Callable[[T], None]) -> None:
        if not self.is_closed:
            self._pending.append(((keys, change), then))
            self._send.ring_within(0)

    def peek(self, key: str) -> KeyState | None:
        return self._swapper.seen.get(key)

    def now(self) -> float:
        return self._swapper.now()

    def round_trip(self) -> float:
        return min(self._swapper.round_trip, 2 * self._swapper.quickest_trip)

    def delay(self) -> float:
        return self._swapper.round_trip

    async def close(self) -> None:
        self.is_closed = True
        self._send.cancel()
        if self._pending:
            self._link.nudge()
        await self._link.close(self._closing_time)

    def _work(self) -> None:
        """Runs in the link's thread. An update stays pending until the store has taken it."""
        while self._pending:
            batch = [self._pending[n] for n in range(min(len(self._pending), MAX_IN_BATCH))]
            results = self._swapper.apply([update for update, _ in batch])
            for (_, then), result in zip(batch, results, strict=True):
                self._pending.popleft()
                self._link.tell_loop(then, result)
