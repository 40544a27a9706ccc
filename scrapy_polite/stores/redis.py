"""A Redis server, shared by any number of machines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from scrapy.settings import BaseSettings

from scrapy_polite.config.values import hide_password
from scrapy_polite.errors import SettingError
from scrapy_polite.stores.swapping import Swap, Swapped, Unreachable

TIMEOUT = 2.0

# ARGV: the earliest and latest time, then for each key its expected text, new text and life in ms.
_SWAP = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local holds = now >= tonumber(ARGV[1]) and now <= tonumber(ARGV[2])
local found = {}
for n, key in ipairs(KEYS) do
  found[n] = redis.call('GET', key) or ''
  holds = holds and found[n] == ARGV[3 * n]
end
if not holds then return {clock[1], clock[2], found} end
for n, key in ipairs(KEYS) do
  if ARGV[3 * n + 1] ~= '' then redis.call('SET', key, ARGV[3 * n + 1], 'PX', ARGV[3 * n + 2]) end
end
return {clock[1], clock[2]}
"""


class Connection:
    """A client that fails fast and never repeats a command by itself. It connects on first use."""

    def __init__(self, client: Any) -> None:
        pool = client.connection_pool
        self._options = options = pool.connection_kwargs
        options.update(socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT)
        options.update(retry=Retry(NoBackoff(), 0), retry_on_timeout=False, decode_responses=False)
        place = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        self.name = f"redis://{place}/{options.get('db', 0)}"
        self.client = client

    @classmethod
    def from_url(cls, url: str) -> Connection:
        try:
            return cls(redis.Redis.from_url(url))
        except ValueError:
            # The library's own message can quote part of the password.
            raise SettingError(
                f"POLITE_STORE is {hide_password(url)!r}, which is not a Redis URL such as "
                "redis://user:password@host:6379/0. Percent-encode the password."
            ) from None

    @classmethod
    def from_settings(cls, settings: BaseSettings) -> Connection:
        """Connect where scrapy-redis does."""
        from scrapy_redis.connection import get_redis_from_settings

        try:
            return cls(get_redis_from_settings(settings))
        except ValueError:
            url = hide_password(settings.get("REDIS_URL") or "")
            raise SettingError(f"REDIS_URL is {url!r}, which is not a Redis URL") from None

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        try:
            yield self.client
        except (redis.RedisError, OSError) as error:
            message = str(error) or type(error).__name__
            if password := self._options.get("password"):
                message = message.replace(str(password), "***")
            raise Unreachable(message) from None

    def close(self) -> None:
        self.client.connection_pool.disconnect()


class RedisBackend:
    def __init__(self, connection: Connection, prefix: str) -> None:
        self.name = connection.name
        self._connection = connection
        self._prefix = f"{prefix}key:"
        self._script = connection.client.register_script(_SWAP)

    def swap(self, swaps: Sequence[Swap], earliest: float, latest: float) -> Swapped:
        arguments: list[str | float] = [earliest, latest]
        for swap in swaps:
            arguments += swap.expected, swap.new, max(ceil(swap.keep_for * 1000), 1)
        with self._connection.reaching():
            whole, micro, *found = self._script([self._prefix + s.key for s in swaps], arguments)
        now = int(whole) + int(micro) / 1e6
        return Swapped(now, [text.decode(errors="replace") for text in found[0]] if found else None)

    def keys(self) -> list[str]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix) + "*"
        with self._connection.reaching() as client:
            names = set(client.scan_iter(match=pattern, count=1000))
        return [name.decode(errors="replace")[len(self._prefix) :] for name in names]

    def close(self) -> None:
        self._connection.close()
