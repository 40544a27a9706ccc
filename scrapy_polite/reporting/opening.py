"""What is said at start: the policy in force, and set-ups that will not work as meant."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.settings import BaseSettings

from scrapy_polite.config import Config
from scrapy_polite.config.names import Name
from scrapy_polite.config.rules import AUTOTHROTTLE_TARGET, Terms, is_set_by_user
from scrapy_polite.reporting.text import rate

logger = logging.getLogger("scrapy_polite")


def announce(config: Config, *, retries: bool, store: str | None) -> None:
    """*store* is None when there is no throttle."""
    terms, backoff = config.keys.default, config.backoff
    rule = terms.rule
    parts, load = [], f"{rule.max_load:g}%" if rule.max_load else "off"
    if store:
        parts += [
            f"max_load {'auto' if rule.finds_load else load}",
            f"{'up to ' * rule.finds_load}{rule.most_lanes} in flight per key",
            f"interval {rule.interval:g} s",
            f"extra_rest {rule.extra_rest:g} s",
            f"overload_pause {rule.overload_pause:g} s",
            f"store {store}",
        ]
        parts += [f"{len(terms.pool)} exits"] if terms.pool else []
    if retries:
        parts.append(
            f"backoff {backoff.base:g} s x{backoff.factor:g} up to {backoff.max:g} s "
            f"with jitter {backoff.jitter}"
        )
    logger.info("Polite policy: %s", ", ".join(parts))


def check_throttle(settings: BaseSettings, config: Config, later: Sequence[Any]) -> None:
    """*later* is the middlewares that come after the throttle."""
    if any(isinstance(middleware, HttpCacheMiddleware) for middleware in later):
        logger.warning(
            "ThrottleMiddleware sits before the HTTP cache, so cache hits wait too. "
            "Give it 950 in DOWNLOADER_MIDDLEWARES."
        )
    load = config.keys.default.given.get("max_load")
    if load and load.source == AUTOTHROTTLE_TARGET:
        message = "%s is %g, so max_load is %g%%. Set POLITE_MAX_LOAD to choose another."
        logger.info(message, load.source, load.value / 100, load.value)
    elif settings.getbool("AUTOTHROTTLE_ENABLED"):
        logger.info("ThrottleMiddleware sets every slot's delay, so AutoThrottle has no effect")
    _say_what_binds(config.keys.default)
    rules = config.keys.rules
    if (catch_all := rules.named(Name("*"))) and not rules.is_per_host(catch_all):
        logger.warning(
            'The rule "*" in POLITE_KEYS makes all hosts share one key. To give each host that '
            'rule and a key of its own, add "per": "host" to it.'
        )
    if terms := next(
        (t for t in config.keys.rules.all_terms() if _load_binds_first(settings, t)), None
    ):
        rule = terms.rule
        logger.info(
            "max_load %g%% allows %d in flight per key, fewer than the %d of %s. "
            'POLITE_MAX_LOAD = "auto" would use what the site can spare, and %d all of them.',
            rule.max_load,
            rule.lanes,
            rule.concurrency,
            terms.given["concurrency"].source,
            100 * rule.concurrency,
        )


def check_retry(middlewares: Sequence[Any]) -> None:
    if any(isinstance(middleware, RetryMiddleware) for middleware in middlewares):
        logger.warning(
            "Scrapy's RetryMiddleware is still on, and retries with no backoff. Set "
            '"scrapy.downloadermiddlewares.retry.RetryMiddleware": None in '
            "DOWNLOADER_MIDDLEWARES, and use scrapy_polite.BackoffRetryMiddleware."
        )


def _say_what_binds(terms: Terms) -> None:
    """`scrapy startproject` writes two settings under which no load makes any difference."""
    rule, lines, limits = terms.rule, [], []
    if rule.interval:
        lines.append(f"DOWNLOAD_DELAY = {rule.interval:g}")
        limits.append(f"at most {rate(rule.interval)}")
    if rule.concurrency == 1:
        lines.append(f"{terms.given['concurrency'].source} = 1")
        limits.append("one request at a time")
    is_template = rule.interval == 1 and rule.concurrency == 1
    if lines and (is_template or rule.finds_load):
        logger.info(
            "Each site gets %s, whatever POLITE_MAX_LOAD is. To let the load decide, delete %s "
            "from settings.py.",
            " and ".join(limits),
            " and ".join(lines),
        )


def _load_binds_first(settings: BaseSettings, terms: Terms) -> bool:
    source = terms.given["concurrency"].source.partition("[")[0]
    return terms.rule.most_lanes < terms.rule.concurrency and is_set_by_user(settings, source)
