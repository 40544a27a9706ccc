"""Gives running transfers a grace once closing begins, then abandons them."""

from __future__ import annotations

import asyncio
from math import inf
from typing import Any

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.asyncio import is_asyncio_available
from twisted.internet.defer import Deferred

from scrapy_polite._scrapy import Send
from scrapy_polite.clock import Alarm, Clock
from scrapy_polite.errors import TransferAbandoned

# RFC 9110, 9.2.2
IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})


class Closing:
    def __init__(self, clock: Clock, grace: float) -> None:
        self.has_begun = False
        self.grace_ends = inf
        self._clock = clock
        self._grace = grace
        self._is_asyncio = is_asyncio_available()
        self._transfers: dict[Request, Any] = {}
        self._is_over = False
        self._alarm = Alarm(clock, self._abandon_transfers)

    def begin(self) -> None:
        self.has_begun = True
        self.grace_ends = self._clock.seconds() + self._grace
        self._alarm.ring_within(self._grace)

    def end(self) -> None:
        self._alarm.cancel()

    async def transfer(self, request: Request, send: Send) -> Response:
        if self._is_over:
            raise self._abandoned(request)
        transfer: Any = send(request)
        if self._is_asyncio:
            self._transfers[request] = asyncio.current_task()  # Scrapy gives each its own
        else:
            self._transfers[request] = transfer = Deferred.fromCoroutine(transfer)
        try:
            response: Response = await transfer
        except (Exception, asyncio.CancelledError):
            if self._is_over:
                raise self._abandoned(request) from None
            raise
        finally:
            del self._transfers[request]
        return response

    def _abandoned(self, request: Request) -> TransferAbandoned:
        return TransferAbandoned(
            f"{request} was not complete {self._grace:g} s after closing began "
            "(POLITE_SHUTDOWN_GRACE)"
        )

    def _abandon_transfers(self) -> None:
        self._is_over = True
        for transfer in list(self._transfers.values()):
            transfer.cancel()
