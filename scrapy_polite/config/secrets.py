"""Knows secrets by the words of their names, and takes them out of URLs and bodies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_plus

from scrapy import Request

# A name is judged in lower case, with "_" before and after each of its words.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(?:_(?:pass|pwd?|auth|jwt|sig|hmac|otp|cookies?|bearer|(?:app|application|client)_?id)"
    r"|_(?:http|ftp|proxy)_?(?:user|user_?name|login)"
    r"|pass_?(?:w(?:or)?d|phrase|code)|secrets?|authorization|credentials?|signature"
    r"|sess(?:ion)?_?id|auth(?:orization)?_?code|api_?sig|keys?|tokens?)_(?:(?:value|v)_)?$"
    # These words make a secret wherever they stand in the name.
    r"|(?:passw(?:or)?d|_secret|(?:api|access|private)_?key|(?:access|auth|refresh)_?token)_"
)
# The keys and tokens that only say where to go on or how to sort, and words that merely end so.
_HARMLESS_NAME = re.compile(
    r"(?:_(?:(?:next)?page|paging|pagination|next|prev|previous|continuation|continue"
    r"|resumption|cursor|scroll|skip|sync|delta|max|min|num|total)_?tokens?"
    r"|_(?:polite|page|next|cursor|start|end|last|evaluated|after|sort|order|group|row|partition"
    r"|primary|foreign|cache|idempotency|search|filter|facet|category|product|item|issue|project"
    r"|mon|don|tur|hoc|joc|whis|hot|turn)_?keys?)_$"
)
# This takes the place of a secret in the name of a key, and is no secret itself.
DIGEST = re.compile(r"~[0-9a-f]{10}")
_LOGIN = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"\?([^#\s<>\"]+)")
_PATH_PARAMETER = re.compile(r";([\w.-]{1,60})=[^;/?#&\s<>\"]+")  # as in /cart;jsessionid=1
# As in name=1, "name": 1, <name>1 and the part of a multipart form.
_NAME_WITH_VALUE = re.compile(
    r"""(?<![\w/-])([\w-]{1,60})(?:\]?=[^&\s]|\\?["']\s*:\s*(?!\s|null|true|false)|>[^<]|"\r)"""
)
_FORM = re.compile(r"[^\s\"<>{}=&]+=[^\s\"<>]*")


def is_secret(name: object) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    words = f"_{'_'.join(_WORD.findall(name)).lower()}_" if isinstance(name, str) else ""
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def without_logins(text: str) -> str:
    """The text, with the user and password taken out of each URL in it."""
    return _LOGIN.sub("", text) if "@" in text else text


def split_queries(text: str) -> tuple[str, list[str]]:
    """The text without the secret fields of each query string in it, and their names."""
    names: list[str] = []
    kept = _QUERY.sub(lambda query: f"?{_split_form(query[1], names)}".removesuffix("?"), text)
    names += filter(is_secret, _PATH_PARAMETER.findall(kept))
    kept = _PATH_PARAMETER.sub(lambda found: "" if is_secret(found[1]) else found[0], kept)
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
    is_digest = isinstance(value, str) and DIGEST.fullmatch(value)
    return value is not None and not (isinstance(value, bool) or is_digest)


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
