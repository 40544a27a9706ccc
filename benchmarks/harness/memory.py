"""A process's memory, as Linux reports it. A megabyte is a million bytes."""

from __future__ import annotations

import re
from pathlib import Path

IS_MEASURABLE = Path("/proc/self/status").exists()


def resident_mb(pid: int) -> float | None:
    return _read(str(pid), "VmRSS")


def peak_mb() -> float | None:
    """Not getrusage(), whose peak starts from that of the parent."""
    return _read("self", "VmHWM")


def _read(process: str, name: str) -> float | None:
    try:
        found = re.search(rf"{name}:\s*(\d+) kB", Path("/proc", process, "status").read_text())
    except OSError:
        return None
    return int(found[1]) * 1024 / 1e6 if found else None
