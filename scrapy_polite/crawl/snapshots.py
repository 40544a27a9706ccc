"""Gives reporting copies of what is waiting, so that it needs nothing of the running crawl."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.lobby import Lobby
from scrapy_polite.crawl.trips import Trips
from scrapy_polite.gate.gate import Gate
from scrapy_polite.policy import overrides
from scrapy_polite.reporting.census import MAX_KEYS, Census, KeySnapshot


class Snapshots:
    """The monitor calls this every second or so."""

    def __init__(
        self, context: Context, engine: Engine, trips: Trips, gate: Gate, lobby: Lobby
    ) -> None:
        self.has_throttle = context.throttle is not None
        self.is_store_shared = gate.store.is_shared
        self._context = context
        self._engine = engine
        self._trips = trips
        self._gate = gate
        self._lobby = lobby
        self._touched: set[str] = set()
        if context.is_queue_shared:
            gate.on_change.append(self._touched.add)  # no queue here would name these keys

    def census(self) -> Census:
        context, frontier = self._context, self._context.frontier
        counts: Counter[str] = Counter()
        for key, length in self._lobby.lengths():
            counts.update({key: length} if key and length else {})
        total = max(self._trips.parked(), counts.total())
        if frontier is not None:
            counts.update({key: n for key, n in frontier.queue_lengths() if key and n})
            total += len(frontier)
        elif not context.is_queue_shared:  # scrapy-redis's own would block on Redis for this
            total += self._engine.queue_length()
        by_key = dict(counts.most_common(MAX_KEYS))
        elsewhere = max(total - sum(by_key.values()), 0)
        is_whole = not elsewhere
        if context.is_queue_shared:  # then `status` reads the queue, if it is in the store's Redis
            redis_url = context.crawler.settings["REDIS_URL"]
            is_whole = frontier is not None and context.config.store in (None, redis_url)
        return Census(by_key, len(counts), elsewhere, is_whole)

    def take_touched_keys(self) -> list[str]:
        keys = list(islice(self._touched, MAX_KEYS))
        self._touched.clear()
        return keys

    def keys_in_shared_queue(self) -> Sequence[str]:
        frontier = self._context.frontier
        return () if frontier is None else frontier.sampled_keys

    def of_key(self, key: str) -> KeySnapshot:
        gate, rule = self._gate, self._context.config.keys.terms(key).rule
        binding, prospect = gate.prospects.binding(key)
        state, now = gate.store.peek(key), gate.store.now()
        rule = overrides.apply(rule, state.overrides, now) if state else rule
        return KeySnapshot(rule, state, now, prospect, gate.prospects.is_stopped(key), binding)
