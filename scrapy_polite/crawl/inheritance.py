"""Keeps one page's tries and slot from a new page whose meta was copied from it.

With ``meta=response.meta`` the new page would have fewer retries, and its inherited slot would
look like the user's choice of a key. No mark is left in any meta: items often hold those values.
"""

from weakref import WeakSet

from scrapy import Request
from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite.config import meta


class Inheritance:
    """Remembers what the pages whose callbacks are running could pass on."""

    def __init__(self) -> None:
        self._tries: dict[Request, tuple[int, int]] = {}  # with the id of the page
        self._slots: dict[Request, str] = {}
        self._continued: WeakSet[Request] = WeakSet()  # retries and redirects keep their count

    def stamp_slot(self, request: Request) -> None:
        """Write the host into meta, as Scrapy does. It is known again as that very object."""
        self._slots[request] = request.meta[meta.SLOT] = urlparse_cached(request).hostname or ""

    def note(self, request: Request, result: Response | Request | Exception) -> None:
        if isinstance(result, Request):
            self._continued.add(result)
            self.drop_inherited(result)
        elif tries := meta.tries(request):
            self._tries[request] = tries, meta.page_id(request)

    def forget(self, request: Request) -> None:
        self._tries.pop(request, None)
        self._slots.pop(request, None)

    def drop_inherited(self, request: Request) -> None:
        if (slot := request.meta.get(meta.SLOT)) and any(slot is s for s in self._slots.values()):
            del request.meta[meta.SLOT]
        if self._tries and (tries := meta.tries(request)) and request not in self._continued:
            pages = {page for spent, page in self._tries.values() if spent == tries}
            if pages and meta.page_id(request) not in pages:
                del request.meta["retry_times"]
