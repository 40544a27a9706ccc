"""Judges each spider by the settings that it would run with."""

from __future__ import annotations

import re
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from scrapy import Spider
from scrapy.crawler import Crawler
from scrapy.settings import BaseSettings, Settings, SettingsAttribute
from scrapy.utils.conf import build_component_list
from scrapy.utils.misc import load_object

from scrapy_polite._util.classes import descends_from
from scrapy_polite.cli.check import sites, sources
from scrapy_polite.config import SETTINGS, Config, mode, set_up
from scrapy_polite.config.rules import is_set_by_user
from scrapy_polite.config.set_up import MIDDLEWARES, Finding, SetUp
from scrapy_polite.errors import SettingError
from scrapy_polite.exits import ExitSender
from scrapy_polite.reporting import paths
from scrapy_polite.reporting.opening import binding_settings
from scrapy_polite.reporting.text import counted, printable
from scrapy_polite.stores import open_redis, sqlite_path
from scrapy_polite.stores.sqlite import refuse_other_file

# Spiders that agree in the settings whose names begin so get one verdict between them.
_RELEVANT = re.compile(
    "ADDONS|AUTOTHROTTLE|CONCURRENT|DOWNLOAD|DUPEFILTER|EXTENSIONS|HTTP|JOBDIR|POLITE|REDIS|RETRY"
    "|CLOSESPIDER|ITEM_PIPELINES|SCHEDULER|SPIDER_MIDDLEWARES"
)
_COMPONENTS = (MIDDLEWARES, "SPIDER_MIDDLEWARES", "EXTENSIONS", "ITEM_PIPELINES")
_WITHOUT_THROTTLE = re.compile("BACKOFF|_FILE|ENABLED|OBSERVE|METRICS|MAX_HOLD|MAX_PARKED|GRACE")
_CLOSE_SPIDER = "scrapy.extensions.closespider.CloseSpider"
_ADD_THE_ADDON = 'Add "scrapy_polite.Addon": 100 to ADDONS'


class Verdict(NamedTuple):
    set_up: str
    binds: str  # empty if the spider is not paced
    findings: list[Finding]


class _Judged(NamedTuple):
    verdict: Verdict
    config: Config | None = None  # if it is paced
    parts: SetUp | None = None


