"""What may still leave once closing has begun, and what becomes of the pages that it cuts off."""

from __future__ import annotations

import asyncio
from math import inf
from typing import Any

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.asyncio import is_asyncio_available
from twisted.internet.defer import Deferred

from scrapy_polite._scrapy.engine import Send
from scrapy_polite.config import meta
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.loop_lag import TIMER_SLACK
from scrapy_polite.crawl.robots import Robots
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.errors import TransferAbandoned

# After the last download, callbacks and pipelines get at least this long to finish their pages.
SETTLING_TIME = 0.2
# With no grace, closing waits this long for all holds together.
HOLD_TIME = 10.0
# At its key's usual pace, a direct download is cut off only by a wait of more than this.
LONGEST_WAIT = 60.0
_MAY_STILL_ARRIVE = (Phase.ASLEEP, Phase.IN_ROOM, Phase.IN_LINE, Phase.SENDING)


class Closing(Part):
    """Knows until when each request may still leave, and which pages closing has left undone."""

    def __init__(self, core: Core, robots: Robots) -> None:
        super().__init__(core)
        self._robots = robots
        self._grace_ends = inf
        self._hold_time_left = HOLD_TIME
        self._held_until = 0.0  # the end of the holds that closing has agreed to wait for
        self._is_over = False  # the grace has ended
        self._transfers: dict[Request, Any] = {}  # the task or Deferred of each, under a grace
        self._requeued: set[Request] = set()
        self._last_download_at = 0.0
        self._end_of_grace = core.timers.alarm(self._abandon_transfers)
        self._settling = core.timers.alarm(self._tell_the_cut_off)

    def begin(self) -> None:
        """Start the grace, and wake the sleeping requests that would be too late to leave."""
        grace, now = self._context.config.shutdown_grace, self._clock.seconds()
        self._context.is_closing = True
        if grace is not None:
            self._grace_ends = now + grace
            self._end_of_grace.ring_within(grace)
        self._gate.lanes.stop_waiting()
        for trip in self._trips.in_phase(Phase.ASLEEP, Phase.SHELVED):
            if trip.wakeup and trip.wakes_at >= self.last_moment_after_sleep(
                trip, trip.wakes_at - now
            ):
                self._trips.wake(trip, trip.phase)

    def last_moment_after_sleep(self, trip: Trip, wait: float) -> float:
        """A short backoff is no hold. Any longer sleep is one, since the site has asked for it."""
        tries, backoff = meta.tries(trip.request), self._context.config.backoff
        is_hold = wait > (min(backoff.wait(tries - 1, 1.0), HOLD_TIME) if tries else 0)
        return self.last_moment(trip, wait, wait * is_hold)

    def last_moment(self, trip: Trip, wait: float, held_for: float) -> float:
        """The time from which the request may no longer leave, if it has *wait* seconds to wait.

        *held_for* is the part of that wait which is a hold. Once closing has begun, a request that
        can go back to the scheduler does not leave at all.
        """
        if not self._context.is_closing:
            return inf
        fetch = self._robots.fetch_of(trip)
        can_go_back = not fetch.has_direct_page if fetch else trip.is_scheduled
        if can_go_back or meta.CANARY in trip.request.meta:
            return 0.0
        if self._grace_ends != inf:
            return self._grace_ends
        # A store that is away gives no forecast, and keeps the request in its line.
        is_stuck_at = trip.since + 2 * LONGEST_WAIT if trip.phase is Phase.IN_LINE else inf
        return is_stuck_at if wait <= LONGEST_WAIT and self._allow_hold(held_for) else 0.0

    def _allow_hold(self, seconds: float) -> bool:
        """Holds that run side by side are counted once."""
        now = self._clock.seconds()
        added = now + seconds - max(self._held_until, now)
        if 0 < added <= self._hold_time_left:
            self._hold_time_left -= added
            self._held_until = now + seconds
            return True
        return added <= TIMER_SLACK

    async def cut_off(self, trip: Trip) -> None:
        """Put the page that awaits this direct download back in the saved queue.

        Nothing says which page that is, and a media pipeline shares one download among pages. So
        the caller is told only once every page that can finish has done so. The pages that are
        still in the scraper by then are those that wait for a download.
        """
        if self._context.is_queue_saved and trip.phase is not Phase.CUT_OFF:
            self._last_download_at = self._clock.seconds()
            self._settling.ring_within(SETTLING_TIME / 4)
            await self._trips.park(trip, Phase.CUT_OFF)

    async def transfer(self, request: Request, send: Send) -> Response:
        """Run the transfer so that the end of the grace can cancel it."""
        if self._context.config.shutdown_grace is None:
            return await send(request)
        if self._is_over:
            raise self._abandoned(request)
        transfer: Any = send(request)
        if is_asyncio_available():  # Scrapy gives each transfer a task of its own
            self._transfers[request] = asyncio.current_task()
        else:
            self._transfers[request] = transfer = Deferred.fromCoroutine(transfer)
        try:
            response: Response = await transfer
        except (Exception, asyncio.CancelledError):
            if self._is_over:
                raise self._abandoned(request) from None
            raise
        finally:
            del self._transfers[request]
        return response

    def _tell_the_cut_off(self) -> None:
        now = self._clock.seconds()
        if self._trips.in_phase(*_MAY_STILL_ARRIVE) and not self._is_over:
            self._last_download_at = now
        if now - self._last_download_at < SETTLING_TIME:
            self._settling.ring_within(SETTLING_TIME / 4)
            return
        for page in sorted(self._engine.in_scraper() - self._requeued, key=lambda page: page.url):
            self._requeued.add(page)
            if self._context.is_idempotent(page):
                self._engine.schedule(meta.copy_to_requeue(page))
        for trip in self._trips.in_phase(Phase.CUT_OFF):
            self._trips.wake(trip, Phase.CUT_OFF)

    def _abandoned(self, request: Request) -> TransferAbandoned:
        return TransferAbandoned(
            f"{request} was not complete {self._context.config.shutdown_grace:g} s after closing "
            "began (POLITE_SHUTDOWN_GRACE)"
        )

    def _abandon_transfers(self) -> None:
        self._is_over = True
        for transfer in list(self._transfers.values()):
            transfer.cancel()
