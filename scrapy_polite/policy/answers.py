"""What came of one request, and what that says about the site."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto
from math import isfinite
from typing import Literal, NamedTuple

from scrapy_polite.hints import NO_HINTS, Hints

# The server is working, and says that it will never support the request (RFC 9110, 15.6).
_UNSUPPORTED = (501, 505)


class Kind(Enum):
    FINE = auto()
    OVERLOADED = auto()  # the site asks us to slow down
    BROKEN = auto()  # a 500: overload, or just this page
    FAILED = auto()  # any other status or exception that a site gives while it is down
    REFUSED = auto()  # the site does not want this exit, or us, on this page
    INCONCLUSIVE = auto()  # sent, but it ended for a reason of our own
    UNSENT = auto()


FAILURES = frozenset({Kind.OVERLOADED, Kind.BROKEN, Kind.FAILED})

_VERDICTS = {"fine": Kind.FINE, "overloaded": Kind.OVERLOADED, "refused": Kind.REFUSED}


@dataclass(frozen=True)
class Verdict:
    """A spider's own reading of a response, with the seconds that the site asks us to wait."""

    kind: Literal["fine", "overloaded", "refused"]
    wait: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in _VERDICTS:
            raise ValueError(f"A verdict is one of {', '.join(_VERDICTS)}, not {self.kind!r}")
        if self.wait is not None and not (isfinite(self.wait) and self.wait >= 0):
            raise ValueError(f"A verdict's wait is a number of seconds from 0, not {self.wait!r}")


class Reading(NamedTuple):
    """The meaning of a response or an exception. The status is 0 when there was no response."""

    kind: Kind
    status: int = 0
    hints: Hints = NO_HINTS


class Answer(NamedTuple):
    """The end of one request's trip, as an event for the policy."""

    reading: Reading
    lane: str
    departed: float  # on the store's clock
    took: float
    page: int = 0  # tells one URL from another without storing either
    tries: int = 0  # how many came before this one
    exit: str | None = None


def read(
    status: int,
    hints: Hints,
    overload_codes: Container[int],
    retry_codes: Container[int],
    verdict: Verdict | None = None,
) -> Reading:
    if verdict is not None:
        kind = _VERDICTS[verdict.kind]
        if verdict.wait is not None:
            hints = hints._replace(retry_after=max(verdict.wait, hints.retry_after or 0))
    elif status in overload_codes:
        kind = Kind.BROKEN if status == 500 else Kind.OVERLOADED
    elif status == 403:
        kind = Kind.REFUSED
    elif status in retry_codes or (500 <= status < 600 and status not in _UNSUPPORTED):
        kind = Kind.FAILED
    else:
        kind = Kind.FINE
    # A refusal that says when to come back is a rate limit.
    if kind is Kind.REFUSED and (hints.wait is not None or hints.remaining == 0):
        kind = Kind.OVERLOADED
    return Reading(kind, status, hints)
