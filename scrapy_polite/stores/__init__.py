"""Where key states live. A store only applies updates atomically; the policy makes them."""

from __future__ import annotations

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from scrapy.settings import BaseSettings

from scrapy_polite.config import SQLITE, Config
from scrapy_polite.config.set_up import has_redis_scheduler
from scrapy_polite.errors import SettingError
from scrapy_polite.stores.project import project_file
from scrapy_polite.stores.sqlite import SqliteBackend
from scrapy_polite.stores.stopped import JobdirBackend
from scrapy_polite.stores.swapping import Backend


def require_redis(what: str, module: str = "redis") -> None:
    if find_spec(module) is None:
        raise SettingError(f"{what} needs the redis extra: install scrapy-polite[redis]")


def open_from_outside(settings: BaseSettings, config: Config) -> Backend:
    """The backend for the command and the handle, which may be a JOBDIR or a project's memory."""
    if backend := open_backend(settings, config):
        return backend
    if settings["JOBDIR"]:
        return JobdirBackend(Path(settings["JOBDIR"]))
    with suppress(OSError):
        if config.store is None and (path := project_file()):
            return SqliteBackend(path, config.store_prefix)
    raise SettingError(
        "Outside a project, or with the memory store, limits can be seen only from inside their "
        "crawl. Set POLITE_STORE, both for the crawl and here, as in "
        "-s POLITE_STORE=sqlite:///polite.db or -s POLITE_STORE=redis://HOST:PORT/DB. For a crawl "
        "that has stopped, give its JOBDIR."
    )


def is_shared(settings: BaseSettings, config: Config) -> bool:
    """Whether the settings name a store that a running crawl shares with other processes."""
    return has_redis_scheduler(settings) if config.store is None else config.store != "memory"


def open_backend(settings: BaseSettings, config: Config) -> Backend | None:
    """The backend that the settings name, or None for memory."""
    if (url := config.store or "").startswith(SQLITE):
        return SqliteBackend(Path(url.removeprefix(SQLITE)).expanduser(), config.store_prefix)
    return open_redis(settings, config)


def open_redis(settings: BaseSettings, config: Config) -> Backend | None:
    """None unless the store is Redis. It connects only on first use."""
    url = config.store
    if not is_shared(settings, config) or (url or "").startswith(SQLITE):
        return None
    require_redis("A Redis store")
    from scrapy_polite.stores.redis import Connection, RedisBackend

    connection = Connection.from_url(url) if url else Connection.from_settings(settings)
    return RedisBackend(connection, config.store_prefix)
