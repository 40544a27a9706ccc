"""Logs what goes wrong with a fleet's queue, and closes the crawl if it cannot be ridden out."""

from __future__ import annotations

import logging

from scrapy_polite.crawl.context import QUEUE_FULL, QUEUE_LOST, Context
from scrapy_polite.frontier.messages import Reply
from scrapy_polite.frontier.redis_names import Names

logger = logging.getLogger("scrapy_polite")


class Trouble:
    """The Redis scheduler shows it each reply. A trouble is logged when it begins."""

    def __init__(self, context: Context, names: Names) -> None:
        self._context = context
        self._names = names
        self._before = Reply()

    def warn_of_eviction(self, policy: str) -> None:
        if policy.startswith("allkeys"):
            logger.warning(
                "Redis has maxmemory-policy %s, so it may evict the queue when it is full. "
                "Set it to noeviction.",
                policy,
            )

    def note(self, reply: Reply) -> None:
        before, self._before = self._before, reply
        if reply.reclaimed:
            logger.warning("Took back %d requests from a worker that fell silent", reply.reclaimed)
        if reply.repeated:
            message = "Redis was flushed or has older data, so %d requests are queued again"
            logger.warning(message, reply.repeated)
        if reply.is_mending and not before.is_mending:
            logger.warning("Redis has lost track of some requests, which are being queued again")
        if reply.is_lost and not before.is_lost:
            logger.error(
                "Redis has lost the queue, or a part of it. What is left is still fetched."
            )
        if reply.full_for is None:
            if before.full_for is not None:
                logger.info("Redis has room again")
            return
        if before.full_for is None:
            logger.warning(
                "Redis has reached its maxmemory. Its queue is still fetched, and new requests "
                "wait in this worker until there is room."
            )
        limit = self._context.config.keys.default.rule.give_up_after
        if limit is not None and reply.full_for > limit:
            self._context.stop(
                QUEUE_FULL,
                f"Redis has had no room for new requests for {reply.full_for:.0f} s. Raise its "
                "maxmemory, and run the crawl again",
            )

    def close_if_lost(self) -> bool:
        """Not by raising CloseSpider, which loses to a RedisSpider's DontCloseSpider."""
        if self._before.is_lost:
            self._context.stop(
                QUEUE_LOST,
                "Pages may be missing, since Redis has lost requests. Run it with appendonly yes "
                "and maxmemory-policy noeviction. To start over, run once with "
                "SCHEDULER_FLUSH_ON_START. To accept the loss, give Redis the command "
                f"HDEL {self._names.meta} lost",
            )
        return self._before.is_lost

    def explain_set_aside(self) -> None:
        """Called as the crawl closes, for whatever reason."""
        if not self._before.has_set_aside:
            return
        advice = "run the crawl again"
        if self._context.is_queue_saved:
            advice = (
                "start over with SCHEDULER_FLUSH_ON_START. To accept the loss instead, give Redis "
                f"the command HDEL {self._names.meta} has_set_aside"
            )
        logger.error(
            "Pages are missing, since requests that killed their workers or could not be read were "
            "set aside in %s. Mend the cause, such as a renamed callback, and %s",
            self._names.set_aside,
            advice,
        )
