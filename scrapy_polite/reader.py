"""Turns Scrapy's responses and exceptions into the policy's readings."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Response

from scrapy_polite.clock import Clock
from scrapy_polite.config import Config
from scrapy_polite.errors import Throttled, TransferAbandoned
from scrapy_polite.hints import Hints, read_hints
from scrapy_polite.policy.answers import Kind, Reading, Verdict, read

logger = logging.getLogger(__name__)


class Reader:
    def __init__(self, crawler: Crawler, config: Config, clock: Clock, compression: Any) -> None:
        self._config = config
        self._clock = clock
        self._compression = compression
        self._judge: Callable[[Response], Any] | None
        self._judge = getattr(crawler.spider, "polite_verdict", None)
        self._has_judge_failed = False

    def hints(self, response: Response) -> Hints:
        return read_hints(dict(dict.items(response.headers)), self._clock.seconds())

    def decoded(self, request: Request, response: Response) -> Response:
        """The response as the spider's verdict needs it: at our position it is still compressed."""
        if self._judge and self._compression and b"Content-Encoding" in response.headers:
            # If this fails, it fails again in its own place, where Scrapy reports it.
            with suppress(Exception):
                decoded = self._compression.process_response(request, response.copy())
                return decoded if isinstance(decoded, Response) else response
        return response

    def of_response(self, request: Request, response: Response, *, is_page: bool) -> Reading:
        verdict = self._verdict(request, response) if self._judge and is_page else None
        config = self._config
        hints = self.hints(response)
        return read(response.status, hints, config.overload_codes, config.retry_codes, verdict)

    def of_error(self, error: BaseException) -> Reading:
        is_ours = isinstance(error, Throttled | TransferAbandoned)
        is_failure = isinstance(error, self._config.retry_exceptions) and not is_ours
        return Reading(Kind.FAILED if is_failure else Kind.INCONCLUSIVE)

    def _verdict(self, request: Request, response: Response) -> Verdict | None:
        assert self._judge
        if response.request is None:
            response.request = request  # so that response.meta works
        try:
            verdict = self._judge(response)
            return verdict if verdict is None or isinstance(verdict, Verdict) else Verdict(verdict)
        except Exception:
            level = logging.DEBUG if self._has_judge_failed else logging.ERROR
            self._has_judge_failed = True
            message = "polite_verdict failed on %s, so its status decides (repeats are at DEBUG)"
            logger.log(level, message, response, exc_info=True)
            return None
