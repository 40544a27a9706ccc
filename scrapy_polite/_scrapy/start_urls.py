"""Reads a RedisSpider's start URLs from a thread.

By itself the spider reads them on the loop, which a frozen Redis would stall, and only when it is
idle, which it never is while a held key has requests waiting.
"""

from __future__ import annotations

import logging
from collections import deque
from math import inf
from typing import Any

from redis import RedisError, ResponseError

from scrapy_polite._util.machine import machine

logger = logging.getLogger("scrapy_polite")

FETCH_EVERY = 1.0


class StartUrls:
    """A thread calls `fetch` and `put_back`, and the loop calls `schedule` for what was fetched."""

    def __init__(self, spider: Any, *, is_only_reader: bool) -> None:
        self._spider = spider
        self._fetch_data = spider.fetch_data
        self._fetched: deque[bytes] = deque()
        self._fetched_at = 0.0
        self._is_failing = False
        if is_only_reader:
            spider.fetch_data = self._take
            spider.count_size = lambda _key: len(self._fetched)

    def __bool__(self) -> bool:
        return bool(self._fetched)

    def fetch(self, *, is_urgent: bool) -> None:
        """Read a batch of start URLs, unless the last batch still waits. Blocks."""
        if not self._fetched and (
            is_urgent or machine().monotonic() - self._fetched_at > FETCH_EVERY
        ):
            self._fetched_at = machine().monotonic()
            spider = self._spider
            try:
                self._fetched.extend(self._fetch_data(spider.redis_key, spider.redis_batch_size))
            except RedisError as error:
                # After a failover, a new connection may lead to the new primary.
                spider.server.connection_pool.disconnect(inuse_connections=False)
                if not self._is_failing:
                    why = error if isinstance(error, ResponseError) else type(error).__name__
                    logger.warning("No start URLs can be read from %s: %s", spider.redis_key, why)
                self._is_failing = True
            else:
                self._is_failing = False

    def put_back(self) -> None:
        """Return to Redis the start URLs that were read as the crawl closed. Blocks."""
        spider, left = self._spider, list(self._fetched)
        if not left:
            return
        self._fetched.clear()
        try:
            if self._fetch_data == spider.pop_list_queue:
                spider.server.lpush(spider.redis_key, *reversed(left))
            elif self._fetch_data == spider.pop_priority_queue:
                # Their scores are gone, but they were the highest.
                spider.server.zadd(spider.redis_key, dict.fromkeys(left, inf))
            else:
                spider.server.sadd(spider.redis_key, *left)
        except RedisError:
            logger.error("%d start URLs could not be put back in %s", len(left), spider.redis_key)

    def schedule(self) -> None:
        spider = self._spider
        fetch_data, spider.fetch_data = spider.fetch_data, self._take
        # One at a time, so that a bad entry does not take the rest of its batch with it.
        for _ in range(len(self._fetched)):
            spider.spider_idle_start_time = int(machine().time())
            try:
                spider.schedule_next_requests()
            except Exception:
                logger.exception("An entry of %s is not a start URL", spider.redis_key)
        spider.fetch_data = fetch_data

    def _take(self, _key: str, _count: int) -> list[bytes]:
        return [self._fetched.popleft()] if self._fetched else []
