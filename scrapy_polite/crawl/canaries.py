"""Fetches the path that the user says is safe, to tell dead pages from a dead site."""

from __future__ import annotations

from contextlib import suppress
from urllib.parse import urljoin

from scrapy import Request

from scrapy_polite._scrapy.components import share_own_proxy
from scrapy_polite._scrapy.engine import Engine
from scrapy_polite.config import meta
from scrapy_polite.config.keys import Route
from scrapy_polite.crawl.context import Context

# Scrapy's own for a robots.txt, which puts the canary at the head of its line.
PRIORITY = 1000


class Canaries:
    """`Transfers` calls `fetch` when a key's breaker wants its canary."""

    def __init__(self, context: Context, engine: Engine) -> None:
        self._context = context
        self._engine = engine
        self._under_way: set[str] = set()

    async def fetch(self, page: Request, route: Route) -> None:
        """The canary goes through every middleware, and only the key's breaker gets its answer."""
        if route.key in self._under_way or self._context.is_closing:
            return
        canary = Request(
            urljoin(page.url, route.terms.rule.canary),
            priority=PRIORITY,
            meta={"dont_cache": True, "dont_redirect": True, "dont_retry": True},
        )
        share_own_proxy(page, canary)
        # It draws on the keys of the page that failed, and on any rule for its own path.
        own = self._context.route(canary)
        canary.meta[meta.CANARY] = own if own and route.key in own.nest.keys else route
        self._under_way.add(route.key)
        with suppress(Exception):  # the breaker has been told of it
            await self._engine.download(canary)
        self._under_way.discard(route.key)
