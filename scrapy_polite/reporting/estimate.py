"""How long a queue will take if its key goes on as now, for the `Waiting:` line and `status`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from scrapy_polite.config.keys import Keys
from scrapy_polite.policy import allowances, hours, overrides, turns
from scrapy_polite.policy.allowances import Allowance
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState, Pace
from scrapy_polite.reporting.text import duration

# Past this many changes of a rule's hours, the last pace stands for the rest of the queue.
MAX_STRETCHES = 100


class Estimate(NamedTuple):
    seconds: float = 0.0
    is_least: bool = False  # it will take longer, by how much is not known

    def __str__(self) -> str:
        return f"{'at least' if self.is_least else 'about'} {duration(self.seconds)}"


def with_outer_keys(keys: Keys, counts: Mapping[str, float]) -> dict[str, float]:
    """A key's queue, together with those of the keys within it."""
    totals: dict[str, float] = {}
    for key, count in counts.items():
        for name in keys.nest(keys.route_of_key(key)).keys:
            totals[name] = totals.get(name, 0) + count
    return totals


def time_for(rule: Rule, state: KeyState, count: float, now: float) -> Estimate | None:
    """None for a key that is given up."""
    if turns.given_up(rule, state, now):
        return None
    state = turns.without_ended_terms(rule, state, now)
    rule = overrides.apply(rule, state.overrides, now)
    pace, counted = _pace(rule, state, now), allowances.under(rule.quota, state.spent)
    # Only the next reset of a site's own quota is known.
    resets = [w.resets_at for w in state.quota if w.remaining < count and w.resets_at > now]
    refills = [_last_allowed_at(each, count, pace, now) for each in (*counted, *state.allowances)]
    ends = max([_end_through_hours(rule, state, count, now), *resets, *refills])
    is_open_ended = state.breaker.is_open and not state.hold.stated  # nobody knows when it is back
    return Estimate(ends - now, not pace or is_open_ended or bool(resets and not state.allowances))


def _end_through_hours(rule: Rule, state: KeyState, count: float, now: float) -> float:
    """Work the queue off stretch by stretch, each at the pace that its hours give."""
    moment = now
    for stretch in range(MAX_STRETCHES + 1):
        moment = max(turns.current_hold(rule, state, moment).until, moment)
        current = rule.at(moment)
        of_hours = [r.seconds / r.limit for r in current.quota if r not in rule.quota]
        pace = max([_pace(current, state, now), *of_hours])
        ends = hours.next_change(rule.during, moment)
        if moment + count * pace <= ends or stretch == MAX_STRETCHES:
            break
        count, moment = count - (ends - moment) / pace, ends
    return moment + count * pace


def _pace(rule: Rule, state: KeyState, now: float) -> float:
    if rule.finds_load:  # use the mean load, since "auto" swings between high and low spells
        found = state.capacity.load if state.capacity.spells else rule.most_load
        rule = rule.at_load(min(found, rule.most_load))
    spacing = max(Pace(rule.interval), Pace() if state.spacing.cause == "during" else state.spacing)
    steady = turns.steady_pace(rule, spacing, state.latency, state.traffic.mean_size)
    # The latency leaves slow bodies out. Transfers in flight are on average half way through.
    ages = [now - lane.departed for lane in state.lanes if lane.expires > now]
    took = 2 * sum(ages) / len(ages) if len(ages) >= rule.concurrency > 1 else 0.0
    return max(steady.seconds, max(took, state.latency) / rule.concurrency)


def _last_allowed_at(allowance: Allowance, count: float, pace: float, now: float) -> float:
    """When the quota lets the last of *count* requests go.

    Each request past the limit has to wait until an earlier one has left the quota's window.
    """
    over = count + allowance.used(now) - allowance.limit
    if over <= 0:
        return now
    windows, before = divmod(max(over - 1, 0), allowance.limit)
    for batch in allowance.spent:
        if batch.expires > now and (before := before - batch.requests) < 0:
            return batch.expires + windows * allowance.seconds
    return now + (windows + 1) * allowance.seconds + before * pace
