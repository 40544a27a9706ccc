"""Tells what an answer has changed in a key's state, for the log, the stats and the signals."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.policy.state import KeyState
from scrapy_polite.policy.turns import given_up


class Notice(NamedTuple):
    """Something that happened to a key and that its user may want to hear of."""

    event: Literal["hold", "outage", "recovery", "lockout", "give_up", "finding"]
    cause: str = ""
    seconds: float = 0.0  # how long it will last; for a recovery, how long the site was down
    status: int = 0
    exit: str | None = None


def notices(
    rule: Rule, before: KeyState, after: KeyState, settlement: Settlement, status: int, now: float
) -> Iterator[Notice]:
    """*status* is that of the answer which turned *before* into *after*."""
    was_down = before.breaker.down_since
    if was_down is not None and after.breaker.success_arrived == now:
        yield Notice("recovery", before.hold.cause, now - was_down)
    if after.hold != before.hold:
        yield from _of_hold(rule, before, after, now)
    was, limit = before.limit, after.limit
    if settlement.finding:
        yield Notice("finding", settlement.finding, status=status)
    elif was.high and not limit.high:
        yield Notice("finding", "lifted")
    # Until a limit is known to be real, it may have come from a few pages that always refuse.
    elif limit.high and limit.is_real and (limit.high != was.high or not was.is_real):
        yield Notice("finding", "limit", limit.interval)
    for lockout in after.exits.lockouts:
        if lockout.since == now and lockout not in before.exits.lockouts:
            yield Notice("lockout", "refused", lockout.until - now, status, lockout.exit)


def _of_hold(rule: Rule, before: KeyState, after: KeyState, now: float) -> Iterator[Notice]:
    hold, seconds = after.hold, after.hold.until - now
    if give_up := given_up(rule, after, now):
        if not given_up(rule, before, now):
            yield Notice("give_up", give_up.reason, seconds, hold.status)
        return
    has_lasted = after.breaker.down_since is not None and before.breaker.down_since is None
    if has_lasted and hold.cause in ("outage", "blocked"):
        yield Notice("outage", hold.cause, seconds, hold.status)
    # Answers that were in flight together stretch a hold a little, which makes no new hold.
    if before.hold.until <= now or hold.until - before.hold.until > 1:
        yield Notice("hold", hold.cause, seconds, hold.status)
