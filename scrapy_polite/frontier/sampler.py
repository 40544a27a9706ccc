"""Finds out now and then which keys a fleet's queue waits for, so that the log can name them."""

from __future__ import annotations

import time
from contextlib import suppress

from scrapy_polite.frontier.redis_names import Names
from scrapy_polite.stores.redis import Connection
from scrapy_polite.stores.swapping import Unreachable

KEYS = 16
MIN_REST = 0.5


class Sampler:
    """Runs in the link's thread, about twice for each `Waiting:` line."""

    def __init__(self, connection: Connection, names: Names, line_every: float) -> None:
        self._connection = connection
        self._names = names
        self._rest = max(line_every / 2, MIN_REST) if line_every > 0 else None
        self._due = time.monotonic() + (self._rest or 0)

    def take_if_due(self) -> list[str] | None:
        """Blocks. Returns the keys that are free last, and the first of those that are free now."""
        if self._rest is None or time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + self._rest
        with suppress(Unreachable), self._connection.reaching() as client:
            calls = client.pipeline(transaction=False)
            calls.zrevrange(self._names.waiting, 0, KEYS - 1)
            calls.zrange(self._names.free, 0, KEYS - 1)
            keys = [
                key.decode(errors="replace") for found in calls.execute() for key in found if key
            ]
            for key in keys:
                calls.zcard(self._names.queue(key))
            return [
                key for key, length in zip(keys, calls.execute(), strict=True) if length
            ] or keys
        return None
