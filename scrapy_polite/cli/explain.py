"""The key and the rule that the settings give a host, and where each value came from."""

from __future__ import annotations

from dataclasses import asdict

from scrapy_polite.config import Config
from scrapy_polite.reporting.text import printable, table

_UNITS = {"max_load": "%", "concurrency": "", "jitter": ""}
MAX_EXITS = 5


def explain(config: Config, host: str, named_key: str | None) -> str:
    key, terms, _, slot_delay = config.keys.route(host, named_key, None)
    source = "the URL's host" if key == host else "a pattern in POLITE_KEYS"
    rows = [("key", printable(key), "the spider's polite_key" if named_key else source)]
    values = asdict(terms.rule)
    finds_load = values.pop("finds_load")
    for name, value in values.items():
        shown = "on" if value is True else f"{value or 0:g}{_UNITS.get(name, ' s')}"
        shown = "off" if value is None or value is False else shown
        shown = "auto" if name == "max_load" and finds_load else shown
        default = "default with a pool" if name == "lock_base" and terms.pool else "default"
        rows.append((name, shown, terms.given[name].source if name in terms.given else default))
    exits = ", ".join(list(terms.pool)[:MAX_EXITS]) or "none"
    if len(terms.pool) > MAX_EXITS:
        exits += f" and {len(terms.pool) - MAX_EXITS} more"
    given = terms.given.get("proxies")
    rows.append(("proxies", exits, given.source if given else "default"))
    rows.append(
        ("in flight", f"{'up to ' * finds_load}{terms.rule.most_lanes}", "max_load and concurrency")
    )
    if slot_delay and key != host:
        rows.append(("host's interval", f"{slot_delay:g} s", "DOWNLOAD_SLOTS"))
    return (
        f"{table([('field', 'value', 'from'), *rows])}\n"
        "A request's meta can name another key, and the site's own word can slow it further."
    )
