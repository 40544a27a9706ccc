"""The names of hosts, rules and keys: their normal form, and how a secret is kept out of one."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cache
from hashlib import blake2s
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import quote

from tldextract import TLDExtract
from w3lib.url import safe_url_string

from scrapy_polite.config.secrets import DIGEST, is_secret

_SCHEME = re.compile(r"^[a-z*][a-z0-9+.*-]*://", re.IGNORECASE)
_BRACKETED_ADDRESS = re.compile(r"\[([0-9a-f.]*:[0-9a-f:.]*)\](?::\d*)?", re.IGNORECASE)
_WITH_PORT = re.compile(r"([^:]*):(?:\d*|\*)")
_LOGIN = re.compile(r"(?s)(?:(?<=://)|^(?![^:/@]*://)(?=[^@]*:)).*@")
# As in "api_key=..." or "token:...". A value of under six characters is more likely a label.
_NAMED_VALUE = re.compile(rf"(?<![\w-])([\w-]+(?:=|: ?))(?!{DIGEST.pattern}\b|//)([^\s&;]{{6,}})")
# A UUID, or a run of letters and digits that is too long for a word or a number.
_CREDENTIAL = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![\w-])(?=[\w-]*[0-9])(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{30,}"
    r"|(?<![^\W_])(?=[^\W_]*[0-9])(?=[^\W_]*[A-Za-z])[^\W_]{20,}"
)
_HOST = re.compile(r"(?:[a-z0-9*_-]+\.)+(?:[a-z*]+|xn--[a-z0-9-]+)\.?")
# What Scrapy leaves unescaped in a URL's path and query.
_SAFE_IN_URL = "!$%&'()*+,/:;=?@[]|~"


class Name(NamedTuple):
    """A rule's name, in the form in which Scrapy holds a request's URL."""

    host: str
    path: str = ""

    @property
    def text(self) -> str:
        return self.host + self.path

    @property
    def is_pattern(self) -> bool:
        return "*" in self.host


def parse(text: str) -> Name:
    netloc, slash, path = _SCHEME.sub("", text.strip()).partition("/")
    return Name(host_of(netloc), quote((slash + path).rstrip("/"), _SAFE_IN_URL, errors="replace"))


def host_of(netloc: str) -> str:
    """The host, with no login, port, brackets or final dot, in lower case and in ASCII."""
    host = netloc.rpartition("@")[2]
    if ":" in host and (match := _BRACKETED_ADDRESS.fullmatch(host) or _WITH_PORT.fullmatch(host)):
        host = match[1]
    host = host.lower().rstrip(".")
    with suppress(ValueError):
        if ":" in host:
            return ip_address(host).compressed
        if not host.isascii():
            return safe_url_string(f"http://{host}/")[len("http://") : -1]  # as Request does
    return host


def looks_like_a_host(host: str) -> bool:
    """As opposed to a name such as "tenant:1" or "Shop/eu", which a project gave to a key."""
    return "." in host or ":" in host or "*" in host or host == "localhost"


def domain_of(host: str) -> str:
    """The registered domain. Under an unknown suffix it is the last two labels."""
    parts = _suffix_list()(host)
    if parts.suffix:
        return f"{parts.domain}.{parts.suffix}" if parts.domain else host
    is_address = ":" in host or parts.ipv4
    return host if is_address else ".".join(host.split(".")[-2:])


def mentions(text: str, host: str) -> bool:
    """Whether the whole of *host* stands in *text*, and not as a part of a longer host."""
    pattern = rf"(?<![\w.-]){re.escape(host)}\.?(?![\w.-])"
    return bool(host) and host in text.lower() and re.search(pattern, text.lower()) is not None


def digest(secret: bytes) -> str:
    return blake2s(secret, digest_size=5).hexdigest()


def storable(name: str) -> str:
    """A name that a project chose, fit for a log and a store.

    A login or a secret in it becomes a digest. SQLite and Redis cannot store a lone surrogate.
    """
    name = name.encode(errors="backslashreplace").decode()
    if "@" in name and (login := _LOGIN.search(name)):
        name = f"{name[: login.start()]}{digest(login[0].encode())}@{name[login.end() :]}"
    name = _NAMED_VALUE.sub(lambda v: v[1] + _hidden(v[2]) if is_secret(v[1]) else v[0], name)
    return name if _HOST.fullmatch(name) else _CREDENTIAL.sub(lambda run: _hidden(run[0]), name)


def _hidden(secret: str) -> str:
    return f"~{digest(secret.encode())}"


@cache
def _suffix_list() -> TLDExtract:
    """The list that tldextract ships, which is never fetched.

    Its private part is left out: the customers of one blog host share that host's servers.
    """
    return TLDExtract(suffix_list_urls=(), cache_dir=None)
