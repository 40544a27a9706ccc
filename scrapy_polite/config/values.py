"""Readers for single values. Each takes the string from ``-s`` too, and names what it refuses."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from math import isfinite, nan
from typing import Any, NamedTuple

from scrapy.utils.misc import load_object

from scrapy_polite.errors import SettingError
from scrapy_polite.hints import Rate, parse_duration, parse_rate

AUTO = "auto"
_PORTS = re.compile(r"(?:([\w.-]+|\[[0-9a-fA-F:.]+\]):)?(\d{1,5})(?: *[-,] *(\d{1,5}))?")
_DOTTED_THOUSANDS = re.compile(r"\s*(([1-9][0-9]{0,2}\.[0-9]{3})(?:\.[0-9]{3})*)(?![0-9])")
_BANDWIDTH = re.compile(
    r"([0-9.,]{1,30}) ?(?:([kmg])(i)?)?(b|bytes?|bits?)(ps| ?(?:/|per ).+)", re.I
)
_PER = re.compile(r"(host)|(header): *([\w!#$%&'*+.^`|~-]+)|(meta): *(\S.*)", re.ASCII)


def is_unset(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in ("", "none", "null", "off", "false")
    return value is None or value is False


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def number(name: str, value: Any, allowed: str, least: float = 0) -> float:
    try:
        result = nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = nan
    if not (isfinite(result) and result >= least):
        raise SettingError.bad_value(name, value, allowed)
    return result


def seconds(name: str, value: Any) -> float:
    return number(name, value, "a number of seconds, 0 or more")


def seconds_or_auto(name: str, value: Any) -> float | None:
    """None stands for "auto"."""
    if _is_auto(value):
        return None
    return number(name, value, f'"{AUTO}", or a number of seconds, 0 or more')


def length_of_time(name: str, value: Any) -> float:
    """Seconds, or a number with a unit."""
    length = parse_duration(value.strip().lower()) if isinstance(value, str) else None
    allowed = 'a number of seconds, or a time such as "10m" or "2h"'
    return number(name, value, allowed) if length is None else length


class Ports(NamedTuple):
    address: str
    first: int
    last: int


def ports(name: str, value: Any) -> Ports | None:
    if is_unset(value):
        return None
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if match := _PORTS.fullmatch(text.strip()):
        found = Ports(
            (match[1] or "127.0.0.1").strip("[]"), int(match[2]), int(match[3] or match[2])
        )
        if 0 < found.first <= found.last < 65536:
            return found
    allowed = 'a port or a range, perhaps with an address: 9410, "9410-9419", "0.0.0.0:9410"'
    raise SettingError.bad_value(name, value, allowed)


def seconds_or_off(name: str, value: Any) -> float | None:
    if is_unset(value):
        return None
    return number(name, value, "a number of seconds, or 0 or None for off") or None


def whole_number(name: str, value: Any, least: float = 0) -> int:
    allowed = f"a whole number, {least} or more" if isfinite(least) else "a whole number"
    result = number(name, value, allowed, least)
    if not result.is_integer():
        raise SettingError.bad_value(name, value, allowed)
    return int(result)


def boolean(name: str, value: Any) -> bool:
    if is_unset(value) or value in (0, "0"):
        return False
    if str(value).strip().lower() not in ("true", "1", "on"):
        raise SettingError.bad_value(name, value, "True or False")
    return True


def canary(name: str, value: Any) -> str | None:
    # With two slashes, it would name another host.
    if isinstance(value, str) and re.fullmatch(r"/(?![/\\])\S*", value.strip()):
        return value.strip()
    try:
        return "/" if boolean(name, value) else None
    except SettingError:
        raise SettingError.bad_value(name, value, 'a path such as "/", or False') from None


def load(name: str, value: Any) -> float | str | None:
    if _is_auto(value):
        return AUTO
    allowed = f'"{AUTO}", a percentage of 1 or more, or 0 or None for off'
    result = 0 if is_unset(value) else number(name, value, allowed)
    if 0 < result < 1:
        raise SettingError.bad_value(name, value, f"{allowed}. Did you mean {100 * result:g}?")
    return result or None


def _count_and_period(name: str, value: Any) -> tuple[float, float] | None:
    if isinstance(value, str) and (count := _DOTTED_THOUSANDS.match(value)):
        whole, fraction = count[1].replace(".", ""), f"{float(count[2]):g}"
        allowed = f"{whole} or {fraction} for {count[1]}, which could mean either"
        raise SettingError.bad_value(name, value, f"written with {allowed}")
    has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
    return parse_rate(" ".join(value.lower().split())) if has_unit else None


def interval_of_rate(name: str, value: Any) -> float:
    if (rate := _count_and_period(name, value)) is None:
        raise SettingError.bad_value(name, value, 'a rate such as "100/min", "2/s" or "5/10s"')
    return rate[1] / rate[0]


def bandwidth(name: str, value: Any) -> float | None:
    """Bytes a second. A small "b" is refused, since it is written for both bits and bytes."""
    if is_unset(value) or value in (0, "0"):
        return None
    match = _BANDWIDTH.fullmatch(" ".join(str(value).split()))
    if match and match[4] != "b":
        period = "/s" if match[5].lower() == "ps" else match[5]
        if rate := _count_and_period(name, f"{match[1]} {period}"):
            power = "kmg".index(match[2].lower()) + 1 if match[2] else 0
            size: float = (1024 if match[3] else 1000) ** power
            return size / (8 if "bit" in match[4].lower() else 1) * rate[0] / rate[1]
    raise SettingError.bad_value(name, value, 'such as "2 MB/s", "500 KiB/s" or "8 Mbit/s"')


def quotas(name: str, value: Any) -> tuple[Rate, ...]:
    limits: dict[float, int] = {}
    # A comma between digits parts thousands, and not entries.
    entries = re.split(r"(?<!\d),", value) if isinstance(value, str) else value
    for entry in (
        [] if is_unset(value) else entries if isinstance(entries, list | tuple) else [value]
    ):
        if (rate := _count_and_period(name, entry)) is None or not rate[0].is_integer():
            allowed = (
                'a whole number for a period, such as "2000/day" or "30/8s", or a list of those'
            )
            raise SettingError.bad_value(name, entry, allowed)
        limits[rate[1]] = min(int(rate[0]), limits.get(rate[1], int(rate[0])))
    return tuple(Rate(limit, period) for period, limit in sorted(limits.items()))


class Per(NamedTuple):
    """What a rule makes a key for: each host, or each value of one header or meta key."""

    place: str
    name: str = ""


def per(name: str, value: Any) -> Per | None:
    if is_unset(value):
        return None
    if not (match := _PER.fullmatch(value.strip()) if isinstance(value, str) else None):
        # The value is not quoted, since a mistaken one may be the credential itself.
        raise SettingError(f'{name} must be "host", "header:NAME" or "meta:NAME"')
    return Per(*filter(None, match.groups()))


def one_of(name: str, value: Any, choices: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise SettingError.bad_value(name, value, f"one of {', '.join(map(repr, choices))}")
    return value


def statuses(name: str, value: Any) -> frozenset[int]:
    if is_unset(value):
        return frozenset()
    items = re.findall(r"[^\s,\[\]()]+", value) if isinstance(value, str) else value
    # Before Python 3.11, str() of an HTTPStatus is its name.
    codes = [format(item) for item in (items if isinstance(items, Collection) else [items])]
    if not all(re.fullmatch("[1-9][0-9][0-9]", code) for code in codes):
        raise SettingError.bad_value(name, value, "a list of HTTP statuses, such as [429, 503]")
    return frozenset(map(int, codes))


def exception_classes(name: str, paths: Collection[Any]) -> tuple[type[BaseException], ...]:
    classes = []
    for path in paths:
        try:
            found = load_object(path)
        except (ImportError, NameError, TypeError, ValueError):
            found = None
        if not (isinstance(found, type) and issubclass(found, BaseException)):
            allowed = "an exception class or the import path of one"
            raise SettingError.bad_value(f"An entry of {name}", path, allowed)
        classes.append(found)
    return tuple(classes)


def from_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        # The text may hold a password, so only the place is given.
        raise SettingError(f"{name} is not valid JSON: {error}") from None


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    if is_unset(value):
        return {}
    result = from_json(name, value) if isinstance(value, str) else value
    if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
        kind = type(result).__name__
        raise SettingError(f"{name} is a {kind}, but it must be a dict whose keys are strings")
    return result


def check_known(what: str, name: str, known: Collection[str]) -> None:
    if name in known:
        return
    by_folded_name = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_folded_name, n=1, cutoff=0.5)
    hint = f"Did you mean {by_folded_name[nearest[0]]}? " if nearest else ""
    raise SettingError(f"{name} is not {what}. {hint}Allowed: {', '.join(sorted(known))}")


def hide_password(url: str) -> str:
    """Safe on a malformed URL too, where a parser would take the password for something else."""
    url = re.sub(r"(?s)^((?:[^:/@]*:/+)?).*@", r"\1***@", url)
    return re.sub(r"(?s)\?.*", "?***", url)
