"""The order among a key's requests of equal priority, which Scrapy's queue settings choose."""

from __future__ import annotations

from scrapy import Request
from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

# As in Scrapy, start requests go after the others of their priority.
AFTER_THE_REST = 2**60


class Order:
    """Gives a queue the position of each new request. *place* is "memory" or "disk"."""

    def __init__(self, settings: BaseSettings, place: str) -> None:
        self._direction = _direction(settings[f"SCHEDULER_{place.upper()}_QUEUE"])
        self._start_direction = _direction(settings[f"SCHEDULER_START_{place.upper()}_QUEUE"])

    def position(self, request: Request, number: int) -> int:
        """The lowest position leaves first. *number* rises with each request that is queued."""
        if self._start_direction and request.meta.get("is_start_request"):
            return AFTER_THE_REST + self._start_direction * number
        return self._direction * number


def _direction(queue_class: str | type | None) -> int:
    """1 for first in, first out; -1 for last in, first out; 0 for no queue."""
    if not queue_class:
        return 0
    # queuelib's last-in, first-out queues are subclasses of its first-in, first-out ones.
    return -1 if any("Lifo" in kind.__name__ for kind in load_object(queue_class).__mro__) else 1
