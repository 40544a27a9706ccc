"""Gives every retry its backoff, whether we made it or the project did."""

from __future__ import annotations

import logging
import random

from scrapy import Request

from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.context import Context
from scrapy_polite.reporting.text import printable

logger = logging.getLogger("scrapy_polite")

MAX_ANSWERS = 2000


def back_off(context: Context, retry: Request, at_least: float = 0, since: float = 0) -> Request:
    """The wait runs from the failure, which was at *since*, or else just now."""
    wait = max(context.config.backoff.wait(meta.tries(retry) - 1, random.random()), at_least)
    meta.delay_until(retry, (since or context.clock.seconds()) + wait)
    logger.debug("Backing off: %s waits %.2f s", printable(retry), wait)
    return retry


class ProjectRetries:
    """Finds the retries that Scrapy's own function or the project's middleware has made.

    The crawl tells it when each request was answered, and shows it each new request.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._answered_at = Recent[tuple[int, int], float](MAX_ANSWERS)  # by page and retry_times
        self._latest: dict[int, float] = {}  # by retry_times, for a retry whose URL was changed

    def note(self, request: Request, answered_at: float) -> None:
        self._latest[tries := meta.tries(request)] = answered_at
        self._answered_at.put((meta.page_id(request), tries), answered_at)

    def delay(self, request: Request) -> None:
        before = meta.tries(request) - 1
        if before in self._latest and not meta.is_from_us(request):
            since = self._answered_at.get((meta.page_id(request), before), self._latest[before])
            back_off(self._context, request, since=since)
