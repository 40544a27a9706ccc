"""Scrapy's downloader slots, which show each key's pace."""

import logging
from operator import attrgetter
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler

logger = logging.getLogger("scrapy_polite")


class Slots:
    """Shows each key's pace in its downloader slot, which must then add no wait of its own."""

    def __init__(self, crawler: Crawler) -> None:
        self._downloader: Any = attrgetter("engine.downloader")(crawler)
        self._is_usable = True

    def open_for(self, request: Request, name: str, pace: float, lanes: int) -> None:
        """*name* is the slot that the request's meta asks for."""
        if not self._is_usable:
            return
        try:
            slot = self._downloader.slots.get(name) or self._downloader._get_slot(request)[1]
            if hasattr(slot, "jitter"):
                slot.jitter = 0.0
            else:  # before 2.19
                slot.randomize_delay = False
            slot.delay = pace
            # The gate counts the requests in flight, so the slot must not hold one back.
            slot.concurrency = max(slot.concurrency, len(slot.active) + lanes)
            # The gate has done the waiting. The slot's timer was set with an older delay.
            slot.lastseen -= pace
            if slot.latercall:
                slot.close()
        except (AttributeError, TypeError) as error:
            self._do_without(error)

    def show(self, name: str, pace: float) -> None:
        try:
            if self._is_usable and (slot := self._downloader.slots.get(name)) is not None:
                slot.delay = pace
        except (AttributeError, TypeError) as error:
            self._do_without(error)

    def _do_without(self, error: Exception) -> None:
        self._is_usable = False
        logger.warning(
            "Scrapy's downloader slots are out of reach (%s). Every limit still holds, but "
            "slots will not show the pace, and may add a delay of their own.",
            error,
        )


def spider_download_delay(crawler: Crawler) -> float:
    """Scrapy 2.14 reads this attribute in the slot. Later versions copy it to DOWNLOAD_DELAY."""
    if hasattr(crawler, "_apply_deprecated_spider_attr"):
        return 0.0
    return float(getattr(crawler.spider, "download_delay", None) or 0)
