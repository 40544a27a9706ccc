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
    """Remembers what each page could pass on while its callback runs. `Crawl` calls it."""

    def __init__(self) -> None:
        self._answered: dict[Request, int] = {}  # each with its retry_times
        self._slots: dict[Request, str] = {}
        self._continued: WeakSet[Request] = WeakSet()  # retries and redirects keep their count

    def restore_slot(self, request: Request, own: object) -> None:
        """Put back the user's slot after a transfer, or else write the host, as Scrapy does."""
        if own is None:
            own = self._slots[request] = urlparse_cached(request).hostname or ""
        request.meta[meta.SLOT] = own

    def unstamp(self, request: Request, copy: Request) -> None:
        if request in self._slots and copy.meta.get(meta.SLOT) == self._slots[request]:
            del copy.meta[meta.SLOT]

    def note(self, request: Request, result: Response | Request | Exception) -> None:
        if isinstance(result, Request):
            self._continued.add(result)
            self.unstamp(request, result)
        else:
            self._answered[request] = meta.tries(request)

    def forget(self, request: Request) -> None:
        self._answered.pop(request, None)
        self._slots.pop(request, None)

    def drop_inherited(self, request: Request) -> None:
        slot = request.meta.get(meta.SLOT)
        # A slot that is passed on by itself is the user's choice.
        if slot and _marks(request) and slot in self._slots.values():
            del request.meta[meta.SLOT]
        tries = meta.tries(request)
        if tries and self._has_meta_of_a_page(request) and not self._is_retry(request, tries):
            del request.meta["retry_times"]

    def _has_meta_of_a_page(self, request: Request) -> bool:
        """A count without the other marks of a download is one that the project has set."""
        return any(
            tries == meta.tries(request) and _marks(page) and _marks(page) <= _marks(request)
            for page, tries in self._answered.items()
        )

    def _is_retry(self, request: Request, tries: int) -> bool:
        """A callback's retry of its own page may happen to have the count of another page."""
        is_next_try = request.dont_filter and tries - 1 in self._answered.values()
        is_same_page = meta.page_id(request) in map(meta.page_id, self._answered)
        return request in self._continued or is_next_try or is_same_page


def _marks(request: Request) -> set[str]:
    """What Scrapy writes into the meta of each download, and so what a whole copy of it has."""
    return request.meta.keys() & {"download_latency", "download_timeout"}