class Verdicts:
    """`check` asks it about each spider. It compares that spider with one that sets nothing."""

    def __init__(self, project: Settings) -> None:
        self._project = project
        self._known: dict[str, _Judged] = {}
        self._intended: SetUp | None = None
        _, self._intended_config, self._intended = self._judge(Spider)

    def of(self, spider: type[Spider]) -> Verdict:
        own = _quick_copy(self._project)
        try:
            spider.update_settings(own)
            _apply_delay(spider, own)
            key = repr([_spelled(own, name) for name in own if _RELEVANT.match(str(name))])
        except Exception:
            key = spider.name  # judging it gives the same error
        if key not in self._known:
            self._known[key] = self._judge(spider)
        (name, binds, found), config, _ = self._known[key]
        if config:
            found = [*found, *sources.own_code(spider), *sites.missed_rules(spider, config)]
            found += sites.missing_contact(spider, own)
            if self._intended_config:
                found += sites.dropped_rules(
                    spider, config.keys.rules, self._intended_config.keys.rules
                )
        placed = [
            each._replace(place=each.place or sources.line_of(each.setting, spider, own))
            for each in found
        ]
        return Verdict(name, binds, placed)

    def _judge(self, spider: type[Spider]) -> _Judged:
        try:
            crawler = Crawler(spider, self._project)
            _apply_delay(spider, settings := crawler.settings)
            crawler.addons.load_settings(settings)
            return self._judge_settings(settings)
        except Exception as error:
            is_ours = isinstance(error, SettingError)
            why = str(error) if is_ours else f"{type(error).__name__}: {printable(error)}"
            named = re.search(r"\b[A-Z]+_[A-Z_]+|JOBDIR", why) if is_ours else None
            finding = Finding(
                why, "Mend it, or the spider cannot start.", named[0] if named else ""
            )
            return _Judged(Verdict("cannot start", "", [finding._replace(is_fatal=True)]))

    def _judge_settings(self, settings: Settings) -> _Judged:
        parts = SetUp(settings)
        if parts.throttles or parts.retries:
            set_up.refuse_stranded_jobdir(settings)
        if not mode.is_in_charge(settings):
            name = mode.OBSERVE_ONLY if mode.is_observing(settings) else mode.ENABLED
            off = Finding(f"{name} leaves the pace to Scrapy.", "Delete it to be paced.", name)
            return _Judged(
                Verdict("observing" if mode.is_observing(settings) else "off", "", [off])
            )
        config = Config.from_settings(settings)
        config.require_extras()
        ExitSender(settings, config.keys)
        _refuse_bad_paths(settings, config, parts)
        if parts.throttles and (backend := open_redis(settings, config)):
            backend.close()  # it has not connected
        found = [*self._dropped(settings, parts), *parts.findings(config), *_scheduler(settings)]
        found += _idle_closing(settings)
        if not parts.throttles:
            return _Judged(
                Verdict("retry only" if parts.retries else "none", "", found), None, parts
            )
        for name in _COMPONENTS:
            for kind in set_up.enabled_components(settings, name):
                found += sources.own_code(kind, name)
        return _Judged(
            Verdict(_name(settings, parts), _binds(settings, config), found), config, parts
        )

    def _dropped(self, settings: Settings, parts: SetUp) -> Iterator[Finding]:
        """A dict in a spider's custom_settings replaces the project's whole dict of that name."""
        meant = self._intended or parts
        lost = "ADDONS" if _has_addon(self._project) > _has_addon(settings) else MIDDLEWARES
        change = f"Add the project's entries for scrapy_polite to the spider's {lost}."
        if _has_addon(settings):
            change = "Delete the entry that sets it to None."
        elif lost == MIDDLEWARES:
            change += " Or use the add-on, which such a spider keeps."
        ours = [name for name in sorted(SETTINGS) if is_set_by_user(settings, name)]
        idle = [name for name in ours if not (parts.retries and _WITHOUT_THROTTLE.search(name))]
        if meant.throttles and not parts.throttles:
            problem = f"The spider's own {lost} drops ThrottleMiddleware, so it would run unpaced."
            yield Finding(problem, change, lost, is_fatal=True)
        elif idle and not parts.throttles:
            problem = f"{', '.join(idle)} cannot take effect without ThrottleMiddleware."
            yield Finding(problem, f"{_ADD_THE_ADDON}.", idle[0], is_fatal=True)
        elif not parts.throttles:
            yield Finding("ThrottleMiddleware is not on.", f"{_ADD_THE_ADDON}.", "ADDONS")
        elif settings.getbool("RETRY_ENABLED") and not parts.retries:
            problem = "BackoffRetryMiddleware is not on, so an outage can use up a page's tries."
            change = (
                f'Put "scrapy_polite.BackoffRetryMiddleware": 550 in {MIDDLEWARES}, in the place '
                "of any other retry middleware."
            )
            yield Finding(problem, change, MIDDLEWARES)


def _apply_delay(spider: type[Spider], settings: Settings) -> None:
    if isinstance(delay := getattr(spider, "download_delay", None), int | float):
        settings.set("DOWNLOAD_DELAY", delay, "spider")


def _quick_copy(project: Settings) -> Settings:
    """`Settings.copy` takes milliseconds, most of them for the tables that no spider changes."""
    copy = Settings.__new__(Settings)
    copy.frozen, copy.attributes = False, {}
    for name, kept in project.attributes.items():
        is_table = isinstance(kept.value, BaseSettings | dict | list) and "_BASE" not in str(name)
        value = deepcopy(kept.value) if is_table else kept.value
        copy.attributes[name] = SettingsAttribute(value, kept.priority)
    return copy


