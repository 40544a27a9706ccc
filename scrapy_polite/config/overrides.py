"""Checks the fields of `scrapy polite set` and `Throttle.set`, as those of a rule are checked."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from scrapy_polite.config.rules import RULE_FIELDS, rule_attributes, rule_layer
from scrapy_polite.errors import SettingError
from scrapy_polite.policy.overrides import Override

# These decide a request's keys, exits and deadline before the store is asked about it. Hours
# bind even a key that no store knows yet.
_ONLY_IN_SETTINGS = ("during", "per", "proxies", "lock_base", "lock_max", "max_wait", "canary")
FIELDS = [field for field in RULE_FIELDS if field not in _ONLY_IN_SETTINGS]


def read(fields: Mapping[str, Any]) -> tuple[Override, ...]:
    if fixed := next((field for field in fields if field in _ONLY_IN_SETTINGS), None):
        raise SettingError(f"{fixed} can be set only in POLITE_KEYS. Allowed: {', '.join(FIELDS)}")
    if not fields:
        raise SettingError(f"Name at least one field to set: {', '.join(FIELDS)}")
    overrides = []
    for field, given in rule_layer("rule", fields).items():
        written = field if field in fields else "rate"
        values = json.dumps(rule_attributes(field, given.value))
        overrides.append(Override(field, f"{written}={fields[written]}", values))
    return tuple(overrides)
