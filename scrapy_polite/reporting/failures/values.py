"""Python values as JSON and back. What JSON lacks is tagged, as in ``{"$tuple": [1, 2]}``.

Reading imports nothing, and builds only values, items, enums and named tuples.
"""

from __future__ import annotations

import re
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import reduce
from math import isfinite
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from itemadapter import ItemAdapter

from scrapy_polite.config.secrets import holds_anything, is_secret, split_queries, without_logins

MAX_DEPTH = 40
_AS_TEXT: dict[type, tuple[str, Callable[[str], Any]]] = {
    float: ("$float", float),
    Decimal: ("$decimal", Decimal),
    UUID: ("$uuid", UUID),
    date: ("$date", date.fromisoformat),
    time: ("$time", time.fromisoformat),
    type(Path()): ("$path", Path),
}
_COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}


class Unsavable(Exception):
    """The value cannot be written so that it reads back the same. The message says why."""


class Encoder:
    """Encodes the values of one request for the saver, without their secrets.

    A *place* names a value, as ``meta.user`` does. ``left_out`` gains the place of each value that
    is not saved as it was, with the reason.
    """

    def __init__(self) -> None:
        self.left_out: dict[str, str] = {}

    def fields(self, place: str, values: dict[Any, Any]) -> Any:
        """Like encode(), but a value that cannot be saved costs only its own entry."""
        pairs = []
        for name, value in values.items():
            try:
                pairs += self._pairs(place, [(name, value)], 0)
            except Unsavable as error:
                self.left_out[f"{place}.{name}"] = str(error)
        return _as_object(pairs)

    def encode(self, place: str, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if depth > MAX_DEPTH:
            raise Unsavable("it is nested too deeply, or holds itself")
        if value is None or kind in (bool, int) or (kind is float and isfinite(value)):
            return value
        if kind is str:
            return self._text(place, value)
        if kind is bytes:
            try:
                return {"$bytes": self.encode(place, value.decode())}
            except UnicodeDecodeError:
                return {"$base64": b64encode(value).decode()}
        if kind in _AS_TEXT and not isinstance(getattr(value, "tzinfo", None), ZoneInfo):
            return {_AS_TEXT[kind][0]: str(value)}
        if kind is datetime and isinstance(value.tzinfo, timezone | None):
            return {"$datetime": value.isoformat()}
        if kind is datetime and isinstance(value.tzinfo, ZoneInfo):
            return {"$zoned": [value.isoformat(), value.tzinfo.key]}
        if kind is timedelta:
            return {"$timedelta": [value.days, value.seconds, value.microseconds]}
        if kind is list or kind in _COLLECTIONS:
            items = [self.encode(place, item, depth + 1) for item in value]
            return items if kind is list else {_COLLECTIONS[kind]: items}
        if kind is dict:
            return _as_object(self._pairs(place, value.items(), depth))
        return self._instance(place, value, depth)

    def _text(self, place: str, value: str) -> str:
        text = without_logins(value)
        # A proxy may have no scheme, and any password. A slot may be named after a proxy.
        if "proxy" in place.lower() or (place.endswith("download_slot") and ":" in text):
            text = re.sub(r"(?s)^(\w+://)?.*@", r"\1", text)
        if text != value:
            self.left_out[f"the login in {place}"] = "secret"
        text, names = split_queries(text)
        for name in names:
            self.left_out[f"query.{name}" if place == "url" else f"{name} in {place}"] = "secret"
        return text

    def _pairs(self, place: str, items: Iterable[tuple[Any, Any]], depth: int) -> list[Any]:
        pairs = []
        for name, value in items:
            inner = without_logins(f"{place}.{name}")
            if is_secret(name) and holds_anything(value):
                self.left_out[inner] = "secret"
            else:
                pairs.append(
                    [self.encode(place, name, depth), self.encode(inner, value, depth + 1)]
                )
        return pairs

    def _instance(self, place: str, value: Any, depth: int) -> Any:
        kind = type(value)
        unsavable = Unsavable(f"a {kind.__name__} cannot be saved")
        if isinstance(value, Enum):
            content = value.value
        elif isinstance(value, tuple) and hasattr(value, "_asdict"):
            content = value._asdict()
        elif ItemAdapter.is_item(value):
            content = dict(ItemAdapter(value))
        else:
            raise unsavable
        encoded = {"$object": [name_of(kind), self.encode(place, content, depth + 1)]}
        # A constructor may change what it is given, and a class may have state besides its fields.
        try:
            rebuilt = _build(name_of(kind), content)
            decode(encoded)
            is_same = rebuilt == value or (
                "__eq__" not in vars(kind) and dict(ItemAdapter(rebuilt)) == content
            )
        except Exception:
            is_same = False
        if not is_same:
            raise unsavable
        return encoded


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if len(data) == 1 and (tag := next(iter(data))).startswith("$"):
        if tag not in _READERS:
            raise ValueError(f"{tag} is not a known tag")
        return _READERS[tag](decode(data[tag]))
    return {name: decode(value) for name, value in data.items()}


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str) -> type:
    module, _, path = name.partition(":")
    try:
        found: Any = reduce(lambda o, part: vars(o)[part], path.split("."), sys.modules[module])
    except (KeyError, TypeError):
        found = None
    if not isinstance(found, type):
        raise ValueError(f"{name} is not a class that the spider has imported")
    return found


def _build(name: str, content: Any) -> Any:
    kind = find_class(name)
    if issubclass(kind, Enum):
        return kind(content)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(**content)
    if not ItemAdapter.is_item_class(kind):
        raise ValueError(f"{name} is not an item class")
    return kind(content) if issubclass(kind, dict) else kind(**content)


def _as_object(pairs: list[Any]) -> Any:
    is_plain = all(isinstance(name, str) and not name.startswith("$") for name, _ in pairs)
    return dict(pairs) if is_plain else {"$dict": pairs}


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict(_AS_TEXT.values()),
    **{tag: kind for kind, tag in _COLLECTIONS.items()},
    "$dict": dict,
    "$bytes": str.encode,
    "$base64": lambda text: b64decode(text, validate=True),
    "$datetime": datetime.fromisoformat,
    "$zoned": lambda parts: datetime.fromisoformat(parts[0]).astimezone(ZoneInfo(parts[1])),
    "$timedelta": lambda parts: timedelta(*parts),
    "$object": lambda parts: _build(*parts),
}
