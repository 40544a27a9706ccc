"""What an answer, an operator or a lost store does to a key's state."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from scrapy_polite.hints import NO_HINTS
from scrapy_polite.policy import (
    allowances,
    capacity,
    health,
    learning,
    lockout,
    overrides,
    quota,
    trial,
)
from scrapy_polite.policy.answers import Answer, Kind, heeding
from scrapy_polite.policy.diagnosis import NO_FAILURE, Blame, Diagnosis, diagnose
from scrapy_polite.policy.learning import Learning
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Hold, KeyState, Lane, longer, replaced
from scrapy_polite.policy.trial import Trial
from scrapy_polite.policy.turns import given_up, quota_hold, steady_pace

LATENCY_WEIGHT = 0.3
# A first request spends up to this long on connecting, which the next one saves. Uncounted, it
# would bring the two closer together at the site than the interval allows.
CONNECT_ALLOWANCE = 0.1
# After this many runs have found a given-up key still failing, its probes spend their tries. A
# saved queue of nothing but dead pages then comes to an end.
MAX_FREE_RERUNS = 1
MIN_ROUNDS_TO_MEASURE = 10


class Notice(NamedTuple):
    """Something that happened to a key and that its user may want to hear of."""

    event: Literal["hold", "outage", "recovery", "lockout", "give_up", "finding"]
    cause: str = ""
    seconds: float = 0.0  # how long it will last; for a recovery, how long the site was down
    status: int = 0
    exit: str | None = None


class Settlement(NamedTuple):
    notices: tuple[Notice, ...] = ()
    # The request was the probe of a site that worked before, so its failure costs it no try.
    keeps_try: bool = False
    # The same for a key that is given up or has never answered, but only in a saved queue.
    keeps_try_if_saved: bool = False
    try_another_exit: bool | None = None  # None unless the answer was refused under a lockout rule


_UNEVENTFUL = Settlement()
_OURS_OR_THE_SITES = (Blame.PACE, Blame.SITE, Blame.BLOCK)


def settle(
    rule: Rule, before: KeyState, answer: Answer, now: float, exits: Sequence[str] = ()
) -> tuple[KeyState, Settlement]:
    """Free the answer's lane, and take in all that it says."""
    if before.overrides:
        rule = overrides.apply(rule, before.overrides, now)
    kind, _, hints, _ = answer.reading
    lanes = _other_lanes(before, answer)
    if kind is Kind.UNSENT:
        spent = before.spent
        # A lane that is no longer there has been given back before.
        if rule.quota and not answer.was_sent and len(lanes) < len(before.lanes):
            spent = tuple(each.refund(answer.departed, now) for each in spent)
        return before._replace(lanes=lanes, spent=spent), _UNEVENTFUL
    own_rule, rule = rule, capacity.rule_in_force(rule, before.capacity)
    is_routine = kind is Kind.FINE and hints is NO_HINTS and answer.exit is None
    if is_routine and before.is_plain and not rule.quota:  # it tells only how long it took
        state = _rested(rule, before, lanes, answer, now)
        if own_rule.finds_load:
            state = _with_capacity(own_rule, state, before, answer, NO_FAILURE, now)
        return state, _UNEVENTFUL
    if kind is Kind.TIMED_OUT:
        was_outlived = any(lane.id == answer.lane and lane.is_outlived for lane in before.lanes)
        answer = replace(answer, was_outlived=was_outlived)
    elif kind is Kind.OVERLOADED:
        was_refused = before.evidence.run > 0 and not before.health.is_same_incident(answer)
        answer = replace(answer, reading=heeding(answer.reading, was_refused=was_refused))

    state, diagnosis, flat = _diagnosed(
        rule, _rested(rule, before, lanes, answer, now), answer, now
    )
    state, answer = _counted(state, before, answer, now)
    if flat is not None or answer.reading.hints.wait:
        hold = _hold(rule, answer, diagnosis, flat, now)
        state = state._replace(hold=longer(before.hold, hold))
    if rule.quota:
        state = state._replace(hold=longer(state.hold, quota_hold(rule, state, now)))
    if own_rule.finds_load:
        state = _with_capacity(own_rule, state, before, answer, diagnosis, now)
    began = None
    if answer.exit is not None and not (diagnosis.blame is Blame.PAGE and kind is Kind.OVERLOADED):
        record, began = lockout.observe(rule, before.exits, answer, now)
        state = state._replace(exits=record)
    is_same = state.hold is before.hold and state.learning.goal == before.learning.goal
    if kind is Kind.FINE and is_same and not (before.needs_probe or before.evidence.score):
        return state, _UNEVENTFUL

    notices = _notices(rule, before, state, now) + _findings(before, state, answer, diagnosis)
    if began:
        status = answer.reading.status
        notices.append(Notice("lockout", "refused", began.until - now, status, began.exit))
    try_another_exit = None
    if kind is Kind.REFUSED and answer.exit is not None and rule.lock_base is not None:
        # An exit that is left unlocked after a refusal was pardoned: the page is forbidden.
        locked, free = state.exits.locked(now), state.exits.free(exits, now)
        try_another_exit = answer.exit in locked and bool(free)
    is_down = state.health.down_since is not None and diagnosis.blame is not Blame.PAGE
    is_free = is_down and (
        state.health.failed_reruns <= MAX_FREE_RERUNS or not answer.reading.status
    )
    was_probe = is_free and before.needs_probe and state.evidence.has_succeeded
    # Where refusals begin long lockouts, retries would be used up one lockout at a time.
    is_lockout = (
        diagnosis.blame is Blame.PACE and answer.tries > 0 and state.learning.climb.burst > 0
    )
    return state, Settlement(
        tuple(notices),
        (was_probe or is_lockout) and diagnosis.holds and _ends_by_itself(rule),
        is_free and (not state.health.answered or bool(given_up(rule, state, now))),
        try_another_exit,
    )


