"""Crawl as fast as a site can comfortably bear, and no faster."""

from typing import TYPE_CHECKING, Any

from scrapy_polite.addon import Addon
from scrapy_polite.errors import Throttled
from scrapy_polite.frontier.local import Scheduler
from scrapy_polite.handle import Throttle
from scrapy_polite.policy.answers import Verdict
from scrapy_polite.retry import BackoffRetryMiddleware, get_retry_request
from scrapy_polite.throttle import ThrottleMiddleware

if TYPE_CHECKING:
    from scrapy_polite.frontier.redis import RedisScheduler as RedisScheduler

# RedisScheduler is public too. It is left out so that "import *" works without its extra.
__all__ = [
    "Addon",
    "BackoffRetryMiddleware",
    "Scheduler",
    "Throttle",
    "ThrottleMiddleware",
    "Throttled",
    "Verdict",
    "get_retry_request",
]


def __getattr__(name: str) -> Any:
    if name != "RedisScheduler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from scrapy_polite.stores import require_redis

    require_redis("scrapy_polite.RedisScheduler", "scrapy_redis")
    from scrapy_polite.frontier.redis import RedisScheduler

    return RedisScheduler
