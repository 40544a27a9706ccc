"""Puts an exit on a request for just the length of its transfer.

No middleware, retry, redirect or saved queue ever sees the proxy or its login.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import quote

from scrapy import Request
from scrapy.exceptions import NotSupported
from scrapy.settings import BaseSettings
from scrapy.utils.httpobj import urlparse_cached
from scrapy.utils.misc import load_object

from scrapy_polite._util.classes import descends_from
from scrapy_polite.config.keys import Keys
from scrapy_polite.config.proxies import Exit
from scrapy_polite.errors import SettingError
from scrapy_polite.exits.browser import BrowserExits, is_for_browser, is_proxy_fault

_HEADER = b"Proxy-Authorization"
# By name, since they differ between Scrapy's versions and download handlers.
_CANNOT_CONNECT = frozenset(
    {"CannotResolveHostError", "ConnectError", "DNSLookupError", "DownloadConnectionRefusedError"}
)
_WITHOUT_SOCKS = re.compile("HTTP1[01]?DownloadHandler|H2DownloadHandler|Aiohttp|ScrapyPlaywright")
_SOCKS_LOGIN = re.compile("auth|password", re.IGNORECASE)
_TUNNEL_STATUS = re.compile(r"(?:^|'status': )([1-5][0-9][0-9])\b")


class ExitSender:
    """Checks the pools at start, and is then called for each transfer that goes through one."""

    def __init__(self, settings: BaseSettings, keys: Keys) -> None:
        self._encoding: str = settings["HTTPPROXY_AUTH_ENCODING"] or "latin-1"
        by_scheme = settings.getwithbase("DOWNLOAD_HANDLERS")
        handlers = [by_scheme.get(scheme) for scheme in ("http", "https")]
        exits = {exit for terms in keys.rules.all_terms() for exit in terms.pool.values()}
        self._browser = BrowserExits(settings, len(exits))
        self._sends_all_to_zyte = settings.getbool("ZYTE_API_TRANSPARENT_MODE")
        may_have_zyte = bool(exits) and settings.getbool("ZYTE_API_ENABLED", True)
        self._has_zyte = may_have_zyte and any(
            descends_from(h, "scrapy_zyte_api") for h in handlers
        )
        for exit in exits:
            self._check_usable(exit, handlers)

    def _check_usable(self, exit: Exit, handlers: list[Any]) -> None:
        if (exit.url or "").startswith("socks"):
            for handler in map(load_object, filter(None, handlers)):
                names = [kind.__name__ for kind in getattr(handler, "__mro__", ())]
                if any(map(_WITHOUT_SOCKS.search, names)):
                    raise SettingError(
                        f"The pool has the SOCKS proxy {exit.name}, which {names[0]} cannot use. "
                        "Set DOWNLOAD_HANDLERS to one that can, such as Scrapy's httpx handler."
                    )
        try:
            exit.authorization(self._encoding)
        except UnicodeError:
            raise SettingError(
                f"The login of the proxy {exit.name} cannot be written in {self._encoding}. "
                'Set HTTPPROXY_AUTH_ENCODING to "utf-8".'
            ) from None

    def check_request(self, request: Request) -> None:
        """Refuse what would go around the pool, and might show a proxy's login to the site."""
        if (scheme := urlparse_cached(request).scheme) not in ("http", "https", "s3"):
            what, why = f"A {scheme}: URL", ""
        elif is_for_browser(request) and (obstacle := self._browser.obstacle(request)):
            what, why = "This Playwright request", f", since {obstacle}"
        elif self._has_zyte and self._is_for_zyte(request):
            what, why = "A Zyte API request", ", since Zyte fetches the page"
        else:
            return
        raise NotSupported(
            f"{what} cannot use an exit from the pool{why}. It is not sent around the pool. "
            'Give it a key whose rule has "proxies": None.'
        )

    def _is_for_zyte(self, request: Request) -> bool:
        """scrapy-zyte-api would ignore the proxy, and pass its login on to the site."""
        raw = request.meta.get("zyte_api")
        automap = request.meta.get("zyte_api_automap", self._sends_all_to_zyte)
        return bool(raw) or raw == {} or automap is not False

    def through(self, exit: Exit, request: Request) -> AbstractContextManager[None]:
        self.check_request(request)  # a later middleware may have changed it
        if is_for_browser(request):
            return self._browser.through(exit, request)
        return self._as_proxy(exit, request)

    @contextmanager
    def _as_proxy(self, exit: Exit, request: Request) -> Iterator[None]:
        meta, headers = request.meta, request.headers
        had_proxy, proxy, header = "proxy" in meta, meta.get("proxy"), headers.pop(_HEADER, None)
        meta["proxy"] = exit.url
        if authorization := exit.authorization(self._encoding):
            headers[_HEADER] = authorization
        try:
            yield
        except Exception as error:
            if authorization:
                _hide_login(error, exit, authorization.decode())
            raise
        finally:
            headers.pop(_HEADER, None)
            if header:
                headers[_HEADER] = header
            if had_proxy:
                meta["proxy"] = proxy
            else:
                del meta["proxy"]


def is_exit_fault(error: BaseException) -> bool:
    """Whether the proxy itself failed: through one, we connect to nothing else."""
    for cause in causes_of(error):
        name = type(cause).__name__
        if name in ("TunnelError", "ClientHttpProxyError", "ProxyError"):
            # The proxy answered. Unless it refused our login, which tinyproxy does with a 401,
            # its status is about the site that it tried to reach.
            if status := _TUNNEL_STATUS.search(str(cause)):
                return status[1] in ("401", "407")
            return bool(_SOCKS_LOGIN.search(str(cause)))
    if type(error).__module__.startswith("playwright"):
        return is_proxy_fault(error)
    return is_unreachable(error)


def is_unreachable(error: BaseException) -> bool:
    """Whether there was no connection, to the site or to the proxy in front of it."""
    return any(kind.__name__ in _CANNOT_CONNECT for kind in type(error).__mro__)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _hide_login(error: BaseException, exit: Exit, authorization: str) -> None:
    """Some HTTP clients quote the proxy's URL, login and all, in their errors."""
    secrets = [authorization.split()[1], f":{exit.password}@", f":{quote(exit.password)}@"]
    pattern = re.compile("|".join([r"(?<=://)[^/\s@]*:[^\s@]*@", *map(re.escape, secrets)]))
    if any(pattern.search(str(cause)) for cause in causes_of(error)):
        is_fault = is_exit_fault(error)
        error.args = (pattern.sub("***@", str(error)),)
        # A traceback would print the causes too, so a plain error with their meaning replaces them.
        error.__context__ = None
        error.__cause__ = ProxyError("407" if is_fault else "The proxy could not reach the site")


class ProxyError(Exception):
    pass
