"""When the next request of a key may leave.

Every limit gives an earliest time, and the latest of them binds. A worker that cannot leave
yet reserves a turn, one step behind each worker that reserved before it, and asks again then.
A turn is only an order: each limit is checked again at departure, and a worker whose turn has
come does not wait for one ahead of it that is late or dead.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from scrapy_polite.policy import allowances, hours, overrides, quota
from scrapy_polite.policy.capacity import rule_in_force
from scrapy_polite.policy.overrides import Override
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Hold, KeyState, Lane, Pace, Turn, longer

# How long the worker ahead has to take a contested lane, and how late a worker may be for its turn.
MIN_STEP = 0.02
TURN_SLACK = 1.0
# No worker is told when another's transfer ends, so it polls this many times per transfer.
POLLS_PER_TRANSFER = 16
MIN_POLL, MAX_POLL = 0.003, 0.5
# A worker wakes after this share of the forecast, because the workers ahead may finish sooner.
TRUST_IN_FORECAST = 0.3
LEAD_ROUND_TRIPS, MAX_LEAD = 2.5, 0.25
# A transfer has stalled after this many seconds, and this many times the key's usual time.
MIN_STALL, STALL_FACTOR = 10.0, 20
FIRST_STALL = 30.0  # while no usual time is known
# The floor of a worker that has not read robots.txt. It keeps the delay that a peer has read.
UNREAD_DELAY = Pace(0.0, "crawl-delay")
_NO_SPACING = Pace()

_Limit = tuple[float, str]  # the earliest time that it allows, and its name


@dataclass(frozen=True, slots=True)
class Ask:
    """A worker's request to send the head of its line."""

    lane: str = ""
    worker: str = ""
    random_draw: float = 0.0  # a random number from 0 to 1
    lease: float = inf  # infinite where no other worker shares the store
    uptime: float = inf
    floors: tuple[Pace, ...] = ()  # robots.txt or slot limits, one for each state that is passed
    exits: Sequence[str] = ()
    held: Sequence[Lane] | None = None  # the worker's lanes on this key, if the store is shared
    asked: Collection[str] = ()  # the lanes that its other lines may just have been given
    round_trip: float = 0.0  # to the store and back
    not_before: float = 0.0  # when another of the request's keys lets it leave


@dataclass(frozen=True, slots=True)
class Go:
    departed: float
    pace: float
    exit: str | None = None
    spacing: float = 0.0  # the longest gap that is counted from this departure
    is_overridden: bool = False  # an operator has changed the rule
    spends_quota: bool = False  # the one in the key's rule


class Wait(NamedTuple):
    turn_in: float  # a forecast while it waits on an answer
    cause: str
    ask_again_in: float  # infinite if only this worker's own answers can change anything
    step: float  # the forecast from one turn to the next
    level: int = 0  # which of the request's keys binds, counted from the innermost


class GiveUp(NamedTuple):
    reason: str
    retry_in: float
    news: str = ""  # the cause, if it was this very call that gave the key up
    level: int = 0


def lead_for(round_trip: float) -> float:
    """How long before its time a departure may be booked, so that a distant store costs no pace.

    There must be time for one more round trip, in case the worker's knowledge was stale.
    """
    return min(LEAD_ROUND_TRIPS * round_trip, MAX_LEAD)


def steady_pace(rule: Rule, spacing: Pace, latency: float, size: float = 0.0) -> Pace:
    if rule.bandwidth and size:
        spacing = max(spacing, Pace(size / rule.bandwidth, "bandwidth"))
    if rule.max_load is None and not rule.extra_rest:
        return spacing
    by_load = (latency + rule.rest_after(latency)) / rule.lanes
    return Pace(by_load, "load") if by_load > spacing.seconds else spacing


