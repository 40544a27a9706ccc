"""Signals for alerts. Each handler may take ``event``, an :class:`Event`, and ``spider``.

Only the worker that met the event sends its signal.
"""

from __future__ import annotations

from dataclasses import dataclass

__all__ = ["Event", "give_up", "hold", "lockout", "outage", "recovery"]

hold = object()
outage = object()
recovery = object()
lockout = object()
give_up = object()


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened to a key.

    :ivar key: a stranger's text, so escape it before showing it.
    :ivar seconds: how long it will last. For a recovery, how long the site was down.
    :ivar status: of the response that caused it, or None if there was none.
    :ivar exit: the name of the exit, for a lockout.
    """

    key: str
    cause: str
    seconds: float
    status: int | None = None
    exit: str | None = None
