"""Keeps one page that hangs from stopping the rest of its site until it times out."""

from scrapy_polite._util.clock import Clock, Patrol
from scrapy_polite.crawl.trips import Phase, Trips
from scrapy_polite.gate.gate import Gate
from scrapy_polite.policy import turns

LOOK_EVERY = 1.0


class Stalls:
    """One timer looks at all running transfers. It stops when there are none."""

    def __init__(self, clock: Clock, trips: Trips, gate: Gate) -> None:
        self._clock = clock
        self._trips = trips
        self._gate = gate
        self._patrol = Patrol(clock, LOOK_EVERY, self._look)
        trips.listen(self._patrol.ask, Phase.SENDING)

    def close(self) -> None:
        self._patrol.close()

    def _look(self) -> None:
        for trip in self._trips.in_phase(Phase.SENDING):
            permit = trip.permit
            if trip.headers is not None or permit is None or permit.reading:
                continue
            state = self._gate.store.peek(permit.ticket.key)
            if state and any(
                lane.id == permit.lane and not lane.is_stalled for lane in state.lanes
            ):
                self._patrol.ask()
                if self._clock.seconds() - trip.since > turns.stalls_after(state):
                    self._gate.lanes.note_stall(permit, self._gate.changed)
