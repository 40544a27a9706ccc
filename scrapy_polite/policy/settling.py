"""What an answer, an operator or a lost store does to a key's state."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from scrapy_polite.policy import allowances, breaker, capacity, lockout, overrides, quota
from scrapy_polite.policy.alarm import LEAST_USUAL
from scrapy_polite.policy.answers import (
    FAILURES,
    REDIRECTS,
    Answer,
    Kind,
    Source,
    heeding,
    unchallenged,
)
from scrapy_polite.policy.breaker import Ruling
from scrapy_polite.policy.limit import Limit
from scrapy_polite.policy.patience import MINUTE
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Hold, KeyState, Lane, longer
from scrapy_polite.policy.turns import quota_hold, steady_pace

LATENCY_WEIGHT = 0.3
# A site whose usual share of failures is this high refuses often by chance.
OFTEN = 3 * LEAST_USUAL
# A first request spends up to this long on connecting, which the second request saves. If that time
# were not counted, the two would arrive closer together than the interval allows.
CONNECT_ALLOWANCE = 0.1


class Settlement(NamedTuple):
    """What one key made of an answer, and what that means for the request."""

    keeps_try: bool = False  # the request is to go again, even if this was its last try
    was_unlucky: bool = False  # a limit has excused the page once more
    wants_canary: bool = False
    finding: str = ""  # a conclusion for the log
    try_another_exit: bool | None = None  # None unless the answer was refused under a lockout rule


def settle(
    rule: Rule, before: KeyState, answer: Answer, now: float, exits: Sequence[str] = ()
) -> tuple[KeyState, Settlement]:
    """Free the answer's lane, and take in all that it says."""
    # The load is found by the rule without its hours, so that those leave no mark on it.
    own_rule = overrides.apply(rule, before.overrides, now)
    rule = capacity.rule_in_force(own_rule.at(now), before.capacity)
    kind, _, hints, *_ = answer.reading
    lanes = _other_lanes(before, answer)
    if rule.bandwidth:
        before = _with_traffic(rule.bandwidth, before, answer, now)
    if kind is Kind.UNSENT:
        spent = before.spent
        # A lane that is no longer there has been given back before.
        if rule.quota and not answer.was_sent and len(lanes) < len(before.lanes):
            spent = tuple(each.refund(answer.departed, now) for each in spent)
        return before._replace(lanes=lanes, spent=spent), Settlement()
    if rule.during and before.breaker.is_open:
        before = _without_idle_time(before, answer)
    took = answer.took
    if own_rule.finds_load and answer.timing.first_byte is not None:
        # Under "auto", load is the time until the headers.
        took = before.latency if answer.timing.was_suspended else answer.timing.first_byte
    in_flight = next((lane.in_flight for lane in before.lanes if lane.id == answer.lane), 1)
    body_took, answer = max(answer.took - took, 0), replace(answer, took=took, in_flight=in_flight)
    state = _rested(rule, before, lanes, answer, body_took, now)
    state = _with_capacity(own_rule, _resumed(state, before, answer), answer, now)

    # A challenge from a site that has never served us a page will not pass with time.
    is_unwelcome = hints.is_challenge and not before.breaker.has_served
    if is_unwelcome:
        answer = replace(answer, reading=unchallenged(answer.reading))
    elif kind is Kind.REFUSED and rule.lock_base is not None:
        # With lockouts, a refusal is the exit's or the page's, and `lockout` compares those two.
        answer = replace(answer, reading=answer.reading._replace(mark=0))
    elif kind is Kind.OVERLOADED:
        was_refused = before.breaker.success_departed < before.hold.until <= answer.departed
        answer = replace(answer, reading=heeding(answer.reading, was_refused=was_refused))
    judged, ruling = breaker.observe(rule, state.breaker, state.limit, answer, state.born, now)
    state, ruling = _with_limit(state._replace(breaker=judged), before, answer, ruling)
    state, answer = _counted(state, before, answer, now)
    state = _with_hold(rule, state, answer, ruling.hold, now)
    state, try_another_exit = _with_lockouts(rule, state, answer, now, exits)
    port = answer.port.partition(":")[2]
    is_latest_word = answer.reading.is_heard and state.hold.until <= now
    if port != state.port and (is_latest_word or state.hold is not before.hold):
        state = state._replace(port=port)
    finding = "challenge" if is_unwelcome else ruling.finding
    return state, Settlement(
        ruling.keeps_try, ruling.was_unlucky, ruling.wants_canary, finding, try_another_exit
    )


