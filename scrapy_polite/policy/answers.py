"""What came of one request, and what the site meant by it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto
from math import inf, isfinite
from typing import Literal, NamedTuple

from scrapy_polite.hints import NO_HINTS, Hints, Quota

# The server is working, and says that it will never support the request (RFC 9110, 15.6).
UNSUPPORTED = (501, 505)
# How sites block a client. Binance uses 418, and Shopify 430.
BLOCKING_STATUSES = (403, 418, 430)
# These speak of the request and not of the client, so no run of them is a block.
ABOUT_THE_REQUEST = (400, 401, 404, 410, 422)
# Stands for a status where a site refuses by dropping or refusing connections.
CUT_OFF = 1
# With these, Retry-After says when that one URL will be ready or back.
_ABOUT_ONE_URL = (202, 404, 410)
# With these, it delays only the redirected request (RFC 9110, 10.2.3).
REDIRECTS = (301, 302, 303, 307, 308)


class Kind(Enum):
    FINE = auto()
    RETRYABLE = auto()  # the project retries this status, but only a working site sends it
    OVERLOADED = auto()  # the site asks us to slow down
    BROKEN = auto()  # a 500: overload, or just this page
    FAILED = auto()  # any other status or exception that a site gives while it is down
    UNREACHABLE = auto()  # there was no connection, so the site has not seen the request
    TIMED_OUT = auto()  # with not even the headers received
    REFUSED = auto()  # the site does not want this exit, or us, on this page
    INCONCLUSIVE = auto()  # sent, but it ended for a reason of our own
    UNSENT = auto()


ERRORS = (Kind.BROKEN, Kind.FAILED, Kind.UNREACHABLE, Kind.TIMED_OUT)
FAILURES = (Kind.OVERLOADED, *ERRORS)


class Source(Enum):
    """What an answer speaks of, from the point of view of one key."""

    PAGE = auto()
    ROBOTS = auto()  # the robots.txt, which is its host's probe while it fails
    CANARY = auto()  # the path that the user says is safe to fetch
    KEY = auto()  # a key within this one, which has served us before
    NEW_KEY = auto()  # a key within this one, which has yet to

    @property
    def is_inner_key(self) -> bool:
        return self in (Source.KEY, Source.NEW_KEY)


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
    hints: Hints = NO_HINTS  # what binds the whole key
    url_wait: float = 0.0  # what the site asks of this URL alone
    # What the answers of one block would share: a status, or a negative number that stands for
    # the place which a temporary redirect leads to. 0 if this answer can be part of no block.
    mark: int = 0
    is_handled: bool = False  # the spider takes this status itself, and Scrapy would not retry it
    has_headers: bool = False  # they came, though the transfer then ended in an exception

    @property
    def is_heard(self) -> bool:
        return bool(self.status) or self.has_headers

    @property
    def is_failure(self) -> bool:
        is_evidence = not self.is_handled or self.status == 429 or bool(self.hints.wait)
        return is_evidence and self.kind in FAILURES

    @property
    def refusal(self) -> int:
        """The status or CUT_OFF, if sites enforce their limits in this way. Otherwise 0."""
        if not self.status:
            return 0 if self.has_headers or self.kind is Kind.TIMED_OUT else CUT_OFF
        is_refusal = self.status == 503 or self.mark >= 400 or self.hints.is_challenge
        is_refusal |= self.kind is Kind.OVERLOADED and 400 <= self.status < 500
        # A stated quota already says how fast we may go.
        return self.status if is_refusal and self.hints.remaining != 0 else 0

    @property
    def is_rate_limit(self) -> bool:
        """The site works, and says in so many words that we are too fast."""
        return self.kind is Kind.OVERLOADED and (self.status < 500 or self.hints.is_challenge)


class Timing(NamedTuple):
    """What `capacity` needs to know of a response time. It is measured only under "auto"."""

    first_byte: float | None = None  # how long the headers took, if that is known
    lag: float = 0.0  # how late our own loop has been running
    is_from_cdn: bool = False
    was_suspended: bool = False  # our process stood still meanwhile, so no time is the site's


@dataclass(frozen=True, slots=True)
class Answer:
    """The end of one request's trip, as an event for the policy."""

    reading: Reading
    lane: str
    departed: float  # on the store's clock
    took: float
    page: int = 0  # tells one URL from another without storing either
    tries: int = 0  # how many came before this one
    failed_at: float = inf  # when the first of those tries departed
    unlucky: int = 0  # how often a limit has excused the page
    in_flight: int = 1  # the key's requests at its departure, with this one; `settle` fills it in
    port: str = ""  # with its scheme
    exit: str | None = None
    source: Source = Source.PAGE
    came_from: int = 0  # the `mark` of the temporary redirect that led to this request
    waiting: int = 0  # how many requests wait for the key
    is_saved: bool = False  # the request's queue is kept for another run
    uptime: float = inf  # how long this run has lasted
    timing: Timing = Timing()  # noqa: RUF009  (it is immutable)
    size: int = 0  # the bytes that came over the wire, if a bandwidth may need them
    was_sent: bool = True  # even one whose reading is UNSENT may have been, if its exit is blamed
    is_vital: bool = False  # the crawl has had no success yet, so all depends on this request
    has_other_quota: bool = False  # it states a quota, which is that of an inner key

    @property
    def is_first_try(self) -> bool:
        return self.failed_at == inf


