"""What is said at start: the policy in force, what binds, and what will not work as meant."""

from __future__ import annotations

import logging

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from scrapy_polite.config import Config
from scrapy_polite.config.rules import AUTOTHROTTLE_TARGET, Terms
from scrapy_polite.config.set_up import SetUp
from scrapy_polite.reporting.text import rate

logger = logging.getLogger("scrapy_polite")

_PLACES: dict[int | None, str] = {
    SETTINGS_PRIORITIES["project"]: "settings.py",
    SETTINGS_PRIORITIES["spider"]: "the spider",
    SETTINGS_PRIORITIES["cmdline"]: "the command line",
}
_TEMPLATE = "(DOWNLOAD_DELAY = 1 in settings.py)", "_PER_DOMAIN = 1 in settings.py)"
# Another spider of the project may have dropped the throttle, and would be left with no delay.
_ADVICE = (
    " Scrapy's template wrote both lines. To let the site's load decide, see that `scrapy polite "
    "check` finds every spider paced, and then delete them."
)


def announce(settings: BaseSettings, config: Config, *, retries: bool, store: str | None) -> None:
    """*store* is None when there is no throttle."""
    terms, backoff, parts = config.keys.default, config.backoff, []
    rule, pause = terms.rule, terms.rule.overload_pause
    if store:
        parts += [
            f"max_load {'auto' if rule.finds_load else format(rule.max_load or 0, 'g')}",
            f"{'up to ' * rule.finds_load}{rule.most_lanes} in flight per key",
            f"interval {rule.interval:g} s",
            f"extra_rest {rule.extra_rest:g} s",
            f"overload_pause {'auto' if pause is None else f'{pause:g} s'}",
            f"store {store}",
            *([f"{len(terms.pool)} exits"] if terms.pool else []),
        ]
    if retries:
        parts.append(
            f"backoff {backoff.base:g} s x{backoff.factor:g} up to {backoff.max:g} s "
            f"with jitter {backoff.jitter}"
        )
    logger.info("Polite policy: %s", ", ".join(parts))
    for finding in SetUp(settings).findings(config):
        logger.warning("%s %s", finding.problem, finding.change)
    if store and (found := binding_settings(settings, terms)):
        limits = " and ".join(f"{effect} ({line})" for effect, line in found)
        # Only the template's values are worth deleting. Any other may be a site's term of use.
        is_template = all(line in limits for line in _TEMPLATE)
        logger.info("Each site gets %s.%s", limits, _ADVICE * is_template)
    if store and settings.getbool("AUTOTHROTTLE_ENABLED"):
        logger.info("ThrottleMiddleware sets every slot's delay, in the place of AutoThrottle")


def binding_settings(settings: BaseSettings, terms: Terms) -> list[tuple[str, str]]:
    """The effect and the line of each setting that binds before any site's load does."""
    rule, found = terms.rule, []
    if rule.interval:
        found.append(("DOWNLOAD_DELAY", rule.interval, f"at most {rate(rule.interval)}"))
    if rule.concurrency == 1:
        found.append((terms.given["concurrency"].source, 1, "one request at a time"))
    elif rule.finds_load and (ceiling := rule.most_load / 100) < rule.concurrency:
        found.append((AUTOTHROTTLE_TARGET, ceiling, f"at most {ceiling:g} in flight"))
    elif rule.max_load and not rule.finds_load:
        found.append(("POLITE_MAX_LOAD", rule.max_load, f"{rule.max_load / 100:g} in flight"))
    return [
        (effect, f"{name} = {value:g} in {_PLACES.get(settings.getpriority(name), 'the settings')}")
        for name, value, effect in found
    ]
