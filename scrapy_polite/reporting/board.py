"""Workers post what is waiting in them to the shared store, for ``scrapy polite status``.

Each worker has one record, which expires by itself. Nothing but that command depends on it.
"""

from __future__ import annotations

import json
import logging
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from scrapy.settings import BaseSettings

from scrapy_polite._util.machine import machine
from scrapy_polite.config import Config
from scrapy_polite.reporting.log import forgiving_guard
from scrapy_polite.stores import open_backend, open_project_file
from scrapy_polite.stores.swapping import ANY_TIME, Backend, Swap

FORMAT = 1
# A worker's last record. It expires at once, since a backend cannot delete.
_GONE = "{}"
_TROUBLE = "`scrapy polite status` may miss this worker"


class Post(NamedTuple):
    """What waits in one worker."""

    waiting: dict[str, int]
    is_whole: bool  # with the queue in the store's Redis, it accounts for all that waits


class Poster:
    """Writes the monitor's posts from a thread and a connection of its own.

    So no request waits behind a post, and closing does not wait for a store that is away.
    """

    def __init__(self, settings: BaseSettings, config: Config) -> None:
        # Only the latest post is kept, or else posts would pile up while the store is away.
        self._latest: tuple[Post, float] | None = None
        self._has_news = machine().event()
        run = forgiving_guard(_TROUBLE, logging.WARNING).wrap(self._run)
        machine().start_thread(partial(run, settings, config))

    def post(self, post: Post, keep_for: float) -> None:
        self._latest = post, keep_for
        self._has_news.set()

    def close(self) -> None:
        self._latest = None
        self._has_news.set()

    def _next_post(self) -> tuple[Post, float] | None:
        """Blocks. None says that the crawl has closed."""
        self._has_news.wait()
        self._has_news.clear()
        return self._latest

    def _run(self, settings: BaseSettings, config: Config) -> None:
        worker = machine().unique_name(6)
        write = forgiving_guard(_TROUBLE, logging.WARNING).wrap(_write)
        with closing(_open(settings, config)) as backend:
            for post, keep_for in iter(self._next_post, None):
                write(backend, worker, json.dumps({"format": FORMAT, **post._asdict()}), keep_for)
            write(backend, worker, _GONE, 0.001)


def _write(backend: Backend, worker: str, text: str, keep_for: float) -> None:
    """A backend can only compare and swap, so a first swap finds out what is to be replaced."""
    swap = Swap(worker, "", text, keep_for)
    with suppress(ConnectionError):  # the store's own link reports that
        if found := backend.swap([swap], *ANY_TIME).found:
            backend.swap([swap._replace(expected=found[0])], *ANY_TIME)


def read_posts(settings: BaseSettings, config: Config) -> list[Post]:
    with closing(_open(settings, config)) as backend:
        # A swap that expects nothing writes nothing, and tells what is there.
        looks = [Swap(worker, "", "", 0) for worker in backend.keys()]  # noqa: SIM118
        texts = backend.swap(looks, *ANY_TIME).found if looks else None
    return [_read(text) for text in texts or () if text not in ("", _GONE)]


def _read(text: str) -> Post:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(text)
        if record["format"] == FORMAT:
            return Post({k: int(n) for k, n in record["waiting"].items()}, record["is_whole"])
    return Post({}, False)


def _open(settings: BaseSettings, config: Config) -> Backend:
    config = replace(config, store_prefix=f"{config.store_prefix}waiting:")
    backend = open_backend(settings, config) or open_project_file(config)
    assert backend
    return backend
