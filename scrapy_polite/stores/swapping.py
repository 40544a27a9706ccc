"""Atomic updates on any backend that can compare and swap text.

The policy runs here, on the state that this worker last saw. The backend takes the result only
if that state is still current and the time that the policy was given is still the time, so a
call that was held up, by a frozen server for one, cannot take effect late.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from scrapy_polite._util.machine import machine
from scrapy_polite.policy.recall import as_of
from scrapy_polite.policy.settling import recover
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores import codec
from scrapy_polite.stores.base import Change
from scrapy_polite.stores.table import StateTable

# The time that the policy was given may lag the store's time by this much, on top of the round
# trip, and may lead it by this much.
MAX_LAG, MAX_LEAD = 0.25, 0.005
ANY_TIME = 0.0, 1e18
MAX_ATTEMPTS = 50
CACHED_TEXTS = 10_000
MAX_TTL = 10 * 365 * 86400.0  # Redis refuses an expiry that is too far off


class Unreachable(ConnectionError):
    """The backend did not answer. The message is safe to log."""


class Swap(NamedTuple):
    key: str
    expected: str  # empty where there is no state
    new: str  # empty to leave the state as it is
    keep_for: float


class Swapped(NamedTuple):
    now: float
    found: Sequence[str] | None  # None if the swap was made; otherwise what each key holds


class Backend(Protocol):
    """Every method blocks, and raises Unreachable when the store is away."""

    name: str

    def swap(self, swaps: Sequence[Swap], earliest: float, latest: float) -> Swapped:
        """Write all, if every key holds what is expected and the time is in the range; or none."""

    def keys(self) -> list[str]: ...

    def close(self) -> None: ...


Update = tuple[Sequence[str], Change[Any]]


class Swapper:
    """Applies updates to a backend, for the shared store, the handle and the command.

    `apply` blocks, so in a crawl it runs in a thread. The loop may call `now` and read `seen`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.seen = StateTable()
        # What we believe the backend holds for each key, as text and decoded.
        self._texts: dict[str, tuple[str, KeyState | None]] = {}
        self._offset: float | None = None  # the store's time, less the monotonic clock's
        self.round_trip = 0.0  # smoothed
        self.quickest_trip = 0.0

    def now(self) -> float:
        if self._offset is None:  # a guess: if it is wrong, the first swap fails and corrects it
            return machine().time()
        # The offset lags by a reply's way back. Uncorrected, near and far workers would disagree.
        return machine().monotonic() + self._offset + self.quickest_trip / 2

    def apply(self, updates: Sequence[Update]) -> list[Any]:
        """Apply the updates in order, as one atomic step, and return their results."""
        keys = list(dict.fromkeys(key for update_keys, _ in updates for key in update_keys))
        if len(self._texts) > CACHED_TEXTS:
            self._texts.clear()
        is_current = False  # whether the texts have just been read from the backend
        for _ in range(MAX_ATTEMPTS):
            now = self.now()
            states = {key: self._state(key, now) for key in keys}
            changed = {key for key in keys if self._was_lost(key, now)}
            for key in keys:
                if key not in self.seen and (moved := as_of(states[key], now)) is not states[key]:
                    states[key] = moved
                    changed.add(key)
            results = []
            for update_keys, change in updates:
                after, result = change([states[key] for key in update_keys], now)
                results.append(result)
                for key, state in zip(update_keys, after, strict=True):
                    if state != states[key]:
                        states[key] = state
                        changed.add(key)
            for key in changed:
                stored = self._stored(key)
                states[key] = states[key]._replace(revision=stored.revision + 1 if stored else 1)
            swaps = [
                Swap(key, self._text(key), codec.encode(s), min(s.expires_at - now, MAX_TTL))
                if key in changed
                else Swap(key, self._text(key), "", 0)
                for key, s in states.items()
            ]
            if (is_current and not changed) or self._swap(swaps, now):
                for swap in swaps:
                    if swap.new:
                        self._texts[swap.key] = swap.new, states[swap.key]
                    if swap.new or swap.expected:
                        self.seen.put(swap.key, states[swap.key], now)
                return results
            is_current = True
        raise Unreachable(f"{MAX_ATTEMPTS} updates in a row came too late")

    def _text(self, key: str) -> str:
        return self._texts.get(key, ("", None))[0]

    def _stored(self, key: str) -> KeyState | None:
        return self._texts.get(key, ("", None))[1]

    def _was_lost(self, key: str, now: float) -> bool:
        """Whether the backend has lost a state that this worker remembers."""
        remembered, stored = self.seen.get(key), self._stored(key)
        if remembered is None or remembered.expires_at <= now:
            return False
        if stored is None or stored.born != remembered.born:
            return True
        return stored.revision < remembered.revision  # restarted from an older snapshot

    def _state(self, key: str, now: float) -> KeyState:
        state = self._stored(key) or KeyState(now)
        if not self._was_lost(key, now):
            return state
        remembered = self.seen[key]
        # A state from an older snapshot is born again, so that the other workers see the loss too,
        # and add what they remember.
        return recover(remembered, KeyState(now) if state.born == remembered.born else state, now)

    def _swap(self, swaps: Sequence[Swap], now: float) -> bool:
        began = machine().monotonic()
        latest = now + MAX_LAG + 2 * self.round_trip
        reply = self.backend.swap(swaps, now - MAX_LEAD, latest)
        ended = machine().monotonic()
        self.round_trip += 0.2 * (min(ended - began, 1.0) - self.round_trip)
        # The store read its clock between those two moments. Of the offsets that all replies
        # allow, the lowest is kept, since a slow reply must not put our estimate ahead.
        if self._offset is not None:  # the first call also has to connect
            self.quickest_trip = min(self.quickest_trip or MAX_LAG, ended - began)
        lowest, highest = reply.now - ended, reply.now - began
        if self._offset is None or not lowest <= self._offset <= highest + MAX_LEAD / 2:
            self._offset = lowest
        if reply.found is None:
            return True
        for swap, text in zip(swaps, reply.found, strict=True):
            if text != swap.expected:
                what = f"The state of {swap.key!r} in {self.backend.name}"
                self._texts[swap.key] = text, codec.decode(text, what) if text else None
        return False
