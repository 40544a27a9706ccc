"""Sends a scrapy-playwright request through an exit, by giving each exit a browser context."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from scrapy import Request
from scrapy.settings import BaseSettings
from scrapy.utils.defer import deferred_from_coro

from scrapy_polite.config import meta
from scrapy_polite.config.proxies import Exit

_CONTEXT, _OPTIONS, _PAGE = "playwright_context", "playwright_context_kwargs", "playwright_page"


def is_for_browser(request: Request) -> bool:
    return bool(request.meta.get("playwright"))


class BrowserExits:
    """`ExitSender` calls this for a browser's request. A browser ignores the proxy in meta."""

    def __init__(self, settings: BaseSettings, exit_count: int) -> None:
        contexts = settings.getdict("PLAYWRIGHT_CONTEXTS")
        self._options: dict[str, Any] = contexts.get("default") or {}
        limit = settings.getint("PLAYWRIGHT_MAX_CONTEXTS")
        self._has_too_few_contexts = 0 < limit < exit_count + len(contexts)
        # The pages that were left open for a callback, each with the id of its request's URL.
        self._pages = WeakKeyDictionary[Any, int]()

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
        own_options = request_meta.get(_OPTIONS)
        request_meta.update({_CONTEXT: f"polite exit {exit.name}", _OPTIONS: options})
        try:
            yield
        finally:
            del request_meta[_CONTEXT], request_meta[_OPTIONS]
            if own_options is not None:
                request_meta[_OPTIONS] = own_options
            if page := request_meta.get(_PAGE):
                self._pages[page] = meta.page_id(request)

    def _options_of(self, request: Request) -> dict[str, Any]:
        return dict(request.meta.get(_OPTIONS) or self._options)

    def _is_of_earlier_try(self, page: Any, request: Request) -> bool:
        return self._pages.get(page) == meta.page_id(request)
