"""How long a key is held after a diagnosis, and when a site that stays down is given up."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from scrapy_polite.policy.answers import FAILURES, Answer, Kind
from scrapy_polite.policy.backoff import exponential
from scrapy_polite.policy.bans import MIN_BAN
from scrapy_polite.policy.diagnosis import Blame, Diagnosis
from scrapy_polite.policy.rule import Rule

# A name that has never answered is more often a typo or a dead link than an outage.
NEVER_ANSWERED_LIMIT = 60.0
# The least time between probes of a key that was given up.
GIVEN_UP_PROBE_EVERY = 60.0
# A site that says "slow down" is up, and its window may be an hour long. By default this many
# times give_up_after is two hours.
RATE_LIMIT_FACTOR = 8
# A run of failures whose holds were skipped has at most this many of them made up for later.
MAX_SKIPPED_HOLDS = 2


class Health(NamedTuple):
    """All but `answered` and `incident_at` is about the time since the key's last success."""

    answered: bool = False
    incidents: int = 0  # failures that earned a hold, even one that was skipped
    incident_at: float | None = None  # when the latest hold began
    holds: int = 0  # those that were not skipped
    due: float = 0.0  # when the next request could leave if no hold had been skipped or shortened
    down_since: float | None = None
    probes: int = 0  # that have failed since then
    gave_up_at: float | None = None
    failed_reruns: int = 0  # later runs that found the key still down

    def is_same_incident(self, answer: Answer) -> bool:
        """Whether the request was already in flight when the latest hold began."""
        return self.incident_at is not None and answer.departed < self.incident_at


def observe(
    rule: Rule, health: Health, answer: Answer, diagnosis: Diagnosis, run: int, now: float
) -> tuple[Health, float | None]:
    """Return the new health and, if the key is to be held, the flat part of that hold.

    *run* is the number of failures since the last success.
    """
    kind, blame = answer.reading.kind, diagnosis.blame
    if kind not in FAILURES and blame is not Blame.BLOCK:
        is_over = answer.reading.status and health.incidents
        return (Health(True, incident_at=health.incident_at) if is_over else health), None
    if blame is Blame.PAGE and diagnosis.holds:
        return health._replace(incident_at=now), rule.overload_pause

    # Were the site down, skipping a hold would let more requests reach it. So the skipped time is
    # owed, and added to a later hold if the failures go on.
    cap = max(rule.max_delay, rule.overload_pause)
    would_hold = kind in (Kind.OVERLOADED, Kind.BROKEN) or run > 1
    if diagnosis.holds or (would_hold and health.incidents < MAX_SKIPPED_HOLDS):
        owed = exponential(rule.overload_pause, 2, health.incidents, cap)
        if kind is Kind.TIMED_OUT:
            owed = max(owed, rule.rest_after(answer.took))
        due = now if answer.reading.hints.wait else max(health.due, now) + owed
        health = health._replace(incidents=health.incidents + 1, due=due)
    if not diagnosis.holds:
        return health, None
    # The first hold stays short, since the alarm may be a false one.
    flat = min(health.due - now, cap if health.holds else 2 * rule.overload_pause)
    health = health._replace(holds=health.holds + 1, incident_at=now)
    if blame not in (Blame.SITE, Blame.BLOCK):
        return health, flat
    return _while_down(rule, health, answer, flat, now)


def give_up_limit(rule: Rule, has_answered: bool) -> float:
    """How long something may stay down before it is given up."""
    if rule.give_up_after is None:
        return inf
    return rule.give_up_after if has_answered else min(rule.give_up_after, NEVER_ANSWERED_LIMIT)


def _while_down(
    rule: Rule, health: Health, answer: Answer, flat: float, now: float
) -> tuple[Health, float]:
    down_since = now if health.down_since is None else health.down_since
    health = health._replace(down_since=down_since, probes=health.probes + (down_since < now))
    limit = give_up_limit(rule, health.answered)
    is_long_window = (
        answer.reading.is_rate_limit and not 0 < (answer.reading.hints.wait or 0) < MIN_BAN
    )
    time_left = down_since + limit * (RATE_LIMIT_FACTOR if is_long_window else 1) - now
    if time_left > 0:
        # The last probe goes when time is up, rather than a whole hold later.
        return health, min(flat, max(time_left, rule.overload_pause))
    is_rerun = health.gave_up_at is not None and now - health.gave_up_at > answer.uptime
    health = health._replace(gave_up_at=now, failed_reruns=health.failed_reruns + is_rerun)
    return health, max(flat, min(limit, GIVEN_UP_PROBE_EVERY))
