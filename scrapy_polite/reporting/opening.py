"""What is said at start: the policy in force, and set-ups that will not work as meant."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from scrapy_polite.config import Config
from scrapy_polite.config.names import Name
from scrapy_polite.config.rules import AUTOTHROTTLE_TARGET, Terms, is_set_by_user
from scrapy_polite.reporting.text import rate

logger = logging.getLogger("scrapy_polite")

_PLACES: dict[int | None, str] = {
    SETTINGS_PRIORITIES["project"]: "settings.py",
    SETTINGS_PRIORITIES["spider"]: "the spider",
    SETTINGS_PRIORITIES["cmdline"]: "the command line",
}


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
    rule = config.keys.default.rule
    if rule.finds_load and (ceiling := rule.load_ceiling):
        message = "%s keeps each site to %g in flight. Otherwise AutoThrottle has no effect."
        logger.info(message, AUTOTHROTTLE_TARGET, ceiling / 100)
    elif settings.getbool("AUTOTHROTTLE_ENABLED"):
        logger.info("ThrottleMiddleware sets every slot's delay, so AutoThrottle has no effect")
    _say_what_binds(settings, config.keys.default)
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


def binding_settings(settings: BaseSettings, terms: Terms) -> list[tuple[str, str, str]]:
    """Each setting under which no load makes much difference: its line, its effect, its place."""
    rule, found = terms.rule, []
    if rule.interval:
        found.append(("DOWNLOAD_DELAY", rule.interval, f"at most {rate(rule.interval)}"))
    if rule.concurrency == 1:
        found.append((terms.given["concurrency"].source, 1, "one request at a time"))
    return [
        (f"{name} = {value:g}", effect, _PLACES.get(settings.getpriority(name), "the settings"))
        for name, value, effect in found
    ]


def _say_what_binds(settings: BaseSettings, terms: Terms) -> None:
    """Only the template's values are worth deleting. Any other may be a site's term of use."""
    if found := binding_settings(settings, terms):
        limits = " and ".join(f"{effect} ({line} in {place})" for line, effect, place in found)
        is_template = [(line[-4:], place) for line, _, place in found] == [
            (" = 1", "settings.py")
        ] * 2
        advice = " Scrapy's template wrote both lines. To let the site's load decide, delete them."
        logger.info("Each site gets %s.%s", limits, advice * is_template)


def _load_binds_first(settings: BaseSettings, terms: Terms) -> bool:
    source = terms.given["concurrency"].source.partition("[")[0]
    return terms.rule.most_lanes < terms.rule.concurrency and is_set_by_user(settings, source)
