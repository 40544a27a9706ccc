"""Decides when each waiting request leaves.

A request needs a place in CONCURRENT_REQUESTS and, if it is throttled, a lane of its key. Only the
head of a line asks the store, and only while a place is free. The store gives a lane, a time to
ask again, or word that the key is given up. Anything that changes a key wakes its line, and the
first of the lines that wait for it from within.

A line exists only while a request waits in it. With a store of its own, this worker learns at once
whether a lane is free, so a request that has nobody ahead of it can leave without a line.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Protocol

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import Config
from scrapy_polite.errors import Throttled
from scrapy_polite.exits import ExitHealth
from scrapy_polite.gate.asker import Asker, Reply
from scrapy_polite.gate.deadlines import Deadlines
from scrapy_polite.gate.lanes import Events, Lanes
from scrapy_polite.gate.line import Line, Permit, Ticket
from scrapy_polite.gate.prospects import Prospects
from scrapy_polite.gate.siblings import Siblings
from scrapy_polite.gate.uplink import UPLINK, Uplink
from scrapy_polite.gate.watch import LOOK_EVERY, Watch
from scrapy_polite.policy.answers import Answer, Kind, Reading
from scrapy_polite.policy.nesting import Nest
from scrapy_polite.policy.settling import Notice
from scrapy_polite.policy.state import KeyState
from scrapy_polite.policy.turns import GiveUp, Wait
from scrapy_polite.stores.base import Store

# Scrapy does not say when it releases its brakes, so the gate looks this often.
BRAKE_CHECK_EVERY = 0.05
# Requests for a given-up key that arrive this soon after each other are one queue being failed.
DRAINING_GAP, MAX_DRAINING_KEYS = 1.0, 1000
MAX_STOPPED_KEYS = 10_000

_UNSENT = Reading(Kind.UNSENT)


class Downloader(Protocol):
    """What the gate asks of Scrapy's engine."""

    def concurrency(self) -> float: ...
    def is_braking(self) -> bool: ...


