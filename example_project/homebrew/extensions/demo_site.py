"""Gives the spiders a site to crawl. A project that crawls a real site has no need of this."""

from __future__ import annotations

import logging
import threading

from scrapy import Spider, signals
from scrapy.crawler import Crawler
from scrapy.exceptions import NotConfigured

from demo_site import DemoServer, Options
from homebrew.spiders.base import DemoSpider

logger = logging.getLogger(__name__)


class DemoSite:
    """Runs the demo site in a thread for as long as the crawl lasts."""

    def __init__(self, options: Options) -> None:
        self._server = DemoServer(options)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> DemoSite:
        if crawler.settings["DEMO_SITE_URL"]:
            raise NotConfigured
        extension = cls(Options(recipes=crawler.settings.getint("DEMO_SITE_RECIPES")))
        crawler.signals.connect(extension.start, signals.spider_opened)
        crawler.signals.connect(extension.stop, signals.engine_stopped)
        return extension

    def start(self, spider: Spider) -> None:
        threading.Thread(target=self._serve, name="demo-site", daemon=True).start()
        logger.info("The demo site is at %s", self._server.url)
        if isinstance(spider, DemoSpider):
            spider.site_url = self._server.url

    def stop(self) -> None:
        logger.info("The demo site saw %s", self._server.site.summary())
        # shutdown() waits for the server's next poll, so it stays off the crawl's loop.
        threading.Thread(target=self._server.shutdown, daemon=True).start()

    def _serve(self) -> None:
        with self._server:
            self._server.serve_forever()
