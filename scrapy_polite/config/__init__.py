"""Settings in, validated frozen values out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from math import inf
from os import PathLike
from typing import Any, get_args

from scrapy.settings import BaseSettings

from scrapy_polite.config import mode, values
from scrapy_polite.config.keys import Keys
from scrapy_polite.config.rules import RULE_FIELDS, is_set_by_user
from scrapy_polite.errors import SettingError
from scrapy_polite.policy.backoff import Backoff, Jitter

_Readers = dict[str, tuple[str, Callable[[str, Any], Any]]]
SQLITE = "sqlite:///"
_STORES = (SQLITE, "redis://", "rediss://", "unix://")
_LOG_LEVELS = ("CRITICAL", "FATAL", "ERROR", "WARNING", "WARN", "INFO", "DEBUG", "NOTSET")
# How Cloudflare reports that the site behind it is down.
_SICK_ORIGIN = frozenset(range(520, 531))


def _text(name: str, value: Any) -> str | None:
    return None if values.is_unset(value) else str(value)


def _store(name: str, value: Any) -> str | None:
    url = _text(name, value)
    if url not in (None, "memory") and (url == SQLITE or not str(url).startswith(_STORES)):
        allowed = "memory, sqlite:///PATH or redis://HOST:PORT/DB"
        raise SettingError.bad_value(name, values.hide_password(str(url)), allowed)
    return url


def _path(name: str, value: Any) -> str | None:
    if not (values.is_unset(value) or isinstance(value, str | PathLike)):
        raise SettingError.bad_value(name, value, "the path of a file")
    return _text(name, value)


def _grace(name: str, value: Any) -> float | None:
    return None if values.is_unset(value) else values.seconds(name, value)


_BACKOFF: _Readers = {
    "base": ("POLITE_BACKOFF_BASE", values.seconds),
    "factor": ("POLITE_BACKOFF_FACTOR", partial(values.number, allowed="1 or more", least=1)),
    "max": ("POLITE_BACKOFF_MAX", values.seconds),
    "jitter": ("POLITE_BACKOFF_JITTER", partial(values.one_of, choices=get_args(Jitter))),
}
_CRAWL: _Readers = {
    "overload_codes": ("POLITE_OVERLOAD_HTTP_CODES", values.statuses),
    "max_parked": ("POLITE_MAX_PARKED", values.whole_number),
    "shutdown_grace": ("POLITE_SHUTDOWN_GRACE", _grace),
    "store": ("POLITE_STORE", _store),
    "store_prefix": ("POLITE_STORE_PREFIX", lambda _, value: str(value or "")),
    "lease": ("POLITE_LEASE", partial(values.number, allowed="0.1 seconds or more", least=0.1)),
    "failures_file": ("POLITE_FAILURES_FILE", _path),
    "replay_file": ("POLITE_REPLAY_FILE", _path),
    "report_file": ("POLITE_REPORT_FILE", _path),
    "metrics_ports": ("POLITE_METRICS_PORT", values.ports),
}
SETTINGS = frozenset(
    name
    for name, _ in (*_BACKOFF.values(), *_CRAWL.values(), *RULE_FIELDS.values())
    if name and name.startswith("POLITE_")
) | {"POLITE_KEYS", "POLITE_GROUP_BY", mode.ENABLED, mode.OBSERVE_ONLY}


@dataclass(frozen=True, kw_only=True, repr=False)  # a repr would show the store's password
class Config:
    keys: Keys
    backoff: Backoff
    retry_codes: frozenset[int]
    added_retry_codes: frozenset[int]  # those of them that Scrapy would not retry
    retry_exceptions: tuple[type[BaseException], ...]
    overload_codes: frozenset[int] = frozenset({429, 500, 503})
    max_parked: int = 5000
    shutdown_grace: float | None = None
    store: str | None = None
    store_prefix: str = "polite:"
    lease: float = 30.0
    failures_file: str | None = None
    replay_file: str | None = None
    report_file: str | None = None
    metrics_ports: values.Ports | None = None

    def require_extras(self) -> None:
        for name, value, extra, modules in (
            ("POLITE_METRICS_PORT", self.metrics_ports, "metrics", ["prometheus_client"]),
            ("POLITE_REPORT_FILE", self.report_file, "report", ["jinja2", "matplotlib"]),
        ):
            if value and not all(map(find_spec, modules)):
                raise SettingError(f"{name} needs its extra: install scrapy-polite[{extra}]")

    def for_observing(self) -> Config:
        """A crawl that we only look at keeps its own start requests, and gets only the report."""
        return replace(self, failures_file=None, replay_file=None, metrics_ports=None)

    @classmethod
    def from_settings(cls, settings: BaseSettings) -> Config:
        """Raises SettingError for the first setting that is misspelt or out of range."""
        for name in settings:
            if isinstance(name, str) and name.startswith("POLITE_"):
                values.check_known("a setting of scrapy-polite", name, SETTINGS)
        keys = Keys(settings)
        if settings.getbool("RETRY_ENABLED"):
            values.whole_number("RETRY_TIMES", settings["RETRY_TIMES"])
            values.whole_number("RETRY_PRIORITY_ADJUST", settings["RETRY_PRIORITY_ADJUST"], -inf)
            if isinstance(level := settings["RETRY_GIVE_UP_LOG_LEVEL"], str):
                values.one_of("RETRY_GIVE_UP_LOG_LEVEL", level, _LOG_LEVELS)
        retry_codes = values.statuses("RETRY_HTTP_CODES", settings["RETRY_HTTP_CODES"])
        is_chosen = is_set_by_user(settings, "RETRY_HTTP_CODES")
        added = frozenset[int]() if is_chosen else _SICK_ORIGIN - retry_codes
        return cls(
            keys=keys,
            backoff=Backoff(download_delay=keys.default.rule.interval, **_read(settings, _BACKOFF)),
            retry_codes=retry_codes | added,
            added_retry_codes=added,
            retry_exceptions=values.exception_classes(
                "RETRY_EXCEPTIONS", settings.getlist("RETRY_EXCEPTIONS")
            ),
            **_read(settings, _CRAWL),
        )


def _read(settings: BaseSettings, readers: _Readers) -> dict[str, Any]:
    return {
        field: read(name, settings[name])
        for field, (name, read) in readers.items()
        if name in settings
    }
