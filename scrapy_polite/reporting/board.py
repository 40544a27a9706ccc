"""Workers post what is waiting in them to the shared store, for ``scrapy polite status``.

Each worker has one record, which expires by itself. Nothing but that command depends on it.
"""

from __future__ import annotations

import json
from contextlib import closing, suppress
from typing import NamedTuple

from scrapy.settings import BaseSettings

from scrapy_polite.config import Config
from scrapy_polite.stores import open_records
from scrapy_polite.stores.records import Record

FORMAT = 1
_KIND = "waiting:key:"


class Post(NamedTuple):
    """What waits in one worker."""

    waiting: dict[str, int]
    is_whole: bool  # with the queue in the store's Redis, it accounts for all that waits

    def as_record(self, worker: str, keep_for: float) -> Record:
        return Record(_KIND + worker, json.dumps({"format": FORMAT, **self._asdict()}), keep_for)


def farewell(worker: str) -> Record:
    """A worker's last record. It is empty and expires at once, since a backend cannot delete."""
    return Record(_KIND + worker, "", 0.001)


def read_posts(settings: BaseSettings, config: Config) -> list[Post]:
    with closing(open_records(settings, config)) as backend:
        return [_read(text) for text in backend.read_records(_KIND).values() if text]


def _read(text: str) -> Post:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        record = json.loads(text)
        if record["format"] == FORMAT:
            return Post({k: int(n) for k, n in record["waiting"].items()}, record["is_whole"])
    return Post({}, False)
