"""Where key states live. A store only applies updates atomically; the policy makes them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from scrapy.settings import BaseSettings
from scrapy.utils.conf import closest_scrapy_cfg
from scrapy.utils.job import job_dir

from scrapy_polite._util.clock import Clock
from scrapy_polite.config import SQLITE, Config
from scrapy_polite.config.set_up import has_redis_scheduler
from scrapy_polite.errors import SettingError
from scrapy_polite.stores.base import Store
from scrapy_polite.stores.memory import MemoryStore, budgets_of_the_process
from scrapy_polite.stores.project import ProjectStore
from scrapy_polite.stores.project_file import (
    TROUBLE,
    ProjectFile,
    is_lock,
    project_file,
    warn_unusable,
)
from scrapy_polite.stores.records import RecordBackend
from scrapy_polite.stores.shared import SharedStore
from scrapy_polite.stores.sqlite import SqliteBackend
from scrapy_polite.stores.stopped import JobdirBackend
from scrapy_polite.stores.swapping import Backend

logger = logging.getLogger("scrapy_polite")


def open_store(
    settings: BaseSettings, config: Config, clock: Clock, on_lost: Callable[[str], None]
) -> Store:
    """The store of a crawl. *on_lost* is told if a store that the settings name stays away."""
    if backend := open_backend(settings, config):
        return SharedStore(backend, clock, config.keys.default.rule.give_up_after, on_lost)
    jobdir = Path(folder) if (folder := job_dir(settings)) else None
    if config.store == "memory":
        return MemoryStore(clock, jobdir)
    path = file = texts = None
    try:
        if path := project_file():
            file = ProjectFile(path, config.store_prefix)
            texts = file.read_all()
        elif config.keys.rules.with_limits:
            logger.warning(
                "There is no project folder, so the limits in POLITE_KEYS do not count the "
                "requests of other processes or of earlier runs. To count them, set POLITE_STORE."
            )
    except TROUBLE as error:
        if not is_lock(error):
            warn_unusable(error)
            if file:
                file.close()
            file = None
    budgets = budgets_of_the_process(path, config.store_prefix)
    if file:
        return ProjectStore(clock, jobdir, budgets, config.keys, file, texts)
    store = MemoryStore(clock, jobdir, budgets)
    store.name = "memory, with no project's file"
    return store


def require_redis(what: str, module: str = "redis") -> None:
    if find_spec(module) is None:
        raise SettingError(f"{what} needs the redis extra: install scrapy-polite[redis]")


def open_from_outside(settings: BaseSettings, config: Config) -> Backend:
    """The backend for the command and the handle, which may be a JOBDIR or a project's memory."""
    if backend := open_backend(settings, config):
        return backend
    if settings["JOBDIR"]:
        return JobdirBackend(Path(settings["JOBDIR"]))
    if config.store is None and has_records(settings, config):
        return open_records(settings, config)
    raise SettingError(
        "Outside a project, or with the memory store, limits can be seen only from inside their "
        "crawl. Set POLITE_STORE, both for the crawl and here, as in "
        "-s POLITE_STORE=sqlite:///polite.db or -s POLITE_STORE=redis://HOST:PORT/DB. For a crawl "
        "that has stopped, give its JOBDIR."
    )


def has_records(settings: BaseSettings, config: Config) -> bool:
    return is_shared(settings, config) or bool(closest_scrapy_cfg())


def open_records(settings: BaseSettings, config: Config) -> RecordBackend:
    """The shared store, or else the project's file. Ask `has_records` first."""
    if backend := open_backend(settings, config):
        return backend
    try:
        path = project_file()
    except OSError as error:
        raise SettingError(f"The project's data folder cannot be made: {error}") from None
    assert path
    try:
        return SqliteBackend(path, config.store_prefix)
    except SettingError as error:
        raise SettingError(str(error).replace("POLITE_STORE", "The project's file", 1)) from None


def sqlite_path(config: Config) -> Path | None:
    url = config.store or ""
    return Path(url.removeprefix(SQLITE)).expanduser() if url.startswith(SQLITE) else None


def refuse_missing_file(config: Config) -> None:
    """Opening would make the file, and a wrong path would then look like a quiet night."""
    if (path := sqlite_path(config)) and not path.exists():
        raise SettingError(f"POLITE_STORE: no crawl has made {path.absolute()} yet")


def is_shared(settings: BaseSettings, config: Config) -> bool:
    """Whether the settings name a store that a running crawl shares with other processes."""
    return has_redis_scheduler(settings) if config.store is None else config.store != "memory"


def open_backend(settings: BaseSettings, config: Config) -> RecordBackend | None:
    """The backend that the settings name, or None for memory."""
    if path := sqlite_path(config):
        return SqliteBackend(path, config.store_prefix)
    return open_redis(settings, config)


def open_redis(settings: BaseSettings, config: Config) -> RecordBackend | None:
    """None unless the store is Redis. It connects only on first use."""
    url = config.store
    if not is_shared(settings, config) or sqlite_path(config):
        return None
    require_redis("A Redis store")
    from scrapy_polite.stores.redis import Connection, RedisBackend

    connection = Connection.from_url(url) if url else Connection.from_settings(settings)
    return RedisBackend(connection, config.store_prefix)
