"""Reads a pool of exits. No message here repeats an entry, since it may hold a password."""

from __future__ import annotations

import os
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from scrapy_polite._util import files
from scrapy_polite.config import values
from scrapy_polite.config.names import digest
from scrapy_polite.errors import SettingError
from scrapy_polite.policy.lockout import DIRECT

MAX_FILE_BYTES = 16 * 1024 * 1024
_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9]*)://")
_HOST = r"(?P<host>[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])"
_PORT = r":(?P<port>[0-9]{1,5})"
_LOGIN_LAST = re.compile(rf"{_HOST}{_PORT}:(?P<user>[^:@]+|[^:@]+@[^:]+(?=:\D)):(?P<password>.*)")
_LOGIN_FIRST = re.compile(rf"(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?{_HOST}(?:{_PORT})?/?")
# A space, a second scheme, or a port with more after it: all would pass for part of a password.
_MORE_THAN_ONE = re.compile(
    r"\s|://|@[^@]+[,;|].*@|@[^@:]+:[0-9]+/?[,;|].|[,;|][\w.-]+:[0-9]+(?:$|[:,;|])"
)
_JSON_LIST = re.compile(r'\s*\[\s*["{\]]')  # and not an IPv6 address
_FILE_NAME = re.compile(r"[^:@]*\.(?:txt|csv|json|lst|list)", re.IGNORECASE)
_FORMS = (
    'host:port, host:port:user:pass, a proxy URL, {"url", "user", "pass"}, "direct", '
    "or the path of a file of them"
)


@dataclass(frozen=True)
class Exit:
    """A proxy with its login. The name is what logs, stats and stores know it by."""

    name: str
    url: str | None = None
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    def authorization(self, encoding: str) -> bytes | None:
        if not (self.user or self.password):
            return None
        return b"Basic " + b64encode(f"{self.user}:{self.password}".encode(encoding))


def read_pool(name: str, value: Any) -> tuple[Exit, ...]:
    if values.is_unset(value):
        return ()
    if isinstance(value, str) and (_JSON_LIST.match(value) or value.lstrip().startswith("{")):
        value = values.from_json(name, value)
    elif isinstance(value, str) and not _is_file(value):
        value = [part for part in value.split(",") if part.strip()]
    entries = value if isinstance(value, list | tuple | set | frozenset) else [value]
    exits = (
        exit
        for position, entry in enumerate(entries, 1)
        for exit in _read_entry(f"Entry {position} of {name}", entry)
    )
    return _named(dict.fromkeys(exits))


def name_in_pool(entry: Any, pool: Mapping[str, Exit]) -> str:
    """The name of an exit that is given by its name, or as it would be written in a pool."""
    if isinstance(entry, str) and re.fullmatch(r"[^@/]+#[0-9a-f]{10}", entry):
        return entry
    exit = _read_exit("The exit", entry)
    for known in pool.values():
        if (known.url, known.user, known.password) == (exit.url, exit.user, exit.password):
            return known.name
    return _named([exit])[0].name


def _is_file(text: str) -> bool:
    # Unlike Path.is_file(), this cannot raise an error that quotes the entry.
    return os.path.isfile(os.path.expanduser(text.strip()))  # noqa: PTH111, PTH113


def _read_entry(where: str, entry: Any) -> Iterable[Exit]:
    if isinstance(entry, os.PathLike) or (
        isinstance(entry, str) and (_FILE_NAME.fullmatch(entry.strip()) or _is_file(entry))
    ):
        path = Path(str(entry).strip()).expanduser()
        if not (exits := list(_read_file(where, path))):
            raise SettingError(f"{where} is the file {path}, which lists no proxy")
        return exits
    return [_read_exit(where, entry)]


def _read_file(where: str, path: Path) -> Iterator[Exit]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingError(f"{where} is the file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SettingError(f"{where} is the file {path}, which is over {MAX_FILE_BYTES} bytes")
    content = files.text_of(data)
    if _JSON_LIST.match(content):
        for position, entry in enumerate(values.from_json(str(path), content), 1):
            yield _read_exit(f"Entry {position} of {path}", entry)
        return
    # Files that were joined keep a BOM in the middle.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", content.replace("\ufeff", "")), 1):
        text = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()
        if text:
            at = f"Line {number} of {path}"
            yield _read_exit(at, values.from_json(at, text) if text[0] in '{"' else text)


def _read_exit(where: str, entry: Any) -> Exit:
    """Read one entry. Its name is only final once the whole pool is known."""
    if files.UNDECODED in str(entry):
        raise SettingError(f"{where} is not UTF-8. Save its file as UTF-8.")
    if isinstance(entry, Mapping):
        for key in entry:
            values.check_known(f"a field of {where.lower()}", str(key), ("url", "user", "pass"))
        exit = _read_exit(where, entry.get("url"))
        user, password = entry.get("user") or exit.user, entry.get("pass") or exit.password
        return Exit(exit.name, exit.url, str(user), str(password))
    text = entry.strip() if isinstance(entry, str) else ""
    if text.lower() == DIRECT:
        return Exit(DIRECT)

    prefix = _SCHEME.match(text)
    scheme, address = (prefix[1].lower(), text[prefix.end() :]) if prefix else ("http", text)
    if scheme not in _DEFAULT_PORTS:
        raise SettingError(f"{where} has the scheme {scheme}. Allowed: {', '.join(_DEFAULT_PORTS)}")
    if _MORE_THAN_ONE.search(address):
        raise SettingError(
            f"{where} has more than one proxy, or other text beside its proxy. Put each on a line "
            'of its own, and " #" before a note. If that text is part of the password, write the '
            'entry as {"url", "user", "pass"}.'
        )
    login_last = _LOGIN_LAST.fullmatch(address)
    match = login_last or _LOGIN_FIRST.fullmatch(address)
    if not match or not (prefix or match["port"]) or not 0 < int(match["port"] or 1) < 65536:
        raise SettingError(f"{where} is not a proxy. It must be {_FORMS}")
    user, password = match["user"] or "", match["password"] or ""
    if not login_last:
        user, password = unquote(user), unquote(password)
    place = f"{match['host'].lower()}:{int(match['port'] or _DEFAULT_PORTS[scheme])}"
    return Exit(place, f"{scheme}://{place}", user, password)


def _named(exits: Iterable[Exit]) -> tuple[Exit, ...]:
    """Tell the logins of one gateway apart, the same way on every worker, without showing them."""
    exits = list(exits)
    logins = Counter((exit.name, exit.user) for exit in exits)

    def name(exit: Exit) -> str:
        # Some gateways choose the exit by the password. Only then is the password hashed too.
        is_ambiguous = logins[exit.name, exit.user] > 1
        login = f"{exit.url} {exit.user}:{exit.password}" if is_ambiguous else exit.user
        return f"{exit.name}#{digest(login.encode(errors='replace'))}" if login else exit.name

    return tuple(Exit(name(exit), exit.url, exit.user, exit.password) for exit in exits)
