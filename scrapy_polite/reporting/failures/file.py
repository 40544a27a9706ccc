"""The failure file: lines are only ever added, each with one write."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scrapy_polite._util import files
from scrapy_polite.errors import FormatError

logger = logging.getLogger("scrapy_polite")

FORMAT = 1
# Only its owner may read the file, since it keeps the bodies and queries that a replay needs.
MODE = 0o600
_OPENING = '{"format": '
_LINE_END = re.compile(r"\r*\n|\r")


class Line(NamedTuple):
    number: int
    text: str
    record: dict[str, Any]


def append(path: Path, record: dict[str, Any]) -> None:
    line = json.dumps({"format": FORMAT, **record}) + "\n"
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, MODE)) as file:
        file.write(line.encode("ascii"))


def mend(path: Path) -> None:
    """Make the file end with a whole line, since one that a crash tore would spoil the next."""
    if not path.is_file():
        return
    data = path.read_bytes()
    if b"\0" in data[:4]:
        raise FormatError(f"{path} is not UTF-8. Save it as UTF-8, or name a new file.")
    last = data[max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 :]
    if _is_torn(files.text_of(last)):
        os.truncate(path, len(data) - len(last))
    elif last:
        with path.open("ab") as file:
            file.write(b"\n")


def read(path: Path) -> Iterator[Line]:
    """Yield each line, except a torn last one. Raises FormatError and OSError."""
    content = files.text_of(path.read_bytes())
    texts = _LINE_END.split(content.rstrip("\0\x1a \t\r\n"))
    for number, raw in enumerate(texts, 1):
        if not (text := raw.lstrip("\ufeff").strip()):  # joined files keep a BOM in the middle
            continue
        where = f"Line {number} of {path}"
        if number == len(texts) and _is_torn(text):
            logger.warning("%s was cut short, and is passed over", where)
            return
        if files.UNDECODED in text:
            raise FormatError(f"{where} is not UTF-8")
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too large")
            raise FormatError(f"{where} is not one JSON object: {why}") from None
        if not isinstance(record, dict) or not isinstance(record.get("format"), int | float):
            raise FormatError(f"{where} is not a failure that scrapy-polite wrote")
        if record["format"] != FORMAT:
            raise FormatError.newer(where, record["format"], FORMAT)
        yield Line(number, text, record)


def _is_torn(text: str) -> bool:
    """Whether the text is the beginning of one of our lines, and lacks its end."""
    if not text or not (text.startswith(_OPENING) or _OPENING.startswith(text)):
        return False
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        # A line that is whole but wrong must be named, and not dropped.
        ran_out = error.pos >= len(text) or error.msg.startswith("Unterminated")
        return ran_out or not text.endswith("}")
    except (ValueError, RecursionError):
        pass
    return False
