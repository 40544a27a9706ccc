"""Crawl as fast as a site can comfortably bear, and no faster."""

from scrapy_polite.errors import Throttled
from scrapy_polite.handle import Throttle
from scrapy_polite.policy.answers import Verdict
from scrapy_polite.retry import BackoffRetryMiddleware, get_retry_request
from scrapy_polite.throttle import ThrottleMiddleware

__all__ = [
    "BackoffRetryMiddleware",
    "Throttle",
    "ThrottleMiddleware",
    "Throttled",
    "Verdict",
    "get_retry_request",
]
