"""The limit, which finds how fast a site that refuses us will accept requests.

    NONE       The key is not paced.
    MEASURING  Refusals have opened the breaker once. That may have been an outage, so the key is
               still not paced, but its accepted requests are counted.
    RISING     The rate climbs from one that the site has borne to just under one that it refused.
               No more requests are in flight than the site has been seen to serve.
    TESTING    The rate goes beyond the refused one, since the limit may have been raised.

    NONE             --a run of refusals ends------------------------>  MEASURING
    MEASURING        --another ends soon after----------------------->  RISING
    MEASURING        --another ends much later, or has another status>  MEASURING, afresh
    MEASURING        --a long pause---------------------------------->  NONE
    RISING           --its rise time passes-------------------------->  TESTING
    RISING, TESTING  --a run of refusals ends------------------------>  RISING, with new bounds
    TESTING          --LIFTED times the refused rate is served------->  NONE
    any              --a second contradiction, or the patience ends-->  NONE, by `settling`

The fields tell the state: `refusal` is 0 in NONE, `high` is 0 in MEASURING, and `progress` is
under 1 in RISING.

A run of refusals opens the breaker, and *ends* when a probe succeeds. A *cycle* lasts from one such
end to the next. The *borne* rate is the best average of successes since the first refusals, with
the holds counted in. A real limit cannot refuse that rate, so a refusal below it is chance, and
*contradicts* the limit. The longer a limit has stood, the later it is tested again.

The curve is that of TCP CUBIC (RFC 9438), on a logarithmic scale of requests a second:

    rate(t) = high * (low / high) ** ((1 - t / rise_time) ** 3)

It leaves `low` quickly and lingers just under `high`. One curve serves buckets, windows and bans.
"""

from __future__ import annotations

from math import inf, log, sqrt
from typing import NamedTuple

from scrapy_polite.policy.answers import Answer, Reading
from scrapy_polite.policy.patience import Opening

# Each bound stays this far under the rate above it: room for jitter, at a cost that is hard to see.
MARGIN = 0.96
# The longest of the usual windows. Any more of a hold is a punishment, and refills nothing.
LIMITER_MEMORY = 63.0
# rise_time = this * the seconds that a refusal costs / log(high / low). The less a faster rate
# could gain, and the more a refusal costs, the later the next one is risked.
COSTS_PER_WIDTH = 4
# Beside its holds, a refusal is taken to cost this share of the time that the limit has stood.
COST_OF_AGE = 0.04
# So that a limit which was raised, or was wrong, is found out. Only long bans make a rise longer.
LONGEST_RISE = 900.0
# A limiter counts whole requests, so even the steepest rise takes this many steps.
MIN_STEPS = 25
# A rate that is this many times another is more than a limiter's bursts and windows can explain.
LIFTED = 3
# A cycle with fewer successes than this says little about the rate.
MIN_SERVED = 4
# A page that fails on both sides of a success is excused this often. With its first try and its
# last, that makes three more sends than Scrapy's three.
EXCUSES = 4


