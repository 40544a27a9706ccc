"""What the gate needs of a store: one atomic update, and the time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from scrapy_polite.policy.state import KeyState

T = TypeVar("T")

# From the states of some keys and the store's time, to their new states and a result. It must be
# pure: a store may run it more than once, and in another thread.
Change = Callable[[Sequence[KeyState], float], tuple[Sequence[KeyState], T]]


def ignore(_: Any) -> None:
    pass


class Store(ABC):
    """Holds the state of each key. The gate and the handle update it, on the loop."""

    name: str  # for the log, with no password
    is_shared: bool
    is_closed = False  # a closed store drops every update
    on_change: Callable[[str], None] = staticmethod(ignore)  # gets keys that other crawls change

    @abstractmethod
    def update(self, keys: Sequence[str], change: Change[T], then: Callable[[T], None]) -> None:
        """Apply *change* atomically, and call *then* on the loop, perhaps before returning.

        Updates take effect in the order of the calls.
        """

    @abstractmethod
    def peek(self, key: str) -> KeyState | None:
        """The key's state as this worker last saw it."""

    @abstractmethod
    def now(self) -> float:
        """The store's time, as near as this worker knows it."""

    def take_recalled(self, key: str) -> bool:
        """Whether the project has remembered the key from an earlier run. It is true only once."""
        return False

    def round_trip(self) -> float:
        """How long an update takes for the store's distance alone."""
        return 0.0

    def delay(self) -> float:
        """How long updates have taken lately, for whatever reason."""
        return 0.0

    @abstractmethod
    async def close(self) -> None: ...

    def edit(
        self,
        key: str,
        edit: Callable[[KeyState, float], KeyState],
        then: Callable[[None], None] = ignore,
    ) -> None:
        """An update of one key, with no result."""
        self.update((key,), lambda states, now: ((edit(states[0], now),), None), then)
