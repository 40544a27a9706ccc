"""The order among a key's requests of equal priority, which Scrapy's queue settings choose."""

from __future__ import annotations

from typing import NamedTuple

from scrapy import Request
from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

from scrapy_polite.config import meta

FIFO, LIFO = 1, -1
# As in Scrapy, start requests go after the other requests of their priority.
_AFTER_THE_REST = 2**60
# A redirect or a middleware's copy may be about to expire, so newer requests must not bury it.
_BEFORE_THE_REST = -(2**60)


class Order(NamedTuple):
    """Gives a queue the position of each new request."""

    direction: int
    start_direction: int  # 0 if start requests have no queue of their own

    @classmethod
    def of(cls, settings: BaseSettings, place: str) -> Order:
        """*place* is "MEMORY" or "DISK", as in the names of Scrapy's settings."""
        return cls(
            _direction(settings[f"SCHEDULER_{place}_QUEUE"]),
            _direction(settings[f"SCHEDULER_START_{place}_QUEUE"]),
        )

    def position(self, request: Request, number: int) -> int:
        """The lowest position leaves first. *number* rises with each request that is queued."""
        if meta.continued_key(request) is not None:
            return _BEFORE_THE_REST + number
        if self.start_direction and request.meta.get("is_start_request"):
            return _AFTER_THE_REST + self.start_direction * number
        return self.direction * number


def _direction(queue_class: str | type | None) -> int:
    if not queue_class:
        return 0
    # queuelib's last-in, first-out queues are subclasses of its first-in, first-out queues.
    return (
        LIFO if any("Lifo" in each.__name__ for each in load_object(queue_class).__mro__) else FIFO
    )
