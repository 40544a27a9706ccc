"""``scrapy polite summary``: which runs need a look, and how hard one site was crawled."""

from __future__ import annotations

import json
from argparse import Namespace
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

from scrapy.settings import Settings
from scrapy.spiderloader import get_spider_loader

from scrapy_polite._util.machine import machine
from scrapy_polite.cli.summary import of_runs, of_site
from scrapy_polite.config import Config, names, values
from scrapy_polite.errors import SettingError
from scrapy_polite.reporting.runs import KEEP_FOR
from scrapy_polite.reporting.runs.reading import Runs, read_runs
from scrapy_polite.reporting.text import counted, printable, timestamp
from scrapy_polite.stores import has_records, open_records, refuse_missing_file

FORMAT = 1


def summary(settings: Settings, key: str | None, options: Namespace) -> tuple[str, bool]:
    """Return what to print, and whether any of the runs is incomplete."""
    since = _since(options.since or "24h")
    if options.spider:
        with suppress(KeyError):  # its runs may be another machine's, or it may be deleted
            get_spider_loader(settings).load(options.spider).update_settings(settings)
    config = Config.from_settings(settings)
    spellings = [] if key is None else _spellings(key, config)
    runs = _read(settings, config, since, options.spider, spellings[0] if spellings else None)
    result: dict[str, Any] = {"format": FORMAT, "since": timestamp(since)}
    if spellings:
        result |= of_site.examine(runs, spellings)
    else:
        result["runs"] = list(runs.by_id.values())
    result["runs"].sort(key=of_runs.worst_first)
    has_failed = any(run["complete"] is False for run in result["runs"])
    if options.json:
        return json.dumps(result | {"damaged_records": runs.damaged}), has_failed
    parts = [of_site.describe(result)] if spellings else []
    if result["runs"] or not spellings:
        parts.append(of_runs.describe(result["runs"], result["since"], options.spider))
    if runs.damaged:
        parts.append(f"{counted(runs.damaged, 'record')} could not be read.")
    return "\n\n".join(parts), has_failed


def _read(
    settings: Settings, config: Config, since: float, spider: str | None, site: str | None
) -> Runs:
    if not has_records(settings, config):
        raise SettingError(
            "Outside a project, crawls leave records only in a shared store. Set POLITE_STORE, "
            "both for the crawls and here, as in -s POLITE_STORE=sqlite:////var/lib/polite.db"
        )
    refuse_missing_file(config)
    with closing(open_records(settings, config)) as backend:
        search = site and site.lower().partition("/")[0].removeprefix("www.")
        return read_runs(backend, since, spider and printable(spider), search)


def _since(text: str) -> float:
    now = machine().time()
    with suppress(SettingError):
        return now - min(values.length_of_time("--since", text), 2 * KEEP_FOR)
    with suppress(ValueError, OverflowError, OSError):
        moment = datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()
        if moment <= now:
            return max(moment, now - 2 * KEEP_FOR)
    allowed = (
        'a time such as "12h" or "7d", or a past date such as "2026-03-31" or "2026-03-31 18:00"'
    )
    raise SettingError.bad_value("--since", text, allowed)


def _spellings(text: str, config: Config) -> list[str]:
    """The names that a record may know the site by. A URL stands for its host."""
    name = names.parse(text)
    is_a_host = names.looks_like_a_host(name.host) and ("://" in text or not name.path)
    found = [name.host] if is_a_host and ("@" not in text or "://" in text) else []
    found += [names.storable(text)] if found else [config.keys.key_of(text)]
    return list(map(printable, found))
