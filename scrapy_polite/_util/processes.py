"""Tells at once that a process of this machine has died, where Linux makes that safe."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from hashlib import blake2s
from pathlib import Path


def own_process() -> str:
    return f"{_number_space()}:{os.getpid()}"


def is_known_dead(process: str) -> bool:
    """False for a process of another machine or container, whose number means nothing here."""
    space, _, number = process.partition(":")
    if not (space and space == _number_space() and number.isdecimal()):
        return False
    try:
        os.kill(int(number), 0)  # signal 0 is not sent, and only asks whether the process exists
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


@cache
def _number_space() -> str:
    """The same for all processes that share their numbers, or "" if that cannot be told."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        return blake2s(
            boot + bytes(Path("/proc/self/ns/pid").readlink()), digest_size=8
        ).hexdigest()
    return ""
