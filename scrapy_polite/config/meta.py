"""What we read from a request's meta, and the notes that ride there between two passes.

A note is taken off when the request comes back, so ``meta=response.meta`` passes none on.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple
from zlib import crc32

from scrapy import Request
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite.config import secrets, values

KEY, DELAY, BYPASS = "polite_key", "polite_delay", "polite_bypass"
IDEMPOTENT = "polite_idempotent"
SLOT = "download_slot"
CANARY = "_polite_canary"  # holds the canary's route

# A redirect moves a request's own cookies to the jar. The failure file must still know of them.
HAD_COOKIES = "_polite_had_cookies"
_NOT_BEFORE = "_polite_not_before"  # epoch seconds, so a resume waits only for what is left
_RESTORE = "_polite_restore"
_EXIT_FAULTS = "_polite_exit_faults"
_CONTINUES = "_polite_continues"
_FAILURES = "_polite_failures"
_REQUIRED_SECRETS = "_polite_required_headers"
SECRET_PLACES = ("headers.", "query.", "body.")
_REDIRECT_SOURCE = "_polite_redirect_source"
# A saved queue may also hold "_polite_has_passed", which is taken off unread.
_PASSING_NOTES = frozenset(
    {_RESTORE, _EXIT_FAULTS, _CONTINUES, _FAILURES, _REDIRECT_SOURCE, "_polite_has_passed"}
)
_NOTES = _PASSING_NOTES | {DELAY, _NOT_BEFORE}
# RFC 9110, 9.2.2
_IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})


class Failures(NamedTuple):
    """What a request carries of its earlier tries, so that no key has to keep a list of pages."""

    first_at: float = inf  # when the first that failed departed, on the store's clock
    unlucky: int = 0  # how often a limit has excused the page


def page_id(request: Request) -> int:
    return crc32(request.body, crc32(request.url.encode(errors="replace")))


def is_idempotent(request: Request, spider: object = None) -> bool:
    """Whether the request is safe to repeat, by its method or by the project's word."""
    said = request.meta.get(IDEMPOTENT, getattr(spider, IDEMPOTENT, False))
    # A spider's argument comes as text.
    return request.method in _IDEMPOTENT_METHODS or str(said).lower() in ("true", "1")


def takes_errors(request: Request) -> bool:
    """Whether it asks to see even an outage's answer, as `scrapy fetch` and `scrapy shell` do."""
    handled = request.meta.get("handle_httpstatus_list", ())
    return bool(request.meta.get("handle_httpstatus_all")) or 503 in handled


def port_of(request: Request) -> str:
    """As it is written, or "" for the default ports, which are taken to be one server's."""
    _, colon, port = urlparse_cached(request).netloc.rpartition(":")
    return port if colon and port.isdigit() and port not in ("80", "443") else ""


def user_agent(request: Request) -> str:
    return (request.headers.get("User-Agent") or b"").decode("latin-1")


def robots_netloc(request: Request) -> str | None:
    """The host and port whose robots.txt Scrapy is fetching, even through a redirect, or None."""
    if not request.meta.get("dont_obey_robotstxt"):
        return None
    first_url: str = request.meta.get("redirect_urls", [request.url])[0]
    netloc, _, path = first_url.partition("://")[2].partition("/")
    return netloc if path == "robots.txt" else None


def require_secrets(request: Request, places: Sequence[str]) -> None:
    """Unlike the other notes, this note stays until the request is sent with those secrets."""
    request.meta[_REQUIRED_SECRETS] = [page_id(request), list(places)]


def required_secrets(request: Request) -> list[str]:
    page, places = request.meta.get(_REQUIRED_SECRETS, (None, ()))
    # A note that an earlier release queued has the bare names of headers.
    named = [each if each.startswith(SECRET_PLACES) else f"headers.{each}" for each in places]
    return named if named and page == page_id(request) else []


