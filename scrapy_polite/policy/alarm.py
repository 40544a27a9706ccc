"""The alarm: Page's CUSUM, which tells a rise in failures from a key's usual share of them.

The alarm's level is a log likelihood ratio of "the key fails a *sick* share of its requests"
against "it fails its *usual* share". The sick share is the square root of the usual one.

    after a failure:  level = level + log(sick / usual)
    after a success:  level = max(level + log((1 - sick) / (1 - usual)), 0)

Failures join the usual share only once they are judged to be harmless, so a sick site cannot
teach the alarm to ignore it. When it rings, `breaker.py` opens the circuit breaker.
"""

from __future__ import annotations

from math import log, sqrt
from typing import NamedTuple

# No site is expected to do better than this, so one stray error never rings the alarm.
LEAST_USUAL = 0.02
# At the least usual share, three failures in a row reach this level.
RINGS_AT = 5.8
# The usual share is a moving average over about this many requests.
MEMORY = 100
# If slowing down does not stop the refusals, the usual share is doubled, within these bounds.
USUAL_BY_CHANCE = (0.2, 0.7)


class Alarm(NamedTuple):
    """The breaker shows it each success, and each first try that fails."""

    level: float = 0.0
    usual: float = 0.0
    recent_failures: int = 0  # the failures since the level was last at 0

    @property
    def is_ringing(self) -> bool:
        return self.level >= RINGS_AT

    def after_failure(self, least_usual: float) -> Alarm:
        usual = max(self.usual, least_usual)
        return Alarm(self.level + log(sqrt(usual) / usual), self.usual, self.recent_failures + 1)

    def after_success(self) -> Alarm:
        usual = max(self.usual, LEAST_USUAL)
        level = self.level + log((1 - sqrt(usual)) / (1 - usual))
        alarm = Alarm(level, self.usual * (1 - 1 / MEMORY), self.recent_failures)
        return alarm if level > 0 else alarm.reset(harmless=self.recent_failures)

    def after_chance_refusals(self) -> Alarm:
        """Going slower has not helped, so the share that seemed sick is this key's usual one."""
        least, most = USUAL_BY_CHANCE
        return Alarm(usual=min(max(2 * self.usual, least), most))

    def reset(self, harmless: int) -> Alarm:
        """Start again from level 0, with that many failures added to the usual share."""
        usual = 1 - (1 - self.usual) * (1 - 1 / MEMORY) ** harmless
        return Alarm(usual=usual if usual > LEAST_USUAL / 10 else 0.0)
