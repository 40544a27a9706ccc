"""Workers post what is waiting in them to the shared store, for ``scrapy polite status``.

Each has one record, which expires by itself. Nothing but that command depends on it.
"""

from __future__ import annotations

import json
import secrets
import threading
from contextlib import closing, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from scrapy.settings import BaseSettings

from scrapy_polite.config import Config
from scrapy_polite.stores import open_backend
from scrapy_polite.stores.swapping import Backend, Swap

FORMAT = 1
_ANY_TIME = 0.0, 1e18


class Post(NamedTuple):
    waiting: dict[str, int]
    is_whole: bool  # with the queue in the store's Redis, it accounts for all that waits


class Poster:
    """Posts from a thread and a connection of its own, so that no request waits behind it."""

    def __init__(self, settings: BaseSettings, config: Config) -> None:
        self._posts: SimpleQueue[tuple[Post | None, float]] = SimpleQueue()
        threading.Thread(
            target=self._run, args=(settings, config), name="scrapy-polite-board", daemon=True
        ).start()

    def post(self, post: Post, keep_for: float) -> None:
        if self._posts.empty():
            self._posts.put((post, keep_for))

    def close(self) -> None:
        self._posts.put((None, 0.001))

    def _run(self, settings: BaseSettings, config: Config) -> None:
        worker, posted = secrets.token_hex(6), ""
        # The store's own link reports whatever is wrong with it.
        with suppress(Exception), closing(_open(settings, config)) as backend:
            while True:
                post, keep_for = self._posts.get()
                text = json.dumps({"format": FORMAT, **post._asdict()} if post else {})
                with suppress(ConnectionError):
                    reply = backend.swap([Swap(worker, posted, text, keep_for)], *_ANY_TIME)
                    if reply.found is not None:  # the last one has expired
                        backend.swap([Swap(worker, reply.found[0], text, keep_for)], *_ANY_TIME)
                    posted = text
                if post is None:
                    return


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
