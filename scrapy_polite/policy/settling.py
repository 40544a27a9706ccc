"""What an answer, an operator or a lost store does to a key's state."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from scrapy_polite.hints import NO_HINTS
from scrapy_polite.policy import allowances, breaker, capacity, lockout, overrides, quota
from scrapy_polite.policy.alarm import Alarm
from scrapy_polite.policy.answers import FAILURES, Answer, Kind, heeding, unchallenged
from scrapy_polite.policy.breaker import Breaker, Ruling
from scrapy_polite.policy.limit import Limit, Refusals
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Hold, KeyState, Lane, longer
from scrapy_polite.policy.turns import given_up, quota_hold, steady_pace

LATENCY_WEIGHT = 0.3
# A first request spends up to this long on connecting, which the second request saves. If that time
# were not counted, the two would arrive closer together than the interval allows.
CONNECT_ALLOWANCE = 0.1
# After this many seconds with no request, as from one run to the next, the site may have changed.
IDLE = 60.0


class Notice(NamedTuple):
    """Something that happened to a key and that its user may want to hear of."""

    event: Literal["hold", "outage", "recovery", "lockout", "give_up", "finding"]
    cause: str = ""
    seconds: float = 0.0  # how long it will last; for a recovery, how long the site was down
    status: int = 0
    exit: str | None = None


class Settlement(NamedTuple):
    """What one key made of an answer, and what that means for the request."""

    notices: tuple[Notice, ...] = ()
    keeps_try: bool = False  # the request is to go again, even if this was its last try
    was_unlucky: bool = False  # a limit has excused the page once more
    wants_canary: bool = False
    is_unwelcome: bool = False  # a challenge from a site that has never served us a page
    try_another_exit: bool | None = None  # None unless the answer was refused under a lockout rule


_UNEVENTFUL = Settlement()


def settle(
    rule: Rule, before: KeyState, answer: Answer, now: float, exits: Sequence[str] = ()
) -> tuple[KeyState, Settlement]:
    """Free the answer's lane, and take in all that it says."""
    rule = overrides.apply(rule, before.overrides, now)
    kind, status, hints, *_ = answer.reading
    lanes = _other_lanes(before, answer)
    if kind is Kind.UNSENT:
        spent = before.spent
        # A lane that is no longer there has been given back before.
        if rule.quota and not answer.was_sent and len(lanes) < len(before.lanes):
            spent = tuple(each.refund(answer.departed, now) for each in spent)
        return before._replace(lanes=lanes, spent=spent), _UNEVENTFUL
    own_rule, rule = rule, capacity.rule_in_force(rule, before.capacity)
    body_took = 0.0
    if own_rule.finds_load and answer.timing.first_byte is not None:
        # Under "auto", load is the time until the headers.
        took = before.latency if answer.timing.was_suspended else answer.timing.first_byte
        body_took, answer = max(answer.took - took, 0), replace(answer, took=took)
    state = _rested(rule, before, lanes, answer, body_took, now)
    in_flight = next((lane.in_flight for lane in before.lanes if lane.id == answer.lane), 1)
    state = _with_capacity(own_rule, _resumed(state, before, answer), answer, in_flight, now)
    if _is_routine(rule, before, answer):
        return state._replace(breaker=state.breaker.with_success(answer.departed, now)), _UNEVENTFUL

    is_unwelcome = hints.is_challenge and not before.breaker.has_served
    if is_unwelcome:
        answer = replace(answer, reading=unchallenged(answer.reading))
    elif kind is Kind.REFUSED and rule.lock_base is not None:
        # With lockouts, a refusal is the exit's or the page's, and `lockout` compares those two.
        answer = replace(answer, reading=answer.reading._replace(mark=0))
    elif kind is Kind.OVERLOADED:
        was_refused = before.breaker.is_open and answer.departed >= before.breaker.judged_at
        answer = replace(answer, reading=heeding(answer.reading, was_refused=was_refused))
    judged, ruling = breaker.observe(rule, state.breaker, state.limit, answer, state.born, now)
    state, ruling = _with_limit(state._replace(breaker=judged), before, answer, ruling, in_flight)

    state, answer = _counted(state, before, answer, now)
    flat = _classic_pause(rule, answer) if ruling.hold is None else ruling.hold
    if flat is not None or answer.reading.hints.wait:
        hold = _hold(rule, state, answer, flat or 0.0, now)
        state = state._replace(hold=longer(before.hold, hold))
    if rule.quota:
        state = state._replace(hold=longer(state.hold, quota_hold(rule, state, now)))
    notices = _notices(rule, before, state, now) + _findings(before, state, ruling, status)
    if is_unwelcome:
        notices.append(Notice("finding", "challenge", status=status))

    kind, try_another_exit = answer.reading.kind, None
    # A 429 that has not opened the breaker is the page's own, or chance, and so not the exit's.
    is_about_exit = kind is not Kind.OVERLOADED or state.breaker.is_open
    if answer.exit is not None and rule.lock_base is not None and is_about_exit:
        record, began = lockout.observe(rule, before.exits, answer, now)
        state = state._replace(exits=record)
        if began:
            notices.append(Notice("lockout", "refused", began.until - now, status, began.exit))
        if kind is Kind.REFUSED:
            # An exit that is left unlocked after a refusal was pardoned: the page is forbidden.
            try_another_exit = answer.exit in record.locked(now) and bool(record.free(exits, now))
    return state, Settlement(
        tuple(notices),
        ruling.keeps_try,
        ruling.was_unlucky,
        ruling.wants_canary,
        is_unwelcome,
        try_another_exit,
    )


