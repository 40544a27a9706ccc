"""The long run's Redis: a primary and a replica behind one address, and what befalls them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from random import Random
from time import monotonic

from benchmarks.chaos.records import Records
from benchmarks.harness import servers
from benchmarks.harness.crawl import CrawlError, Settings, wait_until
from benchmarks.harness.relay import Relay

OPTIONS = "--repl-diskless-sync-delay", "0", "--maxmemory-policy", "noeviction"
# The keys that can be built again from the requests: each kind alone, and then all at once.
REBUILDABLE = ["queue:*", "free", "waiting", "places", "leased:*"]
MAX_REPLICATION_TIME = 60


class Store:
    """The run calls one method for each fault, which is noted in *records*."""

    def __init__(self, stack: ExitStack, folder: Path, records: Records, random: Random) -> None:
        self.primary = stack.enter_context(servers.redis(folder, *OPTIONS))
        follows = "--replicaof", "127.0.0.1", str(self.primary.port)
        self._replica = stack.enter_context(servers.redis(folder, *OPTIONS, *follows))
        self._address = stack.enter_context(Relay(self.primary.port))
        self._records = records
        self._random = random
        self._deletions = cycle([*([pattern] for pattern in REBUILDABLE), REBUILDABLE])
        self._since = 0.0
        self._wait_for_replica()

    @property
    def settings(self) -> Settings:
        return {"REDIS_URL": f"redis://127.0.0.1:{self._address.port}/0"}

    def freeze(self) -> None:
        self._since = monotonic()
        self.primary.freeze()

    def thaw(self) -> None:
        self.primary.thaw()
        self._records.freezes.append((self._since, monotonic()))

    def fail_over(self) -> None:
        """The old primary stays up as the replica, and keeps its open connections."""
        self._wait_for_replica()
        old, new, since = self.primary, self._replica, monotonic()
        old.client.execute_command("FAILOVER")
        _wait_for(lambda: new.client.info("replication")["role"] == "master", "take over")
        self.primary, self._replica, self._address.target = new, old, new.port
        self._records.failovers.append((since, monotonic()))

    def fill(self) -> None:
        """Either at the brim, where room comes and goes, or far over it."""
        self._since = monotonic()
        limit = counted_memory(self.primary) // self._random.choice([1, 2])
        self.primary.client.config_set("maxmemory", limit)

    def make_room(self) -> None:
        self.primary.client.config_set("maxmemory", 0)
        self._records.full_spells.append((self._since, monotonic()))

    def delete_keys(self) -> None:
        client = self.primary.client
        patterns = [f"*frontier:*:{pattern}" for pattern in next(self._deletions)]
        names = [name for pattern in patterns for name in client.keys(pattern)]
        self._records.deleted_keys.append(client.unlink(*names) if names else 0)

    def _wait_for_replica(self) -> None:
        def is_online() -> bool:
            facts = self.primary.client.info("replication")
            return bool(facts.get("slave0", {}).get("state") == "online")

        _wait_for(is_online, "catch up")


def counted_memory(server: servers.Redis) -> int:
    """The bytes that Redis compares with its maxmemory."""
    facts = server.client.info("memory")
    return int(facts["used_memory"] - facts["mem_not_counted_for_evict"])


def _wait_for(condition: Callable[[], bool], what: str) -> None:
    if not wait_until(condition, MAX_REPLICATION_TIME):
        raise CrawlError(f"The replica did not {what}")
