"""Which of our parts the settings switch on, and what is wrong with that.

A crawl logs these findings at its start, and `scrapy polite check` lists them for every spider.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from scrapy.settings import BaseSettings
from scrapy.utils.conf import build_component_list
from scrapy.utils.misc import load_object

from scrapy_polite._util.classes import descends_from
from scrapy_polite.config import Config
from scrapy_polite.config.names import Name
from scrapy_polite.config.rules import Terms, is_set_by_user
from scrapy_polite.errors import SettingError

MIDDLEWARES = "DOWNLOADER_MIDDLEWARES"
STOCK_RETRY = "scrapy.downloadermiddlewares.retry.RetryMiddleware"
STOCK_CACHE = "scrapy.downloadermiddlewares.httpcache.HttpCacheMiddleware"
QUEUE_FILE = "polite-queue.sqlite"


class Finding(NamedTuple):
    problem: str
    change: str
    setting: str = ""  # whose line is to be changed
    is_fatal: bool = False  # the spider would run unpaced, or could not start
    place: str = ""  # that line, as PATH:NUMBER


class SetUp:
    """The downloader middlewares that are on. Raises whatever the import of one raises."""

    def __init__(self, settings: BaseSettings) -> None:
        self._settings = settings
        self._kinds = enabled_components(settings, MIDDLEWARES)
        retries = settings.getbool("RETRY_ENABLED")
        self.throttles = self._of_kind("scrapy_polite.throttle.")
        self.retries = self._of_kind("scrapy_polite.retry.") * retries
        self.other_retries = self._of_kind(STOCK_RETRY) * retries

    def findings(self, config: Config) -> Iterator[Finding]:
        if self.retries and self.other_retries:
            other = self.other_retries[0]
            yield Finding(
                f"{other.__name__} is still on beside BackoffRetryMiddleware, and may use up the "
                "tries that ours keeps through an outage.",
                f'Put "{other.__module__}.{other.__name__}": None in {MIDDLEWARES}. If it has '
                "waits of its own, first give those to a rule or a polite_verdict.",
                MIDDLEWARES,
            )
        if self.throttles:
            yield from self._throttle_findings(config)

    def _throttle_findings(self, config: Config) -> Iterator[Finding]:
        settings, rules = self._settings, config.keys.rules
        caches = self._of_kind(STOCK_CACHE) * settings.getbool("HTTPCACHE_ENABLED")
        if caches and self._kinds.index(caches[-1]) > self._kinds.index(self.throttles[0]):
            yield Finding(
                "ThrottleMiddleware sits before the HTTP cache, so cache hits wait too.",
                f"Give it a higher number than the cache in {MIDDLEWARES}, such as 950.",
                MIDDLEWARES,
            )
        if (catch_all := rules.named(Name("*"))) and not rules.is_per_host(catch_all):
            yield Finding(
                'The rule "*" in POLITE_KEYS makes all hosts share one key.',
                'To give each host that rule and a key of its own, add "per": "host" to it.',
                "POLITE_KEYS",
            )
        for terms in rules.all_terms():
            yield from _idle_hours(terms)
        for terms in rules.all_terms():
            rule, source = terms.rule, terms.given["concurrency"].source
            is_chosen = is_set_by_user(settings, source.partition("[")[0])
            if is_chosen and rule.most_lanes < rule.concurrency and not rule.finds_load:
                yield Finding(
                    f"max_load {rule.max_load:g} allows {rule.lanes} in flight per key, fewer than "
                    f"the {rule.concurrency} of {source}.",
                    'If the site does not need that limit, "auto" would use what it can spare, '
                    f"and {100 * rule.concurrency} all of them.",
                    terms.given["max_load"].source.partition("[")[0],
                )
                return

    def _of_kind(self, path: str) -> list[Any]:
        return [kind for kind in self._kinds if descends_from(kind, path)]


def _idle_hours(terms: Terms) -> Iterator[Finding]:
    rule = terms.rule
    for hours in rule.during:
        if hours.fields is not None and replace(rule.within((hours,)), usual=None) == rule:
            yield Finding(
                f"In {terms.given['during'].source}, {hours.shown} has no effect, since it is no "
                "slower than the key is at other times.",
                "Hours can only slow a key. Give the rule the faster limit, and the remaining "
                "hours the slower one.",
                "POLITE_KEYS",
            )


def enabled_components(settings: BaseSettings, name: str) -> list[Any]:
    """The classes that Scrapy would build. Its later versions also know a class by its path."""
    merge = getattr(settings, "get_component_priority_dict_with_base", settings.getwithbase)
    return [*map(load_object, build_component_list(merge(name)))]


def has_redis_scheduler(settings: BaseSettings) -> bool:
    return descends_from(settings["SCHEDULER"], "scrapy_redis.", "scrapy_polite.frontier.redis")


def has_our_scheduler(settings: BaseSettings) -> bool:
    return descends_from(settings["SCHEDULER"], "scrapy_polite.")


def refuse_stranded_jobdir(settings: BaseSettings) -> None:
    """Another scheduler would find nothing to do, and the saved requests would be missing."""
    jobdir = settings["JOBDIR"]
    if jobdir and Path(jobdir, QUEUE_FILE).exists() and not has_our_scheduler(settings):
        raise SettingError(
            f"JOBDIR {jobdir} holds requests that only scrapy_polite.Scheduler can read. To hand "
            "them back to Scrapy's scheduler, run once with the add-on and POLITE_ENABLED = False"
        )
