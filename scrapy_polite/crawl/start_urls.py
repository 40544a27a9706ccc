"""Keeps a RedisSpider fed while all of its requests wait for held keys."""

from __future__ import annotations

import logging
from itertools import chain

from scrapy import signals

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.clock import Alarm
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.lobby import Lobby
from scrapy_polite.crawl.trips import Trips
from scrapy_polite.gate.gate import Gate
from scrapy_polite.stores.link import Link

logger = logging.getLogger("scrapy_polite")

# While there are no new start URLs, Redis is asked this often.
LOOK_EVERY = 0.5


class StartUrlFeed:
    """Reads more start URLs for a RedisSpider, which by itself reads them only when it is idle.

    The runtime starts it. It does nothing under our Redis scheduler, which feeds the spider itself.
    """

    def __init__(
        self, context: Context, engine: Engine, trips: Trips, gate: Gate, lobby: Lobby
    ) -> None:
        self._context = context
        self._engine = engine
        self._trips = trips
        self._gate = gate
        self._lobby = lobby
        self._link: Link | None = None
        self._look = Alarm(context.clock, self._feed_if_stuck)

    def start(self) -> None:
        context, spider = self._context, self._context.crawler.spider
        is_redis_spider = getattr(spider, "server", None) and hasattr(spider, "fetch_data")
        if not is_redis_spider or (context.is_queue_shared and context.frontier is not None):
            return
        from scrapy_polite._scrapy.start_urls import StartUrls

        self._urls = urls = StartUrls(spider, is_only_reader=False)
        self._link = Link(
            "The start URLs", self._fetch, urls.put_back, context.clock, None, logger.error
        )
        context.crawler.signals.connect(self._look_soon, signals.scheduler_empty)

    async def close(self) -> None:
        self._look.cancel()
        if self._link:
            await self._link.close()

    def _look_soon(self) -> None:
        self._look.ring_within(LOOK_EVERY / 10)

    def _feed_if_stuck(self) -> None:
        trips, frontier, gate = self._trips, self._context.frontier, self._gate
        waiting = trips.parked() + (0 if frontier is None else len(frontier))
        if self._context.is_closing or not waiting or not self._link:
            return
        self._look.ring_within(LOOK_EVERY)
        is_busy = len(trips) > trips.parked() or self._engine.in_scraper()
        if is_busy or trips.spare_places() <= 0 or waiting >= self._context.config.max_parked:
            return
        # A key that is only being paced still works, and must not hoard the start URLs.
        queued = chain(self._lobby.lengths(), () if frontier is None else frontier.queue_lengths())
        if all(gate.prospects.is_stopped(key) for key, _ in queued):
            self._link.nudge()

    def _fetch(self) -> None:
        """Runs in the link's thread."""
        assert self._link
        if not self._context.is_closing:
            self._urls.fetch(is_urgent=True)
            self._link.tell_loop(self._schedule)

    def _schedule(self) -> None:
        if not self._context.is_closing:
            self._urls.schedule()
