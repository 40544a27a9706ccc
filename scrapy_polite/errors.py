"""The exceptions that users meet."""

from __future__ import annotations

from typing import Any

_EXPLANATIONS = {
    "max_wait": "its turn is further away than max_wait",
    "max_hold": "the site, or its rule's quota, asks for a longer wait than max_hold",
    "give_up_after": "the site has been down for too long",
    "no_exit": "every proxy in the pool has been unreachable for too long",
    "closing": "the crawl is closing",
    "no_secret": "it is replayed without a secret that the failure file left out. "
    "Put that back in the spider's polite_restore",
}


class Throttled(Exception):
    """The request, or its retry, was not sent.

    It is not an ``IgnoreRequest``, which Scrapy would drop without a word.

    :ivar key: the budget that the request drew on.
    :ivar reason: ``max_wait``, ``max_hold``, ``give_up_after``, ``no_exit``, ``no_secret`` or
        ``closing``.
    :ivar retry_in: seconds until it is worth asking again.
    """

    was_tried = False  # an earlier try of the request has been sent

    def __init__(self, key: str, reason: str, retry_in: float) -> None:
        super().__init__(key, reason, retry_in)
        self.key = key
        self.reason = reason
        self.retry_in = retry_in

    def __str__(self) -> str:
        why = _EXPLANATIONS.get(self.reason, self.reason)
        when = "" if self.reason == "no_secret" else f"; try again in {self.retry_in:.1f} s"
        what = "tried, but given up on" if self.was_tried else "not sent to"
        return f"{what} {self.key!r} because {why}{when}"


class SettingError(ValueError):
    """A setting that the crawl cannot start with."""

    @classmethod
    def bad_value(cls, name: str, value: Any, allowed: str) -> SettingError:
        return cls(f"{name} is {value!r}, but it must be {allowed}")


class FormatError(Exception):
    """Saved state that this version cannot read. It is left as it was."""

    @staticmethod
    def newer(what: str, found: object, known: int) -> FormatError:
        return NewerFormat(
            f"{what} is in format {found}, and this version of scrapy-polite reads format {known}."
            " Upgrade scrapy-polite."
        )


class NewerFormat(FormatError):
    """Saved state that is sound, but that a later version wrote."""


class TransferAbandoned(Exception):
    """The request was sent, but the crawl closed before its response was complete."""
