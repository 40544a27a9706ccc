"""A request as data, without its secrets or the marks of its last trip, and back."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from typing import Any

from scrapy import Request, Spider
from scrapy.http import Headers
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy.components import PRIVATE_META, has_own_proxy
from scrapy_polite.config import meta, names, secrets
from scrapy_polite.config.values import Per
from scrapy_polite.reporting.failures import values
from scrapy_polite.reporting.failures.values import Encoder, Unsavable

# Scrapy's notes on one trip. A replay begins afresh, with all its tries.
_SPENT_META = frozenset(
    {
        *("retry_times", "redirect_times", "redirect_ttl", "download_latency", "is_start_request"),
        *PRIVATE_META,
        meta.DELAY,
    }
)
_DEFAULTS = {"method": "GET", "body": b"", "encoding": "utf-8", "priority": 0, "dont_filter": False}
_OWN_FIELDS = ("url", "callback", "errback", "headers", "cookies", "meta", "cb_kwargs")
_SECRET_HEADER = re.compile(r"auth(?!ority)|cookie|[cx]srf|session|signature|token", re.I)
_PASSWORD_FIELD = re.compile(
    rb"""(?:^|[&"'\[_.]|%5B)(?:\w{0,30}passw(?:or)?d|pass|pwd|client_secret)(?:\]|%5D)?"""
    rb"""(?:=|["']\s*[:\r])""",
    re.IGNORECASE,
)


class Unreplayable(Exception):
    """The line is sound, but its request cannot be sent. The message says why."""


class Saver:
    """Turns requests into lines for the recorder. It knows what Scrapy stamps on each request."""

    def __init__(self, spider: Spider, credentials: Iterable[Per]) -> None:
        """*credentials* are the headers and meta keys that rules make a key for."""
        self._credentials = {(per.place, per.name.lower()) for per in credentials}
        settings = spider.crawler.settings
        self._spider = spider
        self._timeout = settings.getfloat("DOWNLOAD_TIMEOUT")
        # Scrapy puts these headers on again, so they are not saved, and a replay can try another
        # User-Agent.
        stamped = {"User-Agent": settings["USER_AGENT"], **settings["DEFAULT_REQUEST_HEADERS"]}
        self._stamped = Headers(stamped)

    def save(self, request: Request, *, is_direct: bool) -> dict[str, Any]:
        """The fields of a line that describe the request."""
        encoder, obstacles = Encoder(), []
        url = encoder.encode("url", request.url)
        try:
            fields = request.to_dict(spider=self._spider)
        except ValueError:
            fields = request.replace(callback=None, errback=None).to_dict()
            obstacles = ["its callback or its errback is not a method of the spider"]
        if is_direct:
            obstacles = ["a pipeline or a direct download asked for it, and no callback waits"]
        saved = {role: fields[role] for role in ("callback", "errback") if fields[role]}
        # A replayed request that never got its secrets back still lacks them next time.
        encoder.left_out.update(dict.fromkeys(meta.required_secrets(request), "secret"))
        if type(request) is not Request:
            saved["class"] = values.name_of(type(request))
        for name in request.attributes:
            value = fields[name]
            if name in _OWN_FIELDS or value == _DEFAULTS.get(name, []):
                continue
            try:
                if name == "body":
                    value = _body_without_secrets(value, encoder)
                if secrets.is_secret(name):
                    raise Unsavable("it is a secret")
                saved[name] = encoder.encode(name, value)
            except Unsavable as error:
                obstacles.append(f"its {name} is left out, since {error}")
        if request.cookies or meta.HAD_COOKIES in request.meta:
            encoder.left_out["cookies"] = "secret"
        mappings = {
            "headers": self._headers(request, encoder),
            "meta": self._meta(request, encoder),
            "cb_kwargs": request.cb_kwargs,
        }
        saved.update((name, encoder.fields(name, it)) for name, it in mappings.items() if it)
        notes = {"left_out": encoder.left_out, "cannot_replay": "; ".join(obstacles)}
        return {"url": url, "request": saved, **{name: it for name, it in notes.items() if it}}

    def _headers(self, request: Request, encoder: Encoder) -> dict[str, list[str]]:
        headers = {}
        for raw_name, lines in request.headers.items():
            name = raw_name.decode("latin-1")
            if not lines or lines != self._stamped.getlist(name):
                is_secret = _SECRET_HEADER.search(name) or secrets.is_secret(name)
                if is_secret or ("header", name.lower()) in self._credentials:
                    encoder.left_out[f"headers.{name}"] = "secret"
                else:
                    headers[name] = [line.decode("latin-1") for line in lines]
        return headers

    def _meta(self, request: Request, encoder: Encoder) -> dict[str, Any]:
        host = urlparse_cached(request).hostname
        stamped: dict[str, Any] = {"download_timeout": self._timeout, "download_slot": host}
        if not has_own_proxy(request):  # so any proxy in its meta came from the environment
            stamped["proxy"] = request.meta.get("proxy")
        secret = [name for name in request.meta if ("meta", str(name).lower()) in self._credentials]
        encoder.left_out.update((f"meta.{name}", "secret") for name in secret)
        return {
            name: names.storable(value) if name == meta.KEY and isinstance(value, str) else value
            for name, value in request.meta.items()
            if name not in _SPENT_META
            and name not in secret
            and not str(name).startswith("_polite_")
            and not (name in stamped and value == stamped[name])
        }


def _body_without_secrets(body: bytes, encoder: Encoder) -> bytes:
    if _PASSWORD_FIELD.search(body):
        raise Unsavable("it holds a password")
    body, found = secrets.split_body(body)
    if secrets.mentions_a_secret(body.decode("latin-1")):
        raise Unsavable("it holds a secret that cannot be taken out")
    encoder.left_out.update((f"body.{name}", "secret") for name in found)
    return body


def load(record: dict[str, Any], spider: Spider) -> Request:
    """Raises Unreplayable for a sound line that cannot go, and anything else for a bad one."""
    if record["spider"] != spider.name:
        raise Unreplayable(f"it is of the spider {record['spider']}")
    if obstacle := record.get("cannot_replay"):
        raise Unreplayable(obstacle)
    fields = values.decode(record["request"])
    kind = values.find_class(fields.pop("class")) if "class" in fields else Request
    if not issubclass(kind, Request):
        raise ValueError(f"{kind.__name__} is not a Request")
    if unknown := fields.keys() - set(kind.attributes):
        raise ValueError(f"{min(unknown)} is not a field of a {kind.__name__}")
    for role in ("callback", "errback"):
        if name := fields.get(role):
            fields[role] = getattr(spider, name, None)
            if name.startswith("__") or not inspect.ismethod(fields[role]):
                raise ValueError(f"its {role}, {name}, is not a method of the spider")
    fields["headers"] = {
        name: [line.encode("latin-1") for line in lines] if isinstance(lines, list) else lines
        for name, lines in fields.get("headers", {}).items()
    }
    request = kind(url=record["url"], **{"method": "GET", **fields})
    try:
        inspect.signature(request.callback or spider.parse).bind(None, **request.cb_kwargs)
    except TypeError as error:
        raise Unreplayable(f"its callback cannot be called: {error}") from None
    return request