class Limit(NamedTuple):
    """What refusals have taught about one key. `settling` shows it successes and refusals."""

    refusal: int = 0  # how the site refuses, as a `Reading.refusal`; 0 in the state NONE
    is_real: bool = False  # a refusal has lasted, or a refused page has been served later
    # The curve. Its bounds are 0 before the state RISING.
    low: float = 0.0
    high: float = 0.0
    rise_time: float = 0.0
    progress: float = 0.0  # t / rise_time, so above 1 in the state TESTING
    held: float = 0.0  # the seconds for which the last run of refusals held the key
    contradictions: int = 0
    # Since the first refusals.
    successes: int = 0
    seconds: float = 0.0
    borne: float = 0.0  # in requests a second, as are `low` and `high`
    most_served: int = 0  # the most requests in flight with which one has succeeded; 0 if unknown
    # The cycle under way.
    began: float = 0.0
    departed: float = 0.0  # of its latest success
    cycle_successes: int = 0

    @property
    def interval(self) -> float:
        """The learned floor between departures. 0 is none."""
        return 1 / self._rate_at(self.progress) if self.high else 0.0

    @property
    def most_in_flight(self) -> int | None:
        return self.most_served if self.high and self.progress < 1 else None

    def explains(self, reading: Reading) -> bool:
        """Whether the answer is the kind of refusal that has taught a rate."""
        return self.high > 0 and reading.refusal == self.refusal

    def excuses(self, answer: Answer) -> bool:
        """Under a limit, any page can be unlucky more than once."""
        is_like_the_limit = self.refusal > 0 and answer.reading.refusal == self.refusal
        # Until the limit is known to be real, a page that is refused on its own is at fault.
        may_be_luck = self.is_real or answer.in_flight > 1
        return is_like_the_limit and may_be_luck and answer.unlucky < EXCUSES

    def after_success(self, answer: Answer) -> Limit:
        if self.high and self._rate_at(self.progress) >= LIFTED * self.high:
            return Limit()
        gap = max(answer.departed - self.departed, 0)
        return self._replace(
            is_real=self.is_real or not answer.is_first_try,
            progress=self.progress + min(gap / (self.rise_time or inf), 1 / MIN_STEPS),
            departed=self.departed + gap,
            cycle_successes=self.cycle_successes + 1,
            most_served=max(self.most_served, answer.in_flight),
        )

    def after_refusals(self, opening: Opening, departed: float) -> Limit:
        """The probe that left at *departed* has closed the breaker, and begins the next cycle."""
        lasted = max(opening.since - self.began, 1e-3)
        # The probe may have left late because the crawl had nothing to send.
        held = min(departed - opening.since, opening.held + self.interval)
        is_soon = lasted < max(2 * LIMITER_MEMORY, self.held)
        if opening.refusal == self.refusal and (self.high or is_soon):
            limit = self._measured(lasted, held)._with_new_curve(lasted)
        elif self.high:  # a site that has one way to say "too fast" means something else by another
            limit = self
        else:
            # The site's allowance was used up at the last refusal, so counting from then on, no
            # burst can inflate the average.
            limit = Limit(opening.refusal, held=held, seconds=opening.last_hold)
        is_real = limit.is_real or opening.holds > 1
        return limit._replace(is_real=is_real, began=departed, departed=departed, cycle_successes=0)

    def _measured(self, lasted: float, held: float) -> Limit:
        """Add the cycle that has ended to the borne rate."""
        is_under = self.high > 0 and self._rate_at(self.progress) <= MARGIN * self.borne
        successes, seconds = self.successes + self.cycle_successes, self.seconds + lasted + held
        # Only a long run of successes confirms the limit, and clears its contradictions.
        contradictions = (
            self.contradictions + is_under if is_under or self.cycle_successes < MIN_STEPS else 0
        )
        return self._replace(
            held=held,
            contradictions=contradictions,
            successes=successes,
            seconds=seconds,
            borne=max(self.borne, successes / seconds),
        )

    def _with_new_curve(self, lasted: float) -> Limit:
        # With no pace yet, the key was gathering speed, and ended at about twice its average.
        refused = (
            self._rate_at(self.progress) if self.high else 2 * (self.cycle_successes + 1) / lasted
        )
        if (
            self.high and self.cycle_successes < MIN_SERVED
        ):  # the last refusals may not have been over
            refused = sqrt(refused * self.high)
        # Early caution and long bans drag the borne rate under what this cycle has shown.
        low = max(
            self.borne, max(self.cycle_successes, 1) / (lasted + min(2 * self.held, LIMITER_MEMORY))
        )
        high = MARGIN * refused
        if self.high and (earlier := self.progress - LIMITER_MEMORY / self.rise_time) > 0:
            low = max(low, self._rate_at(earlier))  # that rate had time to be refused
        # One margin keeps it under the borne rate far enough to be contradicted, and the other
        # leaves the curve some room to rise.
        low = MARGIN * min(MARGIN * low, high)
        cost = self.held + 1 / high + COST_OF_AGE * self.seconds
        # A young limit may be wrong, so its rise takes no more than twice its age. But bans are so
        # dear that they may always be kept to a twentieth of the time.
        longest = max(min(2 * self.seconds, LONGEST_RISE), 20 * self.held)
        rise_time = min(COSTS_PER_WIDTH * cost / log(high / low), longest)
        return self._replace(low=low, high=high, rise_time=rise_time, progress=0.0)

    def after_long_pause(self, now: float) -> Limit:
        """After a long pause the limit may have been lifted, so the test comes soon."""
        rise_time = min(self.rise_time, LIMITER_MEMORY)
        return (
            self._replace(rise_time=rise_time, began=now, cycle_successes=0)
            if self.high
            else Limit()
        )

    def _rate_at(self, progress: float) -> float:
        # Bounds that lie close together say nothing of how far a limit may have been raised.
        span = self.low / self.high if progress < 1 else min(self.low / self.high, 1 / 2)
        return float(self.high * span ** ((1 - progress) ** 3))
