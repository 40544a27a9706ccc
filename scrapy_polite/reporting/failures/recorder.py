"""Writes down each request that was given up."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from scrapy import Request, Spider

from scrapy_polite._util.machine import machine
from scrapy_polite.config import meta
from scrapy_polite.config.values import Per
from scrapy_polite.errors import Throttled, TransferAbandoned
from scrapy_polite.reporting.failures import file
from scrapy_polite.reporting.failures.requests import Saver
from scrapy_polite.reporting.text import counted, printable, timestamp

logger = logging.getLogger("scrapy_polite")


class Failure(NamedTuple):
    """Why a request was given up."""

    outcome: str  # "refused", "unanswered" or "unsent"
    reason: str
    status: int | None = None
    detail: str | None = None

    @classmethod
    def of_status(cls, status: int) -> Failure:
        return cls("refused", f"HTTP {status}", status)

    @classmethod
    def of_error(cls, error: BaseException) -> Failure:
        if isinstance(error, Throttled):
            return cls("unsent", error.reason, None, printable(error))
        reason = "closing" if isinstance(error, TransferAbandoned) else type(error).__name__
        return cls("unanswered", reason)  # its message may quote a header or a login


class Recorder:
    """Appends to the failure file. The journal calls it, if POLITE_FAILURES_FILE is set."""

    def __init__(self, path: Path, spider: Spider, credentials: Iterable[Per]) -> None:
        self.has_lost_any = False
        self._path = path
        self._spider = spider
        self._saver = Saver(spider, credentials)
        self._count = 0

    def add(self, key: str, request: Request, failure: Failure, *, is_direct: bool) -> None:
        try:
            saved = self._saver.save(request, is_direct=is_direct)
            record = {
                "time": timestamp(machine().time()),
                "spider": self._spider.name,
                "key": printable(key),
                "url": saved["url"],
                **{name: value for name, value in failure._asdict().items() if value},
                "tries": meta.tries(request) + (failure.outcome != "unsent"),
            }
            file.append(self._path, {**record, **saved})
        except Exception as error:  # the errback must still get the request's own failure
            if not self.has_lost_any:
                message = "%s lacks %s, and perhaps later failures too: %s"
                logger.error(message, self._path, printable(request), printable(error))
            self.has_lost_any = True
        else:
            self._count += 1

    def sum_up(self) -> None:
        if self._count:
            logger.warning(
                "Gave up %s. To try again, run the spider with -s POLITE_REPLAY_FILE=%s",
                counted(self._count, "request"),
                self._path,
            )
