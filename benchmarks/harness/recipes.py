"""The two home-made backoff recipes that Scrapy users reach for.

Both wait for as long as Retry-After says, and otherwise back off as our middleware does.
"""

from __future__ import annotations

import random
import time
from typing import Any

from scrapy import Request
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.task import deferLater


def _wait(retry: Request, response: Response) -> float:
    backoff = 2.0 ** (int(retry.meta["retry_times"]) - 1) + random.random()
    return float(response.headers.get("Retry-After") or backoff)


class SleepRetry(RetryMiddleware):
    """Blocks the whole process while it waits."""

    def process_response(self, request: Request, response: Response) -> Any:  # type: ignore[override]
        result = super().process_response(request, response)
        if isinstance(result, Request):
            time.sleep(_wait(result, response))
        return result


class DeferLaterRetry(RetryMiddleware):
    """Keeps the loop turning, but holds one of CONCURRENT_REQUESTS while it waits."""

    async def process_response(self, request: Request, response: Response) -> Any:  # type: ignore[override]
        from twisted.internet import reactor

        clock: Any = reactor
        result = super().process_response(request, response)
        if isinstance(result, Request):
            await maybe_deferred_to_future(deferLater(clock, _wait(result, response)))
        return result
