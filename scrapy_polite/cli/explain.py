"""The keys and the rules that the settings give a URL, and where each value came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from scrapy import Request

from scrapy_polite._util.machine import machine
from scrapy_polite.config.keys import NO_VALUE, Keys, Route
from scrapy_polite.config.rules import Given, Terms
from scrapy_polite.policy import hours, overrides
from scrapy_polite.policy.overrides import FOREVER, Override
from scrapy_polite.reporting.text import printable, some, table, time_in

_KINDS = {
    "polite_key": "the spider's polite_key",
    "host": "the URL's host",
    "pattern": "a pattern in POLITE_KEYS",
    "path": "a name with a path in POLITE_KEYS",
    "subdomain": "the URL's host, for any delay of its own",
    "domain": "POLITE_GROUP_BY",
}
MAX_EXITS = 5

_OWN_SOURCES = ("POLITE_KEYS", "DOWNLOAD_SLOTS", "scrapy polite set")

_Row = tuple[str, str, str]
_Reader = Callable[[Sequence[str]], Sequence[Sequence[Override]] | None]


def explain(keys: Keys, request: Request, spider_key: str | None, read_overrides: _Reader) -> str:
    route = keys.route(request, spider_key)
    rows: list[_Row] = [("field", "value", "from")]
    during: list[str] = []
    found = read_overrides(route.nest.keys)
    for level, (key, terms) in enumerate(zip(route.nest.keys, route.all_terms, strict=True)):
        rows.append(
            ("within the key" if level else "key", printable(key), _origin(keys, route, key))
        )
        own = _fields(_overridden(terms, found[level]) if found else terms)
        if key != route.nest.keys[-1]:  # its other fields are those of the key around it
            outer = _fields(route.all_terms[level + 1])
            own = [row for row in own if row not in outer and row[2].startswith(_OWN_SOURCES)]
        rows += own
        during += _hours(key, terms)
    if route.slot_delay and route.slot not in route.nest.keys:
        rows.append(("host's interval", f"{route.slot_delay:g} s", "DOWNLOAD_SLOTS"))
    lines = [table(rows), *during]
    if found is None:
        lines.append("The store cannot be read, so any change by `scrapy polite set` is not shown.")
    if f"#{NO_VALUE}" in route.key:
        lines.append(f"#{NO_VALUE} is for requests without that value. Each value gets a digest.")
    if keys.group_by == "ip" and route.sources[-1].kind == "host":
        lines.append("Once the host has answered, it is also within the key of its IP address.")
    lines.append(
        "A request's meta can name another key, and the site's own word can slow it further."
    )
    return "\n".join(lines)


def _origin(keys: Keys, route: Route, key: str) -> str:
    """Why the request has this key."""
    for source in route.sources:
        if key == source.key:
            return _KINDS[source.kind]
        if key.rpartition("#")[0] == source.key and (
            per := keys.rules.splits.get(source.rule or "")
        ):
            return f"one for each value of the {per.place} {printable(per.name)}"
    return "the keys around it, taken together"


def _overridden(terms: Terms, changes: Sequence[Override]) -> Terms:
    given = dict(terms.given)
    for change in changes:
        until = (
            f", until {time_in(change.until - machine().time())}" if change.until < FOREVER else ""
        )
        given[change.field] = Given(None, f"scrapy polite set {printable(change.shown)}{until}")
    return replace(terms, rule=overrides.apply(terms.rule, changes, 0), given=given)


def _fields(terms: Terms) -> list[_Row]:
    values, rows = {each.name: getattr(terms.rule, each.name) for each in fields(terms.rule)}, []
    del values["usual"], values["during"]
    finds_load = values.pop("finds_load")
    if values["load_ceiling"] is None or not finds_load:
        del values["load_ceiling"]
    for name, value in values.items():
        shown = "auto" if name == "max_load" and finds_load else _shown(name, value)
        default = "default with a pool" if name == "lock_base" and terms.pool else "default"
        rows.append((name, shown, terms.given[name].source if name in terms.given else default))
    exits = some(list(terms.pool), MAX_EXITS) or "none"
    given = terms.given.get("proxies")
    rows.append(("proxies", exits, given.source if given else "default"))
    at_once = f"{'up to ' * finds_load}{terms.rule.most_lanes}"
    return [*rows, ("at once", at_once, "max_load and concurrency")]


def _hours(key: str, terms: Terms) -> list[str]:
    """Each entry of `during` gets a line, since it would make the table too wide."""
    during = terms.rule.during
    in_force = hours.in_force(during, machine().time())
    marks = {True: "in force now", False: "not in force now"}
    return [f"{printable(key)} during {printable(h.shown)}: {marks[h in in_force]}" for h in during]


def _shown(name: str, value: Any) -> str:
    if name == "quota":
        return ", ".join(f"{limit} in {seconds:g} s" for limit, seconds in value) or "none"
    if name == "overload_pause" and value is None:
        return "auto"
    if value is None or isinstance(value, str):
        return value or "off"
    if name == "bandwidth":
        return f"{value / 1000:g} kB/s"
    if name in ("max_load", "load_ceiling"):
        return f"{value / 100:g} in flight"
    return f"{value:g}" if name in ("concurrency", "jitter") else f"{value:g} s"