def lacks_secrets(request: Request) -> bool:
    if _REQUIRED_SECRETS not in request.meta:
        return False
    if not set(secrets.places_in(request)).issuperset(required_secrets(request)):
        return True
    del request.meta[_REQUIRED_SECRETS]
    return False


def tries(request: Request) -> int:
    count = request.meta.get("retry_times", 0)
    return count if isinstance(count, int) else 0


def delay_until(request: Request, moment: float) -> None:
    request.meta[_NOT_BEFORE] = max(moment, request.meta.get(_NOT_BEFORE, moment))


def has_delay(request: Request) -> bool:
    return DELAY in request.meta or _NOT_BEFORE in request.meta


def take_delay(request: Request, now: float) -> float:
    """Return the seconds that the request has yet to wait, and make them the caller's to keep."""
    if not has_delay(request):
        return 0.0
    meta = request.meta
    asked = values.seconds(f"The meta key {DELAY}", meta.get(DELAY) or 0)
    meta.pop(DELAY, None)
    return max(asked, float(meta.pop(_NOT_BEFORE, now)) - now)


def make_delay_relative(request: Request, now: float) -> None:
    """For a queue that other machines read, whose clocks may differ from ours."""
    if _NOT_BEFORE in request.meta and (left := take_delay(request, now)) > 0:
        request.meta[DELAY] = left


def copy_to_requeue(request: Request, *, priority_adjust: int = 0, exit_faults: int = 0) -> Request:
    """A copy that the dupefilter lets through, and that turns back into the original."""
    copy = request.replace(dont_filter=True, priority=request.priority + priority_adjust)
    copy.meta.setdefault(_RESTORE, [request.dont_filter, request.priority])
    if exit_faults:
        copy.meta[_EXIT_FAULTS] = exit_faults
    return copy


def restore_filter(retry: Request, dont_filter: bool) -> None:
    """Once the retry is past the scheduler, its redirects are filtered as the first try's are."""
    retry.meta[_RESTORE] = [dont_filter, retry.priority]


def is_requeued(request: Request) -> bool:
    return _RESTORE in request.meta


def note_continued_key(request: Request, key: str) -> None:
    request.meta[_CONTINUES] = key


def continued_key(request: Request) -> str | None:
    return request.meta.get(_CONTINUES)


def was_deprioritized(request: Request) -> bool:
    """Whether the request has come back from the end of the queue."""
    return _RESTORE in request.meta and request.meta[_RESTORE][1] != request.priority


def exit_faults(request: Request) -> int:
    return int(request.meta.get(_EXIT_FAULTS, 0))


def note_failures(request: Request, failures: Failures) -> None:
    if failures.first_at != inf:
        request.meta[_FAILURES] = list(failures)


def has_failures(request: Request) -> bool:
    return _FAILURES in request.meta


def failures(request: Request) -> Failures:
    """A retry that a callback has made has no note. Its first try counts as long ago."""
    if _FAILURES in request.meta:
        return Failures(*request.meta[_FAILURES])
    return Failures(0.0 if tries(request) and continued_key(request) is None else inf)


def note_redirect_source(request: Request, source: dict[str, Any]) -> None:
    request.meta[_REDIRECT_SOURCE] = source


def redirect_source(request: Request) -> dict[str, Any] | None:
    return request.meta.get(_REDIRECT_SOURCE)


def is_from_us(request: Request) -> bool:
    """Whether we have already timed the request, or know that it only continues another."""
    return not request.meta.keys().isdisjoint((_NOT_BEFORE, _RESTORE, _CONTINUES))


def has_notes(request: Request) -> bool:
    return not _NOTES.isdisjoint(request.meta)


def take_notes(request: Request, *, keeps_delay: bool = False) -> None:
    meta = request.meta
    if not _NOTES.isdisjoint(meta):
        if _RESTORE in meta:
            request.dont_filter, request.priority = meta[_RESTORE]
        for note in _PASSING_NOTES if keeps_delay else _NOTES:
            meta.pop(note, None)
