"""Runs the earlier middlewares again, so that a request leaves with the cookies of that moment.

In stock Scrapy each of them would have seen the request once. So a second run may refresh the
request, and can never veto it.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any

from scrapy import Request
from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.downloadermiddlewares.stats import DownloaderStats
from scrapy.exceptions import IgnoreRequest
from scrapy.utils.defer import ensure_awaitable

from scrapy_polite._scrapy.engine import Engine, Hook
from scrapy_polite.config import meta
from scrapy_polite.crawl.context import Context
from scrapy_polite.reporting.text import printable

logger = logging.getLogger("scrapy_polite")

_COUNTS_OR_WAITS = (DownloaderStats, HttpCacheMiddleware, RobotsTxtMiddleware)


@dataclass
class _Step:
    name: str
    hook: Hook
    is_repeatable: bool
    has_failed: bool = False


class Refresher:
    """Admission calls `run` for a request that has waited.

    A request that we handed back to the scheduler meets those middlewares again too, so the same
    rule is put into Scrapy's own chain.
    """

    def __init__(self, context: Context, engine: Engine) -> None:
        self._steps: list[_Step] = []
        ours, follows_custom = context.throttle or context.retry, False
        earlier = engine.middlewares[: engine.middlewares.index(ours)] if ours else ()
        for middleware in earlier:
            is_skipped = middleware is context.retry or isinstance(middleware, _COUNTS_OR_WAITS)
            if is_skipped or not hasattr(middleware, "process_request"):
                continue
            kind = type(middleware)
            step = _Step(
                f"{kind.__module__}.{kind.__qualname__}",
                engine.request_hook(middleware),
                getattr(middleware, "polite_rerun", True),
            )
            if not kind.__module__.startswith("scrapy."):
                follows_custom = True
                engine.replace_request_hook(middleware, partial(self._run_in_chain, step))
            # Of Scrapy's own, only the cookies change unless another middleware edits the request.
            if follows_custom or kind.__module__.endswith(".cookies"):
                self._steps.append(step)

    async def run(self, request: Request) -> None:
        for step in self._steps:
            copy = await self._repeat(step, request)
            # A copy would have to wait again, and be replaced again, so only its headers count.
            if copy and (copy.url, copy.body) == (request.url, request.body):
                request.headers.update(copy.headers)

    def _run_in_chain(self, step: _Step, request: Request) -> Any:
        return self._repeat(step, request) if meta.has_passed(request) else step.hook(request)

    async def _repeat(self, step: _Step, request: Request) -> Request | None:
        if not step.is_repeatable:
            return None
        try:
            result = step.hook(request)
            if isawaitable(result):
                result = await ensure_awaitable(result)
        except IgnoreRequest:
            if step.is_repeatable:
                step.is_repeatable = False
                logger.warning(
                    "%s dropped a request that it had let through before. The request is sent, "
                    "and that middleware will not run twice again. Give it the attribute "
                    "polite_rerun = False to say so beforehand.",
                    step.name,
                )
        except Exception as error:
            level, step.has_failed = logging.DEBUG if step.has_failed else logging.WARNING, True
            message = "%s failed to refresh %s, which is sent as it was: %s"
            logger.log(level, message, step.name, printable(request), type(error).__name__)
        else:
            return result if isinstance(result, Request) else None
        return None
