"""Fetches the path that the user says is safe, to tell dead pages from a dead site."""

from __future__ import annotations

from contextlib import suppress
from urllib.parse import urljoin

from scrapy import Request

from scrapy_polite._scrapy.components import share_own_proxy
from scrapy_polite.config import meta
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.gate.line import Permit

# The priority that Scrapy gives a robots.txt. It puts the canary at the head of its queue.
PRIORITY = 1000


class Canaries(Part):
    """`Transfers` calls it after each failure of a key whose rule names a canary."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._under_way: set[str] = set()  # by key

    async def fetch_if_wanted(self, page: Request, permit: Permit) -> None:
        """The canary goes through every middleware, and only the key's breaker gets its answer."""
        route = permit.ticket.route
        settlement = await self._gate.lanes.settlement(permit)
        if not settlement.wants_canary or route.key in self._under_way or self._context.is_closing:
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
