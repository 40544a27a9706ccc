"""Loads a project's spiders one module at a time, so that a broken module hides no other."""

from __future__ import annotations

import pkgutil
import traceback
from importlib import import_module

from scrapy import Spider
from scrapy.addons import AddonManager
from scrapy.settings import Settings
from scrapy.spiderloader import get_spider_loader
from scrapy.utils.spider import iter_spider_classes

from scrapy_polite.cli.check import sources
from scrapy_polite.config.rules import is_set_by_user
from scrapy_polite.config.set_up import Finding
from scrapy_polite.reporting.text import printable


def load_spiders(settings: Settings) -> tuple[dict[str, type[Spider]], list[Finding]]:
    spiders: dict[str, type[Spider]] = {}
    findings, modules = [], []
    try:
        AddonManager.load_pre_crawler_settings(settings)
        if is_set_by_user(settings, "SPIDER_LOADER_CLASS"):
            loader = get_spider_loader(settings)
            return {name: loader.load(name) for name in loader.list()}, []
        modules = settings.getlist("SPIDER_MODULES")
    except Exception as error:
        findings.append(_failure("The project", error))
    for name in modules:  # the list grows by the modules of each package
        try:
            module = import_module(name)
        except (Exception, SystemExit) as error:
            findings.append(_failure(name, error))
            continue
        spiders.update((spider.name, spider) for spider in iter_spider_classes(module))
        inner = pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}.")
        modules += [each.name for each in inner]
    return spiders, findings


def _failure(what: str, error: BaseException) -> Finding:
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        lines.append((error.filename or "", error.lineno))
    own = [sources.place(path, number or 1) for path, number in lines if sources.is_own(path)]
    problem = f"{what} fails to load: {type(error).__name__}: {printable(error)}"
    return Finding(problem, "Mend it, or no spider in it can start.", "", True, "".join(own[-1:]))
