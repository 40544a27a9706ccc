"""One site's requests hour by hour, over all runs, as its owner would count them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from scrapy_polite.cli.summary.of_runs import WITH_ZONE, listed, local, wrapped
from scrapy_polite.reporting.runs.reading import Runs, Site
from scrapy_polite.reporting.text import counted, printable, rate, table, timestamp


def examine(runs: Runs, spellings: Sequence[str]) -> dict[str, Any]:
    """The fields that a key adds to the JSON, with the runs that had anything to do with it."""
    key = next((name for name in spellings if name in runs.sites), spellings[0])
    site = runs.sites.get(key, Site())
    minutes = sorted(site.requests)
    similar = Counter({k: each.requests.total() for k, each in runs.sites.items() if k != key})
    return {
        "key": key,
        **_traffic(site, minutes),
        "hours": [
            {"hour": timestamp(60 * first), **_traffic(site, list(within))}
            for first, within in groupby(minutes, _first_of_local_hour)
        ],
        "is_exact": not runs.without_all_minutes,
        "similar_keys": dict(similar.most_common()),
        "runs": [
            run
            for id, run in runs.by_id.items()
            if id in site.run_ids or any(each["key"] == key for each in run["keys"])
        ],
    }


def describe(result: dict[str, Any]) -> str:
    key, since = result["key"], local(result["since"], WITH_ZONE)
    lines = [wrapped(f"{key} got {counted(result['requests'], 'request')} since {since}.")]
    if busiest := result["busiest_minute"]:
        when = local(busiest["minute"], "%a %b %d %H:%M")
        count = busiest["requests"]
        lines.append(f"Its busiest minute was {when}, with {count} ({rate(60 / count)}).\n")
        heads = "hour", "requests", "refusals", "busiest minute"
        lines.append(table([heads, *map(_cells, result["hours"])], (1, 2, 3)))
    if not result["is_exact"]:
        lines.append(
            "There may have been more, since a broad crawl records only its busiest sites."
        )
    # A name with a / or a # is a key within a host, whose requests that host's count has already.
    similar = result["similar_keys"].items()
    if others := [f"{printable(name)} got {n}" for name, n in similar if not {*name} & {*"/#"}]:
        lines.append(listed("Counted apart", others))
    return "\n".join(lines)


def _traffic(site: Site, minutes: Sequence[int]) -> dict[str, Any]:
    busiest = max(minutes, key=site.requests.__getitem__, default=None)
    return {
        "requests": sum(site.requests[minute] for minute in minutes),
        "refusals": sum(site.refusals[minute] for minute in minutes),
        "busiest_minute": busiest
        and {"minute": timestamp(60 * busiest), "requests": site.requests[busiest]},
    }


def _first_of_local_hour(minute: int) -> int:
    """Some time zones are half an hour off."""
    return minute - time.localtime(60 * minute).tm_min


def _cells(hour: dict[str, Any]) -> Sequence[str]:
    busiest = hour["busiest_minute"]
    return (
        local(hour["hour"], "%a %b %d %H:%M"),
        str(hour["requests"]),
        str(hour["refusals"]),
        f"{busiest['requests']} at {local(busiest['minute'], '%H:%M')}",
    )
