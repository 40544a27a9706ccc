"""Tells a broken page from an overloaded site, and both from a site that is down."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from scrapy_polite.policy.answers import FAILURES, Answer, Kind
from scrapy_polite.policy.backoff import exponential
from scrapy_polite.policy.rule import Rule

LONE_500_EVERY = 60.0
# A name that has never answered is more often a typo or a dead link than an outage.
NEVER_ANSWERED_LIMIT = 60.0
# The least time between probes of a key that was given up.
GIVEN_UP_PROBE_EVERY = 60.0


class Health(NamedTuple):
    answered: bool = False
    failed_page: int | None = None  # the first to fail since the last success
    incidents: int = 0  # holds since the last success
    incident_at: float | None = None
    lone_500_at: float | None = None
    down_since: float | None = None
    gave_up_at: float | None = None

    def is_same_incident(self, answer: Answer) -> bool:
        """Whether the request was already in flight when the latest incident began."""
        return self.incident_at is not None and answer.departed < self.incident_at


def observe(rule: Rule, health: Health, answer: Answer, now: float) -> tuple[Health, float | None]:
    """Return the new health and, if the answer begins an incident, the flat part of its hold."""
    kind = answer.reading.kind
    if answer.reading.status and not health.answered:
        health = health._replace(answered=True)
    if health.is_same_incident(answer):
        return health, None
    if kind in FAILURES:
        return _after_failure(rule, health, answer, now)
    if answer.reading.status and health.failed_page is not None:
        return Health(True, incident_at=health.incident_at, lone_500_at=health.lone_500_at), None
    return health, None


def _after_failure(
    rule: Rule, health: Health, answer: Answer, now: float
) -> tuple[Health, float | None]:
    kind = answer.reading.kind
    is_500 = answer.reading.status == 500 and kind is not Kind.OVERLOADED
    if answer.tries and is_500 and health.down_since is None:
        return health, None  # a broken page says nothing of a site that is up

    if health.failed_page is None:
        health = health._replace(failed_page=answer.page)
    elif health.failed_page != answer.page and health.down_since is None:
        health = health._replace(down_since=now)

    if health.down_since is None and kind is not Kind.OVERLOADED:
        held_lately = health.lone_500_at is not None and now - health.lone_500_at < LONE_500_EVERY
        if kind is Kind.FAILED or held_lately:
            return health, None
        health = health._replace(lone_500_at=now)

    cap = max(rule.max_delay, rule.overload_pause)
    flat = exponential(rule.overload_pause, 2, health.incidents, cap)
    health = health._replace(incidents=health.incidents + 1, incident_at=now)
    if health.down_since is None:
        return health, flat

    limit = give_up_limit(rule, health.answered)
    time_left = health.down_since + limit - now
    if time_left > 0:
        # The last probe goes when time is up, rather than a whole hold later.
        return health, min(flat, max(time_left, rule.overload_pause))
    return health._replace(gave_up_at=now), max(flat, min(limit, GIVEN_UP_PROBE_EVERY))


def give_up_limit(rule: Rule, has_answered: bool) -> float:
    """How long something may stay down before it is given up."""
    if rule.give_up_after is None:
        return inf
    return rule.give_up_after if has_answered else min(rule.give_up_after, NEVER_ANSWERED_LIMIT)