class Gate:
    """One for each crawl. It gives permits for tickets, and `release` takes each permit back."""

    def __init__(
        self, config: Config, store: Store, clock: Clock, events: Events, downloader: Downloader
    ) -> None:
        self.store = store
        self.lines: dict[str, Line] = {}
        self.exits = ExitHealth(clock, events.exit_set_aside)
        self.lanes = Lanes(store, clock, events, config.lease, self._settled)
        self._siblings = Siblings(self._wake_soon)
        self.prospects = Prospects(config.keys, store, self.exits, self._siblings, self._uptime)
        self.prospects.on_stopped_by = self._watch_for
        self.watch = Watch(store, clock, self.changed, lambda key: self.prospects.of(key).free_in)
        # For each key that is stopped, the keys within it whose queues wait for that reason.
        self._stopped_within = Recent[str, set[str]](MAX_STOPPED_KEYS)
        self.on_change: list[Callable[[str], None]] = []
        self._config = config
        self._clock = clock
        self._events = events
        self._downloader = downloader
        self._asker = Asker(store, clock, self.lanes, config.lease)
        self._uplink = Uplink(config.keys.default.rule, clock, events.notice)
        self._deadlines = Deadlines(clock, self.turn_away)
        self._started = clock.seconds()
        self._ready: deque[Line] = deque()
        self._braked: dict[Line, None] = {}
        self._turned_away_at = Recent[str, float](MAX_DRAINING_KEYS)
        self._places_taken = 0  # by permits, and by lines that are asking the store
        self._is_pumping = False
        self._pump_soon = Alarm(clock, self._pump)
        self._brake_check = Alarm(clock, self._check_brakes)

    def spare_places(self) -> float:
        return self._downloader.concurrency() - self._places_taken - len(self._ready)

    def has_direct_download_without_place(self) -> bool:
        return any(line.has_direct() for line in self._ready)

    def permit_at_once(self, ticket: Ticket) -> Permit | None:
        """A permit for a ticket that need not wait. Without one, the ticket has to `enter`."""
        if ticket.route is None and ticket.is_direct:
            self._places_taken += 1  # as in Scrapy, it fills a place but never waits for one
            return Permit(ticket)
        downloader = self._downloader
        is_behind = self._ready or ticket.key in self.lines  # ready lines come first for a place
        is_stopped = downloader.is_braking() or self._uplink.is_down
        if is_behind or is_stopped or self._places_taken >= downloader.concurrency():
            return None
        permit: Permit | None
        if ticket.route is None:
            permit = Permit(ticket)
        else:
            permit = self._asker.take_if_free(ticket, self._config.keys.nest(ticket.route))
        if permit:
            self._places_taken += 1
        return permit

    def enter(self, ticket: Ticket, at_front: bool = False) -> None:
        """Put the ticket in line. It may be decided before this returns."""
        if (line := self.lines.get(ticket.key)) is None:
            line = self.lines[ticket.key] = Line(ticket.key)
        ticket.arrived = self._clock.seconds()
        ticket.has_waited = bool(line) or self.spare_places() <= 0
        line.add(ticket, at_front=at_front)
        if ticket.deadline != inf:
            self._deadlines.arm(line, ticket)
        if ticket.alarm or line.head(direct_only=ticket.is_direct) is ticket:
            self._wake_now(line)

    def release(
        self, permit: Permit, reading: Reading = _UNSENT, took: float = 0.0, page: int = 0
    ) -> None:
        """Take a permit back, with what came of its request. A second call does nothing."""
        if permit.reading:
            return
        permit.reading, ticket = reading, permit.ticket
        self._places_taken -= 1
        if self.lines or self._ready:  # a line that has emptied may still be among the ready
            # Not at once: this answer's cookies must be in the jar before the next request goes.
            for key in reversed(permit.nest.keys) if permit.nest else (ticket.key,):
                self._wake_soon(key)
        if ticket.route and permit.nest:
            exits, terms = ticket.exits, ticket.route.terms
            if terms.pool and reading.kind is Kind.REFUSED:
                exits = self.exits.not_set_aside(terms, exits)  # no retry waits for those
            nest = self._config.keys.nest(ticket.route)  # this answer may have told its address
            if nest is not permit.nest and nest.keys[: len(permit.nest.keys)] != permit.nest.keys:
                nest = permit.nest
            answer = permit.answer(took, page, len(self.lines.get(ticket.key, ())), self._uptime())
            self.lanes.settle(permit, nest, self._unless_uplink_failed(permit, answer), exits)

    def turn_away(self, ticket: Ticket, reason: str, retry_in: float | None = None) -> None:
        """Take a ticket out of its line, with Throttled as its outcome."""
        if ticket.is_in_line:
            if retry_in is None:
                free_in = self.prospects.of(ticket.key).free_in
                retry_in = 0.0 if free_in == inf else free_in
            self._decide(self.lines[ticket.key], ticket, Throttled(ticket.key, reason, retry_in))

    def bring_deadline_forward(self, ticket: Ticket, moment: float, reason: str) -> None:
        if ticket.is_in_line and moment < ticket.deadline:
            ticket.deadline, ticket.deadline_reason = moment, reason
            if moment <= self._clock.seconds():
                self.turn_away(ticket, reason)
            else:
                self._deadlines.arm(self.lines[ticket.key], ticket)
                self._wake_soon(ticket.key)

    def changed(self, key: str) -> None:
        """The key's state was changed from outside."""
        self._wake_soon(key)
        for told in (key, *self._stopped_within.pop(key, ())):
            self._tell(told)

    async def close(self) -> None:
        self._pump_soon.cancel()
        self._brake_check.cancel()
        self.watch.close()
        self.lanes.close()
        keys = self._config.keys
        self._asker.close(
            {key for line in self.lines for key in keys.nest(keys.route_of_key(line)).keys}
        )
        await self.store.close()

    def _uptime(self) -> float:
        return self._clock.seconds() - self._started

    def _unless_uplink_failed(self, permit: Permit, answer: Answer) -> Answer:
        """The answer as evidence about its key. While our own line is down, a new key gets none."""
        key, was_down = permit.ticket.key, self._uplink.is_down
        state = self.store.peek(key) or KeyState()
        permit.is_uplink_at_fault = self._uplink.observe(key, state, answer, len(self.lines))
        if was_down and not self._uplink.is_down:
            self._wake_soon(UPLINK)
        if permit.is_uplink_at_fault and not state.breaker.has_served:
            return replace(answer, reading=Reading(Kind.INCONCLUSIVE), took=0.0)
        return answer

    def _watch_for(self, key: str, outer: str) -> None:
        self._stopped_within.put(outer, within := self._stopped_within.get(outer, set()))
        within.add(key)
        self.watch.add(outer)

    def _time_to_judge_by(self, ticket: Ticket) -> float:
        """A ticket is turned away only if its key was given up within this many seconds.

        New work waits for a probe of its own. The rest of a queue that is being failed does not.
        """
        now = self._clock.seconds()
        is_draining = now - self._turned_away_at.get(ticket.key, -inf) <= DRAINING_GAP
        if is_draining or not ticket.waits_for_probe:
            return self._uptime()
        return min(now - ticket.arrived + DRAINING_GAP, self._uptime())

    def _settled(self, key: str) -> None:
        # `release` could not wake a line that was still waiting for the store's reply.
        if key in self._siblings.by_key:
            self._wake_soon(key)
        self._tell(key)

    def _tell(self, key: str) -> None:
        for listener in self.on_change:
            listener(key)

    def _queue(self, line: Line) -> None:
        if line.is_asking:
            line.has_news = True
        elif not line.is_ready:
            line.is_ready = True
            self._ready.append(line)

    def _wake_now(self, line: Line) -> None:
        self._queue(line)
        self._pump()

    def _wake_soon(self, key: str) -> None:
        for woken in self._siblings.to_wake(key) if self._siblings.awaited else (key,):
            if line := self.lines.get(woken):
                self._queue(line)
        if self._ready:
            self._pump_soon.ring_within(0)

    def _wake_within(self, line: Line, seconds: float) -> None:
        line.alarm = line.alarm or Alarm(self._clock, partial(self._wake_now, line))
        line.alarm.ring_within(seconds)

    def _check_brakes(self) -> None:
        if self._downloader.is_braking():
            self._brake_check.ring_within(BRAKE_CHECK_EVERY)
            return
        braked, self._braked = self._braked, {}
        for line in braked:
            self._wake_now(line)

    def _pump(self) -> None:
        """Let the lines that are ready ask, for as long as there is a place."""
        if self._is_pumping:
            return
        self._is_pumping = True
        try:
            while self._ready and self._places_taken < self._downloader.concurrency():
                line = self._ready.popleft()
                line.is_ready = False
                if line:
                    self._serve(line)
        finally:
            self._is_pumping = False

    def _serve(self, line: Line) -> None:
        is_braking = self._downloader.is_braking()
        # A direct download is not to wait behind new work for the probe of a given-up key.
        is_urgent = line.has_direct() and self.prospects.of(line.key).is_given_up
        ticket = line.head(direct_only=is_braking or is_urgent)
        if is_braking:
            self._braked[line] = None
            self._brake_check.ring_within(BRAKE_CHECK_EVERY)
        if ticket is None:
            self._siblings.leave(line.key)  # a sibling may have a direct download
            return
        self._places_taken += 1
        ticket.has_waited |= line in self._braked
        if ticket.route is None:
            self._decide(line, ticket, Permit(ticket))
            self._queue(line)
            return
        state = self.prospects.probed_state(ticket.route)
        if state and not (is_braking or self.prospects.of(line.key).free_in):
            if (position := self.prospects.probe_position(line.key)) is not None:
                ticket = line.probe(position)
            elif state.breaker.is_blocked:
                ticket = line.newest()
        self._ask(line, ticket)

    def _ask(self, line: Line, ticket: Ticket) -> None:
        assert ticket.route
        if line.alarm:
            line.alarm.cancel()
        line.is_asking = True
        terms, nest = ticket.route.terms, self._config.keys.nest(ticket.route)
        then = partial(self._on_reply, line, ticket, nest)
        exits = self.exits.usable(terms, ticket.exits) if terms.pool else ticket.exits
        if isinstance(exits, Wait | GiveUp):
            then(exits)
        elif wait := self._uplink.take_turn(self.store.peek(line.key)):
            self._on_reply(line, ticket, Nest((UPLINK,), ()), wait)
        else:
            exits = self.exits.trusted(line.key, exits) if terms.pool else exits
            self._asker.ask(ticket, nest, exits, self._time_to_judge_by(ticket), then)

    def _on_reply(self, line: Line, ticket: Ticket, nest: Nest, reply: Reply) -> None:
        asks_again = line.has_news or not isinstance(reply, Wait)
        line.is_asking, line.has_news = False, False
        if not isinstance(reply, Wait) and self._siblings.awaited:
            self._siblings.leave(line.key)
        if isinstance(reply, Permit):
            self._on_permit(line, reply)
        else:
            self._places_taken -= 1
            ticket.has_waited = True
            if isinstance(reply, Wait):
                self._on_wait(line, ticket, nest.keys[reply.level], reply)
            else:
                self._on_give_up(line, ticket, nest.keys[reply.level], reply)
        if not line:
            self._drop(line)
        elif asks_again:
            self._queue(line)
        self._tell(line.key)
        if self._ready:
            self._pump()

    def _on_permit(self, line: Line, permit: Permit) -> None:
        ticket = permit.ticket
        if not ticket.is_in_line or (self.store.is_shared and self._is_outdated(permit)):
            self.release(permit)
            return
        if ticket.has_waited:
            waited = self._clock.seconds() - ticket.arrived
            self._events.waited(line.key, line.cause or "concurrency", waited)
        if self.store.is_shared:
            self.lanes.lease(permit, self._asker.worker)
        self._decide(line, ticket, permit)

    def _is_outdated(self, permit: Permit) -> bool:
        """Whether a hold or a brake may have come since a shared store gave the lane."""
        is_braked = self._downloader.is_braking() and not permit.ticket.is_direct
        return is_braked or self._asker.is_outdated(permit)

    def _on_wait(self, line: Line, ticket: Ticket, key: str, wait: Wait) -> None:
        """*key* is the one that binds: the line's own, or one around it."""
        line.turn_on = key
        if key != line.key or key in self._siblings.by_key:
            self._siblings.join(line.key, key, ticket.priority)
        else:
            self._siblings.leave(line.key)
        line.cause, turn_in, ask_in = wait.cause, wait.turn_in, wait.ask_again_in
        if wait.cause == "lockout" and ticket.route:
            # The store was not told of the exits that are set aside, and one may be back sooner.
            back_in = self.exits.first_back_in(ticket.route.terms, ticket.exits)
            turn_in, ask_in = min(turn_in, back_in), min(ask_in, back_in)
        if line.deadlines and (
            rest := self._deadlines.turn_away_the_hopeless(line, turn_in, wait.step)
        ):
            self._wake_within(line, rest)
        if line and ask_in != inf and not self._siblings.is_behind_another(line.key):
            self._wake_within(line, ask_in)
            if ask_in > LOOK_EVERY:
                self.watch.add(key)

    def _on_give_up(self, line: Line, ticket: Ticket, key: str, given_up: GiveUp) -> None:
        if given_up.news:
            self._events.notice(key, Notice("give_up", given_up.news, given_up.retry_in))
        self.watch.add(key)
        if key != line.key:
            self._watch_for(line.key, key)
        if ticket.waits_for_probe:
            self._turned_away_at.put(line.key, self._clock.seconds())
        # A request with a proxy of its own does not depend on the pool.
        is_for_all = given_up.reason == "max_hold" or (
            given_up.reason != "no_exit" and ticket.waits_for_probe
        )
        for waiting in line.in_order() if is_for_all else [ticket]:
            self.turn_away(waiting, given_up.reason, given_up.retry_in)

    def _decide(self, line: Line, ticket: Ticket, outcome: Permit | Throttled) -> None:
        line.remove(ticket)
        self._deadlines.disarm(line, ticket)
        if not line.is_asking and not line:
            self._drop(line)
        ticket.decide(outcome)

    def _drop(self, line: Line) -> None:
        if line.alarm:
            line.alarm.cancel()
            line.alarm = None
        self._braked.pop(line, None)
        if self.lines.get(line.key) is line:
            del self.lines[line.key]
            self._siblings.leave(line.key)
        # A worker has one turn on a key, which it keeps while another of its lines waits for that.
        if line.turn_on and line.turn_on not in self._siblings.by_key:
            self._asker.withdraw(line.turn_on)