def _other_lanes(state: KeyState, answer: Answer) -> tuple[Lane, ...]:
    """A request that has failed was not being served when the later ones left."""
    failed_at = answer.departed if answer.reading.kind in FAILURES else inf
    return tuple(
        lane._replace(in_flight=max(lane.in_flight - 1, 1)) if lane.departed >= failed_at else lane
        for lane in state.lanes
        if lane.id != answer.lane
    )


def _idle_for(before: KeyState, answer: Answer) -> float:
    """How long after the key's last hold or rest the request left."""
    return max(answer.departed - max(before.hold.until, *before.rests[-1:], 0), 0)


def _without_idle_time(state: KeyState, answer: Answer) -> KeyState:
    """A failing site is waited for only so long. Hours in which we send no probe do not count."""
    since = state.breaker.opening.since + _idle_for(state, answer)
    opening = state.breaker.opening._replace(since=since)
    return state._replace(breaker=state.breaker._replace(opening=opening))


def _with_traffic(bandwidth: float, state: KeyState, answer: Answer, now: float) -> KeyState:
    if answer.was_sent and answer.reading.kind is Kind.UNSENT:
        return state  # its size is unknown, so its charge stands
    charged = sum(lane.charged for lane in state.lanes if lane.id == answer.lane)
    traffic = state.traffic.correct(bandwidth, answer.size - charged, answer.departed, now)
    # A redirect, a refusal or a robots.txt says nothing of how large the pages are.
    kind, status, *_ = answer.reading
    if kind is Kind.FINE and status not in REDIRECTS and answer.source is Source.PAGE:
        traffic = traffic.with_size(answer.size)
    return state._replace(traffic=traffic)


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
        pace=steady_pace(rule, before.spacing, latency, before.traffic.mean_size),
    )


def _resumed(state: KeyState, before: KeyState, answer: Answer) -> KeyState:
    """In a new run, or after a long pause, what was learned is soon tested again."""
    idle_for = _idle_for(before, answer)
    if before.breaker.has_answered and idle_for <= max(MINUTE, 2 * before.spacing.seconds):
        return state
    found = capacity.resume(state.capacity, answer.departed)
    return state._replace(capacity=found, limit=state.limit.after_long_pause(answer.departed))


def _with_capacity(rule: Rule, state: KeyState, answer: Answer, now: float) -> KeyState:
    if answer.reading.kind is not Kind.FINE or not capacity.can_measure(rule):
        return state
    found, in_flight = state.capacity, max(answer.in_flight, len(state.lanes) + 1)
    if not found.spells:
        # A key that is asked for one page at a time needs no record, and a broad crawl has many.
        if not (rule.extra_rest < state.latency if rule.extra_rest else in_flight > 1):
            return state
        found = capacity.begin(state.latency, answer.departed)
    return state._replace(capacity=capacity.observe(rule, found, answer, in_flight, now))


