"""The names of a fleet's keys in Redis. The top of ``sync.lua`` says what each key holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from scrapy.settings import BaseSettings
from scrapy_redis import defaults

_FRONTIER = "frontier:"


class Names(NamedTuple):
    """The Redis keys of one spider's frontier. The three fields are the script's KEYS."""

    prefix: str
    inherited: str = ""  # scrapy-redis's own queue
    seen: str = ""

    @classmethod
    def of(cls, settings: BaseSettings, store_prefix: str, spider: str) -> Names:
        queue, seen = (
            (settings.get(name) or getattr(defaults, name)) % {"spider": spider}
            for name in ("SCHEDULER_QUEUE_KEY", "SCHEDULER_DUPEFILTER_KEY")
        )
        return cls(f"{store_prefix}{_FRONTIER}{queue}:", queue, seen)

    @classmethod
    def find_all(cls, client: Any, store_prefix: str) -> set[Names]:
        """The names of every spider that uses this Redis, with only the prefix known. Blocks."""
        metas = client.scan_iter(match=f"*{_FRONTIER}*:meta", count=1000)
        prefixes = (name.decode(errors="replace").removesuffix("meta") for name in metas)
        return {cls(prefix) for prefix in prefixes if prefix.startswith(store_prefix + _FRONTIER)}

    def queue_lengths(self, client: Any, keys: Sequence[str]) -> dict[str, int]:
        """How many requests each of these keys has queued. Blocks."""
        pipeline = client.pipeline(transaction=False)
        for key in keys:
            pipeline.zcard(f"{self.prefix}queue:{key}")
        return dict(zip(keys, pipeline.execute(), strict=True))
