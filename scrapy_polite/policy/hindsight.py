"""Judges a crawl that we do not pace: what was early, and what our rules would have allowed."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from scrapy_polite.policy.answers import Kind, Reading, heeding
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import steady_pace

# Scrapy's own timers are not exact, and a delay that it keeps must not count as broken.
TIMER_SLACK = 0.01


class Hindsight(NamedTuple):
    """What one key's site has said, and how it has answered."""

    departed: float = -inf
    asked_until: float = -inf  # the end of the longest wait that the site has stated
    most_remaining: int = -1  # of any quota that it has stated
    stated: Pace = Pace()  # the pace of that quota, or of a stated rate
    successes: int = 0
    busy: float = 0.0  # their response times

    def is_early(self, now: float, crawl_delay: float) -> bool:
        return now + TIMER_SLACK < max(self.asked_until, self.departed + crawl_delay)

    def after(self, reading: Reading, took: float, now: float) -> Hindsight:
        hints, known = heeding(reading, was_refused=False).hints, self
        if hints.wait:
            known = known._replace(asked_until=max(known.asked_until, now + hints.wait))
        # The answer with the most left came nearest to the beginning of its window.
        if hints.reset and hints.remaining is not None and hints.remaining > known.most_remaining:
            pace = Pace(hints.reset / (hints.remaining + 1), "quota")
            known = known._replace(most_remaining=hints.remaining, stated=pace)
        for limit, seconds in hints.rates:
            known = known._replace(stated=max(known.stated, Pace(seconds / limit, "quota")))
        # Refusals come back quickly, and would make the site look faster than it is.
        if reading.kind is Kind.FINE:
            known = known._replace(successes=known.successes + 1, busy=known.busy + took)
        return known

    def allowed_pace(self, rules: Sequence[Rule], crawl_delay: float) -> Pace:
        """The fastest steady pace. What the site does not state could only be found by trying."""
        latency = self.busy / max(self.successes, 1)
        paces = [self.stated, Pace(crawl_delay, "crawl-delay")]
        for rule in rules:
            paces += [Pace(seconds / limit, "quota") for limit, seconds in rule.quota]
            at_most = rule.at_load(rule.most_load) if rule.finds_load else rule
            paces.append(steady_pace(at_most, Pace(rule.interval, "interval"), latency))
        return max(paces)
