"""What the user allows for one key."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, inf
from typing import Any

from scrapy_polite.hints import Rate
from scrapy_polite.policy.hours import Hours, in_force

# In these fields more is gentler, and in the others that hours may give, less is.
WAITS = ("interval", "extra_rest")


@dataclass(frozen=True, kw_only=True, slots=True)
class Rule:
    """Times are seconds, and ``None`` is off. The defaults are the package's, but for the load."""

    interval: float = 0.0
    quota: tuple[Rate, ...] = ()
    bandwidth: float | None = None  # bytes a second
    during: tuple[Hours, ...] = ()
    jitter: float = 0.0
    concurrency: int = 8
    max_load: float | None = 50.0
    finds_load: bool = False  # max_load is "auto", and the number is only where it starts
    load_ceiling: float | None = None  # the most that "auto" may find
    extra_rest: float = 0.0
    max_delay: float = 120.0
    overload_pause: float | None = None  # None is "auto"
    max_hold: float | None = 7200.0
    give_up_after: float | None = 900.0
    max_wait: float | None = None
    lock_base: float | None = None
    lock_max: float = 3600.0
    canary: str | None = None  # a path that is safe to fetch
    usual: Rule | None = None  # this rule outside its hours, while some of them are in force

    @property
    def lanes(self) -> int:
        """How many requests may be in flight at once."""
        if self.max_load is None:
            return self.concurrency
        return min(ceil(self.max_load / 100), self.concurrency)

    def rest_after(self, took: float) -> float:
        """``extra_rest + took * (100 - load) / load``, where load is one lane's share."""
        if self.max_load is None:
            return self.extra_rest
        load = min(self.max_load / self.lanes, 100)
        return self.extra_rest + min(took * (100 - load) / load, self.max_delay)

    @lru_cache(1024)  # noqa: B019  (a rule lives as long as its crawl, and copying one is slow)
    def at_load(self, load: float) -> Rule:
        return replace(self, max_load=load, finds_load=False)

    def at(self, now: float) -> Rule:
        """The rule, with the hours of its `during` that are in force."""
        return self.within(in_force(self.during, now)) if self.during else self

    @lru_cache(1024)  # noqa: B019
    def within(self, hours: tuple[Hours, ...]) -> Rule:
        """Of the rule's own value and those of the hours, the gentlest binds."""
        rule = self
        for each in hours:
            for field, value in each.fields or ():
                rule = replace(rule, usual=self, **rule._gentler(field, value))
        return rule

    def _gentler(self, field: str, value: Any) -> dict[str, Any]:
        if field == "quota":
            rates = (*self.quota, *value)
            lengths = sorted({rate.seconds for rate in rates})
            return {field: tuple(min(r for r in rates if r.seconds == n) for n in lengths)}
        if field == "max_load" and self.finds_load:
            field = "load_ceiling"
        own = getattr(self, field)
        gentlest = max if field in WAITS else min
        return {field: value if own is None else gentlest(own, value)}

    @property
    def spacing_cause(self) -> str:
        return "during" if self.usual and self.usual.interval != self.interval else "interval"

    @property
    def most_lanes(self) -> int:
        return ceil(self.most_load / 100) if self.finds_load else self.lanes

    @property
    def most_load(self) -> float:
        return min(100 * self.concurrency, self.load_ceiling or inf)

    def is_too_long(self, stated_wait: float) -> bool:
        return self.max_hold is not None and stated_wait > self.max_hold
