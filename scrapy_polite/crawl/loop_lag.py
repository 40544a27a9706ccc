"""Measures how late our own loop runs, which a response time cannot be told apart from."""

from collections.abc import Callable

from scrapy_polite._util.clock import Clock, Patrol

LOOK_EVERY = 0.1
# The loop's timers are this coarse even when it is idle.
TIMER_SLACK = 0.002
WEIGHT = 0.3
# A loop that is this late has stood still: the process was suspended, or a callback blocked it.
STANDSTILL = 1.0


class LoopLag:
    """`Transfers` starts its timer, which runs for as long as *is_needed* says so."""

    def __init__(self, clock: Clock, is_needed: Callable[[], object]) -> None:
        self.lag = 0.0
        self._clock = clock
        self._is_needed = is_needed
        self._due: float | None = None
        self._stood_still_until = 0.0
        self._patrol = Patrol(clock, LOOK_EVERY, self._look)

    def start(self) -> None:
        if self._due is None:
            self._due = self._clock.seconds() + LOOK_EVERY
            self._patrol.ask()

    def has_stood_still_since(self, moment: float) -> bool:
        """The answer that came meanwhile may be handled before our timer is."""
        is_overdue = self._due is not None and self._clock.seconds() - self._due > STANDSTILL
        return is_overdue or self._stood_still_until > moment

    def close(self) -> None:
        self._patrol.close()

    def _look(self) -> None:
        now = self._clock.seconds()
        late, self._due = now - (self._due or now) - TIMER_SLACK, None
        if late > STANDSTILL:
            self._stood_still_until = now
        else:
            self.lag += WEIGHT * (max(late, 0.0) - self.lag)
        if self._is_needed():
            self.start()