def outlook(
    rule: Rule, state: KeyState, now: float, exits: Sequence[str] = ()
) -> tuple[float, str, int]:
    """When the key is next free, why not sooner, and how many of its lanes are spare.

    With no spare lane, the time is only a forecast.
    """
    state = without_ended_terms(rule, state, now)
    (free_at, cause), _, spare, _ = _outlook(current_rule(rule, state, now), state, now, exits)
    # The rule may change before the key is free, so each such change is looked at in turn. No
    # change can shorten a hold, unless that hold is for the rule's own quota.
    held_until = 0.0 if state.hold.is_own_quota else state.hold.until
    changes_at = _rule_changes_at(rule, state, now)
    while free_at > max(held_until, changes_at):
        state = without_ended_terms(rule, state, changes_at)
        later_rule = current_rule(rule, state, changes_at)
        (later, _), *_ = _outlook(later_rule, state, changes_at, exits)
        free_at, changes_at = max(changes_at, later), _rule_changes_at(rule, state, changes_at)
    return free_at, cause, spare


def with_overrides(
    rule: Rule, state: KeyState, changes: Sequence[Override], now: float
) -> KeyState:
    """Replace the key's overrides. A wait that only the old rule asked for ends."""
    old, new = overrides.apply(rule, state.overrides, 0), overrides.apply(rule, changes, now)
    spacing, rests, hold = state.spacing, state.rests, state.hold
    if new.interval != old.interval and spacing.cause in ("interval", ""):
        spacing = Pace(new.interval, "interval") if new.interval else Pace()
    if (new.max_load, new.extra_rest) != (old.max_load, old.extra_rest):
        rests = tuple(min(until, now + new.rest_after(state.latency)) for until in rests)
    if old.quota != new.quota and old.quota and hold.until == quota_hold(old, state, now).until:
        hold = Hold()
    pace = steady_pace(new, spacing, state.latency, state.traffic.mean_size)
    return state._replace(
        overrides=tuple(changes), spacing=spacing, rests=rests, hold=hold, pace=pace
    )


def without_ended_terms(rule: Rule, state: KeyState, now: float) -> KeyState:
    """End the waits that came from an override, or from hours, which are over."""
    if state.spacing.cause == "during" and rule.during:
        current = current_rule(rule, state, now)
        if current.interval * (1 + current.jitter) < state.spacing.seconds:
            pace = steady_pace(current, _spacing(current), state.latency, state.traffic.mean_size)
            state = state._replace(spacing=_spacing(current), pace=pace)
    if _first_override_ends(state) > now:
        return state
    ended = max(each.until for each in state.overrides if each.until <= now)
    return with_overrides(rule, state, overrides.running(state.overrides, now), ended)


def _first_override_ends(state: KeyState) -> float:
    return min(each.until for each in state.overrides) if state.overrides else inf


def _rule_changes_at(rule: Rule, state: KeyState, now: float) -> float:
    return min(hours.next_change(rule.during, now), _first_override_ends(state))


def current_rule(rule: Rule, state: KeyState, now: float) -> Rule:
    """The rule with an operator's changes, its hours, and the load that "auto" has found."""
    return rule_in_force(overrides.apply(rule, state.overrides, now).at(now), state.capacity)


def current_hold(rule: Rule, state: KeyState, now: float) -> Hold:
    """A hold by the rule's hours is never saved, so it ends with them or with the rule."""
    if rule.during and (until := hours.held_until(rule.during, now)):
        return longer(state.hold, Hold(until, "during"))
    return state.hold


def _spacing(rule: Rule) -> Pace:
    return Pace(rule.interval, rule.spacing_cause) if rule.interval else _NO_SPACING