def _with_limit(
    state: KeyState, before: KeyState, answer: Answer, ruling: Ruling
) -> tuple[KeyState, Ruling]:
    """Tell the limit of each success, and of the refusals that have ended with it."""
    limit = state.limit
    if ruling.finding == "patience":  # the pages are at fault, and may have taught the limit too
        return state._replace(limit=Limit()), ruling
    if ruling.is_success and before.breaker.opening.refusal and not state.breaker.is_open:
        limit = limit.after_refusals(before.breaker.opening, answer.departed)
    if not (ruling.is_success and limit.refusal):
        return state, ruling
    if limit.contradictions == 2:
        record = state.breaker._replace(alarm=state.breaker.alarm.after_chance_refusals())
        return state._replace(limit=Limit(), breaker=record), ruling._replace(finding="chance")
    return state._replace(limit=limit.after_success(answer)), ruling


def _with_hold(
    rule: Rule, state: KeyState, answer: Answer, flat: float | None, now: float
) -> KeyState:
    """*flat* is the breaker's hold. The site's word and the user's rule can ask for one too."""
    kind, status, hints, *_ = reading = answer.reading
    is_overload, stated = kind in (Kind.OVERLOADED, Kind.BROKEN), hints.wait or 0.0
    is_own_page = answer.is_first_try and not answer.source.is_inner_key
    if flat is None and is_overload and reading.is_failure and is_own_page and not stated:
        flat = rule.overload_pause  # a number is owed for each overload, whatever the alarm says
    hold = quota_hold(rule, state, now) if rule.quota else state.hold
    if flat is not None or stated:
        length = max(stated, flat or 0.0)
        if is_overload:
            # max_delay caps all that we compute, and nothing that the user or the site states.
            room = rule.max_delay if stated else max(rule.max_delay - length, 0)
            length += rule.extra_rest + min(
                rule.rest_after(answer.took) - rule.extra_rest + 2 * answer.took, room
            )
        hold = longer(Hold(now + length, _cause(state, answer), status, stated), hold)
    return state._replace(hold=longer(state.hold, hold)) if hold is not state.hold else state


def _cause(state: KeyState, answer: Answer) -> str:
    kind, _, hints, *_ = answer.reading
    if hints.wait:
        return "retry-after" if hints.wait == hints.retry_after else "quota"
    is_down = state.breaker.down_since is not None and kind is not Kind.OVERLOADED
    return "blocked" if state.breaker.is_blocked else "outage" if is_down else "overload"


def _with_lockouts(
    rule: Rule, state: KeyState, answer: Answer, now: float, exits: Sequence[str]
) -> tuple[KeyState, bool | None]:
    """Also return `Settlement.try_another_exit`."""
    kind = answer.reading.kind
    # A 429 is not about the exit if it is the page's own, or if the site often sends one by chance.
    is_unusual = answer.is_first_try and state.breaker.alarm.usual < OFTEN
    is_about_exit = kind is not Kind.OVERLOADED or state.breaker.is_open or is_unusual
    if answer.exit is None or rule.lock_base is None or not is_about_exit:
        return state, None
    record = lockout.observe(rule, state.exits, answer, now)
    # An exit that is left unlocked after a refusal was pardoned: the page is forbidden.
    has_another = answer.exit in record.locked(now) and bool(record.free(exits, now))
    return state._replace(exits=record), has_another if kind is Kind.REFUSED else None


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
    return kept._replace(spent=state.spent, traffic=state.traffic, overrides=state.overrides)


def recover(remembered: KeyState, found: KeyState, now: float) -> KeyState:
    """Mend the state in a store that lost it, from what one worker remembers.

    Another worker may have sent a request just now, so the key counts as if it had.
    """
    base = found if found.departed else remembered._replace(born=found.born)
    return base._replace(
        departed=now,
        hold=longer(found.hold, remembered.hold),
        aside=found.aside or remembered.aside,
        quota=found.quota or remembered.quota,
        allowances=found.allowances or remembered.allowances,
        overrides=found.overrides or remembered.overrides,
        spent=allowances.fuller(found.spent, remembered.spent, now),
        traffic=max(found.traffic, remembered.traffic, key=lambda traffic: traffic.paid_at),
        limit=found.limit if found.limit.high else remembered.limit,
        exits=found.exits if found.exits.lockouts else remembered.exits,
    )
