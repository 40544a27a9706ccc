"""Gives a new page its own tries, although its meta was copied from a page that used some."""

from weakref import WeakSet

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.http import Response

from scrapy_polite.config import meta


class SpentTries:
    """Remembers the retried pages whose callbacks are running. No mark is left in any meta."""

    def __init__(self, crawler: Crawler) -> None:
        self._signals = crawler.signals
        self._in_callback: dict[Request, tuple[int, int]] = {}  # its tries, and its page id
        self._continued: WeakSet[Request] = WeakSet()  # retries and redirects keep their count
        self._is_connected = False

    def note(self, request: Request, result: Response | Request | Exception) -> None:
        if isinstance(result, Request):
            self._continued.add(result)
        elif tries := meta.tries(request):
            self._in_callback[request] = tries, meta.page_id(request)
            if not self._is_connected:  # only now, so that a crawl with no retries pays nothing
                self._is_connected = True
                self._signals.connect(self.drop_inherited, signals.request_scheduled)

    def forget(self, request: Request) -> None:
        self._in_callback.pop(request, None)

    def drop_inherited(self, request: Request) -> None:
        if (tries := meta.tries(request)) and request not in self._continued:
            pages = {page for spent, page in self._in_callback.values() if spent == tries}
            if pages and meta.page_id(request) not in pages:
                del request.meta["retry_times"]
