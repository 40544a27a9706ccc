"""Finds the names with a wildcard or a path that match a URL, at a cost that ignores their number.

Each name is filed under the rarest run of four plain characters in it. Only the names that are
filed under one of the URL's own runs need to be tried.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import translate
from functools import lru_cache

from scrapy_polite.config.names import Name

_HOST_WILDCARDS = re.compile(r"\[.*\]|[*?]")
_Run = tuple[str, str, str, str]


class Patterns:
    """`Rules` keeps one of these for host patterns, and one for names with a path."""

    def __init__(self, names: Iterable[Name]) -> None:
        runs = {name: _plain_runs(name) for name in names}
        counts = Counter(run for own in runs.values() for run in own)
        self._order = {name: position for position, name in enumerate(runs)}
        self._filed: dict[_Run, list[Name]] = {}
        self._too_short: list[Name] = []
        for name, own in runs.items():
            rarest = min(own, key=lambda run: (counts[run], run), default=None)
            (self._filed.setdefault(rarest, []) if rarest else self._too_short).append(name)

    def __bool__(self) -> bool:
        return bool(self._order)

    def matching(self, host: str, path: str = "") -> Iterator[Name]:
        """The longest name comes first, since it is taken to be the most specific."""
        runs = self._filed.keys() & _runs(host + path)
        names = [*self._too_short, *(name for run in runs for name in self._filed[run])]
        names.sort(key=lambda name: (-len(name.text), self._order[name]))
        return (name for name in names if _is_match(name, host, path))


def _runs(text: str) -> Iterable[_Run]:
    return zip(text, text[1:], text[2:], text[3:], strict=False)


def _plain_runs(name: Name) -> set[_Run]:
    text = _HOST_WILDCARDS.sub("*", name.host) + name.path
    return {run for plain in text.split("*") for run in _runs(plain)}


def _is_match(name: Name, host: str, path: str) -> bool:
    if not (_host_regex(name.host).match(host) if name.is_pattern else name.host == host):
        return False
    return not name.path or _path_regex(name.path).match(f"{path}/") is not None


@lru_cache(20_000)
def _host_regex(pattern: str) -> re.Pattern[str]:
    return re.compile(translate(pattern))


@lru_cache(20_000)
def _path_regex(pattern: str) -> re.Pattern[str]:
    """Only * is special. The path may go on after the pattern, but only at one of / ? and &."""
    return re.compile(translate(re.sub(r"[?\[]", r"[\g<0>]", pattern) + "[/?&]*"))
