"""Workers post what is waiting in them to the shared store, for ``scrapy polite status``.

Each has one record, which expires by itself. Nothing but that command depends on it.
"""

from __future__ import annotations

import json
import logging
import secrets
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from scrapy.settings import BaseSettings

from scrapy_polite.config import Config
from scrapy_polite.stores import open_backend
from scrapy_polite.stores.swapping import Backend, Swap

logger = logging.getLogger("scrapy_polite")

FORMAT = 1
_ANY_TIME = 0.0, 1e18


class Post(NamedTuple):
    waiting: dict[str, int]
    is_whole: bool  # with the queue in the store's Redis, it accounts for all that waits


class Poster:
    """Posts from a thread and a connection of its own, so that no request waits behind it."""

    def __init__(self, settings: BaseSettings, config: Config) -> None:
        self._posts: SimpleQueue[tuple[Post | None, float]] = SimpleQueue()
        # Opened here, where an error is seen. It connects only on first use.
        threading.Thread(
            target=self._run,
            args=(_open(settings, config),),
            name="scrapy-polite-board",
            daemon=True,
        ).start()

    def post(self, post: Post, keep_for: float) -> None:
        if self._posts.empty():
            self._posts.put((post, keep_for))

    def close(self) -> None:
        self._posts.put((None, 0.001))

    def _run(self, backend: Backend) -> None:
        worker, posted, renew_at, has_failed = secrets.token_hex(6), "", 0.0, False
        with closing(backend):
            while True:
                post, keep_for = self._posts.get()
                text = json.dumps({"format": FORMAT, **post._asdict()} if post else {})
                try:
                    if text != posted or time.monotonic() > renew_at:
                        _replace(backend, Swap(worker, posted, text, keep_for))
                        posted, renew_at = text, time.monotonic() + keep_for / 2
                except ConnectionError:
                    pass  # the store's own link reports that
                except Exception as error:
                    if not has_failed:
                        logger.warning("`scrapy polite status` may miss this worker: %s", error)
                    has_failed = True
                if post is None:
                    return


def _replace(backend: Backend, swap: Swap) -> None:
    if (found := backend.swap([swap], *_ANY_TIME).found) is not None:  # the last one has expired
        backend.swap([swap._replace(expected=found[0])], *_ANY_TIME)


def read_posts(settings: BaseSettings, config: Config) -> list[Post]:
    with closing(_open(settings, config)) as backend:
        # A swap that expects nothing writes nothing, and tells what is there.
        looks = [Swap(worker, "", "", 0) for worker in backend.keys()]  # noqa: SIM118
        texts = backend.swap(looks, *_ANY_TIME).found if looks else None
    return [_read(text) for text in texts or () if text not in ("", "{}")]


def _read(text: str) -> Post:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(text)
        if record["format"] == FORMAT:
            return Post({k: int(n) for k, n in record["waiting"].items()}, record["is_whole"])
    return Post({}, False)


def _open(settings: BaseSettings, config: Config) -> Backend:
    backend = open_backend(settings, replace(config, store_prefix=f"{config.store_prefix}waiting:"))
    assert backend
    return backend
