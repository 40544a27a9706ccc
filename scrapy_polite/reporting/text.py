"""Makes values fit for a log line or a terminal."""

from __future__ import annotations

MOST_CHARACTERS = 200


def printable(text: object) -> str:
    """A stranger's text, cut short and with no character that a terminal would act on."""
    text = str(text)
    if len(text) > MOST_CHARACTERS:
        text = text[:MOST_CHARACTERS] + "..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
