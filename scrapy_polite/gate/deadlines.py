"""Takes a request out of its line when its time is up, or when its turn would come too late."""

from __future__ import annotations

from collections.abc import Callable

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite.gate.line import Line, Ticket

# A forecast walks the whole line. So after one, a line of more than SHORT_LINE requests gets no
# other for REST_PER_FORECAST seconds per request.
SHORT_LINE, REST_PER_FORECAST = 32, 0.0002


class Deadlines:
    """The gate's helper. *turn_away* gets a ticket, the reason, and any forecast of its turn."""

    def __init__(
        self, clock: Clock, turn_away: Callable[[Ticket, str, float | None], None]
    ) -> None:
        self._clock = clock
        self._turn_away = turn_away

    def arm(self, line: Line, ticket: Ticket) -> None:
        if ticket.alarm is None:
            ticket.alarm = Alarm(
                self._clock, lambda: self._turn_away(ticket, ticket.deadline_reason, None)
            )
            line.deadlines += 1
        ticket.alarm.ring_within(ticket.deadline - self._clock.seconds())

    def disarm(self, line: Line, ticket: Ticket) -> None:
        if ticket.alarm:
            ticket.alarm.cancel()
            ticket.alarm = None
            line.deadlines -= 1

    def turn_away_the_hopeless(self, line: Line, turn_in: float, step: float) -> float | None:
        """A request whose turn is forecast to come after its deadline need not wait for that.

        If the line is still resting, this does nothing, and returns the seconds that are left.
        """
        now = self._clock.seconds()
        if len(line) > SHORT_LINE and now < line.next_forecast:
            return line.next_forecast - now
        line.next_forecast = now + len(line) * REST_PER_FORECAST
        for ticket in line.in_order():
            if now + turn_in > ticket.deadline:
                self._turn_away(ticket, ticket.deadline_reason, turn_in)
            else:
                turn_in += step
        return None
