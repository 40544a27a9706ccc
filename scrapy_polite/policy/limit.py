"""The limit, which finds how fast a site that refuses us will accept requests.

    NONE       The key is not paced.
    MEASURING  Refusals have opened the breaker once. That may have been an outage, so the key is
               still not paced, but its accepted requests are counted.
    RISING     The rate climbs from one that the site has borne to just under one that it refused.
               No more requests are in flight than the site has been seen to serve.
    TESTING    The rate goes beyond the refused one, since the limit may have been raised.

    NONE             --refusals end------------------------------>  MEASURING
    MEASURING        --refusals end, soon after the first ones--->  RISING
    RISING           --its rise time passes---------------------->  TESTING
    RISING, TESTING  --refusals end------------------------------>  RISING, with new bounds
    RISING           --refusals contradict it twice in a row----->  NONE
    TESTING          --LIFTED times the refused rate is served--->  NONE

A *cycle* runs from one closing of the breaker to the next. The *borne* rate is the accepted
requests over the time since the first refusals, with the holds counted in. A real limit cannot
refuse that rate, so a brief refusal below it is chance, and *contradicts* the limit. A refusal near
the top of the curve *confirms* the limit, and doubles the next rise time.

The curve is that of TCP CUBIC (RFC 9438), on a logarithmic scale of requests a second:

    rate(t) = high * (low / high) ** ((1 - t / rise_time) ** 3)

It leaves `low` quickly and lingers just under `high`. One curve serves buckets, windows and bans.
"""

from __future__ import annotations

from math import inf, log, sqrt
from typing import NamedTuple

from scrapy_polite.policy.answers import Answer, Reading

# Each bound stays this far under the rate above it: room for jitter, at a cost that is hard to see.
MARGIN = 0.96
# The longest of the usual windows. Any more of a hold is a punishment, and refills nothing.
LIMITER_MEMORY = 63.0
# The rise takes this many holds' time, divided by the bracket's width. The less a faster rate could
# gain, and the more a refusal costs, the later the next one is risked. But that is never later than
# LONGEST_RISE, unless the refusals are long bans.
HOLDS_PER_WIDTH, LONGEST_RISE = 4, 1800.0
# A limiter counts whole requests, so even the widest bracket is crossed in this many steps.
MIN_STEPS = 25
LIFTED = 3
FEW = 4
AGE = 0.04
# A page that other pages have overtaken may open the breaker this often before it is at fault.
EXCUSES = 4


class Refusals(NamedTuple):
    """An opening of the breaker that refusals caused, as it stood when a probe succeeded."""

    kind: int  # the `Reading.refusal` of the last of them
    began: float
    held: float  # the seconds of all of its holds
    last_hold: float  # the seconds since the last refusal
    is_brief: bool  # the first probe succeeded


