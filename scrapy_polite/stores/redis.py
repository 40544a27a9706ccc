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
from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError, NoPermissionError
from redis.retry import Retry
from scrapy.settings import BaseSettings

from scrapy_polite.errors import SettingError
from scrapy_polite.stores.records import Record
from scrapy_polite.stores.swapping import Swap, Swapped, Unreachable

TIMEOUT = 2.0
_TIMEOUTS = ("socket_timeout", "socket_connect_timeout")  # unless the user gives them
# The library's own retries could run a script twice, and our replies hold pickles.
_FIXED_OPTIONS: dict[str, Any] = {
    "retry": Retry(NoBackoff(), 0),
    "retry_on_timeout": False,
    "decode_responses": False,
}
_URL_FORM = "a Redis URL such as redis://user:password@host:6379/0. Percent-encode the password."
_CLUSTER_ERRORS = (AskError, ClusterCrossSlotError, ClusterDownError)
_BAD_OPTIONS = (ValueError, TypeError, AttributeError, redis.RedisError)

# Redis gives these errors for a while, when it is busy, full or failing over.
_PASSING = re.compile(r"^BUSY |read only replica|maxmemory|MASTERDOWN|NOREPLICAS|MISCONF|UNBLOCKED")
_ON_A_REPLICA = re.compile("read only replica|MASTERDOWN")
_CLUSTER = (
    "it is a node of a Redis Cluster, which scrapy-polite cannot use. Give it one Redis server, "
    "which may have replicas."
)

# Begins each of our scripts. Redis's own message for a call that fails names no command or key.
_PRELUDE = """
local function checked(result, command, key)
  if type(result) == 'table' and result.err then
    error({err = result.err .. ' (at ' .. command .. ' ' .. (key or '') .. ')'})
  end
  return result
end

local function call(command, ...)
  return checked(redis.pcall(command, ...), command, (...))
end

-- At maxmemory, Redis refuses a script only if its first write adds memory. So this must be the
-- first write. If there is no room, a harmless deletion lets the script go on, to free some.
local function had_room_for(command, key, ...)
  local result = redis.pcall(command, key, ...)
  if type(result) == 'table' and result.err and string.find(result.err, 'OOM') then
    call('DEL', key .. ':nothing')
    call(command, key, ...)
    return false
  end
  checked(result, command, key)
  return true
end
"""

# Redis 6 cannot report a table that a script raises, so each script returns its error instead.
_REPORTING = """
local is_done, result = pcall(script)
if is_done then return result end
return {err = type(result) == 'table' and result.err or result}
"""
# ARGV: the earliest and latest time, then for each key its expected text, new text and life in ms.
_SWAP = """
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local holds = now >= tonumber(ARGV[1]) and now <= tonumber(ARGV[2])
local found = {}
for n, key in ipairs(KEYS) do
  found[n] = call('GET', key) or ''
  holds = holds and found[n] == ARGV[3 * n]
end
if not holds then return {clock[1], clock[2], found} end
for n, key in ipairs(KEYS) do
  if ARGV[3 * n + 1] ~= '' then
    had_room_for('SET', key, ARGV[3 * n + 1], 'PX', ARGV[3 * n + 2])
  end
end
return {clock[1], clock[2]}
"""
# Records need no more rights than the keys' states do. ARGV: each record's text and life in ms.
_PUT = "for n, key in ipairs(KEYS) do call('SET', key, ARGV[2 * n - 1], 'PX', ARGV[2 * n]) end"
_GET = """
local found = {}
for n, key in ipairs(KEYS) do found[n] = call('GET', key) or '' end
return found
"""
RECORDS_PER_READ = 250


