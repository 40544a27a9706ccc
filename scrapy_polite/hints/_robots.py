"""Crawl-delay and Request-rate in robots.txt.

Protego decides which group applies to a user agent, as it does for Scrapy's Disallow. It never
sees the file itself, though: it drops delays with units, lets the last of several win, and takes
quadratic time over stacked agents. One pass finds each agent's slowest delay, and Protego gets a
digest with one small group per agent.
"""

from __future__ import annotations

import re

from protego import Protego
from w3lib.encoding import html_to_unicode

from scrapy_polite.hints._durations import parse_duration, parse_rate

# RFC 9309 section 2.5 asks for at least 500 KiB.
MAX_ROBOTS_BYTES = 512 * 1024
MAX_VALUE_LENGTH = 256
MAX_REMEMBERED_AGENTS = 256

# Protego's spellings, with the colon optional as it is there, so that both see the same groups.
_DIRECTIVE = re.compile(
    r"(?:(?P<agent>user[- ]?agent)|(?P<delay>crawl[- ]delay)|(?P<rate>request[- ]rate)"
    r"|(?P<site_wide>sitemaps?|site-map|host)"
    r"|allow|diss?all?ow|diasllow|disallaw|visit[- ]time)"
    r"(?: ?: ?| |$)(?P<value>.*)"
)
_TIME_OF_DAY = re.compile(r" [0-9:]{3,5} ?- ?[0-9:]{3,5}(?: utc| gmt)?$")


class RobotsDelays:
    """The delays that one robots.txt asks for. False if it states none for anyone."""

    def __init__(self, delays: dict[str, float | None], unreadable: int) -> None:
        self.unreadable = unreadable
        """How many values were ignored as malformed or too long. A cut-off file adds one."""
        self._digest = ""
        if any(delay is not None for delay in delays.values()):
            # An agent with no delay keeps its group, or it would fall back on "*".
            self._digest = "".join(
                f"User-agent: {agent}\n"
                + ("Disallow:\n" if delay is None else f"Crawl-delay: {delay!r}\n")
                for agent, delay in delays.items()
            )
        self._matcher = Protego.parse(self._digest)
        self._answers: dict[str, float | None] = {}

    @classmethod
    def parse(cls, body: bytes) -> RobotsDelays:
        """Read the first MAX_ROBOTS_BYTES of `body`. This never raises, and takes linear time."""
        unreadable = int(len(body) > MAX_ROBOTS_BYTES)
        groups: list[tuple[list[str], list[float]]] = []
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
                if groups and (directive["delay"] or directive["rate"]):
                    if (delay := _read_delay(directive)) is None:
                        unreadable += 1
                    else:
                        groups[-1][1].append(delay)
        return cls(_slowest_by_agent(groups), unreadable)

    def __bool__(self) -> bool:
        return bool(self._digest)

    def delay_for(self, user_agent: str) -> float | None:
        """The least gap, in seconds, asked of `user_agent` by Crawl-delay and Request-rate."""
        if user_agent not in self._answers:
            if len(self._answers) >= MAX_REMEMBERED_AGENTS:
                # Protego also remembers every agent, and only a new one forgets.
                self._answers.clear()
                self._matcher = Protego.parse(self._digest)
            self._answers[user_agent] = self._matcher.crawl_delay(user_agent)
        return self._answers[user_agent]


def _lines(body: bytes) -> list[str]:
    """The lines in lower case, without comments, trimmed, and with single spaces."""
    _, text = html_to_unicode("charset=utf-8", body[:MAX_ROBOTS_BYTES])
    lines = text.lower().splitlines()
    if len(body) > MAX_ROBOTS_BYTES and not text.endswith(("\r", "\n")):
        # Cut short, "Crawl-delay: 120" would read as 12.
        del lines[-1:]
    return [" ".join(line.partition("#")[0].split()) for line in lines]


def _read_delay(directive: re.Match[str]) -> float | None:
    value = directive["value"]
    if len(value) > MAX_VALUE_LENGTH:
        return None
    if directive["delay"]:
        return parse_duration(value.replace(",", "."))
    # A rate for some hours of the day is obeyed all day, which is never early.
    rate = parse_rate(_TIME_OF_DAY.sub("", value))
    return rate[1] / rate[0] if rate else None


def _slowest_by_agent(groups: list[tuple[list[str], list[float]]]) -> dict[str, float | None]:
    """Merge the groups that name the same agent (RFC 9309 section 2.2.1)."""
    slowest: dict[str, float | None] = {}
    for agents, delays in groups:
        delay = max(delays, default=None)
        for agent in agents:
            # Protego reads "heronbot*" as "heronbot".
            name = agent if agent == "*" else agent.replace("*", "").strip()
            known = slowest.get(name)
            if name and (known is None or (delay is not None and delay > known)):
                slowest[name] = delay
    return slowest