def _ends_by_itself(rule: Rule) -> bool:
    """Whether probes that cost no try would be few, and would stop in the end."""
    return rule.give_up_after is not None and rule.overload_pause > 0


def _other_lanes(state: KeyState, answer: Answer) -> tuple[Lane, ...]:
    """A success also shows that a stalled lane hangs for a reason of its own page."""
    lanes = []
    for lane in state.lanes:
        if lane.id != answer.lane:
            is_outlived = lane.is_stalled and answer.reading.kind is Kind.FINE
            lanes.append(lane._replace(is_outlived=True) if is_outlived else lane)
    return tuple(lanes)


def _rested(
    rule: Rule, before: KeyState, lanes: tuple[Lane, ...], answer: Answer, now: float
) -> KeyState:
    """Count the transfer's time as load. A timeout is none: the site may not have worked at all."""
    latency, rest = before.latency, rule.extra_rest
    if answer.reading.kind is not Kind.TIMED_OUT:
        latency = (latency or answer.took) * (1 - LATENCY_WEIGHT) + LATENCY_WEIGHT * answer.took
        rest = rule.rest_after(answer.took)
    departed, new_health = before.departed, before.health
    if not new_health.answered:
        departed = max(departed, min(answer.departed + CONNECT_ALLOWANCE, now))
        new_health = new_health._replace(answered=bool(answer.reading.status))
    return replaced(
        before,
        departed=departed,
        lanes=lanes,
        rests=tuple(sorted([*before.rests[bisect(before.rests, now) :], now + rest])),
        latency=latency,
        pace=steady_pace(rule, before.spacing, latency),
        health=new_health,
    )


def _diagnosed(
    rule: Rule, state: KeyState, answer: Answer, now: float
) -> tuple[KeyState, Diagnosis, float | None]:
    """Holds, outages and learning all follow from one diagnosis."""
    if state.health.is_same_incident(answer):
        return state, NO_FAILURE, None
    is_down, learned, tried = state.health.down_since is not None, state.learning, state.trial
    evidence, diagnosis = diagnose(rule, state.evidence, learned, is_down, answer, now)
    new_health, flat = health.observe(rule, state.health, answer, diagnosis, evidence.run, now)
    blame, status = diagnosis.blame, answer.reading.status
    if diagnosis.unlearns:
        learned = Learning()
    elif blame is Blame.NOBODY and status:
        learned = learning.observe(rule, learned, answer, is_refusal=False)
        was_clean = not tried.failures
        tried, proven = trial.after_success(tried)
        if proven:
            evidence = evidence._replace(strays=0, score=0.0) if was_clean else evidence
            learned = learning.adopt(proven, 503, answer.departed)
    elif status == 503 and (blame is Blame.CHANCE or evidence.is_beyond_pace):
        if learned.taught_by != 429 and blame in (Blame.CHANCE, Blame.UNKNOWN):
            tried = trial.after_stray(tried, max(state.pace.seconds, state.latency / rule.lanes))
    elif blame in _OURS_OR_THE_SITES and learning.is_hidden_limit(learned, answer):
        learned = learning.observe(rule, learned, answer, is_refusal=True)
        tried = Trial(lost=tried.lost) if tried.interval else tried
    now_known = evidence, new_health, learned, tried
    if now_known != (state.evidence, state.health, state.learning, state.trial):
        state = state._replace(evidence=evidence, health=new_health, learning=learned, trial=tried)
    return state, diagnosis, flat


def _with_capacity(
    rule: Rule, state: KeyState, before: KeyState, answer: Answer, diagnosis: Diagnosis, now: float
) -> KeyState:
    found = state.capacity
    if not found.spells:
        # A key that is asked only a few times needs no record, and a broad crawl has many.
        is_busy = before.rests and answer.departed < before.rests[-1] + state.latency
        if not (is_busy and now - state.born > MIN_ROUNDS_TO_MEASURE * state.latency > 0):
            return state
        found = capacity.begin(state.latency, now)
    elif diagnosis.holds:
        found = capacity.after_hold(found, now)
    elif answer.reading.kind is Kind.FINE and not answer.timing.is_from_cdn:
        found = capacity.observe(rule, found, answer, now)
    return state._replace(capacity=found)


