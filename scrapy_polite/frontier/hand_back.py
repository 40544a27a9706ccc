"""Gives the crawl back to Scrapy's scheduler, with the requests that ours had saved."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path

from scrapy import Request, Spider
from scrapy.core.scheduler import Scheduler
from scrapy.crawler import Crawler
from scrapy.utils.job import job_dir
from scrapy.utils.misc import build_from_crawler
from twisted.internet.defer import Deferred

from scrapy_polite._scrapy import queues as stock
from scrapy_polite._scrapy.jobdir import Marks
from scrapy_polite.config import meta
from scrapy_polite.config.set_up import QUEUE_FILE
from scrapy_polite.frontier.disk_queues import DiskQueues
from scrapy_polite.frontier.jobdir import delete, opening

logger = logging.getLogger("scrapy_polite")


def stock_scheduler(crawler: Crawler) -> Scheduler:
    folder = job_dir(crawler.settings)
    has_queue = folder and Path(folder, QUEUE_FILE).exists()
    return build_from_crawler(_TakingOver if has_queue else Scheduler, crawler)


class _TakingOver(Scheduler):
    """Scrapy's scheduler, which first moves our saved requests into its own queue."""

    def open(self, spider: Spider) -> Deferred[None] | None:
        crawler, self.dqs = spider.crawler, None  # Scrapy's close() reads dqs if this raises
        folder, marks = Path(crawler.settings["JOBDIR"]), Marks.of_dupefilter(self.df)
        with opening(folder, spider, marks) as queues:
            # The first pass only reads, so that an unreadable request leaves them all in our file.
            count = sum(1 for _ in queues.all_requests())
            if marks:
                marks.write(queues.marks())
            if stock.is_barred(folder):
                stock.clear(folder)
            stock.save_as_stock(crawler, _without_notes(queues))
            delete(folder, queues)
        logger.info("Handed %d saved requests back to Scrapy's scheduler", count)
        return super().open(spider)


def _without_notes(queues: DiskQueues) -> Iterator[Request]:
    for request in queues.all_requests():
        meta.take_notes(request)
        yield request
