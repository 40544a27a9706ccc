"""Keeps a bug of ours from hanging a crawl."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Guard:
    """Wraps what the engine, a timer or a thread calls, since none of them expects an exception."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error

    def wrap(self, function: Callable[..., T]) -> Callable[..., T | None]:
        """The same function, except that it reports an exception and then returns None."""

        def guarded(*args: Any) -> T | None:
            try:
                return function(*args)
            except Exception as error:
                self._on_error(error)
                return None

        return guarded
