"""The one object by which the middlewares, the scheduler and the handle find their crawl."""

from __future__ import annotations

from collections.abc import Callable

from scrapy import signals
from scrapy.crawler import Crawler

from scrapy_polite._scrapy.engine import Engine, UnsupportedScrapy
from scrapy_polite.config import mode
from scrapy_polite.config.set_up import refuse_stranded_jobdir
from scrapy_polite.crawl.context import UNSUPPORTED, Context
from scrapy_polite.crawl.crawl import Crawl
from scrapy_polite.reporting import opening
from scrapy_polite.reporting.reporter import Reporter
from scrapy_polite.stores.base import Store

_ATTRIBUTE = "_scrapy_polite"


class Runtime(Context):
    """A crawler's context, which also attaches to the engine and opens the reporting."""

    def __init__(self, crawler: Crawler) -> None:
        refuse_stranded_jobdir(crawler.settings)
        super().__init__(crawler)
        self.crawl: Crawl | None = None
        self.on_attach: list[Callable[[Crawl], None]] = []
        # Switched off, we get this far only as a fleet's queue, and then have nothing to report.
        is_in_charge = mode.is_in_charge(crawler.settings)
        self._reporter = (
            Reporter(crawler, self.config, self.clock, self.journal) if is_in_charge else None
        )
        setattr(crawler, _ATTRIBUTE, self)
        crawler.signals.connect(self._spider_opened, signals.spider_opened)

    @classmethod
    def of(cls, crawler: Crawler) -> Runtime:
        return cls.find(crawler) or cls(crawler)

    @staticmethod
    def find(crawler: Crawler) -> Runtime | None:
        return getattr(crawler, _ATTRIBUTE, None)

    def take_store(self, store: Store) -> None:
        """The run's record begins now, in case a pipeline then fails to start.

        Any sooner, and its thread could have the project's file locked as the store first reads it.
        """
        self.store = store
        if self._reporter:
            self._reporter.write_record()

    def attach(self) -> Crawl:
        """Put our hooks into the engine, unless that is done. Raises UnsupportedScrapy.

        No signal comes between the engine being whole and a pipeline's first download, so every
        component calls this when it gets a request.
        """
        if self.crawl is None:
            engine = Engine(self.crawler)
            self.crawl = Crawl(self, engine, self._close_records)
            for listener in self.on_attach:
                listener(self.crawl)
            engine.install(self.crawl, self.guard)
        return self.crawl

    async def _close_records(self, reason: str) -> None:
        if self._reporter:
            await self._reporter.close_records(reason)

    def _spider_opened(self) -> None:
        try:
            crawl = self.attach()
        except UnsupportedScrapy as error:
            # The stop is put off, since only from Scrapy 2.19 may this handler raise CloseSpider.
            self.clock.callLater(0, self.stop, UNSUPPORTED, str(error).rstrip("."))
            return
        if self._reporter is None:
            return
        store = self.store.name if self.store else None
        opening.announce(self.crawler.settings, self.config, retries=bool(self.retry), store=store)
        crawl.start_url_feed.start()
        self._reporter.start(crawl.snapshots)