def read(
    status: int,
    hints: Hints,
    overload_codes: Container[int],
    retry_codes: Container[int],
    verdict: Verdict | None = None,
) -> Reading:
    if verdict is not None:
        kind, hints = _VERDICTS[verdict.kind], hints._replace(is_challenge=False)
    elif hints.is_challenge or hints.is_put_off:
        kind = Kind.OVERLOADED
    elif status in overload_codes:
        kind = Kind.BROKEN if status == 500 else Kind.OVERLOADED
    elif status in BLOCKING_STATUSES:
        kind = Kind.REFUSED
    elif status in retry_codes:
        kind = Kind.FAILED if status >= 500 or status == 408 else Kind.RETRYABLE
    else:
        kind = Kind.FAILED if 500 <= status < 600 and status not in UNSUPPORTED else Kind.FINE
    url_wait = 0.0
    if hints is not NO_HINTS:
        hints = _as_meant(status, kind, hints)
        if (status in _ABOUT_ONE_URL or status in REDIRECTS) and kind is not Kind.OVERLOADED:
            url_wait, hints = hints.retry_after or 0.0, hints._replace(retry_after=None)
    if verdict is not None and verdict.wait is not None:
        hints = hints._replace(retry_after=max(verdict.wait, hints.retry_after or 0))
    # A refusal that says when to come back is a rate limit.
    is_refusal = verdict is None and 400 <= status < 500 and status not in _ABOUT_ONE_URL
    if (is_refusal or kind is Kind.REFUSED) and (hints.wait or hints.remaining == 0):
        kind = Kind.OVERLOADED
    return Reading(kind, status, hints, url_wait)


def without_response(kind: Kind, hints: Hints) -> Reading:
    """For headers that came with no status, since the transfer ended in an exception."""
    return Reading(kind, 0, _as_meant(0, kind, hints), has_headers=True)


def unchallenged(reading: Reading) -> Reading:
    """A challenge as Scrapy takes it, for a site on which waiting would not help."""
    return reading._replace(
        kind=Kind.REFUSED if reading.status in BLOCKING_STATUSES else Kind.RETRYABLE
    )


def heeding(reading: Reading, *, was_refused: bool) -> Reading:
    """Of a refusal's Retry-After and reset, Retry-After decides, unless it has just failed us."""
    hints = reading.hints
    if reading.kind is not Kind.OVERLOADED or not hints.retry_after or was_refused:
        return reading
    quotas = (q if q.remaining else Quota(0, hints.retry_after) for q in hints.quotas)
    return reading._replace(hints=hints._replace(quotas=tuple(quotas)))


def _as_meant(status: int, kind: Kind, hints: Hints) -> Hints:
    if hints.is_from_cache and kind is Kind.FINE and (200 <= status < 300 or status == 304):
        return hints._replace(retry_after=None)  # it was meant for whoever filled the cache
    if status == 429 and not hints.quotas and hints.uncounted_reset is not None:
        return hints._replace(quotas=(Quota(0, hints.uncounted_reset),))
    if hints.retry_after and hints.remaining and kind not in (Kind.OVERLOADED, Kind.REFUSED):
        # Flask-Limiter puts the time to the end of its window on every answer, errors included.
        is_the_reset = abs(hints.retry_after - (hints.reset or inf)) <= 2
        if 200 <= status < 300 or is_the_reset:
            hints = hints._replace(retry_after=None)
    latest = (Quota(left, at if at is None else at + late) for left, at, late in hints.quotas)
    return hints._replace(quotas=tuple(latest))
