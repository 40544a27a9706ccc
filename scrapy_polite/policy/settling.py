"""What an answer, an operator or a lost store does to a key's state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from scrapy_polite.policy import health, learning, lockout, quota
from scrapy_polite.policy.answers import Answer, Kind
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Hold, KeyState, longer
from scrapy_polite.policy.turns import given_up, steady_pace

LATENCY_WEIGHT = 0.3
# A first request spends up to this long on connecting, which the next one saves. Uncounted, it
# would bring the two closer together at the site than the interval allows.
CONNECT_ALLOWANCE = 0.1


class Notice(NamedTuple):
    """Something that happened to a key and that its user may want to hear of."""

    event: Literal["hold", "outage", "recovery", "lockout", "give_up"]
    cause: str = ""
    seconds: float = 0.0  # how long it will last; for a recovery, how long the site was down
    status: int = 0
    exit: str | None = None


class Settlement(NamedTuple):
    notices: tuple[Notice, ...] = ()
    # The key is given up, or is down and has never answered: the failure is not the page's.
    is_site_at_fault: bool = False
    try_another_exit: bool | None = None  # None unless the answer was refused under a lockout rule


_UNEVENTFUL = Settlement()


def settle(
    rule: Rule, before: KeyState, answer: Answer, now: float, exits: Sequence[str] = ()
) -> tuple[KeyState, Settlement]:
    """Free the answer's lane, and take in all that it says."""
    kind, status, hints = answer.reading
    lanes = tuple([lane for lane in before.lanes if lane.id != answer.lane])
    if kind is Kind.UNSENT:
        return before._replace(lanes=lanes), _UNEVENTFUL

    windows = before.quota
    if windows or hints.quotas:
        unstated = sum(lane.unstated for lane in before.lanes if lane.id == answer.lane)
        windows = quota.observe(windows, answer, now, unstated)
        if not hints.quotas:
            lanes = tuple(lane._replace(unstated=lane.unstated + 1) for lane in lanes)
    rest = rule.rest_after(answer.took)
    latency = before.latency or answer.took
    latency += LATENCY_WEIGHT * (answer.took - latency)
    new_health, flat = health.observe(rule, before.health, answer, now)
    is_stale = before.health.is_same_incident(answer)
    record, began = lockout.observe(rule, before.exits, answer, now)
    hold = (
        _hold(rule, answer, new_health, flat, rest, now) if flat is not None or hints.wait else None
    )
    departed = before.departed
    if not before.health.answered:
        departed = max(departed, min(answer.departed + CONNECT_ALLOWANCE, now))

    state = KeyState(
        born=before.born,
        departed=departed,
        spacing=before.spacing,
        lanes=lanes,
        rests=tuple(sorted([*(until for until in before.rests if until > now), now + rest])),
        latency=latency,
        pace=steady_pace(rule, before.spacing, latency),
        turns=before.turns,
        hold=longer(before.hold, hold) if hold else before.hold,
        health=new_health,
        quota=windows,
        learning=(
            before.learning if is_stale else learning.observe(rule, before.learning, answer, now)
        ),
        exits=record,
    )
    if kind is Kind.FINE and not hold and before.health.down_since is None:
        return state, _UNEVENTFUL

    notices = _notices(rule, before, state, now)
    if began:
        notices.append(Notice("lockout", "refused", began.until - now, status, began.exit))
    try_another_exit = None
    if kind is Kind.REFUSED and answer.exit is not None and rule.lock_base is not None:
        # An exit that is left unlocked after a refusal was pardoned: the page is forbidden.
        try_another_exit = answer.exit in record.locked(now) and bool(record.free(exits, now))
    is_silent = not new_health.answered and new_health.down_since is not None
    is_site_at_fault = is_silent or bool(given_up(rule, state, now))
    return state, Settlement(tuple(notices), is_site_at_fault, try_another_exit)


def impose_hold(state: KeyState, seconds: float, now: float) -> KeyState:
    return state._replace(hold=longer(state.hold, Hold(now + seconds, "operator")))


def forget(state: KeyState) -> KeyState:
    """Drop all that was learned. Requests in flight and the last departure still count."""
    return KeyState(state.born, state.departed, lanes=state.lanes, turns=state.turns)


def recover(remembered: KeyState, found: KeyState, now: float) -> KeyState:
    """Mend the state in a store that lost it, from what one worker remembers.

    Another worker may have sent a request just now, so the key counts as if it had.
    """
    base = found if found.departed else remembered._replace(born=found.born)
    return base._replace(
        departed=now,
        hold=longer(found.hold, remembered.hold),
        quota=found.quota or remembered.quota,
        learning=found.learning if found.learning.interval else remembered.learning,
        exits=found.exits if found.exits.lockouts else remembered.exits,
    )


def _hold(
    rule: Rule,
    answer: Answer,
    new_health: health.Health,
    flat: float | None,
    rest: float,
    now: float,
) -> Hold:
    kind, status, hints = answer.reading
    is_overload = kind in (Kind.OVERLOADED, Kind.BROKEN)
    stated = hints.wait or 0.0
    length = stated or flat or 0.0
    if is_overload:
        # max_delay caps all that we compute, and nothing that the user or the site states.
        room = rule.max_delay if stated else max(rule.max_delay - length, 0)
        length += rule.extra_rest + min(rest - rule.extra_rest + 2 * answer.took, room)
    if stated:
        cause = "retry-after" if stated == hints.retry_after else "quota"
    else:
        is_down = new_health.down_since is not None and kind is not Kind.OVERLOADED
        cause = "outage" if is_down else "overload"
    return Hold(now + length, cause, status, stated)


def _notices(rule: Rule, before: KeyState, after: KeyState, now: float) -> list[Notice]:
    notices = []
    was_down, is_down = before.health.down_since, after.health.down_since
    if was_down is not None and is_down is None:
        notices.append(Notice("recovery", before.hold.cause, now - was_down))
    hold = after.hold
    if hold is before.hold:
        return notices
    seconds = hold.until - now
    if give_up := given_up(rule, after, now):
        if not given_up(rule, before, now):
            notices.append(Notice("give_up", give_up.reason, seconds, hold.status))
        return notices
    if is_down is not None and was_down is None and hold.cause == "outage":
        notices.append(Notice("outage", hold.cause, seconds, hold.status))
    # Answers that were in flight together stretch one hold a little: that is not a new one.
    if before.hold.until <= now or hold.until - before.hold.until > 1:
        notices.append(Notice("hold", hold.cause, seconds, hold.status))
    return notices