def _counted(
    state: KeyState, before: KeyState, answer: Answer, now: float
) -> tuple[KeyState, Answer]:
    """Spend the quotas. Those that we count ourselves are added to what the answer states."""
    hints = answer.reading.hints
    has_any = state.quota or state.allowances or hints.quotas or hints.rates
    if not has_any or answer.has_other_quota:
        return state, answer
    # Newly stated rates replace those that were stated before.
    counted = allowances.under(hints.rates, state.allowances) if hints.rates else state.allowances
    counted = () if hints.quotas else tuple(allowance.spend(now) for allowance in counted)
    if counted:
        hints = hints._replace(quotas=tuple(allowance.as_quota(now) for allowance in counted))
        answer = replace(answer, reading=answer.reading._replace(hints=hints))
    unstated = sum(lane.unstated for lane in before.lanes if lane.id == answer.lane)
    lanes = state.lanes
    if not hints.quotas:
        lanes = tuple(lane._replace(unstated=lane.unstated + 1) for lane in lanes)
    windows = quota.observe(state.quota, answer, now, unstated)
    return state._replace(lanes=lanes, quota=windows, allowances=counted), answer


def impose_hold(state: KeyState, seconds: float, now: float) -> KeyState:
    return state._replace(hold=longer(state.hold, Hold(now + seconds, "operator")))


def forget(state: KeyState) -> KeyState:
    """Drop all that was learned. Requests in flight and past departures still count."""
    kept = KeyState(state.born, state.departed, lanes=state.lanes, turns=state.turns)
    return kept._replace(spent=state.spent, overrides=state.overrides)


def recover(remembered: KeyState, found: KeyState, now: float) -> KeyState:
    """Mend the state in a store that lost it, from what one worker remembers.

    Another worker may have sent a request just now, so the key counts as if it had.
    """
    base = found if found.departed else remembered._replace(born=found.born)
    return base._replace(
        departed=now,
        hold=longer(found.hold, remembered.hold),
        quota=found.quota or remembered.quota,
        allowances=found.allowances or remembered.allowances,
        overrides=found.overrides or remembered.overrides,
        spent=allowances.fuller(found.spent, remembered.spent, now),
        learning=found.learning if found.learning.interval else remembered.learning,
        exits=found.exits if found.exits.lockouts else remembered.exits,
    )


def _hold(rule: Rule, answer: Answer, diagnosis: Diagnosis, flat: float | None, now: float) -> Hold:
    kind, status, hints, _ = answer.reading
    is_overload = kind in (Kind.OVERLOADED, Kind.BROKEN)
    stated = hints.wait or 0.0
    length = stated or flat or 0.0
    if is_overload:
        # max_delay caps all that we compute, and nothing that the user or the site states.
        room = rule.max_delay if stated else max(rule.max_delay - length, 0)
        length += rule.extra_rest + min(
            rule.rest_after(answer.took) - rule.extra_rest + 2 * answer.took, room
        )
    if stated:
        cause = "retry-after" if stated == hints.retry_after else "quota"
    elif diagnosis.blame is Blame.BLOCK:
        cause = "blocked"
    else:
        is_down = diagnosis.blame is Blame.SITE and kind is not Kind.OVERLOADED
        cause = "outage" if is_down else "overload"
    return Hold(now + length, cause, status, stated)


def _findings(
    before: KeyState, after: KeyState, answer: Answer, diagnosis: Diagnosis
) -> list[Notice]:
    """What was concluded, for the log."""
    status, found = answer.reading.status, []
    # A page is counted at its first retry, and so only once.
    if diagnosis.blame is Blame.PAGE and answer.tries == 1:
        found.append(Notice("finding", "page", status=status))
    if after.evidence.strays >= 2 > before.evidence.strays:
        found.append(Notice("finding", "chance"))
    if diagnosis.blame in (Blame.SHARE, Blame.PACE) and before.evidence.strays and status >= 500:
        found.append(Notice("finding", "share", status=status))
    was, now_is = before.learning, after.learning
    if now_is.climb.burst and not was.climb.burst:
        found.append(Notice("finding", "ban", now_is.interval, now_is.taught_by))
    elif now_is.goal and not was.goal:
        found.append(Notice("finding", "pace", now_is.interval, now_is.taught_by))
    elif was.goal and not now_is.goal:
        found.append(Notice("finding", "no limit"))
    return found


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
    if is_down is not None and was_down is None and hold.cause in ("outage", "blocked"):
        notices.append(Notice("outage", hold.cause, seconds, hold.status))
    # Answers that were in flight together stretch one hold a little: that is not a new one.
    if before.hold.until <= now or hold.until - before.hold.until > 1:
        notices.append(Notice("hold", hold.cause, seconds, hold.status))
    return notices
