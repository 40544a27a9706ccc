"""Measures how late our own loop runs, since that delay looks like a slow response."""

from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.trips import Phase

LOOK_EVERY = 0.1
# The loop's timers are this coarse even when it is idle.
TIMER_SLACK = 0.002
WEIGHT = 0.3
# A loop that is this late has stood still: the process was suspended, or a callback blocked it.
STANDSTILL = 1.0


class LoopLag(Part):
    """`Transfers` starts its alarm, which keeps ringing for as long as any transfer runs."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._lag = 0.0  # a moving average, in seconds
        self._last_late = 0.0
        self._due: float | None = None
        self._stood_still_until = 0.0
        self._alarm = core.timers.alarm(self._look)

    def start(self) -> None:
        if self._due is None:
            self._due = self._clock.seconds() + LOOK_EVERY
            self._alarm.ring_within(LOOK_EVERY)

    def lag(self) -> float:
        """One stall delays a whole round of answers, before the average has caught up with it."""
        overdue = self._clock.seconds() - self._due - TIMER_SLACK if self._due else 0.0
        return max(self._lag, self._last_late, overdue)

    def has_stood_still_since(self, moment: float) -> bool:
        """An overdue alarm counts too, since the loop may handle a response before the alarm."""
        is_overdue = self._due is not None and self._clock.seconds() - self._due > STANDSTILL
        return is_overdue or self._stood_still_until > moment

    def _look(self) -> None:
        now = self._clock.seconds()
        late, self._due = now - (self._due or now) - TIMER_SLACK, None
        if late > STANDSTILL:
            self._stood_still_until = now
        else:
            self._last_late = max(late, 0.0)
            self._lag += WEIGHT * (self._last_late - self._lag)
        if self._trips.in_phase(Phase.SENDING):
            self.start()
