"""A Redis server, shared by any number of machines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import ceil
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from scrapy.settings import BaseSettings

from scrapy_polite.errors import SettingError
from scrapy_polite.stores.swapping import Swap, Swapped, Unreachable

TIMEOUT = 2.0
_URL_FORM = "a Redis URL such as redis://user:password@host:6379/0. Percent-encode the password."
_BAD_OPTIONS = (ValueError, TypeError, AttributeError, redis.RedisError)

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
        pool.connection_class(**options)  # refuses an unknown option now, and does not connect
        host, port = options.get("host", "localhost"), options.get("port", 6379)
        self.name = f"redis://{options.get('path') or f'{host}:{port}'}/{options.get('db', 0)}"
        self.client = client
        self._has_answered = False

    # No message quotes the URL, or the library's words on it: in a malformed one, any part may
    # be the password.

    @classmethod
    def from_url(cls, url: str) -> Connection:
        with suppress(*_BAD_OPTIONS):
            _check_url(url)
            return cls(redis.Redis.from_url(url))
        raise SettingError(f"POLITE_STORE is not {_URL_FORM}")

    @classmethod
    def from_settings(cls, settings: BaseSettings) -> Connection:
        """Connect where scrapy-redis does."""
        from scrapy_redis.connection import get_redis_from_settings

        with suppress(*_BAD_OPTIONS):
            _check_url(settings["REDIS_URL"] or settings.getdict("REDIS_PARAMS").get("url") or "")
            return cls(get_redis_from_settings(settings))
        raise SettingError(
            "The REDIS_* settings do not describe one Redis server. Check REDIS_PARAMS, and that "
            f"any REDIS_URL is {_URL_FORM}"
        )

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Raises Unreachable, or SettingError if the server refuses us from the very start."""
        try:
            yield self.client
        except (redis.RedisError, OSError) as error:
            message = str(error) or type(error).__name__
            if password := self._options.get("password"):
                text = password.decode("latin-1") if isinstance(password, bytes) else str(password)
                message = message.replace(text, "***")
            is_denied = isinstance(error, redis.AuthenticationError | redis.ResponseError)
            if is_denied and not self._has_answered and not message.startswith("BUSY "):
                advice = "check its login, its database number and its own settings"
                raise SettingError(f"Redis refuses this client, so {advice}: {message}") from None
            raise Unreachable(message) from None
        self._has_answered = True

    def close(self) -> None:
        self.client.connection_pool.disconnect()


def _check_url(url: str) -> None:
    """The library passes over a bad path, and would take half a password for the host."""
    parts = urlsplit(url)
    has_bad_path = parts.scheme != "unix" and not re.fullmatch(r"/?[0-9]*/?", parts.path)
    if has_bad_path or "#" in url or "@" in parts.query.partition("=")[0]:
        raise ValueError


class RedisBackend:
    """Compares and swaps key states in one script call. A `Swapper` calls it from a thread."""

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
