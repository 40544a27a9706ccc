"""Counts the requests that a room has let go and that have yet to take their lanes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf

from scrapy_polite._util.clock import Timers
from scrapy_polite.gate.gate import Gate
from scrapy_polite.gate.prospects import Forecast, Prospect

# A middleware that keeps a request for longer may be waiting for another one, such as a login. So
# the request then stops counting, and CONCURRENT_REQUESTS bounds how many follow it.
TIME_IN_MIDDLEWARES = 0.05


class Outgoing:
    """Keeps a room from letting more requests go than their key could send together.

    The room's owner makes a `claim` for each request that it lets go, and gives the room this
    class's `forecast`. The functions in `on_change` hear of each key that has lost a claim.
    """

    def __init__(self, timers: Timers, gate: Gate, *, is_direct: bool) -> None:
        self.is_direct = is_direct  # the room holds direct downloads
        self.on_change: list[Callable[[str], None]] = []
        # The owners that are in the middlewares, each with the time when its claim ends.
        self.expiring: dict[object, float] = {}
        self._clock = timers.clock
        self._gate = gate
        self._claims: dict[object, Sequence[str]] = {}
        self._counts: Counter[str] = Counter()
        self._alarm = timers.alarm(self._drop_the_expired)

    def __contains__(self, owner: object) -> bool:
        return owner in self._claims

    def count(self, key: str) -> int:
        return self._counts.get(key, 0) + self._gate.count_waiting(key)

    def claim(self, owner: object, keys: Sequence[str], seconds: float = inf) -> None:
        """Count *owner* against these keys, in place of any that it had."""
        before = self._claims.pop(owner, ())
        self.expiring.pop(owner, None)
        if keys:
            self._claims[owner] = keys
            if seconds != inf:
                self.expiring[owner] = self._clock.seconds() + seconds
                self._alarm.ring_within(TIME_IN_MIDDLEWARES)
        if keys == before:
            return
        for key in keys:
            self._counts[key] += 1
        for key in before:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
            for listener in self.on_change:
                listener(key)

    def forecast(self, key: str, *, keeps_given_up: bool = False) -> Forecast:
        """Unless they are to be kept, a given-up key's requests go on for the gate to turn away."""
        forecast = self._gate.prospects.forecast(key)
        if not keeps_given_up and any(prospect.is_given_up for _, prospect in forecast):
            forecast = [(key, Prospect())]
            if self.is_direct:  # a direct download fails at once, and waits for no probe
                return forecast
        return [
            (name, prospect)
            if prospect.free_in or self.count(name) < prospect.room
            else (name, Prospect(inf, "load"))
            for name, prospect in forecast
        ]

    def _drop_the_expired(self) -> None:
        now = self._clock.seconds()
        for owner, until in list(self.expiring.items()):
            if until <= now:
                self.claim(owner, ())
            else:
                self._alarm.ring_within(TIME_IN_MIDDLEWARES)
