"""Knows secrets by their names, and takes them out of URLs and bodies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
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
# As in name=1, "name": 1, <name>1 and the part of a multipart form.
_NAME_WITH_VALUE = re.compile(
    r"""(?<![\w/-])([\w-]{1,60})(?:\]?=[^&\s]|\\?["']\s*:\s*(?!\s|null|true|false)|>[^<]|"\r)"""
)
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
        found = [name for name, value in members.items() if _is_secret_field(name, value)]
        names.extend(found)
        return {name: value for name, value in members.items() if name not in found}

    if _FORM.fullmatch(text := body.decode("latin-1")):
        return _split_form(text, names).encode("latin-1"), names
    try:
        kept = json.dumps(json.loads(body, object_hook=without_secrets))
    except (ValueError, RecursionError):
        return body, []
    return (kept.encode() if names else body), names


def mentions_a_secret(text: str) -> bool:
    """Whether a secret's name has a value in the text, in any of the usual syntaxes."""
    return any(map(is_secret, _NAME_WITH_VALUE.findall(unquote_plus(text))))


def holds_anything(value: object) -> bool:
    """A flag such as ``"auth": true`` is no secret."""
    return value is not None and not isinstance(value, bool)


def places_in(request: Request) -> Iterator[str]:
    """Where the request has a value that may be a secret, in the words of the failure file."""
    yield from (f"headers.{name.decode('latin-1')}" for name, v in request.headers.items() if v)
    yield from (f"query.{name}" for name in split_queries(request.url)[1])
    yield from (f"body.{name}" for name in split_body(request.body)[1])


def _is_secret_field(name: str, value: object) -> bool:
    """A field's value may itself be a URL or JSON with a secret in it."""
    is_nested = isinstance(value, str) and mentions_a_secret(value)
    return is_nested or (is_secret(name) and holds_anything(value))


def _split_form(form: str, names: list[str]) -> str:
    """Return the fields that are no secrets, as they were written, and add the others' names."""
    kept = []
    for field in form.split("&"):
        name, _, value = field.partition("=")
        if value and _is_secret_field(name := unquote_plus(name), value):
            names.append(name)
        else:
            kept.append(field)
    return "&".join(kept)
