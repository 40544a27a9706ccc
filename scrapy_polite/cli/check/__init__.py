"""``scrapy polite check``: who is paced, and what to change. It sends nothing."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from textwrap import fill, indent
from typing import Any

from scrapy.settings import Settings

from scrapy_polite.cli.check import sites, sources
from scrapy_polite.cli.check.spiders import load_spiders
from scrapy_polite.cli.check.verdicts import Verdicts
from scrapy_polite.config.set_up import Finding
from scrapy_polite.reporting.text import counted, printable, some, table

FORMAT = 1
MAX_NAMED, MAX_PLACES = 3, 10
_SHARED = "Processes share a host's pace only under a rate in POLITE_KEYS, or through POLITE_STORE."


def check(settings: Settings, only: str | None, *, as_json: bool) -> tuple[str, bool]:
    """Return what to print, and whether any spider would run unpaced or could not start."""
    with redirect_stdout(sys.stderr):  # the project's modules may print as they are imported
        result = _examine(settings, only)
    return json.dumps(result) if as_json else _describe(result), not result["ok"]


def _examine(settings: Settings, only: str | None) -> dict[str, Any]:
    spiders, of_project = load_spiders(settings)
    if not spiders or only not in (None, *spiders):
        problem = f"There is no spider {only!r} here." if only else "There are no spiders here."
        of_project.append(Finding(problem, "`scrapy list` names a project's spiders.", "", True))
    verdicts, rows = Verdicts(settings), []
    found = [(None, each) for each in (*of_project, *sources.overwritten_settings())]
    for name in sorted(spiders.keys() & {only} if only else spiders):
        set_up, binds, findings = verdicts.of(spiders[name])
        rows.append({"name": name, "paced": bool(binds), "set_up": set_up, "binds": binds or None})
        found += [(name, each) for each in dict.fromkeys(findings)]  # type: ignore[misc]
    groups: defaultdict[Finding, list[dict[str, str | None]]] = defaultdict(list)
    for spider, finding in found:
        groups[finding._replace(place="")].append({"spider": spider, "line": finding.place or None})
    listed = [
        {"error": each.is_fatal, "problem": each.problem, "change": each.change, "where": where}
        for each, where in sorted(groups.items(), key=lambda group: not group[0].is_fatal)
    ]
    is_ok = not any(each.is_fatal for each in groups)
    shared = [each for each in sites.shared_hosts(spiders) if only in (None, *each["spiders"])]
    return {
        "format": FORMAT,
        "ok": is_ok,
        "spiders": rows,
        "findings": listed,
        "shared_hosts": shared,
    }


def _describe(result: dict[str, Any]) -> str:
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in result["spiders"]:
        alike["yes" if row["paced"] else "NO", row["set_up"], row["binds"] or "-"].append(
            row["name"]
        )
    rows = [(_some(names), *cells) for cells, names in sorted(alike.items())]
    lines = [table([("spiders", "paced", "set-up", "what binds"), *rows])]
    if shared := result["shared_hosts"]:
        hosts = [(printable(each["host"]), _some(each["spiders"])) for each in shared[:MAX_PLACES]]
        lines += ["", table([("shared hosts", "spiders"), *hosts])]
        if len(shared) > MAX_PLACES:
            lines.append(f"And {counted(len(shared) - MAX_PLACES, 'more host')}. --json lists all.")
        lines.append(_SHARED)
    for finding in result["findings"]:
        lines += ["", f"{'ERROR' if finding['error'] else 'Note'}: {finding['problem']}"]
        lines.append(indent(fill(finding["change"], 98, break_on_hyphens=False), "  "))
        by_line: defaultdict[str, list[str]] = defaultdict(list)
        for where in finding["where"]:
            by_line[where["line"] or "the settings"] += filter(None, [where["spider"]])
        for line, names in list(by_line.items())[:MAX_PLACES]:
            lines.append(f"  {printable(line)}: {_some(names) or 'the project'}")
        if len(by_line) > MAX_PLACES:
            lines.append(
                f"  And {counted(len(by_line) - MAX_PLACES, 'more line')}. --json lists all."
            )
    return "\n".join(lines if result["findings"] else [*lines, "", "Nothing to change."])


def _some(names: list[str]) -> str:
    return some([*map(printable, names)], MAX_NAMED)