def _outlook(
    rule: Rule, state: KeyState, now: float, exits: Sequence[str], lead: float = 0.0
) -> tuple[_Limit, list[Lane], int, Pace]:
    """The limit that binds, the lanes in flight, the number of spare lanes, and the spacing.

    A departure may be booked *lead* seconds ahead, and a quota may have reset by then.
    """
    in_flight = [lane for lane in state.lanes if lane.expires > now]
    # A stalled lane is no load, but it still counts against the concurrency.
    working = len([lane for lane in in_flight if not lane.is_stalled])
    most = min(rule.lanes, state.breaker.most_in_flight or inf, state.limit.most_in_flight or inf)
    is_size_unknown = rule.bandwidth and not state.traffic.mean_size
    if is_size_unknown or (state.quota and quota.is_unknown(state.quota, now + lead)):
        most = 1
    spare = int(max(min(most - working, rule.concurrency - len(in_flight)), 0))

    spacing = _spacing(rule)
    if state.limit.high:
        spacing = max(spacing, Pace(min(state.limit.interval, rule.max_delay), "learned"))
    seconds, cause = max(spacing, state.spacing)
    limits = [(state.departed + seconds, cause), current_hold(rule, state, now)[:2]]
    if not spare:
        ends = max(in_flight[0].departed + state.latency, now)
        limits.append((ends + rule.rest_after(state.latency), "load"))
    elif len(state.rests) >= spare:
        limits.append((state.rests[-spare], "load"))
    if (waits_until := max([lane.waits_until for lane in in_flight], default=0)) > now:
        # Only the status can tell whether the wait is for the whole key, so no more is forecast.
        limits.append((min(waits_until, now + MAX_POLL), "retry-after"))
    if state.quota:
        limits.append((quota.spent_until(state.quota, len(in_flight)), "quota"))
    if rule.quota:
        limits.append((allowances.free_at(rule.quota, state.spent), "quota"))
    if rule.bandwidth:
        limits.append((state.traffic.free_at(rule.bandwidth), "bandwidth"))
    if state.exits.lockouts:
        limits.append((state.exits.first_free_at(exits, now), "lockout"))
    return max(limits), in_flight, spare, spacing


def given_up(rule: Rule, state: KeyState, now: float, uptime: float = inf) -> GiveUp | None:
    hold, gave_up_at = state.hold, state.breaker.opening.gave_up_at
    if hold.until <= now:
        return None
    if overrides.apply(rule, state.overrides, now).is_too_long(hold.stated):
        return GiveUp("max_hold", hold.until - now)
    # A run that began later probes for itself: it was probably started because the site is back.
    if gave_up_at is not None and now - gave_up_at <= uptime:
        return GiveUp("give_up_after", hold.until - now)
    return None


