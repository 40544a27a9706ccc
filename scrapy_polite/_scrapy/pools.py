"""The connection pools of Twisted and aiohttp, which would resend or queue below our gate."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Connection:
    """What one transfer asks of its pool, and what it gets."""

    must_be_new: bool = False
    is_reused: bool = False


_current = ContextVar[Connection]("connection")


def watch_next_connection(handlers: Any, *, must_be_new: bool) -> Connection:
    """Call this just before a transfer, from the coroutine that runs the transfer."""
    get_handler = getattr(handlers, "_get_handler", lambda _: None)
    found = [*map(get_handler, ("http", "https"))]
    for handler in found:
        # scrapy-zyte-api builds the handler for plain requests when it first needs it.
        found += getattr(handler, "_iter_fallback_handlers", tuple)()
        if getattr(pool := getattr(handler, "_pool", None), "retryAutomatically", False):
            _take_over_twisted(pool)
        if getattr(session := getattr(handler, "_session", None), "_retry_connection", False):
            _take_over_aiohttp(session)
    _current.set(connection := Connection(must_be_new))
    return connection


def _take_over_twisted(pool: Any) -> None:
    """If a kept connection drops, Twisted would send a GET again at once."""
    get_any = pool.getConnection

    def get_connection(key: Any, endpoint: Any) -> Any:
        connection = _current.get(Connection())
        if connection.must_be_new:
            return pool._newConnection(key, endpoint)
        kept = pool._connections.get(key, ())
        connection.is_reused = any(each.state == "QUIESCENT" for each in kept)
        return get_any(key, endpoint)

    pool.getConnection, pool.retryAutomatically = get_connection, False


def _take_over_aiohttp(session: Any) -> None:
    """aiohttp would resend as Twisted does, and its pool has a limit on connections.

    A request past that limit would queue in the pool, and could leave during a hold. The gate
    counts the requests in flight, so the limit is switched off.
    """
    connector = session.connector
    get_kept = connector._get

    async def get_kept_connection(*arguments: Any) -> Any:
        connection = _current.get(Connection())
        kept = None if connection.must_be_new else await get_kept(*arguments)
        connection.is_reused = kept is not None
        return kept

    connector._get, session._retry_connection = get_kept_connection, False
    connector._limit = connector._limit_per_host = 0
