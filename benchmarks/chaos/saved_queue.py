"""Reads what a fleet left in Redis. The layout is described in ``frontier/sync.lua``."""

from __future__ import annotations

import pickle
from typing import Any


def saved_urls(client: Any) -> set[str]:
    """Those that a later run would come to, and those that were set aside and reported.

    A request that is stored but that no queue leads to is as good as lost, so it is left out.
    """
    urls = set()
    for meta in client.scan_iter(match="*frontier:*:meta", count=1000):
        prefix = meta.removesuffix(b"meta")
        ids = {*_members(client, prefix + b"delayed"), *client.lrange(prefix + b"suspects", 0, -1)}
        for key in _members(client, prefix + b"free") + _members(client, prefix + b"waiting"):
            ids.update(_members(client, prefix + b"queue:" + key))
        for worker in _members(client, prefix + b"workers"):
            ids.update(client.smembers(prefix + b"leased:" + worker))
        requests = [data for id, data in client.hgetall(prefix + b"requests").items() if id in ids]
        requests += client.hvals(prefix + b"set_aside")
        urls |= {pickle.loads(data)["url"] for data in requests}
    return urls


def _members(client: Any, name: bytes) -> list[bytes]:
    return list(client.zrange(name, 0, -1))
