"""One script for each fault that a finite crawl meets, with the endings that the docs promise."""

from __future__ import annotations

import resource
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from random import Random
from time import sleep

from benchmarks.chaos.finite import MAX_TIME, REFUSED, FiniteCrawl
from benchmarks.chaos.records import Ending
from benchmarks.chaos.store import counted_memory
from benchmarks.harness import servers
from benchmarks.harness.contenders import ADDON, FLEET
from benchmarks.harness.crawl import Settings, wait_until
from benchmarks.harness.relay import Relay
from scrapy_polite.config.set_up import QUEUE_FILE

FINISHED, LOST, FULL = "finished", "polite_queue_lost", "polite_queue_full"
# The queue's journal is past this size by the time of the fault. The log and the events are not.
MAX_FILE_BYTES = 100_000
EVICTION_STEP_BYTES = 500


def older_snapshot(crawl: FiniteCrawl) -> None:
    redis, settings = _fleet(crawl, "--appendonly", "no")
    workers = crawl.start(settings, workers=2)
    crawl.go_on_a_while()
    redis.client.save()
    crawl.go_on_a_while()
    crawl.stack.enter_context(servers.restarted(redis))
    crawl.end(workers, FINISHED)


def eviction(crawl: FiniteCrawl) -> None:
    """The limit sinks until Redis has evicted a few keys of its own choice."""
    redis, settings = _fleet(crawl, "--maxmemory-policy", "allkeys-lru")
    workers = crawl.start(settings, workers=2)
    crawl.go_on_a_while()
    wanted, limit = crawl.random.randint(2, 8), counted_memory(redis)
    while redis.client.info("stats")["evicted_keys"] < wanted:
        limit -= EVICTION_STEP_BYTES
        crawl.require(limit > 0, "have a key evicted")
        redis.client.config_set("maxmemory", limit)
    redis.client.config_set("maxmemory", 0)
    crawl.end(workers, FINISHED, LOST)


def flush_under_a_redis_spider(crawl: FiniteCrawl) -> None:
    redis, settings = _fleet(crawl)
    redis.client.rpush("from_redis:start_urls", *crawl.start_urls)
    workers = crawl.start(settings, workers=2, spider="from_redis")
    crawl.go_on_a_while()
    redis.client.flushall()
    crawl.end(workers, LOST)


def full_redis(crawl: FiniteCrawl) -> None:
    """There is no room until the workers have closed. The next run must fetch the rest."""
    redis, settings = _fleet(crawl)
    workers = crawl.start({**settings, "POLITE_GIVE_UP_AFTER": 3}, workers=2)
    crawl.go_on_a_while()
    redis.client.config_set("maxmemory", counted_memory(redis) // 2)
    crawl.end(workers, FULL)
    redis.client.config_set("maxmemory", 0)
    crawl.end(crawl.start(settings), FINISHED)


def distant_redis(crawl: FiniteCrawl) -> None:
    redis, settings = _fleet(crawl)
    far = crawl.stack.enter_context(Relay(redis.port, round_trip=0.02))
    settings["REDIS_URL"] = f"redis://127.0.0.1:{far.port}/0"
    crawl.end(crawl.start(settings, workers=2), FINISHED)


def duplicate_when_idle(crawl: FiniteCrawl) -> None:
    _, settings = _fleet(crawl)
    crawl.end(crawl.start(settings, workers=2, spider="repeater"), FINISHED)


def full_disk(crawl: FiniteCrawl) -> None:
    if sys.platform != "linux":
        return  # only Linux can change another process's limits
    (process,) = crawl.start(_jobdir(crawl))
    crawl.go_on_a_while()
    pid, kind = process.process.pid, resource.RLIMIT_FSIZE
    soft, hard = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (MAX_FILE_BYTES, hard))
    crawl.require(wait_until(lambda: "disk refuses" in process.log, MAX_TIME), "fill its disk")
    sleep(1)
    resource.prlimit(pid, kind, (soft, hard))
    crawl.end([process], FINISHED)


def kill_and_resume(crawl: FiniteCrawl) -> None:
    for _ in range(3):
        _run_and_kill(crawl)
    crawl.end(crawl.start(_jobdir(crawl)), FINISHED)


def damaged_queue_file(crawl: FiniteCrawl) -> None:
    """The crawl was closed in good order, and then the file lost its second half."""
    (process,) = crawl.start({**_jobdir(crawl), "CLOSESPIDER_PAGECOUNT": 100})
    crawl.end([process], "closespider_pagecount")
    queue = crawl.folder / "jobdir" / QUEUE_FILE
    queue.write_bytes(queue.read_bytes()[: queue.stat().st_size // 2])
    crawl.end(crawl.start(_jobdir(crawl)), REFUSED, LOST)


def lost_journal(crawl: FiniteCrawl) -> None:
    """The crawl was killed, and JOBDIR was then copied without SQLite's write-ahead log."""
    _run_and_kill(crawl)
    (crawl.folder / "jobdir" / f"{QUEUE_FILE}-wal").unlink()
    crawl.end(crawl.start(_jobdir(crawl)), FINISHED, REFUSED, LOST)


FAULTS: dict[str, Callable[[FiniteCrawl], None]] = {
    "A restart from an older snapshot": older_snapshot,
    "Eviction by allkeys-lru": eviction,
    "FLUSHALL under a RedisSpider": flush_under_a_redis_spider,
    "maxmemory to the end, then a run with room": full_redis,
    "Redis 20 ms away": distant_redis,
    "A duplicate from spider_idle": duplicate_when_idle,
    "JOBDIR's disk full for a second": full_disk,
    "JOBDIR resumed after three kills": kill_and_resume,
    "JOBDIR's queue file damaged": damaged_queue_file,
    "JOBDIR's write-ahead log lost after a kill": lost_journal,
}


def run_finite_crawls(parent: Path, seed: int) -> dict[str, list[Ending]]:
    return {name: run_finite_crawl(parent, script, seed) for name, script in FAULTS.items()}


def run_finite_crawl(
    parent: Path, script: Callable[[FiniteCrawl], None], seed: int
) -> list[Ending]:
    (folder := parent / script.__name__).mkdir()
    with ExitStack() as stack:
        script(crawl := FiniteCrawl(stack, folder, Random(f"{seed} {script.__name__}")))
    return crawl.endings


def _fleet(crawl: FiniteCrawl, *options: str) -> tuple[servers.Redis, Settings]:
    redis = crawl.stack.enter_context(servers.redis(crawl.folder, *options))
    return redis, {**FLEET, **redis.settings, "POLITE_LEASE": 5}


def _jobdir(crawl: FiniteCrawl) -> Settings:
    return {**ADDON, "JOBDIR": str(crawl.folder / "jobdir")}


def _run_and_kill(crawl: FiniteCrawl) -> None:
    (process,) = crawl.start(_jobdir(crawl))
    crawl.go_on_a_while()
    process.kill()