def _is_routine(rule: Rule, state: KeyState, answer: Answer) -> bool:
    """A plain success on a key with a clean record tells only how long it took.

    Most answers are such, and the full path would add a few percent to the CPU time of a page.
    """
    reading, record = answer.reading, state.breaker
    is_plain = reading.kind is Kind.FINE and reading.hints is NO_HINTS and not reading.mark
    is_clean = record.phase == "closed" and record.alarm == Alarm() and not record.streak.mark
    is_known = record.has_served and answer.port in record.ports and answer.exit is None
    has_limit = rule.quota or state.quota or state.allowances or state.limit.kind
    return is_plain and is_clean and is_known and not has_limit


def _other_lanes(state: KeyState, answer: Answer) -> tuple[Lane, ...]:
    lanes = []
    for lane in state.lanes:
        if lane.id == answer.lane:
            continue
        if lane.is_stalled and answer.reading.kind is Kind.FINE:
            lanes.append(lane._replace(is_outlived=True))  # it hangs for a reason of its own page
        elif answer.reading.kind in FAILURES and answer.departed <= lane.departed:
            # The site was not serving the failed request when this one left.
            lanes.append(lane._replace(in_flight=max(lane.in_flight - 1, 1)))
        else:
            lanes.append(lane)
    return tuple(lanes)


def _rested(
    rule: Rule,
    before: KeyState,
    lanes: tuple[Lane, ...],
    answer: Answer,
    body_took: float,
    now: float,
) -> KeyState:
    """Count the transfer's time as load. A timeout is none: the site may not have worked at all."""
    latency, rest = before.latency, rule.extra_rest
    if answer.reading.kind is not Kind.TIMED_OUT:
        latency = (latency or answer.took) * (1 - LATENCY_WEIGHT) + LATENCY_WEIGHT * answer.took
        rest = max(rule.rest_after(answer.took) - body_took, rest)
    departed = before.departed
    if not before.breaker.has_answered:
        departed = max(departed, min(answer.departed + CONNECT_ALLOWANCE, now))
    return before._replace(
        departed=departed,
        lanes=lanes,
        rests=tuple(sorted([*before.rests[bisect(before.rests, now) :], now + rest])),
        latency=latency,
        pace=steady_pace(rule, before.spacing, latency),
    )


def _resumed(state: KeyState, before: KeyState, answer: Answer) -> KeyState:
    """In a new run, or after a long pause, what was learned is soon tested again."""
    idle_for = answer.departed - max(before.hold.until, *before.rests[-1:], 0)
    if before.breaker.has_answered and idle_for <= max(IDLE, 2 * before.spacing.seconds):
        return state
    found = capacity.resume(state.capacity, answer.departed)
    return state._replace(capacity=found, limit=state.limit.retested(answer.departed))


def _with_capacity(
    rule: Rule, state: KeyState, answer: Answer, in_flight: int, now: float
) -> KeyState:
    if answer.reading.kind is not Kind.FINE or not capacity.can_measure(rule):
        return state
    found = state.capacity
    if not found.spells:
        # A key that is asked for one page at a time needs no record, and a broad crawl has many.
        if in_flight == 1 and not state.lanes:
            return state
        found = capacity.begin(state.latency, answer.departed)
    return state._replace(capacity=capacity.observe(rule, found, answer, in_flight, now))


