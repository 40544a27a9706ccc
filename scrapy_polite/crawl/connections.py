"""Tells a kept-alive connection that the server had closed from a failure of the site."""

from __future__ import annotations

import re

from scrapy.utils.defer import maybe_deferred_to_future

from scrapy_polite._util.clock import Clock, after
from scrapy_polite.crawl.trips import Trip
from scrapy_polite.exits import causes_of

_RESENT_METHODS = ("GET", "HEAD", "OPTIONS", "DELETE", "TRACE")
# By name, since they differ between Scrapy's versions and download handlers.
_CLOSED = re.compile(
    "ResponseNeverReceived|RequestNotSent|RequestTransmissionFailed|ServerDisconnected"
    "|ConnectionReset|ClientOSError"
)


async def wait_until_closed(clock: Clock) -> None:
    """Let the loop close the connection of a stopped download, which is in its pool until then.

    The next request would reach the site on it, and get no answer. The loop sees to its sockets
    between any two rounds of timers.
    """
    for _ in range(2):
        await maybe_deferred_to_future(after(clock, 0))


def was_closed_unused(trip: Trip, error: Exception) -> bool:
    """Whether Twisted would send the request again by itself, if its connection was a kept one."""
    names = " ".join(type(cause).__name__ for cause in causes_of(error))
    is_closed = trip.headers is None and bool(_CLOSED.search(names)) and "Timeout" not in names
    return is_closed and trip.request.method in _RESENT_METHODS and not trip.request.body