def _spelled(settings: Settings, name: Any) -> object:
    value = settings[name]
    is_table = isinstance(value, BaseSettings) and "_BASE" not in name
    return name, settings.getpriority(name), dict(value) if is_table else value


def _has_addon(settings: Settings) -> bool:
    addons = build_component_list(settings["ADDONS"])
    return any(descends_from(addon, "scrapy_polite.") for addon in addons)


def _name(settings: Settings, parts: SetUp) -> str:
    if set_up.has_our_scheduler(settings) and set_up.has_redis_scheduler(settings):
        return "fleet"
    return "add-on" if _has_addon(settings) else "pair" if parts.retries else "throttle only"


def _binds(settings: Settings, config: Config) -> str:
    terms, rules = config.keys.default, len(list(config.keys.rules))
    what = "what the site can spare, " * terms.rule.finds_load
    lines = ", ".join(line for _, line in binding_settings(settings, terms))
    text = lines or f"{what}up to {terms.rule.most_lanes} in flight"
    return f"{text}; {counted(rules, 'rule')}" if rules else text


def _scheduler(settings: Settings) -> Iterator[Finding]:
    scheduler = load_object(settings["SCHEDULER"])
    dupefilter = load_object(settings["DUPEFILTER_CLASS"])
    if descends_from(scheduler, "scrapy_redis."):
        can_start = hasattr(dupefilter, "from_spider")
        trouble = (
            "loses a killed worker's requests" if can_start else "needs its own DUPEFILTER_CLASS"
        )
        change = 'Set SCHEDULER = "scrapy_polite.RedisScheduler", which takes its queue over.'
        yield Finding(f"scrapy-redis's scheduler {trouble}.", change, "SCHEDULER", not can_start)
    elif _has_addon(settings) and not set_up.has_our_scheduler(settings):
        own = [n for n in settings if re.fullmatch(r"SCHEDULER(_\w+_QUEUE)?", str(n))]
        name = next((str(n) for n in own if is_set_by_user(settings, str(n))), "SCHEDULER")
        problem = (
            f"The project's own {name} hands out the requests of sites that must wait. Past "
            "POLITE_MAX_PARKED of those, other sites slow down."
        )
        yield Finding(problem, "Delete it to use the add-on's scheduler.", name)


def _refuse_bad_paths(settings: Settings, config: Config, parts: SetUp) -> None:
    """Raises the SettingError that would stop the start."""
    replay = config.replay_file  # a path with a placeholder is known only at the start
    if replay and "%(" not in replay and not Path(replay).expanduser().is_file():
        raise SettingError(f"POLITE_REPLAY_FILE: there is no file {replay}")
    values = paths.placeholders("SPIDER")
    for name, path in (("FAILURES", config.failures_file), ("REPORT", config.report_file)):
        if path and (parts.throttles or parts.retries):
            paths.refuse_unwritable(f"POLITE_{name}_FILE", paths.resolve(path, values))
    if jobdir := settings["JOBDIR"]:
        paths.refuse_unwritable("JOBDIR", Path(jobdir, "spider.state").absolute())
    if parts.throttles and (store := sqlite_path(config)):
        # SQLite also makes files beside its own.
        for each in (store, Path(f"{store}-wal")):
            paths.refuse_unwritable("POLITE_STORE", each.absolute())
        refuse_other_file(store)


def _idle_closing(settings: Settings) -> Iterator[Finding]:
    names = [str(name) for name in settings if str(name).startswith("CLOSESPIDER_")]
    given = [name for name in names if settings[name] not in (None, 0, "0", "")]
    extensions = set_up.enabled_components(settings, "EXTENSIONS") if given else []
    if given and not any(descends_from(kind, _CLOSE_SPIDER) for kind in extensions):
        yield Finding(
            f"{', '.join(given)} will never close the crawl, since that extension is switched off.",
            f'Delete the entry in EXTENSIONS that sets "{_CLOSE_SPIDER}" to None.',
            "EXTENSIONS",
        )
