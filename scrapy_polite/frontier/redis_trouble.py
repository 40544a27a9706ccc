"""Logs what goes wrong with a fleet's queue, and closes the crawl if it cannot be ridden out."""

from __future__ import annotations

import logging

from scrapy_polite.crawl.context import QUEUE_FULL, QUEUE_LOST, Context
from scrapy_polite.frontier.messages import Reply
from scrapy_polite.frontier.redis_names import Names

logger = logging.getLogger("scrapy_polite")


def log_first(reply: Reply, eviction_policy: str) -> None:
    if eviction_policy.startswith("allkeys"):
        logger.warning(
            "Redis has maxmemory-policy %s, so it may evict the queue when it is full. "
            "Set it to noeviction.",
            eviction_policy,
        )
    if reply.total:
        logger.info("Resuming crawl (%d requests scheduled)", reply.total)


def log_changes(before: Reply, reply: Reply) -> None:
    """A trouble is logged when it begins, and not for as long as it lasts."""
    if reply.reclaimed:
        logger.warning("Took back %d requests from a worker that fell silent", reply.reclaimed)
    if reply.is_mending and not before.is_mending:
        logger.warning("Redis has lost track of some requests, which are being queued again")
    if reply.is_lost and not before.is_lost:
        logger.error("Redis has lost the queue, or a part of it. What is left is still fetched.")
    if reply.full_for is not None and before.full_for is None:
        logger.warning(
            "Redis has reached its maxmemory. Its queue is still fetched, and new requests "
            "wait in this worker until there is room."
        )
    if reply.full_for is None and before.full_for is not None:
        logger.info("Redis has room again")


def close_if_full(context: Context, reply: Reply) -> None:
    limit = context.config.keys.default.rule.give_up_after
    if limit is not None and reply.full_for is not None and reply.full_for > limit:
        context.stop(
            QUEUE_FULL,
            f"Redis has had no room for new requests for {reply.full_for:.0f} s. Raise its "
            "maxmemory, and run the crawl again",
        )


def close_as_lost(context: Context, names: Names) -> None:
    """This raises no CloseSpider, which would lose to a RedisSpider's DontCloseSpider."""
    context.stop(
        QUEUE_LOST,
        "Pages may be missing, since Redis has lost requests. Run it with appendonly yes "
        "and maxmemory-policy noeviction. To start over, run once with "
        "SCHEDULER_FLUSH_ON_START. To accept the loss, give Redis the command "
        f"HDEL {names.prefix}meta lost",
    )


def explain_set_aside(context: Context, names: Names) -> None:
    advice = "run the crawl again"
    if context.is_queue_saved:
        advice = (
            "start over with SCHEDULER_FLUSH_ON_START. To accept the loss instead, give Redis "
            f"the command HDEL {names.prefix}meta has_set_aside"
        )
    logger.error(
        "Pages are missing, since requests that killed their workers or could not be read were "
        "set aside in %s. Mend the cause, such as a renamed callback, and %s",
        f"{names.prefix}set_aside",
        advice,
    )
