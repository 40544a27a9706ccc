"""Whether the package is in charge, only looks on, or is switched off."""

from __future__ import annotations

from scrapy.settings import BaseSettings

from scrapy_polite.config import values

ENABLED, OBSERVE_ONLY = "POLITE_ENABLED", "POLITE_OBSERVE_ONLY"


def is_in_charge(settings: BaseSettings) -> bool:
    return _is_on(settings, ENABLED, True) and not is_observing(settings)


def is_observing(settings: BaseSettings) -> bool:
    return _is_on(settings, ENABLED, True) and _is_on(settings, OBSERVE_ONLY, False)


def _is_on(settings: BaseSettings, name: str, default: bool) -> bool:
    return values.boolean(name, settings[name]) if name in settings else default
