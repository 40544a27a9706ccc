"""Reading a file that a person may have saved, and replacing one safely."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from w3lib.encoding import html_to_unicode

# What `text_of` puts in the place of bytes that it cannot read.
UNDECODED = "\N{REPLACEMENT CHARACTER}"


def text_of(data: bytes) -> str:
    """It is UTF-8, unless a BOM says otherwise."""
    return html_to_unicode("charset=utf-8", data)[1]


def replace(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Leave either the old content or the new, whenever the process dies."""
    path = path.resolve()
    if path.exists() and not path.is_file():  # a device or a pipe must stay one
        path.write_bytes(content)
        return
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        draft.touch(mode)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