class Connection:
    """The Redis client of a store or a fleet's queue. It connects on first use.

    It fails fast, and never repeats a command by itself. Every call goes inside `reaching`.
    """

    def __init__(self, client: Any) -> None:
        pool = client.connection_pool
        # The options are set on the pool, which a Sentinel set-up brings ready-made.
        self._options = options = pool.connection_kwargs
        options.update({name: options.get(name) or TIMEOUT for name in _TIMEOUTS}, **_FIXED_OPTIONS)
        pool.connection_class(**options)  # refuses an unknown option now, and does not connect
        host, port = options.get("host", "localhost"), options.get("port", 6379)
        place, database = options.get("path") or f"{host}:{port}", options.get("db", 0)
        service = getattr(pool, "service_name", None)
        self.name = (
            f"redis+sentinel://{service}/{database}" if service else f"redis://{place}/{database}"
        )
        self.client = client
        self.eviction_policy: str | None = None  # known after the first call
        self._has_answered = False

    # No message quotes the URL, or the library's words on it, since any part of a malformed URL
    # may be the password.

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
            params = settings.getdict("REDIS_PARAMS")
            _check_url(settings["REDIS_URL"] or params.get("url") or "")
            ours = {name: settings[name] for name in settings if str(name).startswith("REDIS_")}
            ours["REDIS_PARAMS"] = dict.fromkeys(_TIMEOUTS, TIMEOUT) | params
            return cls(get_redis_from_settings(BaseSettings(ours)))
        raise SettingError(
            "The REDIS_* settings do not describe one Redis server. Check REDIS_PARAMS, and that "
            f"any REDIS_URL is {_URL_FORM}"
        )

    def script(self, source: str) -> Any:
        return self.client.register_script(
            f"{_PRELUDE}local function script()\n{source}\nend{_REPORTING}"
        )

    @contextmanager
    def reaching(self, *keys: str) -> Iterator[Any]:
        """Raises Unreachable, or SettingError if the server refuses us from the very start.

        *keys* are the patterns of the keys that the caller needs, for that error's message.
        """
        try:
            if self.eviction_policy is None:
                self._inspect()
            yield self.client
        except (redis.RedisError, OSError) as error:
            raise self._explained(error, keys) from None
        self._has_answered = True

    def _inspect(self) -> None:
        try:
            facts = self.client.info()
        except redis.ResponseError as error:
            if _PASSING.search(str(error)):
                raise
            facts = {}  # an ACL or a proxy may not allow INFO, and we can do without it
        if facts.get("cluster_enabled"):
            raise SettingError(f"{self.name} is refused: {_CLUSTER}")
        self.eviction_policy = str(facts.get("maxmemory_policy", ""))

    def _explained(self, error: Exception, keys: Sequence[str]) -> Exception:
        message = str(error) or type(error).__name__
        if password := self._options.get("password"):
            text = password.decode("latin-1") if isinstance(password, bytes) else str(password)
            message = message.replace(text, "***")
        if isinstance(error, _CLUSTER_ERRORS):
            return SettingError(f"{self.name} is refused: {_CLUSTER}")
        if isinstance(error, redis.ReadOnlyError) or _ON_A_REPLICA.search(message):
            self.close()  # after a failover, a new connection may lead to the new primary
            return Unreachable("it is now a replica, and its address must lead to the new primary")
        if keys and isinstance(error, NoPermissionError) and "key" in message:
            message += f". Its ACL must allow {' '.join(f'~{key}' for key in keys)}"
        if "CERTIFICATE_VERIFY_FAILED" in message and not self._has_answered:
            advice = "Name its authority with ssl_ca_certs, in the URL or in REDIS_PARAMS"
            return SettingError(
                f"The certificate of {self.name} is not trusted. {advice}: {message}"
            )
        is_denied = isinstance(error, redis.AuthenticationError | redis.ResponseError)
        if is_denied and not self._has_answered and not _PASSING.search(message):
            advice = "check its login, its rights, its database number and its own settings"
            return SettingError(f"Redis refuses this client, so {advice}: {message}")
        return Unreachable(message)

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
        self._prefix, self._records_prefix = f"{prefix}key:", prefix
        self._script = connection.script(_SWAP)

    def swap(self, swaps: Sequence[Swap], earliest: float, latest: float) -> Swapped:
        arguments: list[str | float] = [earliest, latest]
        for swap in swaps:
            arguments += swap.expected, swap.new, _milliseconds(swap.keep_for)
        with self._connection.reaching(f"{self._prefix}*"):
            whole, micro, *found = self._script([self._prefix + s.key for s in swaps], arguments)
        now = int(whole) + int(micro) / 1e6
        return Swapped(now, [text.decode(errors="replace") for text in found[0]] if found else None)

    def keys(self) -> list[str]:
        return self._names_after(self._prefix)

    def put_records(self, records: Sequence[Record]) -> None:
        names = [self._records_prefix + record.name for record in records]
        arguments = [part for r in records for part in (r.text, _milliseconds(r.keep_for))]
        with self._connection.reaching(f"{self._records_prefix}*"):
            self._connection.script(_PUT)(names, arguments)

    def read_records(self, kind: str, first: str = "") -> dict[str, str]:
        prefix, get, texts = self._records_prefix + kind, self._connection.script(_GET), []
        names = [name for name in self._names_after(prefix) if name >= first]
        with self._connection.reaching(f"{prefix}*"):
            for start in range(0, len(names), RECORDS_PER_READ):
                texts += get([prefix + name for name in names[start : start + RECORDS_PER_READ]])
        found = zip(names, texts, strict=True)
        return {name: text.decode(errors="replace") for name, text in found if text}

    def close(self) -> None:
        self._connection.close()

    def _names_after(self, prefix: str) -> list[str]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", prefix) + "*"
        with self._connection.reaching() as client:
            names = set(client.scan_iter(match=pattern, count=1000))
        return [name.decode(errors="replace")[len(prefix) :] for name in names]


def _milliseconds(seconds: float) -> int:
    return max(ceil(seconds * 1000), 1)
