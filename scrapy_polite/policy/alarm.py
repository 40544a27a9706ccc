"""The alarm: Page's CUSUM, which tells a rise in failures from a key's usual share of them.

The alarm's level is a log likelihood ratio of "the key fails a *sick* share of its requests"
against "it fails its *usual* share":

    after a failure:  level = level + log(sick / usual)
    after a success:  level = max(level + log((1 - sick) / (1 - usual)), 0)

Failures join the usual share only once they are judged to be harmless, so a sick site cannot
teach the alarm to ignore it. `breaker.py` says how the alarm fits into the whole failure model.
"""

from __future__ import annotations

from math import log, sqrt
from typing import NamedTuple

# At the usual share, chance reaches this level about once in several thousand requests.
RINGS_AT = 6.0
# The lowest share that counts as sick. Where more than 4% is usual, sick is the root of that.
SICK_SHARE = 0.2
# Below this usual share a key is flawless, and a single failure takes the level past RINGS_AT.
FLAWLESS_SHARE = 0.0002
# The usual share is a moving average over about this many requests.
MEMORY = 200


class Alarm(NamedTuple):
    """The breaker shows it each success, and each first try that fails."""

    level: float = 0.0
    usual: float = 0.0  # the baseline error rate; 0 on a flawless key
    unjudged: int = 0  # the failures since the level was last at 0
    ignores_pace: bool = False  # the key's refusals have been seen to go on at a slower pace

    @property
    def is_ringing(self) -> bool:
        return self.level >= RINGS_AT

    def after_failure(self, least_usual: float) -> Alarm:
        usual, sick = _shares(max(self.usual, least_usual))
        return self._replace(level=self.level + log(sick / usual), unjudged=self.unjudged + 1)

    def after_success(self) -> Alarm:
        usual, sick = _shares(self.usual)
        level = self.level + log((1 - sick) / (1 - usual))
        alarm = self._replace(level=level, usual=self.usual * (1 - 1 / MEMORY))
        return alarm if level > 0 else alarm.reset(harmless=self.unjudged)

    def reset(self, harmless: int) -> Alarm:
        """Start again from level 0, with that many failures added to the usual share."""
        usual = 1 - (1 - self.usual) * (1 - 1 / MEMORY) ** harmless
        return Alarm(0.0, usual, 0, self.ignores_pace) if usual > FLAWLESS_SHARE else Alarm()

    def after_slowing_in_vain(self) -> Alarm:
        """The share that seemed sick is this key's usual one, and its 429s are no different."""
        return Alarm(usual=max(self.usual, SICK_SHARE), ignores_pace=True)


def _shares(usual: float) -> tuple[float, float]:
    usual = min(max(usual, FLAWLESS_SHARE), 1 - FLAWLESS_SHARE)
    return usual, max(SICK_SHARE, sqrt(usual))
