"""The rate curve: that of TCP CUBIC (RFC 9438), on a logarithmic scale of requests a second.

A *cycle* is a run of requests, and the refusals that end it by opening the breaker. It brackets
the site's limit. The rate at the refusal (`high`) was too fast. The cycle's average rate, with
its holds counted in (`low`), is one that the site bore. The next cycle follows

    rate(t) = high * (low / high) ** ((1 - t / rise_time) ** 3)

which leaves `low` quickly, lingers just under `high`, and then goes beyond it, since the limit may
have been raised. Each cycle narrows the bracket. The one curve serves buckets, windows and bans.
"""

from __future__ import annotations

from math import log
from typing import NamedTuple

from scrapy_polite.policy.rule import Rule

# Each bound stays this far under the rate above it: room for jitter, at a cost that is hard to see.
MARGIN = 0.96
# The longest of the usual windows. Any more of a hold is a punishment, and refills nothing.
LIMITER_MEMORY = 63.0
# The rise takes this many holds' time, divided by the bracket's width. The less a
# faster rate could gain, and the more a refusal costs, the later the next one is risked.
HOLDS_PER_WIDTH = 4
# A limiter counts whole requests, so even the widest bracket is crossed in this many steps.
MIN_STEPS = 25
# From this much of the rise on, the rate is within 3% of the bracket's width from `high`.
PLATEAU = 0.7
# A rate that is this many times another is more than a limiter's bursts and windows can explain.
FAR = 3


class Curve(NamedTuple):
    """What refusals have taught about one key. `breaker.observe` feeds it."""

    low: float = 0.0
    high: float = 0.0  # 0 until the second cycle has ended, since the first may be an outage
    rise_time: float = 0.0
    best: float = 0.0  # the highest average rate of any cycle
    is_explicit: bool = False  # the site says in so many words when we are too fast
    # The cycle under way.
    progress: float = 0.0  # t / rise_time
    sent: int = 0
    accepted: int = 0
    lasted: float = 0.0  # without holds and idle time
    departed: float = 0.0  # of its latest request; 0 on a key that has never refused us

    @property
    def interval(self) -> float:
        """The learned floor between departures. 0 is none."""
        return 1 / self._rate_at(self.progress) if self.high else 0.0

    @property
    def is_testing(self) -> bool:
        """Whether a failure at this rate may be a limit that the site does not name."""
        return self.progress > PLATEAU and not self.is_explicit

    def after_request(self, departed: float, usual_gap: float, *, is_accepted: bool) -> Curve:
        if not self.departed:
            return self
        if self.high and self._rate_at(self.progress) >= FAR * self.high:
            return Curve()  # the limit has been lifted
        # A much longer gap was not of our making: the crawl had nothing to send.
        gap = min(max(departed - self.departed, 0), FAR * max(usual_gap, self.interval))
        step = min(gap / self.rise_time, 1 / MIN_STEPS) if self.high and is_accepted else 0.0
        return self._replace(
            progress=self.progress + step,
            sent=self.sent + 1,
            accepted=self.accepted + is_accepted,
            lasted=self.lasted + gap,
            departed=max(departed, self.departed),
        )

    def is_in_vain(self, held: float) -> bool:
        """A real limit lets about as much through however slowly we go.

        Chance seldom outlasts a hold, so the caller leaves longer refusals out of *held*.
        """
        # A 429 is doubted only once the cycle before has done badly too.
        was_slowed = not self.is_explicit or self.low * 2 < self.best
        return was_slowed and self.accepted * FAR < self.best * (self.lasted + held)

    def after_cycle(
        self, rule: Rule, held: float, departed: float, usual_gap: float, *, is_explicit: bool
    ) -> Curve:
        """The refusals stopped us for *held* seconds, until the request that left at *departed*."""
        begun = Curve(is_explicit=is_explicit, sent=1, accepted=1, departed=departed)
        held = max(held, rule.overload_pause)
        # Refusals that are not explicit, and cost so little time, are more likely chance.
        is_doubtful = not (self.high or is_explicit) and self.lasted > held
        if is_doubtful or not self.lasted:
            return begun
        low = self.accepted / (self.lasted + min(held, LIMITER_MEMORY))
        high = self.sent / self.lasted
        if self.high:
            # Another limit may have kept the key under the curve.
            high = 1 / max(self.interval, usual_gap)
            if (earlier := self.progress - LIMITER_MEMORY / self.rise_time) > 0:
                low = max(low, MARGIN**2 * self._rate_at(earlier))  # it had time to be refused
        # The alarm may have let several refusals pass, and the limit is lower by their share.
        high *= MARGIN * min((self.accepted + 1) / self.sent, 1)
        if not is_explicit and held < LIMITER_MEMORY:  # it may be a bad minute, and cost little
            high = max(high, self.high / FAR)
        low = min(low, MARGIN * high)
        return begun._replace(
            low=low,
            high=high,
            rise_time=HOLDS_PER_WIDTH * (held + 1 / high) / log(high / low),
            best=max(self.best, self.accepted / (self.lasted + held)),
        )

    def _rate_at(self, progress: float) -> float:
        # A narrow bracket says nothing of how far a limit may have been raised.
        span = self.low / self.high if progress < 1 else min(self.low / self.high, 1 / 2)
        return float(self.high * span ** ((1 - progress) ** 3))
