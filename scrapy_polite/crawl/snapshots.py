"""Counts what is waiting, for the reporting, which cannot see the lobby or the scheduler."""

from collections import Counter
from itertools import islice

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.lobby import Lobby
from scrapy_polite.crawl.trips import Trips
from scrapy_polite.gate.gate import Gate
from scrapy_polite.reporting.census import MAX_KEYS, Census


class Snapshots:
    """The reporting's view of a running crawl. Its monitor calls this every second or so."""

    def __init__(
        self, context: Context, engine: Engine, trips: Trips, gate: Gate, lobby: Lobby
    ) -> None:
        self.has_throttle = context.throttle is not None
        self.gate = gate
        self._context = context
        self._engine = engine
        self._trips = trips
        self._lobby = lobby
        self._touched: set[str] = set()
        if context.is_queue_shared:
            gate.on_change.append(self._touched.add)

    def census(self) -> Census:
        """Count the requests that wait in the lobby, at the gate and in the scheduler."""
        context, frontier = self._context, self._context.frontier
        counts: Counter[str] = Counter()
        for key, length in self._lobby.lengths():
            counts.update({key: length} if key and length else {})
        total = max(self._trips.parked(), counts.total())
        if frontier is not None:
            counts.update({key: n for key, n in frontier.queue_lengths() if key and n})
            total += len(frontier)
        elif not context.is_queue_shared:  # scrapy-redis's scheduler would block to answer
            total += self._engine.queue_length()
        by_key = dict(counts.most_common(MAX_KEYS))
        is_whole = total == sum(by_key.values())
        if context.is_queue_shared:  # then `status` reads the queue, if it is in the store's Redis
            redis_url = context.crawler.settings["REDIS_URL"]
            is_whole = frontier is not None and context.config.store in (None, redis_url)
        shared_keys = () if frontier is None else frontier.sampled_keys
        return Census(total, by_key, len(counts), shared_keys, is_whole)

    def take_touched_keys(self) -> list[str]:
        """The keys that changed since the last call. A shared queue names no keys in a census."""
        keys = list(islice(self._touched, MAX_KEYS))
        self._touched.clear()
        return keys
