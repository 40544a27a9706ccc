"""The lanes that this worker holds: it renews their leases, and settles each with its answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from scrapy_polite.clock import Alarm, Clock
from scrapy_polite.line import Trip
from scrapy_polite.policy import turns
from scrapy_polite.policy.answers import Answer, Kind, Reading
from scrapy_polite.policy.settling import Settlement, settle
from scrapy_polite.policy.state import KeyState, Lane
from scrapy_polite.policy.turns import Go
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.stores.base import Store

# A request that leaves later than this after getting its lane, because the loop was busy for
# one, would shorten the next gap at the site.
NOTABLE_LATENESS = 0.005


class Lanes:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        journal: Journal,
        lease: float,
        on_settled: Callable[[str], None],
    ) -> None:
        self._store = store
        self._clock = clock
        self._journal = journal
        self._lease = lease
        self._on_settled = on_settled
        self._leased: dict[str, dict[str, Lane]] = {}  # by key, then by id
        self._unsettled: set[Trip] = set()
        self._is_closing = False
        self._renewal = Alarm(clock, self._renew)

    def hold(self, trip: Trip, worker: str, go: Go) -> None:
        if self._store.is_shared:
            lane = Lane(trip.lane, worker, go.departed, go.departed + self._lease)
            self._leased.setdefault(trip.route.key, {})[lane.id] = lane
            self._renewal.ring_within(self._lease / 3)

    def held(self, key: str) -> Sequence[Lane] | None:
        """None where no other worker shares the store, which then cannot be wrong."""
        return tuple(self._leased.get(key, {}).values()) if self._store.is_shared else None

    def note_sending(self, trip: Trip) -> None:
        assert isinstance(trip.outcome, Go)
        trip.sent_at = self._clock.seconds()
        now = self._store.now()
        # A robots.txt has a floor and no spacing yet, but its Crawl-delay will count from now.
        is_spaced = trip.outcome.spacing or trip.floors
        if not is_spaced or now - trip.outcome.departed <= NOTABLE_LATENESS:
            return
        if trip.route.terms.rule.lanes == 1 and not trip.floors:
            trip.left_late_at = now  # nothing can leave before its answer, which will tell
        else:
            for key in {trip.route.key, *trip.floors}:
                self._store.edit(key, lambda state, _: turns.note_departure(state, now))

    def settle(self, trip: Trip, reading: Reading, page: int, exits: Sequence[str]) -> None:
        go, key, rule = trip.outcome, trip.route.key, trip.route.terms.rule
        assert isinstance(go, Go)
        trip.reading = reading
        answer = Answer(
            reading, trip.lane, go.departed, trip.took or 0.0, page, trip.tries, go.exit
        )

        def change(states: Sequence[KeyState], now: float) -> tuple[Sequence[KeyState], Settlement]:
            state, settlement = settle(
                rule, turns.note_departure(states[0], trip.left_late_at), answer, now, exits
            )
            return (state,), settlement

        if leased := self._leased.get(key):
            leased.pop(trip.lane, None)
            if not leased:
                del self._leased[key]
        self._unsettled.add(trip)
        if self._is_closing and self._store.is_shared:
            trip.settlement = Settlement()
        self._store.update((key,), change, partial(self._settled, trip, answer))

    def stop_waiting(self) -> None:
        """From now on no request waits for its answer to be settled: the store may be away."""
        self._is_closing = True
        for trip in list(self._unsettled):
            self._release(trip, Settlement())

    def close(self) -> None:
        self._renewal.cancel()

    def _settled(self, trip: Trip, answer: Answer, settlement: Settlement) -> None:
        key = trip.route.key
        self._unsettled.discard(trip)
        if answer.reading.kind is not Kind.UNSENT:
            self._journal.answered(key, trip.request, answer, self._store.peek(key))
        for notice in settlement.notices:
            self._journal.notice(key, notice)
        self._on_settled(key)
        self._release(trip, settlement)

    def _release(self, trip: Trip, settlement: Settlement) -> None:
        trip.settlement = settlement
        if trip.settled and not trip.settled.called:
            trip.settled.callback(None)

    def _renew(self) -> None:
        for key, lanes in self._leased.items():
            self._store.edit(key, partial(self._renewed, tuple(lanes.values())))
        if self._leased:
            self._renewal.ring_within(self._lease / 3)

    def _renewed(self, lanes: Sequence[Lane], state: KeyState, now: float) -> KeyState:
        return turns.renew(state, lanes, now + self._lease)
