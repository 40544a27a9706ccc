"""Measures how late our own loop runs, which a response time cannot be told apart from."""

from scrapy_polite._util.clock import Alarm, Clock

LOOK_EVERY = 0.05
# The loop's timers are this coarse even when it is idle.
TIMER_SLACK = 0.002
WEIGHT = 0.2


class LoopLag:
    """Its timer runs only for as long as answers keep calling `read`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lag = 0.0
        self._due: float | None = None
        self._alarm = Alarm(clock, self._look)

    def read(self) -> float:
        if self._due is None:
            self._due = self._clock.seconds() + LOOK_EVERY
            self._alarm.ring_within(LOOK_EVERY)
        return self._lag

    def close(self) -> None:
        self._due = 0.0
        self._alarm.cancel()

    def _look(self) -> None:
        late = self._clock.seconds() - (self._due or 0.0) - TIMER_SLACK
        self._lag += WEIGHT * (max(late, 0.0) - self._lag)
        self._due = None
