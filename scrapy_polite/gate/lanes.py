"""This worker's dealings with the store about lanes.

A lane is the right to have one request of a key in flight. The worker asks the store for it,
renews its lease for as long as the transfer runs, and gives it back together with the answer.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from math import inf
from typing import Protocol

from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred

from scrapy_polite._util.clock import Timers
from scrapy_polite._util.machine import machine
from scrapy_polite.gate.lateness import STALE_AFTER, Lateness
from scrapy_polite.gate.line import Permit, Ticket
from scrapy_polite.gate.notices import Notice, notices
from scrapy_polite.gate.visits import CLOCK_ROUNDING, Visits
from scrapy_polite.policy import nesting, turns
from scrapy_polite.policy.answers import Answer, Kind
from scrapy_polite.policy.nesting import Nest
from scrapy_polite.policy.recall import Run, take_over
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.policy.state import KeyState, Lane, Pace
from scrapy_polite.policy.turns import Ask, GiveUp, Go, Wait
from scrapy_polite.stores.base import Store

# A request that leaves later than this after getting its lane, perhaps because the loop was busy,
# would shorten the next gap at the site.
NOTABLE_LATENESS = 0.005

Reply = Permit | Wait | GiveUp
_Settled = tuple[Sequence[Settlement], Sequence[Sequence[Notice]]]  # each by key


class Events(Protocol):
    """What the gate reports. `reporting.Journal` listens."""

    def answered(
        self, key: str, answer: Answer, state: KeyState | None, sites: Iterable[str]
    ) -> None: ...
    def notice(self, key: str, notice: Notice) -> None: ...
    def recalled(self, key: str, state: KeyState, now: float) -> None: ...

    def waited(self, key: str, cause: str, seconds: float) -> None: ...
    def exit_set_aside(self, exit: str, why: str, seconds: float) -> None: ...


class Lanes:
    """The gate chooses which ticket may ask, and this class gets and returns the ticket's lane.

    *on_settled* is called with each key whose state has taken in an answer.
    """

    def __init__(
        self,
        store: Store,
        timers: Timers,
        events: Events,
        visits: Visits,
        lease: float,
        on_settled: Callable[[str], None],
    ) -> None:
        self._store = store
        self._timers = timers
        self._events = events
        self._visits = visits
        self._lease = lease if store.is_shared else inf
        self._on_settled = on_settled
        self._worker = machine().unique_name(4)
        self._lane_numbers = count()
        self._asked_for: set[str] = set()  # the lanes whose reply is yet to be passed on
        # By key, then by id. Only a shared store can lose track of our lanes, and so needs this.
        self._leased: dict[str, dict[str, Lane]] = {}
        self._renewal = timers.alarm(self._renew)
        self._awaiting_settlement: dict[Permit, list[Deferred[None]]] = {}
        self._is_closing = False
        self.lateness = Lateness(store)

    def ask(
        self,
        ticket: Ticket,
        nest: Nest,
        exits: Sequence[str],
        uptime: float,
        then: Callable[[Reply], None],
    ) -> None:
        """Call *then* with the store's reply, perhaps before returning."""
        floors = dict.fromkeys(nest.keys, Pace()) | ticket.floors if ticket.floors else {}
        ask = Ask(
            f"{self._worker}.{next(self._lane_numbers)}",
            self._worker,
            random.random(),
            self._lease,
            uptime,
            tuple(floors.values()),
            exits,
            asked=tuple(self._asked_for),
            round_trip=self._store.round_trip(),
        )
        self._asked_for.add(ask.lane)
        held = [self._leased_of(key) for key in nest.keys] if self._store.is_shared else None
        # From a store that is further away than it can book ahead, every lane comes late.
        slack = ticket.slack + max(ask.round_trip - turns.MAX_LEAD, 0)
        when_asked = self._store.now(), slack, self.lateness.waits_stated
        permit_for = partial(self._permit, ticket, nest, ask.lane, when_asked)
        self._store.update(
            tuple(floors) or nest.keys,
            partial(_depart, nest, ask, held, slack, self._visits.run_of(ticket.key)),
            partial(self._on_reply, ticket, ask, permit_for, then),
        )

    def is_outdated(self, permit: Permit) -> bool:
        """Whether a peer may have set a hold since the store gave this lane."""
        departed, store = permit.go.departed, self._store
        states = filter(None, map(store.peek, permit.nest.keys))
        # A rule's quota that is spent has already counted this very request.
        holds = (state.hold for state in states if not state.hold.is_own_quota)
        return store.now() - departed - permit.slack > STALE_AFTER + 2 * store.delay() or any(
            hold.until > departed + CLOCK_ROUNDING for hold in holds
        )

    def lease(self, permit: Permit) -> None:
        """Keep renewing the permit's lane in a shared store, until `settle` is called."""
        lane = Lane(permit.lane, self._worker, permit.go.departed, permit.go.departed + self._lease)
        for key in permit.nest.keys:
            self._leased.setdefault(key, {})[lane.id] = lane
        self._renewal.ring_within(self._lease / 3)

    def holds_one_of(self, key: str) -> bool:
        return key in self._leased

    def note_sending(self, permit: Permit) -> None:
        """The request is leaving. If it is late, its keys' intervals and quotas count from now."""
        go, nest, floors = permit.go, permit.nest, permit.ticket.floors
        permit.sent_at = self._timers.clock.seconds()
        # A robots.txt has a floor and no spacing yet, but its Crawl-delay will count from now.
        is_paced = go.spacing or floors or go.spends_quota
        if not is_paced or (now := self._store.now()) - go.departed <= NOTABLE_LATENESS:
            return
        self.lateness.note(permit, now)
        rules = zip(nest.keys, nest.rules, strict=True)
        counted = {key for key, rule in rules if rule.at(now).quota}
        for key in counted:
            self._store.edit(key, lambda state, _: turns.count_later(state, go.departed, now))
        for key in {*nest.keys, *floors} - counted:
            self._store.edit(key, lambda state, _: turns.note_departure(state, now))

    def note_stated_wait(self, permit: Permit, seconds: float) -> None:
        """The permit's headers state a wait, which binds before the store has the whole answer."""
        until = self._store.now() + seconds
        self.lateness.note_stated_wait(permit)
        for key in permit.nest.keys:
            self._store.edit(key, lambda state, _: turns.pause(state, permit.lane, until))

    def settle(self, permit: Permit, nest: Nest, answer: Answer, exits: Sequence[str]) -> None:
        """Give the lane back, and have the policy of each key take in the answer."""
        if answer.reading.hints.wait:
            self.lateness.note_stated_wait(permit)
        for key in nest.keys:
            if leased := self._leased.get(key):
                leased.pop(permit.lane, None)
                if not leased:
                    del self._leased[key]
        self._store.update(
            nest.keys,
            partial(_settle, nest, answer, exits),
            partial(self._settled, permit, nest, answer),
        )

    async def settlement(self, permit: Permit) -> Settlement:
        """What the policy made of the permit's answer. A shared store takes a while to say."""
        if permit.is_released and permit.settlement is None and not self._is_closing:
            settled = Deferred[None]()
            self._awaiting_settlement.setdefault(permit, []).append(settled)
            await maybe_deferred_to_future(settled)
        settlement = permit.settlement or Settlement()
        return settlement if permit.uplink_wait is None else settlement._replace(keeps_try=True)

    def stop_waiting(self) -> None:
        """Once closing has begun, no request waits for its settlement: the store may be away."""
        self._is_closing = True
        for permit in list(self._awaiting_settlement):
            self._end_waits_for(permit)

    def withdraw(self, key: str) -> None:
        """Give up this worker's turn on the key, if it has one."""
        state = self._store.peek(key)
        if state and any(turn.worker == self._worker for turn in state.turns):
            self._store.edit(key, lambda state, _: turns.withdraw(state, self._worker))

    def leave(self, keys: Iterable[str]) -> None:
        """Free this worker's turns on these keys, and any lane that the store may yet grant it."""
        for key in keys:
            self._store.edit(key, lambda state, _: turns.leave(state, self._worker))

    def _on_reply(
        self,
        ticket: Ticket,
        ask: Ask,
        permit_for: Callable[[Go], Permit],
        then: Callable[[Reply], None],
        reply: Go | Wait | GiveUp,
    ) -> None:
        """Pass the reply on. A distant store books a lane ahead, and that waits until it is due."""

        def pass_on() -> None:
            self._asked_for.discard(ask.lane)
            then(permit_for(reply) if isinstance(reply, Go) else reply)

        is_booked = ask.round_trip and not self._store.is_closed
        early_by = reply.departed - self._store.now() if is_booked and isinstance(reply, Go) else 0
        if early_by > 0:
            ticket.has_waited |= early_by > NOTABLE_LATENESS
            self._timers.alarm(pass_on).ring_within(early_by)
        else:
            pass_on()

    def _permit(
        self, ticket: Ticket, nest: Nest, lane: str, when_asked: tuple[float, float, int], go: Go
    ) -> Permit:
        if go.is_overridden:
            nest = nest.overridden([*map(self._store.peek, nest.keys)], self._store.now())
        self._visits.note_sent(ticket.key)
        finds_load = any(rule.finds_load for rule in nest.rules)
        return Permit(ticket, lane, go, nest, finds_load, *when_asked)

    def _settled(self, permit: Permit, nest: Nest, answer: Answer, outcome: _Settled) -> None:
        (settlements, news), is_nested = outcome, len(nest.keys) > 1
        if answer.reading.kind is not Kind.UNSENT:
            state = self._slowest(nest) if is_nested else self._store.peek(nest.keys[0])
            sites = {*nest.keys, permit.ticket.route.host}
            self._events.answered(nest.keys[0], answer, state, sites)
        for key, of_key in zip(nest.keys, news, strict=True):
            for notice in of_key:
                self._events.notice(key, notice)
            self._on_settled(key)
        permit.settlement = (
            nesting.joint_settlement(nest, settlements) if is_nested else settlements[0]
        )
        self._end_waits_for(permit)

    def _slowest(self, nest: Nest) -> KeyState | None:
        states = filter(None, map(self._store.peek, nest.keys))
        return max(states, key=lambda state: state.pace, default=None)

    def _end_waits_for(self, permit: Permit) -> None:
        for settled in self._awaiting_settlement.pop(permit, ()):
            settled.callback(None)

    def _leased_of(self, key: str) -> tuple[Lane, ...]:
        return tuple(self._leased.get(key, {}).values())

    def _renew(self) -> None:
        for key in self._leased:
            self._store.edit(key, partial(self._renewed, self._leased_of(key)))
            self._renewal.ring_within(self._lease / 3)

    def _renewed(self, lanes: Sequence[Lane], state: KeyState, now: float) -> KeyState:
        return turns.renew(state, lanes, now + self._lease)


def _settle(
    nest: Nest, answer: Answer, exits: Sequence[str], states: Sequence[KeyState], now: float
) -> tuple[Sequence[KeyState], _Settled]:
    after, settlements = nesting.settle(nest, states, answer, now, exits)
    by_key = zip(nest.rules, states, after, settlements, strict=True)
    return after, (settlements, [[*notices(*each, answer.reading.status, now)] for each in by_key])


def _depart(
    nest: Nest,
    ask: Ask,
    held: Sequence[Sequence[Lane]] | None,
    slack: float,
    run: Run,
    states: Sequence[KeyState],
    now: float,
) -> tuple[Sequence[KeyState], Go | Wait | GiveUp]:
    """The next gap counts from the last moment at which the request may leave."""
    if run.began or any(state.aside for state in states):
        own = [take_over(*each, run, now) for each in zip(nest.rules, states, strict=False)]
        states = (*own, *states[len(own) :])
    after, reply = nesting.depart(nest, states, ask, held, now)
    if slack and isinstance(reply, Go):
        after = [turns.note_departure(state, reply.departed + slack) for state in after]
    return after, reply