class Limit(NamedTuple):
    """What refusals have taught about one key. `settling` shows it successes and refusals."""

    kind: int = 0  # how the site refuses, as a `Reading.refusal`; 0 in the state NONE
    is_real: bool = False  # a refusal has lasted, or a refused page has been served later
    # The curve. Its bounds are 0 before the state RISING.
    low: float = 0.0
    high: float = 0.0
    rise_time: float = 0.0
    progress: float = 0.0  # t / rise_time, so above 1 in the state TESTING
    held: float = 0.0  # by the latest refusals
    contradictions: int = 0
    # Since the first refusals.
    accepted: float = 0.0
    seconds: float = 0.0
    borne: float = 0.0
    most_served: int = 0  # the most requests in flight with which one has succeeded; 0 if unknown
    # The cycle under way.
    began: float = 0.0
    departed: float = 0.0  # of its latest success
    served: int = 0

    @property
    def interval(self) -> float:
        """The learned floor between departures. 0 is none."""
        return 1 / self._rate_at(self.progress) if self.high else 0.0

    @property
    def most_in_flight(self) -> int | None:
        return self.most_served if self.high and self.progress < 1 else None

    def explains(self, reading: Reading) -> bool:
        """Whether the answer is the kind of refusal that has taught a rate."""
        return self.high > 0 and reading.refusal == self.kind

    def excuses(self, answer: Answer) -> bool:
        """Under a limit, any page can be unlucky more than once."""
        return self.is_real and answer.reading.refusal == self.kind and answer.unlucky < EXCUSES

    def after_success(self, answer: Answer, in_flight: int) -> Limit:
        """*in_flight* counts the requests at its departure, with this one."""
        if not self.kind or (self.high and self._rate_at(self.progress) >= LIFTED * self.high):
            return Limit()
        gap = max(answer.departed - self.departed, 0)
        return self._replace(
            is_real=self.is_real or not answer.is_first_try,
            progress=self.progress + min(gap / (self.rise_time or inf), 1 / MIN_STEPS),
            departed=self.departed + gap,
            served=self.served + 1,
            most_served=max(self.most_served, in_flight),
        )

    def after_refusals(self, refusals: Refusals, departed: float) -> Limit:
        """The probe that left at *departed* has succeeded, and begins the next cycle."""
        lasted = max(refusals.began - self.began, 1e-3)
        is_soon = lasted < max(2 * LIMITER_MEMORY, self.held)
        if refusals.kind == self.kind and (self.high or is_soon):
            limit = self._measured(refusals, lasted)._with_new_curve(self, lasted)
        elif self.high:  # a site that has one way to say "too fast" means something else by another
            limit = self
        else:
            # The limiter was empty at the last refusal, so the count is safe from then on.
            seconds = min(refusals.last_hold, LIMITER_MEMORY)
            limit = Limit(refusals.kind, not refusals.is_brief, held=refusals.held, seconds=seconds)
        return limit._replace(began=departed, departed=departed, served=0)

    def _measured(self, refusals: Refusals, lasted: float) -> Limit:
        """Add the cycle that has ended to the borne rate."""
        is_under = self.high > 0 and self._rate_at(self.progress) <= MARGIN * self.borne
        seconds = lasted + min(refusals.held, LIMITER_MEMORY)
        if is_under and not refusals.is_brief:  # the limit has been lowered, so the count restarts
            borne = max(self.served / seconds, self.borne / 2)
            accepted = borne * seconds
        else:
            accepted, seconds = self.accepted + self.served, self.seconds + seconds
            borne = max(self.borne, accepted / seconds)
        return self._replace(
            is_real=self.is_real or not refusals.is_brief,
            held=refusals.held,
            contradictions=self.contradictions + 1 if is_under and refusals.is_brief else 0,
            accepted=accepted,
            seconds=seconds,
            borne=borne,
        )

    def _with_new_curve(self, old: Limit, lasted: float) -> Limit:
        refused = old._rate_at(old.progress) if old.high else (old.served + 1) / lasted
        if old.served < FEW and old.high:  # the last refusals may just not have been over
            refused = sqrt(refused * old.high)
        low = self.borne
        if old.high and (earlier := old.progress - LIMITER_MEMORY / old.rise_time) > 0:
            low = max(low, old._rate_at(earlier))  # that rate had time to be refused
        high = MARGIN * refused
        low = MARGIN * min(MARGIN * low, high)
        cost = self.held + 1 / high + AGE * self.seconds
        longest = max(min(2 * self.seconds, LONGEST_RISE), 20 * self.held)
        rise_time = min(HOLDS_PER_WIDTH * cost / log(high / low), longest)
        return self._replace(low=low, high=high, rise_time=rise_time, progress=0.0)

    def retested(self, now: float) -> Limit:
        """After a long pause the limit may have been lifted, so the test comes soon."""
        if not self.high:
            return Limit()
        rise_time = min(self.rise_time, LIMITER_MEMORY)
        return self._replace(rise_time=rise_time, began=now, served=0)

    def _rate_at(self, progress: float) -> float:
        # A narrow bracket says nothing of how far a limit may have been raised.
        span = self.low / self.high if progress < 1 else min(self.low / self.high, 1 / 2)
        return float(self.high * span ** ((1 - progress) ** 3))
