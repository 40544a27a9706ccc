"""What a site says about its own limits, in response headers and in robots.txt.

Everything here is pure: no Scrapy, no I/O, no clock. Nothing is capped, since what to do about
a long wait is for the policy to decide, and nothing that a site sends makes a reader raise.
"""

from scrapy_polite.hints._caches import is_from_cache
from scrapy_polite.hints._durations import parse_duration, parse_rate
from scrapy_polite.hints._headers import read_date, read_hints
from scrapy_polite.hints._records import NO_HINTS, Hints, Quota, Rate
from scrapy_polite.hints._robots import RobotsDelays

__all__ = [
    "NO_HINTS",
    "Hints",
    "Quota",
    "Rate",
    "RobotsDelays",
    "is_from_cache",
    "parse_duration",
    "parse_rate",
    "read_date",
    "read_hints",
]
