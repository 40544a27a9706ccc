"""Looks again at keys with a long wait, since an operator may end it from another process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Store

LOOK_EVERY = 1.0
# Bounds the cost. With more keys than this, each is looked at less often.
KEYS_PER_LOOK = 256


class Watch:
    """The gate and the schedulers `add` keys. Only a shared store is ever looked at."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        on_change: Callable[[str], None],
        free_in: Callable[[str], float],
    ) -> None:
        self._store = store
        self._on_change = on_change
        self._free_in = free_in
        self._keys: dict[str, KeyState | None] = {}  # with the state that each wait rests on
        self._alarm = Alarm(clock, self._look_at_next_keys)
        self._is_open = store.is_shared

    def add(self, key: str) -> None:
        if self._is_open:
            self._keys.setdefault(key, self._store.peek(key))
            self._alarm.ring_within(LOOK_EVERY)

    def add_if_long(self, key: str, wait: float) -> None:
        if LOOK_EVERY < wait < inf:
            self.add(key)

    def look(self, key: str, then: Callable[[], None]) -> None:
        self._store.edit(key, lambda state, _: state, lambda _: then())

    def close(self) -> None:
        self._is_open = False
        self._alarm.cancel()

    def _look_at_next_keys(self) -> None:
        looks = 0
        for key, before in list(self._keys.items()):
            del self._keys[key]
            if self._store.peek(key) == before and self._free_in(key) <= LOOK_EVERY:
                continue  # its wait is as good as over
            self.look(key, partial(self._looked, key, before))
            if (looks := looks + 1) == KEYS_PER_LOOK:
                break
        if self._keys:
            self._alarm.ring_within(LOOK_EVERY)

    def _looked(self, key: str, before: KeyState | None) -> None:
        if self._is_open and self._store.peek(key) != before:
            self._on_change(key)
        if self._free_in(key) > LOOK_EVERY:
            self.add(key)
