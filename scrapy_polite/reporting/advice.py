"""Says which setting would help, when a crawl's keys or rules do not match the site's wishes."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._util.clock import Clock
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import names
from scrapy_polite.config.keys import Keys, Route
from scrapy_polite.hints import Hints
from scrapy_polite.policy.hours import DAY
from scrapy_polite.reporting.log import LimitedLog
from scrapy_polite.reporting.text import printable, some

logger = logging.getLogger("scrapy_polite")

MAX_KEYS = 1000
MAX_NAMED_RULES = 10
# This many hosts of one domain or address refuse *together* if they do so within these seconds.
SEVERAL, TOGETHER = 3, 30.0
_CREDENTIAL = re.compile(rb"authorization|key|token", re.IGNORECASE)
_LIMIT_HEADER = re.compile(rb"rate-?limit.*-(?:limit|policy)$", re.IGNORECASE)
# A part of a path that is an id or a token, and not the name of an endpoint.
_NOT_A_WORD = re.compile(r"\d+|.*\d{3}.*|.{25,}")


class _Statement(NamedTuple):
    """What one response said of a quota, and what set its request apart."""

    limit: tuple[bytes, ...]  # the headers that give the quota's size, if there are any
    remaining: int
    resets_at: float
    path: list[str]
    credentials: dict[str, str]  # a digest of each, by its header's name


class Advice:
    """Compares each quota and refusal with recent ones, as the crawl's transfers report them.

    Each piece of advice is logged once.
    """

    def __init__(self, keys: Keys, clock: Clock, log: LimitedLog) -> None:
        self._keys = keys
        self._log = log
        self._with_visit_times = Recent[str, None](MAX_KEYS)
        self._clock = clock
        self._statements = Recent[str, _Statement](MAX_KEYS)
        self._refusals = Recent[tuple[str, str], dict[str, float]](MAX_KEYS)
        self._has_advised_rule = False
        self._has_advised_group = keys.group_by != "host"

    def quota_seen(self, route: Route, request: Request, response: Response, hints: Hints) -> None:
        is_split = route.sources[0].kind != "host" or route.key != route.sources[0].key
        if self._has_advised_rule or is_split or hints.remaining is None:
            return
        now, earlier = self._clock.seconds(), self._statements.get(route.key)
        latest = _Statement(
            tuple(b",".join(v) for k, v in dict.items(response.headers) if _LIMIT_HEADER.search(k)),
            hints.remaining,
            now + (hints.reset or 0),
            ["*" if _NOT_A_WORD.fullmatch(part) else part for part in _path_parts(request)],
            {
                name.decode("latin-1"): names.digest(b",".join(lines))
                for name, lines in dict.items(request.headers)
                if _CREDENTIAL.search(name)
            },
        )
        self._statements.put(route.key, latest)
        if earlier and (rule := _separating_rule(route, earlier, latest, now)):
            self._has_advised_rule = True
            logger.warning(
                "%s shows two different quotas, and an empty one stops all of its requests. "
                "To give each a key of its own, set POLITE_KEYS = %s",
                printable(route.key),
                json.dumps(rule),
            )

    def refused(self, route: Route, address: str | None) -> None:
        if self._has_advised_group or route.sources[-1].kind != "host":
            return
        now = self._clock.seconds()
        groups = [("domain", names.domain_of(route.host)), *([("ip", address)] if address else [])]
        for key in groups:
            hosts = {h: at for h, at in self._refusals.get(key, {}).items() if now - at < TOGETHER}
            self._refusals.put(key, hosts := hosts | {route.host: now})
            if len(hosts) >= SEVERAL:
                self._has_advised_group = True
                logger.warning(
                    "%d hosts of %s have refused requests together, so they may share one limit. "
                    'To pace them as one site, set POLITE_GROUP_BY = "%s"',
                    len(hosts),
                    printable(key[1]),
                    key[0],
                )
                return

    def visit_times_seen(self, route: Route, visit_times: Sequence[tuple[int, int]]) -> None:
        """A Visit-time only gets advice, since obeying it could hold a crawl for most of a day."""
        has_hours = any(rule.during for rule in route.nest.rules)
        if has_hours or route.host in self._with_visit_times:
            return
        self._with_visit_times.put(route.host, None)
        if during := dict.fromkeys(_hours_outside(visit_times), "hold"):
            source, rule_of_today = route.sources[0], ""
            name = source.key if source.kind == "polite_key" else route.host
            if source.rule:  # a second rule would take the place of the first
                rule_of_today = f", with the fields of the rule {printable(source.rule)} added"
            self._log.write(
                "Visit-time",
                logging.INFO,
                "The robots.txt of %s has a Visit-time. To obey it, put this in POLITE_KEYS%s: %s",
                printable(route.host),
                rule_of_today,
                json.dumps({printable(name): {"during": during}}),
            )

    def name_unused_rules(self) -> None:
        if unused := self._keys.unused_rules():
            logger.warning(
                "No request of this run used these rules in POLITE_KEYS: %s. "
                "`scrapy polite explain URL` shows which rule a URL gets.",
                some([*map(printable, unused)], MAX_NAMED_RULES),
            )


def _hours_outside(visit_times: Sequence[tuple[int, int]]) -> Iterator[str]:
    def is_welcome(minute: int) -> bool:
        return any((minute - a) % DAY < ((b - a) % DAY or DAY) for a, b in visit_times)

    first = visit_times[0][0]
    for is_visit, run in groupby(range(first, first + DAY), is_welcome):
        if not is_visit:
            minutes = list(run)
            start, end = (divmod(minute % DAY, 60) for minute in (minutes[0], minutes[-1] + 1))
            yield f"{start[0]:02}:{start[1]:02}-{end[0]:02}:{end[1]:02} UTC"


def _path_parts(request: Request) -> list[str]:
    return urlparse_cached(request).path.strip("/").split("/")


def _separating_rule(
    route: Route, earlier: _Statement, latest: _Statement, now: float
) -> dict[str, dict[str, str]] | None:
    """The rule that would tell two statements apart, if they are of different quotas."""
    is_other_size = bool(earlier.limit and latest.limit) and earlier.limit != latest.limit
    # A count can rise a little, when answers overtake each other. It rises more only at its reset.
    overtaken = route.terms.rule.most_lanes - 1
    has_risen = latest.remaining > earlier.remaining + overtaken and now + 1 < earlier.resets_at
    if not (is_other_size or has_risen):
        return None
    changed = [n for n, value in latest.credentials.items() if earlier.credentials.get(n) != value]
    fields = {"per": f"header:{changed[0]}"} if changed else {}
    tight, loose = sorted((earlier, latest), key=lambda statement: statement.remaining)
    # Where the sizes are given and agree, a rise between two paths is more likely a refill.
    if tight.path != loose.path and (is_other_size or not (latest.limit or changed)):
        tight, loose = (
            (loose, tight) if tight.path == loose.path[: len(tight.path)] else (tight, loose)
        )
        shared = next(n for n, (a, b) in enumerate(zip_longest(tight.path, loose.path)) if a != b)
        if path := "/".join(tight.path[: shared + 1]).strip("*"):
            return {f"{route.host}/{path}*": fields}
    return {route.host: fields} if fields else None