def depart(
    rule: Rule, states: Sequence[KeyState], ask: Ask, now: float
) -> tuple[Sequence[KeyState], Go | Wait | GiveUp]:
    """Take a lane, or reserve a turn.

    The first state is the key's. Any others belong to the request's host or slot, whose floors
    bind it under any key.
    """
    state, others = without_ended_terms(rule, states[0], now), states[1:]
    states = (state, *others)
    rule = current_rule(rule, state, now)
    if give_up := given_up(rule, state, now, ask.uptime):
        return states, give_up
    if UNREAD_DELAY in ask.floors:
        ask = replace(ask, floors=tuple(map(_known_floor, states, ask.floors)))
    for floor in ask.floors:
        if floor.cause == "crawl-delay" and rule.is_too_long(floor.seconds):
            hold = longer(state.hold, Hold(now + floor.seconds, floor.cause, 0, floor.seconds))
            return (state._replace(hold=hold), *others), GiveUp(
                "max_hold", floor.seconds, floor.cause
            )
    if rule.quota and rule.is_too_long((hold := quota_hold(rule, state, now)).stated):
        state = state._replace(hold=longer(state.hold, hold))
        return (state, *others), GiveUp("max_hold", hold.stated, "max_hold")

    if ask.held is not None:
        state = _with_own_lanes(state, ask, ask.held, now)
    lead = lead_for(ask.round_trip) if ask.round_trip else 0.0
    (free_at, cause), in_flight, spare, spacing = _outlook(rule, state, now, ask.exits, lead)
    spacing = max((spacing, *ask.floors[:1]))
    for floored, floor in zip(states, ask.floors, strict=False):
        free_at, cause = max((free_at, cause), (floored.departed + floor.seconds, floor.cause))

    turns, ahead = _place_in_turns(state, ask.worker, now) if state.turns else ([], 0)
    pace = steady_pace(rule, spacing, state.latency, state.traffic.mean_size)
    step = pace.seconds if pace.cause == "bandwidth" else spacing.seconds
    if spare <= ahead:
        step = max(pace.seconds, MIN_STEP, 2 * _poll_every(state.latency))
    turn_in = free_at + ahead * step - now

    if turn_in > lead or not spare:
        forecast = max(step, state.latency / rule.lanes)
        behind = ahead * max(spacing.seconds, TRUST_IN_FORECAST * forecast)
        if spare:
            again = min(turn_in - lead, max(free_at - now - lead, 0) + behind)
        else:
            least = 0.0 if cause == "load" else free_at - now - lead
            again = max(_poll_in(rule, state, in_flight, ask.worker, now), least) + behind
        if (rule_changes_in := _rule_changes_at(rule, state, now) - now) < turn_in:
            again = min(again, rule_changes_in)
        if ask.lease != inf:
            needed = now + (ask.lease if again == inf else again) + TURN_SLACK
            # The turn is rewritten only when needed, since each write makes other workers retry.
            if ahead == len(turns) or not needed <= turns[ahead].expires <= needed + 2 * TURN_SLACK:
                turns[ahead : ahead + 1] = [Turn(ask.worker, needed + TURN_SLACK)]
                state = state._replace(turns=tuple(turns))
        return (state, *others), Wait(max(turn_in, 0), cause or "load", again, pace.seconds)

    del turns[ahead : ahead + 1]
    # From here on, now is the moment at which the request is to leave.
    if lead or ask.not_before:
        now = max(now + max(turn_in, min(ask.round_trip, lead)), ask.not_before)
    if rule.jitter:
        spacing = max(
            spacing, Pace(rule.interval * (1 + rule.jitter * ask.random_draw), rule.spacing_cause)
        )
    lane = Lane(ask.lane, ask.worker, now, now + ask.lease, in_flight=len(in_flight) + 1)
    if rule.bandwidth:
        lane = lane._replace(charged=state.traffic.mean_size)
        traffic = state.traffic.charge(rule.bandwidth, now, is_alone=not in_flight)
        state = state._replace(traffic=traffic)
    state = state._replace(
        departed=now,
        spacing=spacing,
        lanes=(*in_flight, lane),
        turns=tuple(turns),
        spent=allowances.spend(rule.quota, state.spent, now) if rule.quota else state.spent,
    )
    after, longest = [state], max((spacing, *ask.floors)).seconds
    for other, floor in zip(others, ask.floors[1:], strict=True):
        after.append(other._replace(departed=now, spacing=floor))
    exit = _pick_exit(state, ask, now) if ask.exits else None
    return after, Go(now, pace.seconds, exit, longest, bool(state.overrides), bool(rule.quota))


def note_departure(state: KeyState, at: float) -> KeyState:
    """Count the interval from when a request really left, if that was after its lane was given."""
    return state._replace(departed=at) if at > state.departed else state


def count_later(state: KeyState, given_at: float, left_at: float) -> KeyState:
    """Count the rule's quota, too, from when a request really left."""
    spent = tuple(each.refund(given_at, left_at).spend(left_at) for each in state.spent)
    return note_departure(state, left_at)._replace(spent=spent)


def quota_hold(rule: Rule, state: KeyState, now: float) -> Hold:
    """A quota that is spent holds the key, just as one that the site has stated does.

    A quota from `during` makes no hold, since a saved hold could outlast its hours.
    """
    until = allowances.free_at((rule.usual or rule).quota, state.spent)
    return Hold(until, "quota", 0, until - now) if until > now else Hold()


def stalls_after(state: KeyState) -> float:
    """How long a transfer may go without headers before it stops counting as load."""
    return max(MIN_STALL, STALL_FACTOR * state.latency) if state.latency else FIRST_STALL


