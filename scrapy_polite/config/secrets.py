"""Knows secrets by their names, and takes them out of URLs and bodies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_plus

from scrapy import Request

# A bare "key", or a "page_token", is more often a cursor than a secret.
_SECRET_NAME = re.compile(
    r"(?:^|[\W_])(?:pass|pwd|auth|jwt|cookies?|(?:http|ftp|proxy)_?(?:user|username|login))$"
    r"|(?:passw(?:or)?d|passphrase|secret|authorization|credentials?|session_?id|signature)$"
    r"|(?:api|access|secret|private|subscription)[\W_]?key$"
    r"|(?:^|(?:access|api|auth|bearer|csrf|xsrf|id|private|refresh|security|session)[\W_]?)token$",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"\?([^#\s<>\"]+)")
_FORM = re.compile(r"[^\s\"<>{}=&]+=[^\s\"<>]*")


def is_secret(name: object) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    return isinstance(name, str) and bool(_SECRET_NAME.search(name.removesuffix("]")))


def without_logins(text: str) -> str:
    """The text, with the user and password taken out of each URL in it."""
    return _LOGIN.sub("", text) if "@" in text else text


def split_queries(text: str) -> tuple[str, list[str]]:
    """The text without the secret fields of each query string in it, and their names."""
    names: list[str] = []
    kept = _QUERY.sub(lambda query: f"?{_split_form(query[1], names)}".removesuffix("?"), text)
    return (kept if names else text), names


def split_body(body: bytes) -> tuple[bytes, list[str]]:
    """A body of JSON or of a form without its secret fields, and their names."""
    names: list[str] = []

    def without_secrets(members: dict[str, Any]) -> dict[str, Any]:
        found = [n for n, value in members.items() if is_secret(n) and holds_anything(value)]
        names.extend(found)
        return {name: value for name, value in members.items() if name not in found}

    kept = text = body.decode("latin-1")
    if _FORM.fullmatch(text):
        kept = _split_form(text, names)
    else:
        with suppress(ValueError, RecursionError):
            kept = json.dumps(json.loads(body, object_hook=without_secrets))
    return (kept.encode("latin-1") if names else body), names


def holds_anything(value: object) -> bool:
    """A flag such as ``"auth": true`` is no secret."""
    return value is not None and not isinstance(value, bool)


def places_in(request: Request) -> Iterator[str]:
    """Where the request has a value that may be a secret, in the words of the failure file."""
    yield from (f"headers.{name.decode('latin-1')}" for name, v in request.headers.items() if v)
    yield from (f"query.{name}" for name in split_queries(request.url)[1])
    yield from (f"body.{name}" for name in split_body(request.body)[1])


def _split_form(form: str, names: list[str]) -> str:
    """Return the fields that are no secrets, as they were written, and add the others' names."""
    kept = []
    for field in form.split("&"):
        name, _, value = field.partition("=")
        if value and is_secret(name := unquote_plus(name)):
            names.append(name)
        else:
            kept.append(field)
    return "&".join(kept)
