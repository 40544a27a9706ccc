"""Quotas: the IETF RateLimit drafts, and the X-RateLimit families that came before them."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from scrapy_polite.hints._durations import parse_duration, parse_number
from scrapy_polite.hints._fields import Fields, longest, structured
from scrapy_polite.hints._records import Quota, Rate, tightness

MAX_QUOTAS = 16
MAX_RATES = 4

# In order of preference: relative times first, since they depend on no clock.
_RESET_ROLES = (
    *(b"reset-after-ms", b"reset-after", b"reset-in", b"reset-ms", b"reset-seconds"),
    *(b"reset-at", b"reset-time", b"reset"),
)
# Each with the seconds that a bare number stands for.
_INTERVAL_ROLES = {
    b"interval-milliseconds": 0.001,
    b"interval-ms": 0.001,
    b"interval-seconds": 1.0,
    b"interval": 1.0,
}
# A vendor's name may come before the family's, and a policy's name on either side of the role:
# "x-hubspot-ratelimit-remaining", "-remaining-minute", "-requests-remaining". Atlassian's "beta"
# fields preview a limit that is not in force.
_NAME = re.compile(
    rb"(?!(?:x-)?beta-)(?P<family>(?:[a-z0-9]{1,32}-){0,3}?rate-?limit)"
    rb"(?P<before>(?:-[a-z0-9]{1,32}){0,4}?)"
    rb"-(?P<role>remaining|%b|(?:limit|max|%b)(?!.*-re(?:maining|set)))"
    rb"(?P<after>(?:-[a-z0-9]{1,32}){0,4})" % (b"|".join(_RESET_ROLES), b"|".join(_INTERVAL_ROLES))
)
_UNNAMED = b"*"
# A quota in these units says nothing of how many requests are left, until it is exhausted.
_OTHER_UNITS = re.compile(rb"token|byte|character|complexity|cost|credit|(?<!end)point")
# Money, and credit that is given once. Whatever is left of those, requests may still be allowed.
_BALANCE = re.compile(rb"\b(?:usd|eur|gbp|dollars?|cents?|balance|funds|one-?time|bonus|prepaid)\b")
# A fraction of a second, or milliseconds as a unit or as an epoch time.
_PRECISE = re.compile(r"\d[.,]\d|ms|\d{13}")


class _Count(NamedTuple):
    remaining: int
    reset: float | None
    is_precise: bool  # the reset is given to less than a second
    window: float | None

    def as_quota(self) -> Quota:
        """With no reset, the count is refilled at the latest when its window has passed."""
        if self.reset is None or self.is_precise:
            return Quota(self.remaining, self.window if self.reset is None else self.reset)
        is_at_most_the_window = self.reset == self.window
        return Quota(self.remaining, self.reset, 0.0 if is_at_most_the_window else 1.0)


class _Policy(NamedTuple):
    """One member of RateLimit-Policy, or of a `-Limit` field."""

    name: str
    limit: float | None
    window: float | None
    is_of_requests: bool


class _Resets(NamedTuple):
    times: Sequence[float | None] = ()
    is_precise: bool = False


def read_limits(
    fields: Fields, *, is_stale: bool
) -> tuple[tuple[Quota, ...], tuple[Rate, ...], float | None]:
    """The tightest quotas, the rates that we must count ourselves, and any reset with no count.

    A cache's answer is stale: it tells of a count that is old, and maybe someone else's.
    """
    groups, declared = _separate_fields(fields), list(_policies(fields, b"ratelimit-policy"))
    own = {group: _own_policies(fields, group[1], names) for group, names in groups.items()}
    rates = _rates([*declared, *(policy for each in own.values() for policy in each)])
    if is_stale:
        return (), rates, None
    resets = {group: _resets(fields, names) for group, names in groups.items()}
    uncounted = {group: resets[group] for group in groups if b"remaining" not in groups[group]}
    counts = list(_from_ratelimit_field(fields, declared))
    for (family, policy), names in groups.items():
        if b"remaining" in names:
            # A plain reset with no count of its own belongs to the named policies of its family.
            reset = resets[family, policy]
            reset = reset if reset.times else uncounted.get((family, _UNNAMED), reset)
            policies = own[family, policy] + declared * (policy == _UNNAMED)
            counts += _from_separate_fields(fields, names[b"remaining"], reset, policies)

    quotas = [*dict.fromkeys(count.as_quota() for count in counts)]
    if len(quotas) > MAX_QUOTAS:
        quotas = heapq.nsmallest(MAX_QUOTAS, quotas, key=tightness)
    lone = [t + (not r.is_precise) for r in uncounted.values() for t in r.times if t is not None]
    is_timed = any(count.reset is not None for count in counts)
    return tuple(quotas), () if is_timed else rates, None if quotas else longest(lone)


def _separate_fields(fields: Fields) -> dict[tuple[bytes, bytes], dict[bytes, bytes]]:
    """The name of each field, by its family and policy, and then by its role."""
    groups: defaultdict[tuple[bytes, bytes], dict[bytes, bytes]] = defaultdict(dict)
    for name in fields.names:
        match = _NAME.fullmatch(name)
        if match and not _BALANCE.search(policy := match["before"] + _UNNAMED + match["after"]):
            groups[match["family"], policy][match["role"].replace(b"max", b"limit")] = name
    return groups


def _policies(fields: Fields, name: bytes) -> Iterator[_Policy]:
    """Read `"name";q=9;w=60` (draft 8 on) and `9;w=60`."""
    for first, parameters in fields.members(name):
        limit = parse_number(_numeral(parameters["q"]) if "q" in parameters else first)
        is_of_requests = str(parameters.get("qu", "requests")) in ("request", "requests")
        yield _Policy(first, limit, parse_number(_numeral(parameters.get("w"))), is_of_requests)


def _own_policies(fields: Fields, policy: bytes, names: dict[bytes, bytes]) -> list[_Policy]:
    """Read a `-Limit` field, whose window is its `w` parameter or its `-Interval` field."""
    intervals = [
        number * unit if (number := parse_number(text)) else parse_duration(text)
        for role, unit in _INTERVAL_ROLES.items()
        for text in fields.values(names.get(role, b""))
    ]
    limits = list(_policies(fields, names.get(b"limit", b""))) or [_Policy("", None, None, True)]
    if len(intervals) != len(limits):
        intervals = [longest(intervals)] * len(limits)
    is_of_requests = not _OTHER_UNITS.search(policy)
    return [
        _Policy("", each.limit, each.window or interval, each.is_of_requests and is_of_requests)
        for each, interval in zip(limits, intervals, strict=True)
    ]


def _rates(policies: Sequence[_Policy]) -> tuple[Rate, ...]:
    """Of two limits for one window, the lower is kept."""
    stated = [(p.limit, p.window) for p in policies if p.is_of_requests and p.limit and p.window]
    limits = {seconds: int(limit) for limit, seconds in sorted(stated, reverse=True) if limit >= 1}
    return tuple(Rate(limits[seconds], seconds) for seconds in sorted(limits)[:MAX_RATES])


def _from_ratelimit_field(fields: Fields, declared: Sequence[_Policy]) -> Iterator[_Count]:
    """Read `"name";r=5;t=30` (draft 8 on) and `limit=9, remaining=5, reset=30` (draft 7).

    A proposed change to the draft has `a` and `w` in place of `r` and `t`.
    """
    by_name = {policy.name: policy for policy in declared}
    found: dict[str, list[str]] = {"remaining": [], "reset": []}
    for line in fields.lines(b"ratelimit"):
        if members := structured(line, "list"):
            for name, parameters in members:
                resets = [_numeral(parameters[key]) for key in ("t", "w") if key in parameters][:1]
                policies = [by_name[str(name)]] if str(name) in by_name else []
                count = _numeral(parameters.get("r", parameters.get("a")))
                yield from _pair(fields, [count], _read_resets(fields, resets), policies)
            continue
        # Member by member, because a dictionary keeps only the last of a repeated key, and
        # two limiters' fields may have been joined.
        parts = [structured(part, "dictionary") for part in line.split(",")]
        fields.unreadable += not all(parts)
        for part in parts if all(parts) else ():
            for key, (value, _) in part.items():
                found.setdefault(key, []).append(_numeral(value))
    of_requests = [policy for policy in declared if policy.is_of_requests]
    yield from _pair(fields, found["remaining"], _read_resets(fields, found["reset"]), of_requests)


def _from_separate_fields(
    fields: Fields, name: bytes, resets: _Resets, policies: list[_Policy]
) -> Iterator[_Count]:
    """A count may have a window of its own, as Docker Hub's does: "76;w=21600"."""
    counts = [value.partition(";") for value in fields.values(name)]
    windows = [parse_number(rest.strip().removeprefix("w=")) for *_, rest in counts]
    if window := longest(windows):
        policies = [policies[0]._replace(window=window)]
    return _pair(fields, [count.strip() for count, *_ in counts], resets, policies)


