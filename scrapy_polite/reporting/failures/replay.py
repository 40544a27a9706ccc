"""Sends a failure file's requests through the spider, in place of its start requests.

If the file is also where new failures go, its old lines stay until closing. A line is dropped
only once its request is answered, saved in a queue or written down again. So a crash repeats
requests, and never loses one.
"""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

from scrapy import Request, Spider
from scrapy.utils.defer import ensure_awaitable

from scrapy_polite._scrapy.components import replace_start
from scrapy_polite._util import files
from scrapy_polite._util.claims import Claim
from scrapy_polite.config import meta
from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.reporting.failures import file
from scrapy_polite.reporting.failures.requests import Unreplayable, load
from scrapy_polite.reporting.text import counted, printable

logger = logging.getLogger("scrapy_polite")

MAX_NAMED = 10
# Scrapy makes these from the cookie jar and the proxy of the moment, so a new run may have none.
_OF_ONE_SESSION = ("headers.Cookie", "headers.Proxy-Authorization")


class _Entry(NamedTuple):
    request: Request
    left_out: list[str]  # the places of the values that were not saved
    numbers: list[int]  # of the lines that ask for this request


class Replay:
    """Holds the file's requests until the engine reads them. The reporter builds and closes it.

    It checks every line at once, so that a bad one stops the crawl before anything is sent.
    """

    def __init__(self, path: Path, spider: Spider, claim: Claim | None) -> None:
        """*claim* is given if new failures go to this same file, which is then rewritten."""
        self._path = path
        self._claim = claim
        self._restore = getattr(spider, "polite_restore", None)
        self._has_jar = spider.crawler.settings.getbool("COOKIES_ENABLED")
        self._lines: dict[int, bytes] = {}  # by number
        self._replayed: set[int] = set()
        self._offered: _Entry | None = None  # the last one that the engine was given
        self._is_stopped = False
        try:
            self._entries = self._read(spider)
            if claim and not claim.has_peer():
                files.replace(path, b"".join(self._lines.values()), file.MODE)
        except OSError as error:
            raise SettingError(f"POLITE_REPLAY_FILE: cannot use {path}: {error.strerror}") from None
        replace_start(spider, self._start)

    def note_scheduled(self, request: Request) -> None:
        """Count the request's lines as replayed, since the crawl may close before the next read."""
        if self._offered and request is self._offered.request and not self._is_stopped:
            self._replayed.update(self._offered.numbers)

    def stop(self) -> None:
        """Count no more lines as replayed, since closing has written down the unsent requests.

        The engine may still read from the file, but will neither send nor record those requests.
        """
        self._is_stopped = True

    def drop_replayed_lines(self) -> None:
        """Called at closing, if each request is answered, saved or written down again."""
        if not (self._claim and self._replayed):
            return
        try:
            if self._claim.has_peer():
                raise OSError("another running worker writes to it")
            content, old = self._path.read_bytes(), b"".join(self._lines.values())
            if content.startswith(old):  # or else someone has changed the file meanwhile
                kept = [line for n, line in self._lines.items() if n not in self._replayed]
                files.replace(self._path, b"".join(kept) + content[len(old) :], file.MODE)
        except OSError as error:
            logger.warning("The failure file still lists what was replayed: %s", error)

    async def _start(self) -> AsyncIterator[Request]:
        logger.info("Replaying %s from %s", counted(len(self._entries), "request"), self._path)
        self._entries.reverse()
        while self._entries:  # each is popped, so that its memory is freed with the request
            saved, left_out, numbers = self._entries.pop()
            if request := await self._restored(saved, left_out):
                # The copy gets past a saved dupefilter, which has seen the request.
                self._offered = _Entry(meta.copy_to_requeue(request), left_out, numbers)
                yield self._offered.request
                # A spider middleware may have dropped it, or put another request in its place.
                self.note_scheduled(self._offered.request)

    async def _restored(self, request: Request, left_out: list[str]) -> Request | None:
        """The request as the spider has mended it, marked with the secrets that it needs.

        None if it is not to be replayed. Its lines then stay in the file.
        """
        if left_out and self._restore:
            try:
                restored = await ensure_awaitable(self._restore(request, left_out))
            except Exception:
                logger.exception("polite_restore failed, so %s is not replayed", printable(request))
                return None
            request = restored if isinstance(restored, Request) else request
        if self._lacks_own_cookies(request, left_out):
            message = "%s is not replayed: it lacks its own cookies, which polite_restore must add"
            logger.warning(message, printable(request))
            return None
        secrets = [name for name in left_out if name.startswith(meta.SECRET_PLACES)]
        if required := [name for name in secrets if name not in _OF_ONE_SESSION]:
            meta.require_secrets(request, required)
        return request

    def _lacks_own_cookies(self, request: Request, left_out: list[str]) -> bool:
        """Its own cookies may choose the content, such as a currency. The jar's come anew."""
        uses_jar = self._has_jar and not request.meta.get("dont_merge_cookies")
        if uses_jar:
            return "cookies" in left_out and not request.cookies
        return "headers.Cookie" in left_out and not request.headers.get("Cookie")

    def _read(self, spider: Spider) -> list[_Entry]:
        entries: dict[str, _Entry] = {}
        skipped = 0
        for number, text, record in file.read(self._path):
            self._lines[number] = f"{text}\n".encode()
            where = f"Line {number} of {self._path}"
            try:
                entry = _Entry(load(record, spider), list(map(str, record.get("left_out", ()))), [])
                entries.setdefault(_identity(record, number), entry).numbers.append(number)
            except Unreplayable as error:
                skipped += 1
                if skipped <= MAX_NAMED:
                    logger.warning("%s is not replayed: %s", where, printable(error))
            except Exception as error:
                why = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise FormatError(f"{where} cannot be read: {printable(why)}") from None
        if skipped > MAX_NAMED:
            logger.warning("%d more lines are not replayed", skipped - MAX_NAMED)
        left_out = Counter(name for entry in entries.values() for name in entry.left_out)
        if left_out and not self._restore:
            names = (f"{printable(n)} ({count})" for n, count in left_out.most_common(MAX_NAMED))
            logger.warning("Replayed requests lack what was not saved: %s", ", ".join(names))
        return list(entries.values())


def _identity(record: dict[str, Any], number: int) -> str:
    """Lines with the same identity are replayed as one request."""
    if record.get("left_out"):  # two lines may have differed in just what was left out of them
        return f"line {number}"
    # Each try lowers the priority, so a request that failed in two runs differs in it.
    fields = {**record["request"], "priority": 0, "dont_filter": 0}
    return json.dumps([record["url"], fields], sort_keys=True)
