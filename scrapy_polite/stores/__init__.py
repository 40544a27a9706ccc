"""Where key states live. A store only applies updates atomically; the policy makes them."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from scrapy.settings import BaseSettings
from scrapy.utils.misc import load_object

from scrapy_polite.config import Config
from scrapy_polite.config.values import hide_password
from scrapy_polite.errors import SettingError
from scrapy_polite.stores.sqlite import SqliteBackend
from scrapy_polite.stores.stopped import JobdirBackend
from scrapy_polite.stores.swapping import Backend

_SQLITE = "sqlite:///"
_REDIS = ("redis://", "rediss://", "unix://")
_REDIS_SCHEDULERS = ("scrapy_redis.", "scrapy_polite.frontier.redis")


def has_redis_scheduler(settings: BaseSettings) -> bool:
    ancestors = getattr(load_object(settings["SCHEDULER"]), "__mro__", ())
    return any(ancestor.__module__.startswith(_REDIS_SCHEDULERS) for ancestor in ancestors)


def require_redis(what: str, module: str = "redis") -> None:
    if find_spec(module) is None:
        raise SettingError(f"{what} needs the redis extra: install scrapy-polite[redis]")


def open_from_outside(settings: BaseSettings, config: Config) -> Backend:
    """The backend for the command and the handle, which may be a stopped crawl's JOBDIR."""
    if backend := open_backend(settings, config):
        return backend
    if settings["JOBDIR"]:
        return JobdirBackend(Path(settings["JOBDIR"]))
    raise SettingError(
        "The memory store can be seen only from inside its own crawl. Set POLITE_STORE, both for "
        "the crawl and here, as in -s POLITE_STORE=sqlite:///polite.db or "
        "-s POLITE_STORE=redis://HOST:PORT/DB. For a crawl that has stopped, give its JOBDIR."
    )


def open_backend(settings: BaseSettings, config: Config) -> Backend | None:
    """The backend that the settings name, or None for memory."""
    url = config.store
    if url == "memory" or (url is None and not has_redis_scheduler(settings)):
        return None
    if url is not None and url.startswith(_SQLITE) and url != _SQLITE:
        return SqliteBackend(Path(url.removeprefix(_SQLITE)).expanduser(), config.store_prefix)
    if url is not None and not url.startswith(_REDIS):
        allowed = "memory, sqlite:///PATH or redis://HOST:PORT/DB"
        raise SettingError.bad_value("POLITE_STORE", hide_password(url), allowed)
    require_redis("A Redis store")
    from scrapy_polite.stores.redis import Connection, RedisBackend

    connection = Connection.from_url(url) if url else Connection.from_settings(settings)
    return RedisBackend(connection, config.store_prefix)
