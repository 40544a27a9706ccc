"""Finds the files that the settings name, and makes sure that they can be written."""

from __future__ import annotations

import os
import re
import socket
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path
from tempfile import TemporaryFile

from scrapy_polite._util.claims import Claim
from scrapy_polite._util.machine import machine
from scrapy_polite.errors import SettingError


def placeholders(spider: str) -> dict[str, str]:
    """The time is written as in Scrapy's feed paths."""
    now = datetime.fromtimestamp(machine().time(), timezone.utc).replace(microsecond=0)
    worker = f"{re.sub(r'[^A-Za-z0-9.-]', '_', socket.gethostname())}-{machine().unique_name(3)}"
    return {"name": spider, "time": now.isoformat().replace(":", "-"), "worker": worker}


def resolve(template: str, values: dict[str, str]) -> Path:
    text = re.sub(r"%\((\w+)\)s", lambda found: values.get(found[1], found[0]), template)
    return Path(text).expanduser().absolute()


def refuse_unwritable(setting: str, path: Path) -> None:
    """Raises SettingError if the file could not be written or made. It leaves nothing behind."""
    try:
        if path.is_dir():
            raise SettingError(f"{setting} must name a file, but {path} is a directory")
        if not path.exists():
            # Only a try can tell, since the rights of root say nothing of a place such as /proc.
            TemporaryFile(dir=next(each for each in path.parents if each.exists())).close()
        elif not os.access(path, os.W_OK):
            raise SettingError(f"{setting}: {path} is not writable")
    except OSError as error:
        raise SettingError(f"{setting}: cannot make {path}: {error.strerror}") from None


def claim(setting: str, path: Path, claims: ExitStack) -> Claim:
    """Mark the file as ours until *claims* is closed.

    A bad path fails now, and not a week later when there is something to write.
    """
    refuse_unwritable(setting, path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"{setting}: cannot make {path.parent}: {error.strerror}") from None
    ours = Claim(path.resolve())
    claims.callback(ours.release)
    return ours
