"""Gives each request its lane, at the moment of its transfer.

A room has forecast that the key is free, so most requests get their lane at once. The others wait
here in a plain line. Only the head of a line asks the store, and only while fewer than
CONCURRENT_REQUESTS are in flight. The store gives a lane, a time to ask again, or word that the
key is given up. Anything that changes a key wakes the lines that wait for it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf

from scrapy_polite._util.clock import Alarm, Timers
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import Config
from scrapy_polite.errors import Throttled
from scrapy_polite.exits import ExitHealth
from scrapy_polite.gate.lanes import Events, Lanes, Reply
from scrapy_polite.gate.line import RECALLED, Line, Permit, Ticket
from scrapy_polite.gate.notices import Notice
from scrapy_polite.gate.prospects import Prospects
from scrapy_polite.gate.uplink import Uplink
from scrapy_polite.gate.visits import Visits
from scrapy_polite.gate.watch import Watch
from scrapy_polite.policy.answers import Answer, Kind, Reading
from scrapy_polite.policy.recall import Run
from scrapy_polite.policy.turns import MAX_LEAD, GiveUp, Wait
from scrapy_polite.stores.base import Store

# Requests for a given-up key that arrive this soon after each other are one queue being failed.
DRAINING_GAP, MAX_DRAINING_KEYS = 1.0, 1000

# A middleware may have signed a request, and a signature may last only a few seconds.
FRESH_FOR = 3.0

_UNSENT = Reading(Kind.UNSENT)


class Gate:
    """One for each crawl. It gives permits for tickets, and `release` takes each permit back."""

    def __init__(
        self,
        config: Config,
        store: Store,
        timers: Timers,
        events: Events,
        concurrency: Callable[[], float],
        run: Run,
    ) -> None:
        self._config = config
        self._clock = clock = timers.clock
        self._events = events
        self._concurrency = concurrency
        self._started = clock.seconds()
        self._uplink = Uplink(config.keys.default.rule, clock, events.notice)
        self.store = store
        self.exits = ExitHealth(clock, events.exit_set_aside)
        self.visits = Visits(store, self.uptime, run, events.recalled)
        self.lanes = Lanes(store, timers, events, self.visits, config.lease, self._settled)
        self.prospects = Prospects(
            config.keys, store, self.exits, self.lanes, self.visits, self.uptime
        )
        self.watch = Watch(store, timers, self.prospects, self.changed)
        store.on_change = self.changed
        self.on_change: list[Callable[[str], None]] = []
        self.lines: dict[str, Line] = {}
        # Each ticket that is in a line, with the function that is to get its outcome.
        self.undecided: dict[Ticket, Callable[[Permit | Throttled], None]] = {}
        self._ready: OrderedDict[Line, None] = OrderedDict()  # queued to ask the store
        self._waiting_for: dict[str, dict[Line, None]] = {}  # by the key that binds them
        self._turned_away_at = Recent[str, float](MAX_DRAINING_KEYS)
        self._places_taken = 0  # by permits, and by lines that are asking the store
        self._is_pumping = False
        self._pump_soon = timers.alarm(self._pump)

    def spare_places(self) -> float:
        return self._concurrency() - self._places_taken - len(self._ready)

    def count_waiting(self, key: str) -> int:
        """How many requests are in the key's own line, or in lines that wait for it from within."""
        if not self.lines:
            return 0
        within = (line for line in self._waiting_for.get(key, ()) if line.key != key)
        return len(self.lines.get(key, ())) + sum(map(len, within))

    def uptime(self) -> float:
        return self._clock.seconds() - self._started

    def enter(self, ticket: Ticket, then: Callable[[Permit | Throttled], None]) -> None:
        """Put the ticket in line. *then* gets the outcome, perhaps before this returns."""
        key = ticket.key
        if (line := self.lines.get(key)) is None:
            line = self.lines[key] = Line(key, Alarm(self._clock, partial(self._wake_now, key)))
            self._wait_for(line, self._config.keys.nest(ticket.route).keys[-1])
        ticket.arrived = self._clock.seconds()
        ticket.has_waited = bool(line) or self.spare_places() <= 0
        line.add(ticket)
        self.undecided[ticket] = then
        if line.tickets[0] is ticket:
            self._wake_now(key)

    def release(self, permit: Permit, answer: Answer | None = None) -> None:
        """Take a permit back. With no answer, its keys learn nothing. A second call is ignored."""
        if permit.is_released:
            return
        permit.is_released = True
        ticket, was_sent = permit.ticket, permit.sent_at is not None
        answer = answer or Answer(_UNSENT, permit.lane, permit.go.departed, 0.0, was_sent=was_sent)
        self._places_taken -= 1
        for key in reversed(permit.nest.keys):
            self._wake_soon(key)
        exits, terms = ticket.exits, ticket.route.terms
        if terms.pool and answer.reading.kind is Kind.REFUSED:
            exits = self.exits.not_set_aside(terms, exits)  # no retry waits for a dead proxy
        nest = self._config.keys.nest(ticket.route)  # this answer may have told its address
        if nest is not permit.nest and nest.keys[: len(permit.nest.keys)] != permit.nest.keys:
            nest = permit.nest
        self.lanes.settle(permit, nest, self._unless_uplink_failed(permit, answer), exits)

    def turn_away(self, ticket: Ticket, reason: str, retry_in: float) -> None:
        """Take a ticket out of its line, with Throttled as its outcome."""
        if ticket in self.undecided:
            self._decide(self.lines[ticket.key], ticket, Throttled(ticket.key, reason, retry_in))
            self.changed(ticket.key)

    def changed(self, key: str) -> None:
        """The key's state has changed, so wake the lines and the rooms that wait for it."""
        self._wake_soon(key)
        self._tell(key)

    async def close(self) -> None:
        keys = self._config.keys
        self.lanes.leave(
            {key for line in self.lines for key in keys.nest(keys.route_of_key(line)).keys}
        )
        await self.store.close()

    def _unless_uplink_failed(self, permit: Permit, answer: Answer) -> Answer:
        """While our own network is down, a failure is no evidence about a key that is new."""
        key = permit.ticket.key
        permit.uplink_wait = self._uplink.observe(key, answer, len(self.lines))
        state = permit.uplink_wait is not None and self.store.peek(key)
        if state and not state.breaker.has_served:
            return replace(answer, reading=Reading(Kind.INCONCLUSIVE), took=0.0)
        return answer

    def _time_to_judge_by(self, ticket: Ticket) -> float:
        """A ticket is turned away only if its key was given up within this many seconds.

        A new request therefore waits for the key's next probe. The rest of a queue that is being
        failed does not, or each of its requests would wait for a probe of its own.
        """
        now = self._clock.seconds()
        is_draining = now - self._turned_away_at.get(ticket.key, -inf) <= DRAINING_GAP
        if is_draining or not ticket.waits_for_probe:
            return self.uptime()
        return min(now - ticket.arrived + DRAINING_GAP, self.uptime())

    def _settled(self, key: str) -> None:
        # `release` could not wake an inner key's line that was still waiting for the store's reply.
        if any(line.key != key for line in self._waiting_for.get(key, ())):
            self._wake_soon(key)
        self._tell(key)

    def _tell(self, key: str) -> None:
        for listener in self.on_change:
            listener(key)

    def _queue(self, line: Line) -> None:
        if line.is_asking:
            line.has_news = True
        else:
            self._ready[line] = None

    def _wake_now(self, key: str) -> None:
        self._queue(self.lines[key])
        self._pump()

    def _wake_soon(self, key: str) -> None:
        for line in (*self._waiting_for.get(key, ()), self.lines.get(key)):
            if line:
                self._queue(line)
        if self._ready:
            self._pump_soon.ring_within(0)

    def _pump(self) -> None:
        """Let the lines that are ready ask, for as long as there is a place."""
        if self._is_pumping:
            return
        self._is_pumping = True
        try:
            while self._ready and self._places_taken < self._concurrency():
                line, _ = self._ready.popitem(last=False)
                if line.was_held:
                    self._recall_if_released(line)
                if line:
                    self._ask(line)
        finally:
            self._is_pumping = False

    def _recall_if_released(self, line: Line) -> None:
        """After a hold, the signed requests that it kept here go through the middlewares again.

        In Scrapy they would have been refused, and their retries would have done the same.
        """
        if self.prospects.is_stopped(line.key) and self.prospects.of(line.key).free_in > MAX_LEAD:
            return
        line.was_held, stale_before = False, self._clock.seconds() - FRESH_FOR
        for ticket in list(line.tickets):
            if ticket.arrived < stale_before and ticket.may_be_signed and ticket.may_be_signed():
                self._decide(line, ticket, Throttled(ticket.key, RECALLED, 0))
        self._tell(line.key)

    def _ask(self, line: Line) -> None:
        ticket = line.tickets[0]
        self._places_taken += 1
        line.alarm.cancel()
        line.is_asking = True
        terms, nest = ticket.route.terms, self._config.keys.nest(ticket.route)
        then = partial(self._on_reply, line, ticket, nest.keys)
        exits = self.exits.usable(terms, ticket.exits) if terms.pool else ticket.exits
        if isinstance(exits, Wait | GiveUp):
            then(exits)
        else:
            exits = self.exits.trusted(line.key, exits) if terms.pool else exits
            self.lanes.ask(ticket, nest, exits, self._time_to_judge_by(ticket), then)

    def _on_reply(self, line: Line, ticket: Ticket, keys: tuple[str, ...], reply: Reply) -> None:
        asks_again = line.has_news or not isinstance(reply, Wait)
        line.is_asking, line.has_news = False, False
        if isinstance(reply, Permit):
            self._on_permit(line, reply)
        else:
            self._places_taken -= 1
            ticket.has_waited = True
            if isinstance(reply, Wait):
                self._on_wait(line, ticket, keys[reply.level], reply)
            else:
                self._on_give_up(line, ticket, keys[reply.level], reply)
        if not line:
            self._drop(line)
        elif asks_again:
            self._queue(line)
        for key in keys:
            self._tell(key)
        if self._ready:
            self._pump()

    def _on_permit(self, line: Line, permit: Permit) -> None:
        ticket = permit.ticket
        if ticket not in self.undecided or (
            self.store.is_shared and self.lanes.is_outdated(permit)
        ):
            self.release(permit)
            return
        if ticket.has_waited:
            waited = self._clock.seconds() - ticket.arrived
            self._events.waited(line.key, line.cause or "concurrency", waited)
        if self.store.is_shared:
            self.lanes.lease(permit)
        self._decide(line, ticket, permit)

    def _on_wait(self, line: Line, ticket: Ticket, key: str, wait: Wait) -> None:
        """*key* is the one that binds: the line's own, or one around it."""
        self._wait_for(line, key)
        line.was_held |= self.prospects.is_stopped(line.key)
        line.cause, turn_in, ask_in = wait.cause, wait.turn_in, wait.ask_again_in
        if wait.cause == "lockout":
            # The store was not told of the exits that are set aside, and one may be back sooner.
            back_in = self.exits.first_back_in(ticket.route.terms, ticket.exits)
            turn_in, ask_in = min(turn_in, back_in), min(ask_in, back_in)
        if self._clock.seconds() + turn_in > ticket.deadline:
            self.turn_away(ticket, "max_wait", turn_in)
        elif line and ask_in != inf:
            line.alarm.ring_within(ask_in)
            self.watch.add_if_long(key, ask_in)

    def _wait_for(self, line: Line, key: str) -> None:
        """Have changes of *key* wake the line, in place of the key before. "" means no key."""
        if (before := line.waits_for) == key:
            return
        line.waits_for = key
        if key:
            self._waiting_for.setdefault(key, {})[line] = None
        if before:
            del self._waiting_for[before][line]
            if not self._waiting_for[before]:
                del self._waiting_for[before]
                # A worker has one turn on a key, for all of its lines that wait for that key.
                self.lanes.withdraw(before)
            self._tell(before)

    def _on_give_up(self, line: Line, ticket: Ticket, key: str, given_up: GiveUp) -> None:
        if given_up.news:
            self._events.notice(key, Notice("give_up", given_up.news, given_up.retry_in))
        self.watch.add(key)
        if ticket.waits_for_probe:
            self._turned_away_at.put(line.key, self._clock.seconds())
        # A request with a proxy of its own does not depend on the pool.
        is_for_all = given_up.reason == "max_hold" or (
            given_up.reason != "no_exit" and ticket.waits_for_probe
        )
        for waiting in list(line.tickets) if is_for_all else [ticket]:
            self.turn_away(waiting, given_up.reason, given_up.retry_in)

    def _decide(self, line: Line, ticket: Ticket, outcome: Permit | Throttled) -> None:
        line.tickets.remove(ticket)
        tell = self.undecided.pop(ticket)
        if not line.is_asking and not line:
            self._drop(line)
        tell(outcome)

    def _drop(self, line: Line) -> None:
        line.alarm.cancel()
        if self.lines.get(line.key) is line:
            del self.lines[line.key]
        self._wait_for(line, "")