def _resets(fields: Fields, names: dict[bytes, bytes]) -> _Resets:
    for role in _RESET_ROLES:
        if role in names:
            resets = _read_resets(fields, fields.values(names[role]), role.endswith(b"-ms"))
            if longest(resets.times) is not None:
                return resets
    return _Resets()


def _read_resets(fields: Fields, texts: Sequence[str], in_milliseconds: bool = False) -> _Resets:
    times = [*map(fields.milliseconds_until if in_milliseconds else fields.seconds_until, texts)]
    fields.unreadable += times.count(None)
    return _Resets(times, in_milliseconds or all(map(_PRECISE.search, texts)))


def _pair(
    fields: Fields, counts: Sequence[str], resets: _Resets, policies: Sequence[_Policy]
) -> Iterator[_Count]:
    # Where there is no telling which goes with which, only the longest is never early.
    times = (
        resets.times if len(resets.times) == len(counts) else [longest(resets.times)] * len(counts)
    )
    window = longest([policy.window for policy in policies])
    for text, reset in zip(counts, times, strict=True):
        count = parse_number(text)
        fields.unreadable += count is None and text != "-1"  # which is "unknown" or "unlimited"
        if count is not None and (count == 0 or not policies or policies[0].is_of_requests):
            yield _Count(int(count), reset, resets.is_precise, window)


def _numeral(value: object) -> str:
    # By exact type, because a bare parameter is True, and a bool is an int.
    return str(value) if type(value) in (int, Decimal) else ""
