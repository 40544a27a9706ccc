"""A key's state as JSON. Fields go by name, and those at their default are left out."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

from scrapy_polite.errors import FormatError
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.migrations import from_format_1_or_2, from_format_3

FORMAT = 4


def encode(state: KeyState, **labels: str) -> str:
    return json.dumps({"format": FORMAT, **labels, **_plain(state)}, separators=(",", ":"))


def decode(text: str | bytes, what: str) -> KeyState:
    """*what* names the record in a FormatError."""
    try:
        record = json.loads(text)
        if record["format"] in (1, 2):
            from_format_1_or_2(record)
        if record["format"] in (1, 2, 3):
            from_format_3(record)
        elif record["format"] != FORMAT:
            raise FormatError.newer(what, record["format"], FORMAT)
        return _read_state(record)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(f"{what} was not written by scrapy-polite, or is damaged") from error


def _plain(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    if not hasattr(value, "_fields"):
        return [_plain(item) for item in value]
    defaults = value._field_defaults  # type: ignore[attr-defined]
    return {
        name: _plain(item)
        for name, item in zip(value._fields, value, strict=True)
        if name not in defaults or item != defaults[name]
    }


def _reader(kind: Any) -> Callable[[Any], Any]:
    """A function that turns plain JSON back into a value of this type."""
    if get_origin(kind) is tuple:
        read_item = _reader(get_args(kind)[0])
        return lambda items: tuple(map(read_item, items))
    if hasattr(kind, "_fields"):
        fields = {name: _reader(hint) for name, hint in get_type_hints(kind).items()}
        return lambda record: kind(
            **{name: fields[name](value) for name, value in record.items() if name in fields}
        )
    if kind is float:
        return float
    return lambda value: value


_read_state: Callable[[Any], KeyState] = _reader(KeyState)
