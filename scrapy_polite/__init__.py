"""Crawl as fast as a site can comfortably bear, and no faster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scrapy_polite import signals
    from scrapy_polite.addon import Addon
    from scrapy_polite.errors import Throttled
    from scrapy_polite.frontier.local import Scheduler
    from scrapy_polite.frontier.redis import RedisScheduler as RedisScheduler
    from scrapy_polite.handle import Throttle
    from scrapy_polite.policy.answers import Verdict
    from scrapy_polite.retry import BackoffRetryMiddleware, get_retry_request
    from scrapy_polite.throttle import ThrottleMiddleware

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
    "signals",
]

# Loaded on first use: every `scrapy` command imports this package, to list `scrapy polite`.
_MODULES = {
    "Addon": "addon",
    "BackoffRetryMiddleware": "retry",
    "RedisScheduler": "frontier.redis",
    "Scheduler": "frontier.local",
    "Throttle": "handle",
    "ThrottleMiddleware": "throttle",
    "Throttled": "errors",
    "Verdict": "policy.answers",
    "get_retry_request": "retry",
}


def _load(name: str) -> Any:
    if name == "signals":
        return import_module(f"{__name__}.signals")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "RedisScheduler":
        from scrapy_polite.stores import require_redis

        require_redis("scrapy_polite.RedisScheduler", "scrapy_redis")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _load