def _with_limit(
    state: KeyState, before: KeyState, answer: Answer, ruling: Ruling, in_flight: int
) -> tuple[KeyState, Ruling]:
    """Tell the limit of each success, and of the refusals that have ended with it."""
    limit, opening = state.limit, before.breaker.opening
    if ruling.finding == "patience":  # the pages are at fault, and may have taught the limit too
        return state._replace(limit=Limit()), ruling
    if not ruling.is_success:
        return state, ruling
    if opening.refusal and not state.breaker.is_open:
        # The probe may have left late because the crawl had nothing to send.
        ended = min(answer.departed, opening.since + opening.held + limit.interval)
        held, last_hold = ended - opening.since, ended - before.breaker.judged_at
        refusals = Refusals(opening.refusal, opening.since, held, last_hold, opening.holds == 1)
        limit = limit.after_refusals(refusals, answer.departed)
    if limit.contradictions == 2:
        usual = min(max(2 * state.breaker.alarm.usual, 0.15), 0.4)
        record = state.breaker._replace(alarm=Alarm(usual=usual))
        return state._replace(limit=Limit(), breaker=record), ruling._replace(finding="chance")
    return state._replace(limit=limit.after_success(answer, in_flight)), ruling


def _classic_pause(rule: Rule, answer: Answer) -> float | None:
    """A number for overload_pause is owed for each overload, whatever the alarm makes of it."""
    reading = answer.reading
    is_overload = reading.kind in (Kind.OVERLOADED, Kind.BROKEN) and reading.is_failure
    is_owed = is_overload and answer.is_first_try and not answer.source.is_inner_key
    return rule.overload_pause if is_owed and not reading.hints.wait else None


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
    is_counted_for_us = hints.quotas and not hints.rates
    counted = () if is_counted_for_us else tuple(allowance.spend(now) for allowance in counted)
    if counted:
        hints = hints._replace(quotas=(*hints.quotas, *(each.as_quota(now) for each in counted)))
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


def for_a_later_run(state: KeyState) -> KeyState:
    """Keep what was learned and what binds. The next run judges the site's health afresh."""
    fresh = Breaker(served_earlier_run=state.breaker.has_served or state.breaker.served_earlier_run)
    limit = state.limit if state.limit.high else Limit()
    return state._replace(lanes=(), turns=(), overrides=(), breaker=fresh, limit=limit)


def as_of(saved: KeyState, now: float) -> KeyState:
    """A last departure that lies ahead shows that the clock has been set back since."""
    ahead = max(saved.departed - now, 0)
    rests = tuple(until - ahead for until in saved.rests)
    return saved._replace(departed=saved.departed - ahead, rests=rests)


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
        limit=found.limit if found.limit.high else remembered.limit,
        exits=found.exits if found.exits.lockouts else remembered.exits,
    )


def _hold(rule: Rule, state: KeyState, answer: Answer, flat: float, now: float) -> Hold:
    kind, status, hints, *_ = answer.reading
    is_overload = kind in (Kind.OVERLOADED, Kind.BROKEN)
    stated = hints.wait or 0.0
    length = max(stated, flat)
    if is_overload:
        # max_delay caps all that we compute, and nothing that the user or the site states.
        room = rule.max_delay if stated else max(rule.max_delay - length, 0)
        length += rule.extra_rest + min(
            rule.rest_after(answer.took) - rule.extra_rest + 2 * answer.took, room
        )
    if stated:
        cause = "retry-after" if stated == hints.retry_after else "quota"
    elif state.breaker.is_blocked:
        cause = "blocked"
    else:
        is_down = state.breaker.down_since is not None and kind is not Kind.OVERLOADED
        cause = "outage" if is_down else "overload"
    return Hold(now + length, cause, status, stated)


def _findings(before: KeyState, after: KeyState, ruling: Ruling, status: int) -> list[Notice]:
    """What was concluded, for the log."""
    was, limit = before.limit, after.limit
    if ruling.finding:
        return [Notice("finding", ruling.finding, status=status)]
    if was.high and not limit.high:
        return [Notice("finding", "lifted")]
    if limit.high and limit.is_real and (limit.high != was.high or not was.is_real):
        return [Notice("finding", "limit", limit.interval)]
    return []


def _notices(rule: Rule, before: KeyState, after: KeyState, now: float) -> list[Notice]:
    notices = []
    was_down, is_down = before.breaker.down_since, after.breaker.down_since
    if was_down is not None and after.breaker.success_came == now:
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
    # Answers that were in flight together stretch a hold a little, which makes no new hold.
    if before.hold.until <= now or hold.until - before.hold.until > 1:
        notices.append(Notice("hold", hold.cause, seconds, hold.status))
    return notices
