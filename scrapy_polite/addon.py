"""The whole set-up in one line: ``ADDONS = {"scrapy_polite.Addon": 100}``."""

from __future__ import annotations

import logging
from typing import Any

from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

from scrapy_polite.config.rules import is_set_by_user
from scrapy_polite.config.set_up import STOCK_CACHE, STOCK_RETRY, has_our_scheduler
from scrapy_polite.retry import BackoffRetryMiddleware
from scrapy_polite.throttle import ThrottleMiddleware

logger = logging.getLogger("scrapy_polite")

_RETRY_PLACE, _THROTTLE_PLACE = 550, 950
_QUEUE_SETTINGS = ("SCHEDULER_PRIORITY_QUEUE", "SCHEDULER_MEMORY_QUEUE", "SCHEDULER_DISK_QUEUE")


class Addon:
    """Installs both middlewares and the scheduler, except where the project has chosen."""

    def update_settings(self, settings: BaseSettings) -> None:
        middlewares = settings["DOWNLOADER_MIDDLEWARES"]
        _install_retry(middlewares)
        _install_throttle(middlewares)
        _install_scheduler(settings)


def _install_retry(middlewares: BaseSettings) -> None:
    ours = _entries(middlewares, BackoffRetryMiddleware)
    others = _entries(middlewares, RetryMiddleware)
    stock = {name: place for name, place in others.items() if load_object(name) is RetryMiddleware}
    own = [name for name, place in others.items() if name not in stock and place is not None]
    if own and not ours:
        _left_alone(f"the project's own retry middleware, {own[0]}")
    elif None in (ours or stock).values():
        _left_alone("retries, since the project sets a retry middleware to None")
    else:
        if not ours:
            place = next(iter(stock.values()), _RETRY_PLACE)
            middlewares.set("scrapy_polite.BackoffRetryMiddleware", place, "addon")
        for name in {*stock, STOCK_RETRY}:
            middlewares.set(name, None, middlewares.getpriority(name) or "addon")


def _install_throttle(middlewares: BaseSettings) -> None:
    if _entries(middlewares, ThrottleMiddleware):
        _left_alone("the project's own entry for ThrottleMiddleware")
    else:
        place = max(_THROTTLE_PLACE, (middlewares.get(STOCK_CACHE) or 0) + 1)
        middlewares.set("scrapy_polite.ThrottleMiddleware", place, "addon")


def _install_scheduler(settings: BaseSettings) -> None:
    own_queues = [name for name in _QUEUE_SETTINGS if not _is_scrapys(settings[name])]
    if is_set_by_user(settings, "SCHEDULER"):
        if not has_our_scheduler(settings):
            _left_alone(f"the project's own SCHEDULER, {settings['SCHEDULER']}")
    elif own_queues:
        _left_alone(f"Scrapy's scheduler, since the project has its own {own_queues[0]}")
    else:
        settings.set("SCHEDULER", "scrapy_polite.Scheduler", "addon")


def _entries(middlewares: BaseSettings, kind: type) -> dict[Any, int | None]:
    """The project's entries for *kind* and its subclasses."""
    entries = {}
    for name, place in middlewares.items():
        try:
            found = load_object(name)
        except (ImportError, NameError, ValueError):
            continue  # Scrapy reports it, unless it is switched off
        if isinstance(found, type) and issubclass(found, kind):
            entries[name] = place
    return entries


def _is_scrapys(component: str | type) -> bool:
    return (component if isinstance(component, str) else component.__module__).startswith("scrapy.")


def _left_alone(what: str) -> None:
    logger.info("The scrapy-polite add-on leaves alone %s", what)