def stall(state: KeyState, lane_id: str, is_retry: bool) -> KeyState:
    """Stop counting one lane, unless the whole site may be hanging.

    That is so while another has stalled with no later success. A retry is known to hang.
    """
    if not is_retry and any(
        lane.is_stalled and lane.departed > state.breaker.success_departed for lane in state.lanes
    ):
        return state
    lanes = (lane._replace(is_stalled=True) if lane.id == lane_id else lane for lane in state.lanes)
    return state._replace(lanes=tuple(lanes))


def stream(rule: Rule, state: KeyState, lane_id: str, first_byte: float, now: float) -> KeyState:
    """Under "auto", a body that takes long to arrive counts only against the concurrency."""
    if not rule.finds_load or all(lane.id != lane_id for lane in state.lanes):
        return state
    lanes = [lane._replace(is_stalled=True) if lane.id == lane_id else lane for lane in state.lanes]
    rested_at = now + current_rule(rule, state, now).rest_after(first_byte)
    return state._replace(lanes=tuple(lanes), rests=tuple(sorted([*state.rests, rested_at])))


def pause(state: KeyState, lane_id: str, until: float) -> KeyState:
    """The lane's headers state a wait. It binds until the whole answer has been taken in."""
    lanes = (x._replace(waits_until=until) if x.id == lane_id else x for x in state.lanes)
    return state._replace(lanes=tuple(lanes))


def renew(state: KeyState, held: Sequence[Lane], until: float) -> KeyState:
    """A lane that lapsed, or that the store lost, counts again: its transfer is still running."""
    lanes = {lane.id: lane for lane in state.lanes}
    for lane in held:
        lanes[lane.id] = lanes.get(lane.id, lane)._replace(expires=until)
    return state._replace(lanes=tuple(lanes.values()))


def withdraw(state: KeyState, worker: str) -> KeyState:
    """Give up the worker's turn, so that the next worker moves up."""
    return state._replace(turns=tuple(turn for turn in state.turns if turn.worker != worker))


def leave(state: KeyState, worker: str) -> KeyState:
    """Free all that a worker holds, so that no other has to wait for its leases to end."""
    lanes = tuple(lane for lane in state.lanes if lane.worker != worker)
    return withdraw(state, worker)._replace(lanes=lanes)


def _place_in_turns(state: KeyState, worker: str, now: float) -> tuple[list[Turn], int]:
    """The turns that still count, and how many of them come before the worker's."""
    turns = [turn for turn in state.turns if turn.expires > now]
    return turns, next((n for n, turn in enumerate(turns) if turn.worker == worker), len(turns))


def _known_floor(state: KeyState, floor: Pace) -> Pace:
    if floor != UNREAD_DELAY:
        return floor
    return state.spacing if state.spacing.cause == floor.cause else Pace()


def _with_own_lanes(state: KeyState, ask: Ask, held: Sequence[Lane], now: float) -> KeyState:
    """A worker knows its own lanes better than a store that lost a reply, or its data."""
    others = tuple(x for x in state.lanes if x.worker != ask.worker or x.id in ask.asked)
    stored = {lane.id for lane in state.lanes if lane not in others and lane.expires > now}
    if stored == {lane.id for lane in held}:
        return state
    return renew(state._replace(lanes=others), held, now + ask.lease)


def _poll_every(transfer: float) -> float:
    return min(max(transfer / POLLS_PER_TRANSFER, MIN_POLL), MAX_POLL)


def _poll_in(
    rule: Rule, state: KeyState, in_flight: Sequence[Lane], worker: str, now: float
) -> float:
    """When to look whether another worker's lane is free."""
    departures = [lane.departed for lane in in_flight if lane.worker != worker]
    if not departures:
        return inf
    lasted = now - max(departures)
    # Even a transfer that ended now would be followed by its rest.
    return max(_poll_every(max(lasted, state.latency)), min(rule.rest_after(lasted), MAX_POLL))


def _pick_exit(state: KeyState, ask: Ask, now: float) -> str | None:
    free = state.exits.free(ask.exits, now)
    return free[min(int(ask.random_draw * len(free)), len(free) - 1)] if free else None
