"""The fields of a key's rule that an operator has changed while crawls run."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from scrapy_polite.hints import Rate
from scrapy_polite.policy.rule import Rule

FOREVER = 1e11  # a time that a store can keep, unlike infinity


class Override(NamedTuple):
    field: str  # as in a rule, with a rate given as "interval"
    shown: str  # what the operator wrote, such as "rate=2/s"
    values: str  # the attributes of `Rule` that it sets, in JSON
    until: float = FOREVER


def running(overrides: Sequence[Override], now: float) -> tuple[Override, ...]:
    return tuple([override for override in overrides if override.until > now])


def apply(rule: Rule, overrides: Sequence[Override], now: float) -> Rule:
    return _changed(rule, running(overrides, now)) if overrides else rule


@lru_cache(1024)
def _changed(rule: Rule, overrides: tuple[Override, ...]) -> Rule:
    for override in overrides:
        values = json.loads(override.values)
        if "quota" in values:
            values["quota"] = tuple(Rate(*rate) for rate in values["quota"])
        rule = replace(rule, **values)
    return rule
