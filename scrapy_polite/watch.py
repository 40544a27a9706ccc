"""Looks again at keys with a long wait, since an operator may end it from another process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice

from scrapy_polite.clock import Alarm, Clock
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Store

LOOK_EVERY = 1.0
# Bounds the cost. With more keys than this, each is looked at less often.
KEYS_PER_LOOK = 256


class Watch:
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
        self._keys: dict[str, None] = {}  # an ordered set
        self._alarm = Alarm(clock, self._look_at_next_keys)
        self._is_open = store.is_shared

    def add(self, key: str) -> None:
        if self._is_open:
            self._keys[key] = None
            self._alarm.ring_within(LOOK_EVERY)

    def look(self, key: str, then: Callable[[], None]) -> None:
        self._store.edit(key, lambda state, _: state, lambda _: then())

    def close(self) -> None:
        self._is_open = False
        self._alarm.cancel()

    def _look_at_next_keys(self) -> None:
        for key in list(islice(self._keys, KEYS_PER_LOOK)):
            del self._keys[key]
            self.look(key, partial(self._looked, key, self._store.peek(key)))
        if self._keys:
            self._alarm.ring_within(LOOK_EVERY)

    def _looked(self, key: str, before: KeyState | None) -> None:
        if self._is_open and self._store.peek(key) != before:
            self._on_change(key)
        if self._free_in(key) > LOOK_EVERY:
            self.add(key)
