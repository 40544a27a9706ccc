"""Finds the rate that a site accepts but does not state."""

from __future__ import annotations

from typing import NamedTuple

from scrapy_polite.policy.answers import Answer, Kind
from scrapy_polite.policy.rule import Rule


class Learning(NamedTuple):
    interval: float = 0.0  # the learned floor between departures; 0 is none
    refused_at: float | None = None
    accepted: int = 0


def is_hidden_limit(answer: Answer) -> bool:
    kind, status, hints = answer.reading
    return kind is Kind.OVERLOADED and status in (429, 503) and hints.remaining != 0


def observe(rule: Rule, learning: Learning, answer: Answer, now: float) -> Learning:
    """Take in one answer. Answers from an incident that is already known are not passed here."""
    if is_hidden_limit(answer):
        if learning.refused_at is None or not learning.accepted:
            return learning._replace(refused_at=now)
        interval = min((now - learning.refused_at) / learning.accepted, rule.max_delay)
        return Learning(interval, now)
    if learning.refused_at is None or answer.reading.kind is not Kind.FINE:
        return learning
    return Learning(learning.interval * 0.99, learning.refused_at, learning.accepted + 1)
