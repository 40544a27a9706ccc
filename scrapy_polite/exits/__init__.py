"""Sending through a pool of proxies. Lockouts by a site are in the policy."""

from scrapy_polite.exits.health import ExitHealth
from scrapy_polite.exits.sending import ExitSender, causes_of, is_exit_fault, is_unreachable

__all__ = ["ExitHealth", "ExitSender", "causes_of", "is_exit_fault", "is_unreachable"]
