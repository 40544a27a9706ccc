"""Crawl-delay, Request-rate and Visit-time in robots.txt.

Protego decides which group applies to a user agent, as it does for Scrapy's Disallow. It never
sees the file itself, though: it drops delays with units, lets the last of several win, and takes
quadratic time over stacked agents. One pass finds each agent's slowest delay, and Protego gets a
digest with one small group per agent, whose "delay" is only that group's number.
"""

from __future__ import annotations

import re
from functools import reduce
from typing import NamedTuple

from protego import Protego
from w3lib.encoding import html_to_unicode

from scrapy_polite.hints._durations import parse_duration, parse_rate

# RFC 9309 section 2.5 asks for at least 500 KiB.
MAX_ROBOTS_BYTES = 512 * 1024
MAX_VALUE_LENGTH = 256
MAX_REMEMBERED_AGENTS = 256
MAX_VISIT_TIMES = 8  # for one agent

# Protego's spellings, with the colon optional as it is there, so that both see the same groups.
_DIRECTIVE = re.compile(
    r"(?:(?P<agent>user[- ]?agent)|(?P<delay>crawl[- ]delay)|(?P<rate>request[- ]rate)"
    r"|(?P<visit>visit[- ]time)|(?P<site_wide>sitemaps?|site-map|host)"
    r"|allow|diss?all?ow|diasllow|disallaw)"
    r"(?: ?: ?| |$)(?P<value>.*)"
)
_TIME_OF_DAY = re.compile(r" [0-9:]{3,5} ?- ?[0-9:]{3,5}(?: utc| gmt)?$")
_CLOCK = r"([01]?[0-9]|2[0-4]):?([0-5][0-9])"
_VISIT_TIME = re.compile(rf"{_CLOCK}(?: ?- ?| ){_CLOCK}(?: utc| gmt)?")


class _Asked(NamedTuple):
    """What a group asks of its agents."""

    delay: float | None = None
    visit_times: tuple[tuple[int, int], ...] = ()  # each from and to, in minutes after 00:00 UTC

    def joined(self, other: _Asked) -> _Asked:
        delays = (delay for delay in (self.delay, other.delay) if delay is not None)
        visit_times = (*self.visit_times, *other.visit_times)[:MAX_VISIT_TIMES]
        return _Asked(max(delays, default=None), visit_times)


class RobotsDelays:
    """The delays and the hours that one robots.txt asks for. False if it states none for anyone."""

    def __init__(self, by_agent: dict[str, _Asked], unreadable: int) -> None:
        self.unreadable = unreadable
        """How many values were ignored as malformed or too long. A cut-off file adds one."""
        self._digest = ""
        self._asked = list(by_agent.values())
        if any(asked != _Asked() for asked in self._asked):
            # An agent that is asked nothing keeps its group, or it would fall back on "*".
            self._digest = "".join(
                f"User-agent: {agent}\nCrawl-delay: {n}\n" for n, agent in enumerate(by_agent)
            )
        self._matcher = Protego.parse(self._digest)
        self._answers: dict[str, _Asked] = {}

    @classmethod
    def parse(cls, body: bytes) -> RobotsDelays:
        """Read the first MAX_ROBOTS_BYTES of `body`. This never raises, and takes linear time."""
        unreadable = int(len(body) > MAX_ROBOTS_BYTES)
        groups: list[tuple[list[str], list[_Asked]]] = []
        stacking = False
        for line in _lines(body):
            directive = _DIRECTIVE.fullmatch(line)
            if directive is None:
                # An unknown directive ends a run of agents; stray text does not.
                stacking = stacking and ":" not in line
            elif directive["agent"]:
                if not stacking:
                    groups.append(([], []))
                groups[-1][0].append(directive["value"])
                stacking = True
            elif not directive["site_wide"]:
                stacking = False
                if groups and (directive["delay"] or directive["rate"] or directive["visit"]):
                    if (asked := _read(directive)) == _Asked():
                        unreadable += 1
                    else:
                        groups[-1][1].append(asked)
        return cls(_slowest_by_agent(groups), unreadable)

    def __bool__(self) -> bool:
        return bool(self._digest)

    def delay_for(self, user_agent: str) -> float | None:
        """The least gap, in seconds, asked of `user_agent` by Crawl-delay and Request-rate."""
        return self._asked_of(user_agent).delay

    def visit_times_for(self, user_agent: str) -> tuple[tuple[int, int], ...]:
        """When `user_agent` is asked to come: each from and to, in minutes after 00:00 UTC."""
        return self._asked_of(user_agent).visit_times

    def _asked_of(self, user_agent: str) -> _Asked:
        if user_agent not in self._answers:
            if len(self._answers) >= MAX_REMEMBERED_AGENTS:
                # Protego also remembers every agent, and only a new one forgets.
                self._answers.clear()
                self._matcher = Protego.parse(self._digest)
            number = self._matcher.crawl_delay(user_agent)
            self._answers[user_agent] = _Asked() if number is None else self._asked[int(number)]
        return self._answers[user_agent]


def _lines(body: bytes) -> list[str]:
    """The lines in lower case, without comments, trimmed, and with single spaces."""
    _, text = html_to_unicode("charset=utf-8", body[:MAX_ROBOTS_BYTES])
    lines = text.lower().splitlines()
    if len(body) > MAX_ROBOTS_BYTES and not text.endswith(("\r", "\n")):
        # Cut short, "Crawl-delay: 120" would read as 12.
        del lines[-1:]
    return [" ".join(line.partition("#")[0].split()) for line in lines]


def _read(directive: re.Match[str]) -> _Asked:
    value = directive["value"]
    if len(value) > MAX_VALUE_LENGTH:
        return _Asked()
    if directive["delay"]:
        return _Asked(parse_duration(value.replace(",", ".")))
    if directive["visit"]:
        if not (times := _VISIT_TIME.fullmatch(value)):
            return _Asked()
        first, last = (60 * int(times[n]) + int(times[n + 1]) for n in (1, 3))
        return _Asked(visit_times=((first, last),))
    # A rate for some hours of the day is obeyed all day, which is never early.
    rate = parse_rate(_TIME_OF_DAY.sub("", value))
    return _Asked(rate[1] / rate[0] if rate else None)


def _slowest_by_agent(groups: list[tuple[list[str], list[_Asked]]]) -> dict[str, _Asked]:
    """Merge the groups that name the same agent (RFC 9309 section 2.2.1)."""
    slowest: dict[str, _Asked] = {}
    for agents, lines in groups:
        asked = reduce(_Asked.joined, lines, _Asked())
        for agent in agents:
            # Protego reads "heronbot*" as "heronbot".
            if name := agent if agent == "*" else agent.replace("*", "").strip():
                slowest[name] = slowest[name].joined(asked) if name in slowest else asked
    return slowest
