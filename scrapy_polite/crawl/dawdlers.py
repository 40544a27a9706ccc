"""Keeps a request that another middleware holds on to from blocking what that one waits for."""

from scrapy_polite._util.clock import Clock, Patrol
from scrapy_polite.crawl.transfers import Transfers
from scrapy_polite.crawl.trips import Phase, Trip, Trips
from scrapy_polite.gate.gate import Gate
from scrapy_polite.gate.line import Permit

# A middleware that keeps a request for longer may be waiting for another request, such as a login.
DAWDLING_AFTER = 0.05
# A middleware after the throttle may be fetching the page by its own means, and so needs the lane.
# But one that takes this long may be waiting for a scheduled request, which needs the lane too.
MAX_TIME_AFTER_THROTTLE = 5.0

_IN_A_MIDDLEWARE = (Phase.APPROACHING, Phase.REFRESHING, Phase.CLEARED, Phase.RETURNING)


class Dawdlers:
    """One timer serves all trips. It runs while any of them is in a middleware."""

    def __init__(self, clock: Clock, trips: Trips, gate: Gate, transfers: Transfers) -> None:
        self._clock = clock
        self._trips = trips
        self._gate = gate
        self._transfers = transfers
        self._patrol = Patrol(clock, DAWDLING_AFTER, self._look)

    def start(self) -> None:
        self._trips.listen(self._patrol.ask, *_IN_A_MIDDLEWARE)

    def close(self) -> None:
        self._patrol.close()

    def _look(self) -> None:
        for trip in self._trips.in_phase(*_IN_A_MIDDLEWARE):
            lasted, permit = self._clock.seconds() - trip.since, trip.permit
            if trip.phase is Phase.APPROACHING and lasted >= DAWDLING_AFTER:
                self._trips.move(trip, Phase.DAWDLING)
            elif permit and not permit.reading and self._is_in_the_way(trip, permit, lasted):
                if trip.phase is not Phase.RETURNING:
                    self._trips.move(trip, Phase.ASIDE)
                self._transfers.release(trip, None)
            elif not (permit and permit.reading):
                self._patrol.ask()

    def _is_in_the_way(self, trip: Trip, permit: Permit, lasted: float) -> bool:
        if lasted < DAWDLING_AFTER or trip.phase not in _IN_A_MIDDLEWARE:
            return False
        # Until the key's interval has passed, no other request could use the lane anyway.
        if permit.go and lasted >= permit.go.spacing:
            line = self._gate.lines.get(permit.ticket.key)
            is_long = trip.phase is Phase.REFRESHING or lasted >= MAX_TIME_AFTER_THROTTLE
            if is_long or (line and line.has_direct()):
                return True
        return self._gate.has_direct_download_without_place()
