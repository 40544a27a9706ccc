"""Key states in a dict that stays bounded."""

from __future__ import annotations

from scrapy_polite.policy.state import KeyState

MAX_KEYS = 50_000


class StateTable(dict[str, KeyState]):
    """The states that a store keeps in memory.

    Past its size it forgets the keys that have been quiet longest, but never a key whose state
    can still make a request wait.
    """

    __slots__ = ("_most_keys", "_sweep_at")

    def __init__(self, most_keys: int = MAX_KEYS) -> None:
        super().__init__()
        self._most_keys = self._sweep_at = most_keys

    def put(self, key: str, state: KeyState, now: float) -> None:
        self[key] = state
        if len(self) > self._sweep_at:
            self._sweep(now)

    def _sweep(self, now: float) -> None:
        quiet = sorted(
            (state.expires_at, key) for key, state in self.items() if state.quiet_at < now
        )
        for _, key in quiet[: len(self) - self._most_keys // 2]:
            del self[key]
        # A table that is full of binding keys must not be swept on every write.
        self._sweep_at = max(self._most_keys, len(self) * 3 // 2)
