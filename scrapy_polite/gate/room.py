"""The waiting room: a queue for each key, and a heap of keys by their next free time.

A room only forecasts. It says which key's request is worth sending through the middlewares now,
and the gate checks the departure itself. So a room that is wrong costs time, and never makes a
request early. The queues are its owner's: they may hold parked coroutines or stored requests.

Keys that lie within the same outer key are *siblings*. Only the first sibling waits for the outer
key, and the next becomes the first when it has gone. So an answer wakes one of them, and the work
for each request does not grow with their number.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from math import inf

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite._util.key_heap import KeyHeap
from scrapy_polite.gate.prospects import Forecast, Prospect

# An outer key, followed by the keys around it.
_Chain = tuple[str, ...]


class Room:
    """The lobby and the add-on's scheduler each tell it of changes, and ask it for `next_key`.

    *best_rank* gives the negated priority of a key's next request, or infinity if it has none.
    *wake* is called when `next_key` is worth asking again, and *on_wait* with a key that has to
    wait, the key that it waits for, and that key's prospect.
    """

    def __init__(
        self,
        clock: Clock,
        best_rank: Callable[[str], float],
        forecast: Callable[[str], Forecast],
        wake: Callable[[], None],
        on_wait: Callable[[str, str, Prospect], None],
    ) -> None:
        self._clock = clock
        self._best_rank = best_rank
        self._forecast = forecast
        self._wake = wake
        self._on_wait = on_wait
        self._keys: set[str] = set()
        self._given_up: set[str] = set()
        # A key changes several times for each page, so it is looked at only when that matters.
        self._unplaced: OrderedDict[str, None] = OrderedDict()
        # A key is in at most one of these heaps. If in neither, it awaits an answer or a sibling.
        self._free = KeyHeap[str]()
        self._waiting = KeyHeap[str]()
        self._blocked_by: dict[str, set[str]] = {}
        self._siblings: dict[_Chain, KeyHeap[str]] = {}
        self._chains_of: dict[str, list[_Chain]] = {}
        self._alarm = Alarm(clock, wake)

    def queue_changed(self, key: str) -> None:
        self._keys.add(key)
        self._unplaced[key] = None

    def key_changed(self, changed: str) -> None:
        """The key may now be free at another time."""
        for key in (changed, *sorted(self._blocked_by.pop(changed, ()))):
            if key in self._keys:
                self._unplaced[key] = None
                self._wake()

    def next_key(self) -> str | None:
        """The free key with the best rank. Call `served` once its request has been taken."""
        now = self._clock.seconds()
        self._unplaced.update(dict.fromkeys(self._waiting.pop_up_to(now)))
        checked = None
        while self._unplaced or self._free:
            if self._unplaced:
                checked = self._unplaced.popitem(last=False)[0]
            elif checked == self._free.first():
                return checked
            else:  # a sibling's request may have taken the key around it since
                checked = self._free.first()
            self._place(checked)
        if self._waiting:
            self._alarm.ring_within(self._waiting.lowest_score() - now)
        return None

    def served(self, key: str) -> None:
        """The key goes behind the others of its rank."""
        self._free.discard(key)
        self._stay_among(key, [])
        self._unplaced[key] = None

    def has_work(self) -> bool:
        """Whether any key that is not given up has a request."""
        while self._unplaced:
            self._place(self._unplaced.popitem(last=False)[0])
        return len(self._keys) > len(self._given_up)

    def has_keys_within(self, key: str) -> bool:
        return tuple([name for name, _ in self._forecast(key)]) in self._siblings

    def close(self) -> None:
        self._alarm.cancel()

    def _place(self, key: str) -> None:
        """Put the key in the heap of free keys, in the heap of waiting keys, or in neither."""
        rank = self._best_rank(key)
        self._given_up.discard(key)
        self._waiting.discard(key)
        if rank == inf:
            self._keys.discard(key)
            self._free.discard(key)
            self._stay_among(key, [])
            return
        binding, prospect = self._find_binding(key, rank)
        if not (prospect.free_in or prospect.is_given_up):
            self._free.put(key, rank)
            return
        self._free.discard(key)
        if prospect.is_given_up:
            self._given_up.add(key)
        if prospect.free_in != inf:
            self._waiting.put(key, self._clock.seconds() + prospect.free_in)
        if binding != key:
            self._blocked_by.setdefault(binding, set()).add(key)
        self._on_wait(key, binding, prospect)

    def _find_binding(self, key: str, rank: float) -> tuple[str, Prospect]:
        """Go outward from the key, as far as it is free and is the first among its siblings."""
        forecast, chains = self._forecast(key), list[_Chain]()
        names = tuple([name for name, _ in forecast])
        found = next((level for level in forecast if level[1].is_given_up), None)
        for level, (name, prospect) in enumerate(() if found else forecast):
            # A key's own requests take turns with those of the keys within it.
            if level or names in self._siblings:
                chains.append(names[level:])
                if not self._join(key, names[level:], rank):
                    found = key, Prospect(inf, prospect.cause)
                    break
            if prospect.free_in:
                found = name, prospect
                break
        self._stay_among(key, chains)
        return found or forecast[0]

    def _join(self, key: str, chain: _Chain, rank: float) -> bool:
        """Return whether the key is the first of these siblings."""
        siblings = self._siblings.get(chain) or self._siblings.setdefault(chain, KeyHeap())
        was_first = key in siblings and siblings.first() == key
        siblings.put(key, rank)
        if was_first and siblings.first() != key:
            self._unplaced[siblings.first()] = None
        return siblings.first() == key

    def _stay_among(self, key: str, chains: list[_Chain]) -> None:
        """Take the key out of all its other groups of siblings."""
        for chain in self._chains_of.pop(key, ()):
            if chain not in chains:
                siblings = self._siblings[chain]
                was_first = siblings.first() == key
                siblings.discard(key)
                if not siblings:
                    del self._siblings[chain]
                elif was_first:
                    self._unplaced[siblings.first()] = None
        if chains:
            self._chains_of[key] = chains
