"""Sends a scrapy-playwright request through an exit, by giving each exit a browser context."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from scrapy import Request
from scrapy.settings import BaseSettings
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.misc import load_object

from scrapy_polite.config import meta
from scrapy_polite.config.proxies import Exit

_CONTEXT, _OPTIONS, _PAGE = "playwright_context", "playwright_context_kwargs", "playwright_page"
_INIT = "playwright_page_init_callback"
_PROXY_FAULT = re.compile(r"net::ERR_PROXY_|net::ERR_INVALID_AUTH_CRED|NS_ERROR_PROXY_CONN")
_STATUS = "_polite_status"  # the attribute that we add to an error, from `_StatusWatch`


def is_for_browser(request: Request) -> bool:
    return bool(request.meta.get("playwright"))


def is_proxy_fault(error: BaseException) -> bool:
    """Whether an error of Playwright's says that the proxy failed."""
    status, text = getattr(error, _STATUS, 0), str(error)
    if status == 407:  # Chromium calls it unexpected if it came from the site, inside a tunnel
        return "ERR_UNEXPECTED_PROXY_AUTH" not in text
    return status != 401 and bool(_PROXY_FAULT.search(text))


class _StatusWatch:
    """Notes a page's status, since Chromium's errors do not tell a site's 401 from a proxy's 407.

    scrapy-playwright calls `init_page` for each page, in place of the request's own callback.
    """

    def __init__(self, own_callback: Any) -> None:
        self._own_callback = own_callback
        self.status = 0

    async def init_page(self, page: Any, request: Request) -> None:
        page.on("response", self._note)
        if self._own_callback:
            await load_object(self._own_callback)(page, request)

    def _note(self, response: Any) -> None:
        if response.request.is_navigation_request():
            self.status = response.status


class BrowserExits:
    """`ExitSender` calls this for a browser's request. A browser ignores the proxy in meta."""

    def __init__(self, settings: BaseSettings, exit_count: int) -> None:
        contexts = settings.getdict("PLAYWRIGHT_CONTEXTS")
        self._options: dict[str, Any] = contexts.get("default") or {}
        limit = settings.getint("PLAYWRIGHT_MAX_CONTEXTS")
        self._has_too_few_contexts = 0 < limit < exit_count + len(contexts)
        # The pages that were left open for a callback, each with the id of its request's URL.
        self._pages = WeakKeyDictionary[Any, int]()
        # Exits of different pools can have one name, so each context's name has a number too.
        self._numbers: dict[Exit, int] = {}

    def obstacle(self, request: Request) -> str | None:
        """Why the request cannot use the pool, if it cannot."""
        page = request.meta.get(_PAGE)
        if request.meta.get(_CONTEXT) or (page and not self._is_of_earlier_try(page, request)):
            return "it names its own browser context or page, whose proxy cannot be changed"
        if self._options_of(request).get("user_data_dir"):
            return "the contexts of several exits cannot share one user_data_dir"
        if self._has_too_few_contexts:
            return "PLAYWRIGHT_MAX_CONTEXTS is too low for each exit to have a context"
        return None

    @contextmanager
    def through(self, exit: Exit, request: Request) -> Iterator[None]:
        request_meta, options = request.meta, self._options_of(request)
        if page := request_meta.pop(_PAGE, None):  # it belongs to the exit that has just failed
            deferred_from_coro(page.close()).addErrback(lambda _already_gone: None)
        options.pop("proxy", None)
        if exit.url:
            # Chromium ignores a login in the proxy's URL.
            login = {"username": exit.user, "password": exit.password}
            options["proxy"] = {"server": exit.url, **(login if any(login.values()) else {})}
        number = self._numbers.setdefault(exit, len(self._numbers) + 1)
        watch = _StatusWatch(request_meta.get(_INIT))
        ours = {_CONTEXT: f"exit {number} ({exit.name})", _OPTIONS: options, _INIT: watch.init_page}
        own = {name: request_meta[name] for name in ours if name in request_meta}
        request_meta.update(ours)
        try:
            yield
        except Exception as error:
            setattr(error, _STATUS, watch.status)
            raise
        finally:
            for name in ours:
                request_meta.pop(name, None)
            request_meta.update(own)
            if page := request_meta.get(_PAGE):
                self._pages[page] = meta.page_id(request)

    def _options_of(self, request: Request) -> dict[str, Any]:
        return dict(request.meta.get(_OPTIONS) or self._options)

    def _is_of_earlier_try(self, page: Any, request: Request) -> bool:
        return self._pages.get(page) == meta.page_id(request)
