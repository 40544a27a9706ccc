"""The runs that a person should look at, in tables that fit a terminal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from textwrap import fill
from typing import Any

from scrapy_polite.reporting.runs import OTHERS
from scrapy_polite.reporting.text import counted, duration, printable, some, table

WIDTH = 100
WITH_ZONE = "%b %d %H:%M %Z"
MAX_INCOMPLETE, MAX_ROWS, MAX_NAMED = 40, 10, 5
# A run counts as slowed if it waited for this share of its time. A wait of under a second never
# counts, and a wait of a minute always does.
NOTABLE_SHARE = 0.05

_Run = dict[str, Any]


def worst_first(run: _Run) -> tuple[object, ...]:
    is_incomplete = run["complete"] is False
    return not is_incomplete, -_missed(run) * is_incomplete, -_slowed(run), run["started"]


def describe(runs: Sequence[_Run], since: str, spider: str | None) -> str:
    incomplete = [run for run in runs if run["complete"] is False]
    running = [run for run in runs if run["complete"] is None]
    complete = [run for run in runs if run["complete"]]
    slowed = [
        run for run in runs if run["complete"] is not False and _is_notable(_slowed(run), run)
    ]
    whose = f" of {printable(spider)}" if spider else ""
    title = f"{counted(len(runs), 'run')}{whose} since {local(since, WITH_ZONE)}"
    if not runs:
        return wrapped(f"{title}. --since looks further back.")
    counts = f"{len(incomplete)} incomplete, {len(complete)} complete"
    parts = [wrapped(f"{title}: {counts}{f', {len(running)} running' * bool(running)}.")]
    heads = "incomplete", "started", "ended as", "missed", "site", "cause"
    parts += _table(heads, incomplete, _incomplete_cells, MAX_INCOMPLETE)
    heads = "slowed most", "started", "took", "waited", "site", "cause"
    parts += _table(heads, slowed, _slowed_cells, MAX_ROWS)
    heads = "some pages failed", "started", "took", "failed", "site", "cause"
    lossy = sorted(filter(_failed, complete), key=_failed, reverse=True)
    parts += _table(heads, lossy, _lossy_cells, MAX_ROWS)
    if running:
        names = [f"{printable(run['spider'])} ({duration(run['seconds'])})" for run in running]
        parts.append(listed("Running", names))
    return "\n\n".join(parts)


def listed(title: str, names: Sequence[str]) -> str:
    return wrapped(f"{title}: {some(names, MAX_NAMED)}.")


def wrapped(text: str) -> str:
    return fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def local(timestamp: str, form: str = "%b %d %H:%M") -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime(form)


def _table(
    heads: Sequence[str], runs: Sequence[_Run], cells: Callable[[_Run], Sequence[str]], most: int
) -> list[str]:
    if not runs:
        return []
    rows = [(run["spider"], local(run["started"]), *cells(run)) for run in runs[:most]]
    text = table([heads, *([*map(printable, row)] for row in rows)], (3,), WIDTH)
    more = len(runs) - most
    return [f"{text}\nAnd {more} more. --json lists all." if more > 0 else text]


def _incomplete_cells(run: _Run) -> Sequence[str]:
    key = max(
        _named_keys(run),
        key=lambda k: (k["given_up"], k["failed"], k["slowed_seconds"], k["requests"]),
        default=None,
    )
    is_in_vain = run["got_only_failures"] and run["reason"] == "finished"
    cells = "only failures" if is_in_vain else run["reason"], str(_missed(run))
    if key is None:
        return (*cells, "-", "-")
    is_held = key["given_up"] or _is_notable(key["slowed_seconds"], run)
    return (*cells, key["key"], (is_held and key["cause"]) or key["failure"] or "-")


def _slowed_cells(run: _Run) -> Sequence[str]:
    key = max(_named_keys(run), key=lambda key: key["slowed_seconds"])
    return duration(run["seconds"]), duration(_slowed(run)), key["key"], key["cause"] or "-"


def _lossy_cells(run: _Run) -> Sequence[str]:
    key = max(run["keys"], key=lambda key: (key["key"] != OTHERS, key["failed"]))
    return duration(run["seconds"]), str(_failed(run)), key["key"], key["failure"] or "-"


def _named_keys(run: _Run) -> list[dict[str, Any]]:
    return [key for key in run["keys"] if key["key"] != OTHERS]


def _slowed(run: _Run) -> float:
    """Keys wait side by side, so their times do not add up."""
    return max((key["slowed_seconds"] for key in _named_keys(run)), default=0.0)


def _is_notable(seconds: float, run: _Run) -> bool:
    return seconds >= min(max(NOTABLE_SHARE * float(run["seconds"]), 1), 60)


def _failed(run: _Run) -> int:
    return sum(key["failed"] for key in run["keys"])


def _missed(run: _Run) -> int:
    return _failed(run) + int(run["waiting"])
