"""The lines that wait for one and the same key, because it lies around their own keys."""

from __future__ import annotations

from collections.abc import Callable

from scrapy_polite._util.key_heap import KeyHeap


class Siblings:
    """The gate lets only the first of them ask, so they take turns and an answer wakes just one.

    Each line is named by its own key. *wake* is called with a line that has become the first.
    """

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self.by_key: dict[str, KeyHeap] = {}  # by the key that they wait for
        self.awaited: dict[str, str] = {}  # the key that each of them waits for

    def join(self, line: str, key: str, priority: int) -> None:
        """A line that already waits for the key keeps its position while its priority stays."""
        if self.awaited.get(line) != key:
            self.leave(line)
        was_first = self.first(key) == line
        self.awaited[line] = key
        self.by_key.setdefault(key, KeyHeap()).put(line, -priority)
        if was_first and (first := self.by_key[key].first()) != line:
            self._wake(first)

    def leave(self, line: str) -> None:
        if (key := self.awaited.pop(line, None)) is None:
            return
        was_first = self.first(key) == line
        self.by_key[key].discard(line)
        if not self.by_key[key]:
            del self.by_key[key]
        elif was_first:
            self._wake(self.by_key[key].first())

    def first(self, key: str) -> str | None:
        return self.by_key[key].first() if key in self.by_key else None

    def to_wake(self, key: str) -> list[str]:
        """The lines that are to ask again because this key has changed."""
        lines = [self.by_key[key].first()] if key in self.by_key else []
        return lines if self.is_behind_another(key) else [*lines, key]

    def is_behind_another(self, line: str) -> bool:
        return line in self.awaited and self.first(self.awaited[line]) != line
