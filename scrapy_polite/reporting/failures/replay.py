"""Sends a failure file's requests through the spider, in place of its start requests.

If the file is also where new failures go, its old lines stay until closing. Only those whose
requests have been seen to are then dropped, so a crash repeats requests and never loses one.
"""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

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


class Replay:
    """Checks every line at once, so that a bad one stops the crawl before anything is sent."""

    def __init__(self, path: Path, spider: Spider, claim: Claim | None) -> None:
        """*claim* is given if new failures go to this same file, which is then rewritten."""
        self._path = path
        self._claim = claim
        self._restore = getattr(spider, "polite_restore", None)
        self._has_jar = spider.crawler.settings.getbool("COOKIES_ENABLED")
        self._lines: list[file.Line] = []
        self._requests: list[tuple[Request, list[str], list[int]]] = []
        self._handed: set[int] = set()
        self._seen_to: set[int] = set()
        try:
            self._read(spider)
            self._old = _joined(self._lines)
            if claim and not claim.has_peer():
                files.replace(path, self._old, file.MODE)
        except OSError as error:
            raise SettingError(f"POLITE_REPLAY_FILE: cannot use {path}: {error.strerror}") from None
        replace_start(spider, self._start)

    def confirm(self) -> None:
        """Each request so far has been answered, saved in a queue or written down again."""
        self._seen_to = set(self._handed)

    def close(self) -> None:
        if self._claim and self._seen_to:
            if self._claim.has_peer():
                raise OSError("another running worker writes to it")
            content = self._path.read_bytes()
            if content.startswith(self._old):  # or else someone has changed it meanwhile
                kept = [line for line in self._lines if line.number not in self._seen_to]
                files.replace(self._path, _joined(kept) + content[len(self._old) :], file.MODE)

    async def _start(self) -> AsyncIterator[Request]:
        logger.info("Replaying %s from %s", counted(len(self._requests), "request"), self._path)
        self._requests.reverse()
        while self._requests:
            saved, left_out, numbers = self._requests.pop()
            if (request := await self._restored(saved, left_out)) is None:
                continue  # its lines stay in the file
            # As a copy, since a saved dupefilter has seen it.
            yield meta.copy_to_requeue(request)
            self._handed.update(numbers)

    async def _restored(self, request: Request, left_out: list[str]) -> Request | None:
        """The request as the spider has mended it, and marked with the secrets that it needs."""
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
        """They may choose the page's content, as a currency does. Those of the jar come anew."""
        uses_jar = self._has_jar and not request.meta.get("dont_merge_cookies")
        if uses_jar:
            return "cookies" in left_out and not request.cookies
        return "headers.Cookie" in left_out and not request.headers.get("Cookie")

    def _read(self, spider: Spider) -> None:
        numbers: dict[str, list[int]] = {}
        skipped: list[tuple[int, str]] = []
        left_out: Counter[str] = Counter()
        for line in file.read(self._path):
            if isinstance(line, int):
                logger.warning("Line %d of %s was cut short, and is passed over", line, self._path)
                continue
            self._lines.append(line._replace(record={}))
            record = line.record
            try:
                if record["spider"] != spider.name:
                    raise Unreplayable(f"it is of the spider {record['spider']}")
                request = load(record, spider)
                # Each try lowers the priority, so a request that failed in two runs differs in it.
                fields = {**record["request"], "priority": 0, "dont_filter": 0}
                lacks = [str(name) for name in record.get("left_out", ())]
                # Two lines may have differed in just what was left out of them.
                identity = json.dumps(
                    [record["url"], fields, lacks and line.number], sort_keys=True
                )
                left_out.update(lacks)
            except Unreplayable as error:
                skipped.append((line.number, str(error)))
                continue
            except Exception as error:
                why = f"it lacks {error}" if isinstance(error, KeyError) else error
                message = f"Line {line.number} of {self._path} cannot be read: {printable(why)}"
                raise FormatError(message) from None
            if identity not in numbers:
                self._requests.append((request, lacks, numbers.setdefault(identity, [])))
            numbers[identity].append(line.number)
        self._warn(skipped, left_out)

    def _warn(self, skipped: list[tuple[int, str]], left_out: Counter[str]) -> None:
        for number, why in skipped[:MAX_NAMED]:
            logger.warning("Line %d of %s is not replayed: %s", number, self._path, printable(why))
        if len(skipped) > MAX_NAMED:
            logger.warning("%d more lines are not replayed", len(skipped) - MAX_NAMED)
        if left_out and not self._restore:
            names = (f"{printable(n)} ({count})" for n, count in left_out.most_common(MAX_NAMED))
            logger.warning("Replayed requests lack what was not saved: %s", ", ".join(names))


def _joined(lines: list[file.Line]) -> bytes:
    return "".join(f"{line.text}\n" for line in lines).encode()
