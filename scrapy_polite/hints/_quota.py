"""Quotas: the IETF RateLimit drafts, and the X-RateLimit families that came before them."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Literal

import http_sf

from scrapy_polite.hints._durations import parse_duration, parse_number
from scrapy_polite.hints._fields import Fields, longest
from scrapy_polite.hints._records import Quota, Rate, tightness

MAX_QUOTAS = 16
MAX_RATES = 4

# In order of preference: relative times first, since they depend on no clock.
_RESET_ROLES = (
    b"reset-after-ms",
    b"reset-after",
    b"reset-in",
    b"reset-ms",
    b"reset-seconds",
    b"reset-at",
    b"reset-time",
    b"reset",
)
# Vendors put a policy's name on either side: "-remaining-minute", "-requests-remaining".
_NAME = re.compile(
    rb"(?P<family>(?:x-|anthropic-)?rate-?limit)(?P<before>(?:-[a-z0-9]{1,32}){0,4}?)"
    rb"-(?P<role>remaining|%b)(?P<after>(?:-[a-z0-9]{1,32}){0,4})" % b"|".join(_RESET_ROLES)
)
_LIMIT = re.compile(rb"(?P<family>(?:x-)?rate-?limit)-limit")
# A quota in these units says nothing of how many requests are left, until it is exhausted.
_OTHER_UNITS = re.compile(rb"token|byte|character|complexity|cost|credit|(?<!end)point")


def read_quotas(fields: Fields) -> tuple[Quota, ...]:
    """Every distinct quota stated; of more than MAX_QUOTAS, the tightest."""
    if _is_from_cache(fields):
        return ()
    quotas = dict.fromkeys([*_from_ratelimit_field(fields), *_from_separate_fields(fields)])
    if len(quotas) > MAX_QUOTAS:
        return tuple(heapq.nsmallest(MAX_QUOTAS, quotas, key=tightness))
    return tuple(quotas)


def read_rates(fields: Fields) -> tuple[Rate, ...]:
    """Read RateLimit-Policy, and a `-Limit` field that has an `-Interval` or a `w` parameter."""
    found: list[tuple[float | None, float | None]] = []
    for name in fields.names:
        if name == b"ratelimit-policy" or _LIMIT.fullmatch(name):
            for line in fields.lines(name):
                policies = _parse(line, "list")
                for first, parameters in _members(policies if isinstance(policies, list) else ()):
                    if str(parameters.get("qu", "requests")) in ("request", "requests"):
                        limit = _numeral(parameters["q"]) if "q" in parameters else first
                        found.append(
                            (parse_number(limit), parse_number(_numeral(parameters.get("w"))))
                        )
        if match := _LIMIT.fullmatch(name):
            intervals = map(_interval, fields.values(match["family"] + b"-interval"))
            found += zip(map(parse_number, fields.values(name)), intervals, strict=False)
    # Of two limits for one window, the lower is kept.
    limits = {
        seconds: int(limit)
        for limit, seconds in sorted(((n, s) for n, s in found if n and n >= 1 and s), reverse=True)
    }
    return tuple(Rate(limits[seconds], seconds) for seconds in sorted(limits)[:MAX_RATES])


def read_uncounted_reset(fields: Fields) -> float | None:
    """For a response that states no count: the longest of its resets."""
    if _is_from_cache(fields):
        return None
    ignored = fields.unreadable  # these values have been counted once
    policies = _separate_fields(fields).values()
    resets = [_resets(fields, names) for names in policies if b"remaining" not in names]
    fields.unreadable = ignored
    return longest([reset for of_policy in resets for reset in of_policy])


def _interval(text: str) -> float | None:
    return parse_number(text) or parse_duration(text)


def _is_from_cache(fields: Fields) -> bool:
    """Such a response tells of a quota that is stale, and maybe someone else's."""
    return any(map(parse_number, fields.values(b"age")))


