"""Looks again at keys with a long wait, since an operator may end it from another process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice
from math import inf

from scrapy_polite._util.clock import Timers
from scrapy_polite.gate.prospects import Prospects
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Store

LOOK_EVERY = 1.0
# Bounds the cost. With more keys than this, each is looked at less often.
KEYS_PER_LOOK = 256


class Watch:
    """The gate and the schedulers `add` keys. Only a shared store is ever looked at."""

    def __init__(
        self, store: Store, timers: Timers, prospects: Prospects, on_change: Callable[[str], None]
    ) -> None:
        self._store = store
        self._prospects = prospects
        self._on_change = on_change
        self._keys: dict[str, KeyState | None] = {}  # with the state that each wait rests on
        self._alarm = timers.alarm(self._look_at_next_keys)

    def add(self, key: str) -> None:
        if self._store.is_shared and not self._store.is_closed:
            self._keys.setdefault(key, self._store.peek(key))
            self._alarm.ring_within(LOOK_EVERY)

    def add_if_long(self, key: str, wait: float) -> None:
        if LOOK_EVERY < wait < inf:
            self.add(key)

    def look(self, key: str, then: Callable[[], None]) -> None:
        """Fetch the key's state from the store, by an update that changes nothing."""
        self._store.edit(key, lambda state, _: state, lambda _: then())

    def _look_at_next_keys(self) -> None:
        for key in list(islice(self._keys, KEYS_PER_LOOK)):
            before = self._keys.pop(key)
            if self._store.peek(key) != before or self._prospects.of(key).free_in > LOOK_EVERY:
                self.look(key, partial(self._looked, key, before))
        if self._keys:
            self._alarm.ring_within(LOOK_EVERY)

    def _looked(self, key: str, before: KeyState | None) -> None:
        if not self._store.is_closed and self._store.peek(key) != before:
            self._on_change(key)
        if self._prospects.of(key).free_in > LOOK_EVERY:
            self.add(key)
