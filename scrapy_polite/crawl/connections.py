"""Tells a kept-alive connection that the server had closed from a failure of the site."""

from __future__ import annotations

import re

from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.clock import Clock, after
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.exits import causes_of

MAX_POOLS = 10_000
# By name, since they differ between Scrapy's versions and download handlers.
_CLOSED = re.compile(
    "ResponseNeverReceived|RequestNotSent|RequestTransmissionFailed|ServerDisconnected"
    "|RemoteProtocolError|ConnectionReset|ClientOSError|ReadError"
)


class Connections:
    """`Transfers` calls it around each transfer.

    No handler says whether it has reused a connection. So we count the idle connections that each
    pool could have kept: an answer leaves a connection there, and a request takes one.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle = Recent[tuple[object, ...], int](MAX_POOLS)

    def take(self, trip: Trip) -> bool:
        """Return whether the request may be going out on a kept connection."""
        if idle := self._idle.get(pool := _pool_of(trip), 0):
            self._idle.put(pool, idle - 1)
            self._engine.stop_silent_resends()
        return idle > 0

    def give_back(self, trip: Trip, response: Response) -> None:
        if (response.headers.get(b"Connection") or b"").lower() != b"close":
            self._idle.put(pool := _pool_of(trip), self._idle.get(pool, 0) + 1)


async def wait_until_closed(clock: Clock) -> None:
    """Let the loop close the connection of a stopped download, which is in its pool until then.

    The next request would reach the site on it, and get no answer. The loop sees to its sockets
    between any two rounds of timers.
    """
    for _ in range(2):
        await maybe_deferred_to_future(after(clock, 0))


def was_closed_unused(trip: Trip, error: Exception) -> bool:
    """Whether an HTTP client would send the request again by itself (RFC 9112, 9.3.1)."""
    names = " ".join(type(cause).__name__ for cause in causes_of(error))
    is_closed = trip.headers is None and bool(_CLOSED.search(names)) and "Timeout" not in names
    return is_closed and meta.is_idempotent(trip.request)


def _pool_of(trip: Trip) -> tuple[object, ...]:
    exit = trip.permit and trip.permit.go.exit
    return urlparse_cached(trip.request)[:2], exit, str(trip.request.meta.get("proxy"))
