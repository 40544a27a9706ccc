"""Reads the records of runs from a store, and judges whether each run is complete."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from scrapy_polite._util.processes import is_known_dead
from scrapy_polite.errors import FormatError
from scrapy_polite.reporting.runs import ALIVE, FORMAT, RUN, hour_name
from scrapy_polite.reporting.text import timestamp
from scrapy_polite.stores.records import RecordBackend

_COMPLETE = ("finished", "closespider_itemcount", "closespider_pagecount")
_KEY_FIELDS: dict[str, Any] = {
    "key": str,
    **dict.fromkeys(("requests", "refusals", "errors", "failed"), int),
    "given_up": bool,
    **dict.fromkeys(("held_seconds", "slowed_seconds"), float),
    **dict.fromkeys(("cause", "failure"), lambda text: None if text is None else str(text)),
}


@dataclass
class Site:
    """One site's requests over all runs, by the minute since the epoch."""

    requests: Counter[int] = field(default_factory=Counter)
    refusals: Counter[int] = field(default_factory=Counter)
    run_ids: set[str] = field(default_factory=set)


@dataclass
class Runs:
    """What the records say of the time since one moment."""

    by_id: dict[str, dict[str, Any]] = field(default_factory=dict)  # as `summary --json` has them
    # Only the sites whose names have the text that was searched for.
    sites: defaultdict[str, Site] = field(default_factory=lambda: defaultdict(Site))
    without_all_minutes: set[str] = field(default_factory=set)  # the ids of such runs
    opened: set[str] = field(default_factory=set)  # the ids of the runs whose spider has opened
    damaged: int = 0


def read_runs(backend: RecordBackend, since: float, spider: str | None, search: str | None) -> Runs:
    """Raises FormatError for a newer record, since leaving it out would hide a run."""
    runs, alive = Runs(), _alive(backend)
    # An hour's record is last written a little after that hour.
    for name, text in sorted(backend.read_records(RUN, hour_name(since - 3600)).items()):
        try:
            _add(runs, name.partition(":")[2], json.loads(text), since, spider, search)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            runs.damaged += 1
    unclosed = {id for id, run in runs.by_id.items() if run["reason"] is None} - alive
    # A run may have begun since the first look.
    for id in unclosed and unclosed - _alive(backend):
        reason = "killed" if id in runs.opened else "failed to start"
        runs.by_id[id].update(reason=reason, complete=False)
    return runs


def _alive(backend: RecordBackend) -> set[str]:
    return {id for id, process in backend.read_records(ALIVE).items() if not is_known_dead(process)}


def _add(
    runs: Runs, id: str, record: Any, since: float, spider: str | None, search: str | None
) -> None:
    """The records of one run must come in the order of their hours."""
    if record["format"] != FORMAT:
        raise FormatError.newer("The record of a run", record["format"], FORMAT)
    if record["written"] < since or spider not in (None, record["spider"]):
        return
    reason, got_only_failures = record["reason"], bool(record["got_only_failures"])
    runs.by_id[id] = {
        "spider": str(record["spider"]),
        "started": timestamp(record["started"]),
        "seconds": float(record["seconds"]),
        "reason": None if reason is None else str(reason),
        "complete": None if reason is None else reason in _COMPLETE and not got_only_failures,
        "got_only_failures": got_only_failures,
        "items": int(record["items"]),
        "waiting": int(record["waiting"]),
        "keys": [
            {name: read(key[name]) for name, read in _KEY_FIELDS.items()} for key in record["keys"]
        ],
    }
    if record["has_opened"]:
        runs.opened.add(id)
    if search is None:
        return
    if not record["has_all_minutes"]:
        runs.without_all_minutes.add(id)
    for name, rows in record["minutes"].items():
        for minute, requests, refusals in rows if search in name.lower() else ():
            if minute >= since // 60:
                site = runs.sites[name]
                site.requests[minute] += requests
                site.refusals[minute] += refusals
                site.run_ids.add(id)
