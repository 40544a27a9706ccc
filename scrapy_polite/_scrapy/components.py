"""What we patch or read in Scrapy's other components: middlewares, the spider and the log."""

from collections.abc import AsyncIterator, Awaitable, Callable
from inspect import signature
from operator import attrgetter
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.extensions.httpcache import DummyPolicy, FilesystemCacheStorage
from scrapy.http import Headers, Response
from scrapy.utils.httpobj import urlparse_cached
from twisted.internet.defer import Deferred

HAS_GIVE_UP_LOG_LEVEL = "give_up_log_level" in signature(get_retry_request).parameters

# Meta keys in which Scrapy's middlewares keep notes on one pass through the downloader.
CACHED_RESPONSE = "cached_response"
PROXY_META = ("proxy", "_auth_proxy", "_scheme_proxy")
PRIVATE_META = ("_dont_cache", "_auth_proxy", "_scheme_proxy", CACHED_RESPONSE, "cache_timestamp")


def lines_of(headers: Headers) -> dict[bytes, list[bytes]]:
    """All the lines of each header. Scrapy's own methods would copy and rename them."""
    return dict(dict.items(headers))


def has_own_proxy(request: Request) -> bool:
    """Whether the user chose the proxy, rather than Scrapy taking it from the environment."""
    return "proxy" in request.meta and "_scheme_proxy" not in request.meta


def share_own_proxy(request: Request, other: Request) -> None:
    """Send *other* through the proxy that the user chose for *request*, with its login."""
    if has_own_proxy(request):
        other.meta.update({k: request.meta[k] for k in PROXY_META if k in request.meta})
        if login := request.headers.get(b"Proxy-Authorization"):
            other.headers[b"Proxy-Authorization"] = login


def is_run_by_a_tool(crawler: Crawler, command: str = "") -> bool:
    """`scrapy check`, `parse`, `fetch` and `view` each put a start() of their own on the spider.

    `scrapy shell` runs an engine without a crawl.
    """
    module = getattr(getattr(crawler.spidercls, "start", None), "__module__", "")
    return not crawler.crawling or module.startswith(f"scrapy.commands.{command}")


def is_fetch_or_shell(crawler: Crawler) -> bool:
    return is_run_by_a_tool(crawler, "fetch")


def watch_transfers(
    crawler: Crawler, departed: Callable[[Request], Callable[[Any], object] | None]
) -> None:
    """Call *departed* as each request leaves its slot, and what that returns with its result."""
    handlers = attrgetter("engine.downloader.handlers")(crawler)
    send = handlers.download_request_async

    async def send_and_tell(request: Request) -> Any:
        tell = departed(request) or (lambda _result: None)
        try:
            response = await send(request)
        except Exception as error:
            tell(error)
            raise
        tell(response)
        return response

    handlers.download_request_async = send_and_tell


class RobotsParsers:
    """Scrapy's table of robots.txt files, and the place where pages wait for one."""

    def __init__(self, middleware: Any, wait: Callable[[Request], Awaitable[Any]]) -> None:
        self._parsers: dict[str, Any] = middleware._parsers
        self.get: Callable[[Request], Awaitable[Any]] = middleware.robot_parser
        middleware.robot_parser = wait

    def underway(self) -> list[str]:
        """The netlocs whose robots.txt is on its way."""
        return [netloc for netloc, found in self._parsers.items() if isinstance(found, Deferred)]

    def has(self, request: Request) -> bool:
        return urlparse_cached(request).netloc in self._parsers

    def take(self, netloc: str) -> Any:
        """Return the parser, if there is one. Scrapy then asks for the file again."""
        return self._parsers.pop(netloc, None)

    def put_back(self, netloc: str, parser: Any) -> None:
        self._parsers[netloc] = parser


def hide_cache_entries(cache: Any, is_hidden: Callable[[Request, Response], bool]) -> None:
    """Make the HTTP cache miss where *is_hidden* says so."""
    retrieve = cache.storage.retrieve_response

    def retrieve_unless_hidden(spider: Spider, request: Request) -> Response | None:
        entry: Response | None = retrieve(spider, request)
        return None if entry is None or is_hidden(request, entry) else entry

    cache.storage.retrieve_response = retrieve_unless_hidden


def is_in_file_cache(cache: Any, spider: Spider | None, request: Request) -> bool | None:
    """The default storage and policy can tell without reading the page. None for any others."""
    read_meta = getattr(cache.storage, "_read_meta", None)
    if type(cache.policy) is DummyPolicy and isinstance(cache.storage, FilesystemCacheStorage):
        return read_meta and read_meta(spider, request) is not None
    return None


def replace_start(spider: Spider, start: Callable[[], AsyncIterator[Request]]) -> None:
    spider.start = start  # type: ignore[method-assign]
