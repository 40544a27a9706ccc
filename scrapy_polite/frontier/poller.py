"""When a worker next calls Redis unasked. All of this runs in the link's thread.

A worker that had news, or was first to find that something had come due, keeps watch: it calls
again at the next free time. A worker that came too late leaves the next free time to the winner,
and only polls. So a key that frees up costs about one call, however large the fleet.
"""

from __future__ import annotations

import random
from collections.abc import Callable

from scrapy_polite._scrapy.start_urls import StartUrls
from scrapy_polite.frontier.exchange import Exchange
from scrapy_polite.frontier.messages import Reply

# How often a worker with room to spare looks for work that others have queued.
POLL_EVERY = 0.4
SLOWEST_POLL = 2.0
# The worker that last used a key wakes this much later for it, so that its peers get their share.
HANDICAP = 0.002


class Poller:
    """Runs the exchange for the Redis scheduler's link, and says how long to rest afterwards."""

    def __init__(
        self,
        exchange: Exchange,
        start_urls: StartUrls | None,
        lease: float,
        tell: Callable[[Reply], None],
    ) -> None:
        self._exchange = exchange
        self._start_urls = start_urls
        self._lease = lease
        self._tell = tell
        self._poll_every = POLL_EVERY
        self._is_racing = False

    def work(self) -> float | None:
        """Blocks. Returns how long the thread may rest."""
        exchange, start_urls = self._exchange, self._start_urls
        while not exchange.has_left:
            reply = exchange.sync()
            is_hungry = (exchange.want > 0 or not reply.pending) and reply.full_for is None
            if start_urls is not None and is_hungry and not exchange.is_leaving:
                start_urls.fetch(is_urgent=not reply.pending)
            self._tell(reply)
            if not (exchange.is_leaving or exchange.is_behind):
                return self._rest_after(reply)
        if start_urls is not None:
            start_urls.put_back()
        return None

    def _rest_after(self, reply: Reply) -> float:
        was_in_vain = not (reply.had_news or reply.leased or reply.found_due)
        has_lost, self._is_racing = self._is_racing and was_in_vain and reply.peers, False
        # Idle workers slow down until, between them, they poll as often as two would.
        slowest = min(POLL_EVERY * max(reply.peers + 1, 2) / 2, SLOWEST_POLL)
        self._poll_every = min(2 * self._poll_every, slowest) if was_in_vain else POLL_EVERY
        rest = min(self._poll_every * random.uniform(0.5, 1.5), self._lease / 4)
        if self._exchange.overflow.is_too_long:
            return rest
        if self._exchange.want and reply.free_keys:
            return 0.0
        if self._exchange.want and reply.next_in is not None and not has_lost:
            self._is_racing = reply.next_in < rest
            return min(rest, reply.next_in + (HANDICAP if reply.had_news and reply.peers else 0))
        return rest
