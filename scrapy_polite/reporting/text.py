"""Makes values fit for a log line or a terminal."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from datetime import datetime, timezone
from math import ceil, inf

from scrapy_polite._util.machine import machine
from scrapy_polite.config.secrets import split_queries, without_logins

MAX_CHARACTERS = 200
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def printable(text: object) -> str:
    """A stranger's text, cut short, with no secret and nothing that a terminal would act on."""
    text, _ = split_queries(without_logins(str(text)))
    if len(text) > MAX_CHARACTERS:
        text = text[:MAX_CHARACTERS] + "..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float) -> str:
    """In at most two units, such as ``9 min 40 s``."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds > 0 else "0 s"
    if seconds < 10:
        return f"{seconds:.1f} s"
    left = round(min(seconds, 1e12))
    parts: list[str] = []
    for unit, size in _UNITS:
        amount, left = divmod(left, size)
        if amount or parts:
            parts.append(f"{amount} {unit}" if amount else "")
    return " ".join(parts[:2]).strip()


def time_in(seconds: float) -> str:
    """The local time that far from now, as in Scrapy's log, with the date if it is far off."""
    moment = time.localtime(ceil(machine().time() + min(seconds, 1e9)))
    return time.strftime("%H:%M:%S" if seconds < 43200 else "%Y-%m-%d %H:%M", moment)


def timestamp(moment: float) -> str:
    """ISO 8601 in UTC, for JSON."""
    return datetime.fromtimestamp(int(moment), timezone.utc).isoformat()


def rate(pace: float) -> str:
    """A pace as a rate, in the form that a rule takes."""
    units = (("s", 1), ("min", 60), ("h", 3600))
    unit, size = next(((unit, size) for unit, size in units if pace <= size), ("day", 86400))
    amount = size / pace
    return f"{amount:.0f}/{unit}" if amount >= 100 else f"{amount:.3g}/{unit}"


def cause_of(cause: str, status: int) -> str:
    return printable(f"{cause}, status {status}" if status else cause)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some(names: Sequence[str], most: int) -> str:
    """As in ``a, b and 3 more``."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def table(
    rows: Sequence[Sequence[str]], to_the_right: Collection[int] = (), most_width: float = inf
) -> str:
    """To fit *most_width*, the longest cells are cut short."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > most_width:
        widths[widths.index(max(widths))] -= 1
    return "\n".join(
        "  ".join(
            cell.rjust(width) if n in to_the_right else _cut(cell, width).ljust(width)
            for n, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def _cut(cell: str, width: int) -> str:
    """Names that are alike often differ only at their ends, so the middle is left out."""
    tail = (width - 2) // 2
    return cell if len(cell) <= width else f"{cell[: width - 2 - tail]}..{cell[len(cell) - tail :]}"
