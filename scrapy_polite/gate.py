"""Lines of waiting requests, and their timers.

Only the head of a line asks the store, and only while a transfer could start. The answer is a
lane, a time to ask again, or that the key is given up. Anything that changes a key wakes its line.
"""

from __future__ import annotations

import random
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

from scrapy import Request

from scrapy_polite.clock import Alarm, Clock
from scrapy_polite.config import Config
from scrapy_polite.errors import Throttled
from scrapy_polite.exits import ExitHealth
from scrapy_polite.lanes import Lanes
from scrapy_polite.line import Line, Trip
from scrapy_polite.policy import turns
from scrapy_polite.policy.answers import Kind, Reading
from scrapy_polite.policy.probes import probe_position
from scrapy_polite.policy.settling import Notice
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import Ask, GiveUp, Go, Wait
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.stores.base import Store
from scrapy_polite.watch import LOOK_EVERY, Watch

# A lane whose news took longer than this to arrive may predate a hold, so it is asked for again.
STALE_AFTER = 0.5


class Prospect(NamedTuple):
    """When a key is next free, as far as this worker knows."""

    free_in: float = 0.0  # infinite while that depends on an answer
    cause: str = ""
    is_given_up: bool = False


_FREE = Prospect()


class Gate:
    def __init__(
        self,
        config: Config,
        store: Store,
        clock: Clock,
        journal: Journal,
        most_underway: Callable[[], float],
    ) -> None:
        self.store = store
        self.lines: dict[str, Line] = {}
        self.exits = ExitHealth(clock, journal)
        self.watch = Watch(store, clock, self.changed, lambda key: self.prospect(key).free_in)
        self.on_change: list[Callable[[str], None]] = []
        self._config = config
        self._clock = clock
        self._journal = journal
        self._most_underway = most_underway
        self._lanes = Lanes(store, clock, journal, config.lease, self._tell)
        self._worker = secrets.token_hex(4)
        self._lane_numbers = count()
        self._started = clock.seconds()
        self._ready: deque[Line] = deque()
        self._underway = 0  # lanes held, and those being asked for
        self._is_pumping = False
        self._pump_soon = Alarm(clock, self._pump)

    def spare_places(self) -> float:
        return self._most_underway() - self._underway - len(self._ready)

    def enter(self, trip: Trip, *, at_front: bool = False) -> None:
        """Put the trip in line. It may be decided before this returns."""
        key = trip.route.key
        if (line := self.lines.get(key)) is None:
            line = self.lines[key] = Line(key)
            line.alarm = Alarm(self._clock, partial(self._wake_now, line))
        trip.arrived = self._clock.seconds()
        trip.has_waited = bool(line) or bool(self._ready)
        line.add(trip, at_front=at_front)
        if trip.deadline != inf:
            self._arm_deadline(line, trip)
        if trip.alarm or line.head() is trip:
            self._wake_now(line)

    def settle(self, trip: Trip, reading: Reading, page: int = 0) -> None:
        """Give the trip's lane back, with what came of it."""
        self._underway -= 1
        exits = trip.exits
        if reading.kind is Kind.REFUSED and trip.route.terms.pool:
            exits = self.exits.not_set_aside(trip.route.terms, exits)  # no retry waits for those
        self._lanes.settle(trip, reading, page, exits)
        # Not at once: the cookies in this answer must be in the jar before the next request goes.
        self._wake_soon(trip.route.key)

    def note_sending(self, trip: Trip) -> None:
        self._lanes.note_sending(trip)

    def recall(self, trip: Trip) -> None:
        """Take a trip out of line, undecided."""
        if trip.is_in_line:
            self._decide(self.lines[trip.route.key], trip, None)

    def changed(self, key: str) -> None:
        """The key's state was changed from outside."""
        self._wake_soon(key)
        self._tell(key)

    def prospect(self, key: str) -> Prospect:
        terms, state = self._config.keys.terms(key), self.store.peek(key)
        exits = self.exits.usable(terms, terms.exits) if terms.pool else terms.exits
        if isinstance(exits, GiveUp):
            return Prospect(exits.retry_in, exits.reason, True)
        if isinstance(exits, Wait):
            return Prospect(exits.turn_in, exits.cause)
        if state is None:
            return _FREE
        now = self.store.now()
        if refusal := turns.given_up(terms.rule, state, now, self._uptime()):
            return Prospect(refusal.retry_in, refusal.reason, True)
        free_at, cause, _, spare_lanes = turns.outlook(terms.rule, state, now, exits)
        if not spare_lanes and state.hold.until <= now:
            return Prospect(inf, cause)
        return Prospect(free_at - now, cause) if free_at > now else _FREE

    def cut_short(self, last_moment: Callable[[Request], float]) -> None:
        """Refuse each trip whose turn comes after its last moment."""
        for line in list(self.lines.values()):
            for trip in line.in_order():
                if trip.is_in_line and (moment := last_moment(trip.request)) < trip.deadline:
                    trip.deadline, trip.deadline_reason = moment, "closing"
                    if moment <= self._clock.seconds():
                        self._miss_deadline(line, trip)
                    else:
                        self._arm_deadline(line, trip)
            self._wake_soon(line.key)
        self._lanes.stop_waiting()

    async def close(self) -> None:
        self._pump_soon.cancel()
        self.watch.close()
        self._lanes.close()
        await self.store.close()

    def _uptime(self) -> float:
        return self._clock.seconds() - self._started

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
        if line := self.lines.get(key):
            self._queue(line)
        if self._ready:
            self._pump_soon.ring_within(0)

    def _pump(self) -> None:
        if self._is_pumping:
            return
        self._is_pumping = True
        try:
            while self._ready and self._underway < self._most_underway():
                line = self._ready.popleft()
                line.is_ready = False
                if line:
                    self._ask(line)
        finally:
            self._is_pumping = False

    def _ask(self, line: Line) -> None:
        line.alarm.cancel()
        line.is_asking = True
        self._underway += 1
        position = probe_position(self.store.peek(line.key))
        trip = line.head() if position is None else line.probe(position)
        terms = trip.route.terms
        exits = self.exits.usable(terms, trip.exits) if terms.pool else trip.exits
        if isinstance(exits, Wait | GiveUp):
            self._on_verdict(line, trip, exits)
            return

        trip.lane = f"{self._worker}.{next(self._lane_numbers)}"
        floors = {line.key: Pace(), **trip.floors} if trip.floors else None
        ask = Ask(
            trip.lane,
            self._worker,
            self._config.lease if self.store.is_shared else inf,
            self._uptime(),
            tuple(floors.values()) if floors else (),
            exits,
            random.random(),
            self._lanes.held(line.key),
        )
        self.store.update(
            tuple(floors or (line.key,)),
            lambda states, now: turns.depart(terms.rule, states, ask, now),
            partial(self._on_verdict, line, trip),
        )

    def _on_verdict(self, line: Line, trip: Trip, verdict: Go | Wait | GiveUp) -> None:
        line.is_asking = False
        asks_again, line.has_news = line.has_news, False
        if isinstance(verdict, Go):
            self._on_go(line, trip, verdict)
            asks_again = True
        else:
            self._underway -= 1
            trip.has_waited = True
            if isinstance(verdict, Wait):
                self._on_wait(line, trip, verdict)
            else:
                self._on_give_up(line, trip, verdict)
                asks_again = True
        if not line:
            self._drop(line)
        elif asks_again:
            self._queue(line)
        self._tell(line.key)
        self._pump()

    def _on_go(self, line: Line, trip: Trip, go: Go) -> None:
        is_stale = self.store.is_shared and self.store.now() - go.departed > STALE_AFTER
        if trip.is_in_line and not is_stale:
            if trip.has_waited:
                waited = self._clock.seconds() - trip.arrived
                self._journal.waited(line.key, line.cause or "concurrency", waited)
            self._lanes.hold(trip, self._worker, go)
            self._decide(line, trip, go)
        else:
            unwanted = Trip(trip.request, trip.route, 0, {}, (), outcome=go, lane=trip.lane)
            self.settle(unwanted, Reading(Kind.UNSENT))

    def _on_wait(self, line: Line, asker: Trip, wait: Wait) -> None:
        line.cause = wait.cause
        if wait.cause == "lockout":  # the store was not told of the exits that are set aside
            back_in = self.exits.first_back_in(asker.route.terms, asker.exits)
            wait = wait._replace(
                turn_in=min(wait.turn_in, back_in), ask_again_in=min(wait.ask_again_in, back_in)
            )
        if line.deadlines:
            turn = self._clock.seconds() + wait.turn_in
            for trip in line.in_order():
                if trip.is_in_line and turn > trip.deadline:
                    self._miss_deadline(line, trip, turn - self._clock.seconds())
                else:
                    turn += wait.step
        if line and wait.ask_again_in != inf:
            line.alarm.ring_within(wait.ask_again_in)
            if wait.ask_again_in > LOOK_EVERY:
                self.watch.add(line.key)

    def _on_give_up(self, line: Line, asker: Trip, refusal: GiveUp) -> None:
        if refusal.is_news:
            self._journal.notice(line.key, Notice("give_up", "crawl-delay", refusal.retry_in))
        self.watch.add(line.key)
        # A request with a proxy of its own does not depend on the pool.
        trips: Iterable[Trip] = [asker] if refusal.reason == "no_exit" else line.in_order()
        for trip in trips:
            if trip.is_in_line:
                self._decide(line, trip, Throttled(line.key, refusal.reason, refusal.retry_in))

    def _arm_deadline(self, line: Line, trip: Trip) -> None:
        if trip.alarm is None:
            trip.alarm = Alarm(self._clock, partial(self._miss_deadline, line, trip))
            line.deadlines += 1
        trip.alarm.ring_within(trip.deadline - self._clock.seconds())

    def _miss_deadline(self, line: Line, trip: Trip, retry_in: float | None = None) -> None:
        if retry_in is None:
            free_in = self.prospect(line.key).free_in
            retry_in = 0.0 if free_in == inf else free_in
        self._decide(line, trip, Throttled(line.key, trip.deadline_reason, retry_in))

    def _decide(self, line: Line, trip: Trip, outcome: Go | Throttled | None) -> None:
        line.remove(trip)
        if trip.alarm:
            trip.alarm.cancel()
            trip.alarm = None
            line.deadlines -= 1
        if not line and not line.is_asking:
            self._drop(line)
        trip.outcome = outcome
        if trip.decided:
            trip.decided.callback(None)

    def _drop(self, line: Line) -> None:
        line.alarm.cancel()
        if self.lines.get(line.key) is line:
            del self.lines[line.key]
        state = self.store.peek(line.key)
        if state and any(turn.worker == self._worker for turn in state.turns):
            self.store.edit(line.key, lambda state, _: turns.withdraw(state, self._worker))