def _from_ratelimit_field(fields: Fields) -> Iterator[Quota]:
    """Read `"name";r=5;t=30` (draft 8 on) and `limit=9, remaining=5, reset=30` (draft 7)."""
    lines = fields.lines(b"ratelimit")
    other_units = _policies_in_other_units(fields) if lines else set()
    counts: list[float | None] = []
    resets: list[float | None] = []
    for line in lines:
        if isinstance(policies := _parse(line, "list"), list) and policies:
            for name, parameters in _members(policies):
                count = _count(fields, _numeral(parameters.get("r")))
                reset = _reset(fields, parameters["t"]) if "t" in parameters else None
                yield from _pair([count], [reset], of_requests=name not in other_units)
            continue
        # Member by member, because a dictionary keeps only the last of a repeated key, and
        # two limiters' fields may have been joined.
        parts = [_parse(part, "dictionary") for part in line.split(",")]
        if not all(parts):
            fields.unreadable += 1
            continue
        for part in parts:
            match part:
                case {"remaining": (value, _)}:
                    counts.append(_count(fields, _numeral(value)))
                case {"reset": (value, _)}:
                    resets.append(_reset(fields, value))
    yield from _pair(counts, resets, of_requests=True)


def _policies_in_other_units(fields: Fields) -> set[str]:
    return {
        name
        for line in fields.lines(b"ratelimit-policy")
        if isinstance(policies := _parse(line, "list"), list)
        for name, parameters in _members(policies)
        if str(parameters.get("qu", "requests")) not in ("request", "requests")
    }


def _separate_fields(fields: Fields) -> dict[tuple[bytes, bytes], dict[bytes, bytes]]:
    """The name of each field, by its family and policy, and then by its role."""
    policies: defaultdict[tuple[bytes, bytes], dict[bytes, bytes]] = defaultdict(dict)
    for name in fields.names:
        if match := _NAME.fullmatch(name):
            policy = match["before"] + b"*" + match["after"]
            policies[match["family"], policy][match["role"]] = name
    return policies


def _from_separate_fields(fields: Fields) -> Iterator[Quota]:
    """Read each `-Remaining` field with the `-Reset` of the same family and policy."""
    policies = _separate_fields(fields)
    # A plain reset with no count of its own belongs to the named policies of its family.
    shared = {
        family: longest(_resets(fields, names))
        for (family, policy), names in policies.items()
        if policy == b"*" and b"remaining" not in names
    }
    for (family, policy), names in policies.items():
        if b"remaining" in names:
            # Some limiters add parameters, as the drafts do to RateLimit-Limit: "5;w=60".
            values = fields.values(names[b"remaining"])
            counts = [_count(fields, value.partition(";")[0].strip()) for value in values]
            resets = _resets(fields, names) or [shared.get(family)]
            yield from _pair(counts, resets, of_requests=not _OTHER_UNITS.search(policy))


def _resets(fields: Fields, names: dict[bytes, bytes]) -> list[float | None]:
    for role in _RESET_ROLES:
        if role in names:
            parse = fields.milliseconds_until if role.endswith(b"-ms") else fields.seconds_until
            resets = fields.read(names[role], parse)
            if longest(resets) is not None:
                return resets
    return []


def _pair(
    counts: Sequence[float | None], resets: Sequence[float | None], *, of_requests: bool
) -> Iterator[Quota]:
    if len(counts) != len(resets):
        # There is no telling which goes with which, and only the longest is never early.
        resets = [longest(resets)] * len(counts)
    for count, reset in zip(counts, resets, strict=True):
        if count is not None and (of_requests or count < 1):
            yield Quota(int(count), reset)


def _count(fields: Fields, text: str) -> float | None:
    count = parse_number(text)
    # -1 is how vendors write "unknown" or "unlimited".
    if count is None and text != "-1":
        fields.unreadable += 1
    return count


def _reset(fields: Fields, value: object) -> float | None:
    reset = fields.seconds_until(_numeral(value))
    if reset is None:
        fields.unreadable += 1
    return reset


def _numeral(value: object) -> str:
    # By exact type, because a bare parameter is True, and a bool is an int.
    return str(value) if type(value) in (int, Decimal) else ""


def _members(members: Sequence[object]) -> Iterator[tuple[str, dict[str, object]]]:
    for member in members:
        match member:
            case (name, dict(parameters)):
                yield str(name), parameters


def _parse(text: str, shape: Literal["list", "dictionary"]) -> object:
    """Parse a structured field (RFC 9651), or return None."""
    try:
        return http_sf.parse(text.encode(), tltype=shape)
    except ValueError:
        return None
