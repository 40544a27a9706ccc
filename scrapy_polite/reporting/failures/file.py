"""The failure file: lines are only ever added, each with one write."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scrapy_polite.errors import FormatError

FORMAT = 1
# Bodies and query strings are kept, since a replay needs them.
MODE = 0o600
_OPENING = '{"format": '
_LINE_END = re.compile(r"\r*\n|\r")
_BLOCK = 1 << 16


class Line(NamedTuple):
    number: int
    text: str
    record: dict[str, Any]


def append(path: Path, record: dict[str, Any]) -> None:
    line = json.dumps({"format": FORMAT, **record}) + "\n"
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, MODE)) as file:
        file.write(line.encode("ascii"))


def mend(path: Path) -> None:
    """A line that a crash tore would spoil the next one."""
    if not path.is_file():
        return
    with path.open("r+b") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise FormatError(f"{path} was saved as UTF-16. Save it as UTF-8, or name a new file.")
        start, tail = file.seek(0, os.SEEK_END), b""
        while start and b"\n" not in tail and b"\r" not in tail:
            size = min(start, _BLOCK)
            start = file.seek(start - size)
            tail = file.read(size) + tail
        last = re.split(rb"[\r\n]", tail)[-1]
        end = file.seek(0, os.SEEK_END)
        if _is_torn(last.decode("utf-8-sig", "replace")):
            file.truncate(end - len(last))
        elif last:
            file.write(b"\n")


def read(path: Path) -> Iterator[Line | int]:
    """Yield each line, or just the number of a torn last one. Raises FormatError and OSError."""
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes that cannot be read become surrogates, to be named with their line.
    content = (
        data.decode("utf-16", "replace") if is_wide else data.decode("utf-8", "surrogateescape")
    )
    texts = _LINE_END.split(content.rstrip("\0\x1a \t\r\n"))
    for number, raw in enumerate(texts, 1):
        if not (text := raw.lstrip("\ufeff").strip()):  # joined files keep a BOM in the middle
            continue
        where = f"Line {number} of {path}"
        if number == len(texts) and _is_torn(text):
            yield number
            return
        try:
            record = json.loads(text.encode())
        except UnicodeError:
            raise FormatError(f"{where} is not UTF-8") from None
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "it is too large")
            raise FormatError(f"{where} is not one JSON object: {why}") from None
        if not isinstance(record, dict) or not isinstance(record.get("format"), int | float):
            raise FormatError(f"{where} is not a failure that scrapy-polite wrote")
        if record["format"] != FORMAT:
            raise FormatError.newer(where, record["format"], FORMAT)
        yield Line(number, text, record)


def _is_torn(text: str) -> bool:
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
