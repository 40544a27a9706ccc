"""Every touch of Scrapy's private parts, and every difference between its versions.

Each hook wraps a method on one instance, so other crawlers in the process are not affected.
"""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from inspect import signature
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import scrapy
from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.httpcache import HttpCacheMiddleware
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.downloadermiddlewares.stats import DownloaderStats
from scrapy.http import Response
from scrapy.utils.deprecate import argument_is_required
from scrapy.utils.httpobj import urlparse_cached
from scrapy.utils.misc import build_from_crawler, load_object
from twisted.internet.defer import Deferred

logger = logging.getLogger(__name__)

HAS_GIVE_UP_LOG_LEVEL = "give_up_log_level" in signature(get_retry_request).parameters

# Meta keys in which Scrapy's middlewares keep notes on one trip.
PRIVATE_META = ("_dont_cache", "_auth_proxy", "_scheme_proxy")

Send = Callable[[Request], Coroutine[Any, Any, Response]]

# Without any one of these a promise would be broken, so the crawl does not start.
_REQUIRED = (
    "_slot.close",
    "_slot.nextcall.schedule",
    "_slot.remove_request",
    "_slot.scheduler.next_request",
    "_start",
    "downloader.active",
    "downloader.handlers.download_request_async",
    "downloader.middleware.download_async",
    "downloader.middleware.middlewares",
    "downloader.total_concurrency",
    "scraper.slot.is_idle",
)


class UnsupportedScrapy(RuntimeError):
    def __init__(self, missing: str) -> None:
        super().__init__(
            f"scrapy-polite needs {missing}, which Scrapy {scrapy.__version__} lacks here. "
            "Nothing is sent, rather than crawling unthrottled. Upgrade scrapy-polite, or use "
            "an earlier Scrapy with its own engine and downloader."
        )


class EngineListener(Protocol):
    def freed_places(self) -> int:
        """How many requests in the downloader do not count toward CONCURRENT_REQUESTS."""

    def shelved(self) -> int:
        """How many requests in the downloader do not keep the spider open."""

    def transfer(self, request: Request, send: Send) -> Awaitable[Response]: ...

    def left_downloader(self, request: Request) -> None:
        """Called for every request, whichever middleware hooks it skipped."""

    def closing_began(self) -> None: ...

    def closing_drained(self) -> None:
        """Nothing is in progress any more, and the scheduler is about to close."""


class _Active(set[Request]):
    on_remove: Callable[[Request], None]

    def remove(self, request: Request) -> None:
        super().remove(request)
        self.on_remove(request)


class Engine:
    """A running engine, with our hooks in it."""

    def __init__(self, crawler: Crawler, listener: EngineListener) -> None:
        engine: Any = crawler.engine
        for path in _REQUIRED:
            _require(engine, path, "ExecutionEngine")
        self.middlewares: tuple[Any, ...] = tuple(engine.downloader.middleware.middlewares)
        # Checked before anything is hooked, so that a refusal leaves the engine able to close.
        if robots := self.middleware(RobotsTxtMiddleware):
            for path in ("_parsers", "robot_parser"):
                _require(robots, path, "RobotsTxtMiddleware")
        self._engine = engine
        self._slot = engine._slot
        self._downloader = engine.downloader
        self._listener = listener
        self._scheduled: set[Request] = set()
        # Weak, since a scheduler that serializes a request hands out another object for it.
        self._queued: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self.scheduler: Any = self._slot.scheduler
        self.wake: Callable[[], None] = self._slot.nextcall.schedule
        self._hook_scheduler()
        self._hook_downloader()
        self._hook_closing()

    @property
    def concurrency(self) -> float:
        return self._downloader.total_concurrency or float("inf")

    @property
    def active(self) -> int:
        return len(self._downloader.active)

    def is_scheduled(self, request: Request) -> bool:
        """If not, it came by download_async, where a returned request comes straight back."""
        return request in self._scheduled

    def middleware(self, kind: type) -> Any:
        return next((found for found in self.middlewares if isinstance(found, kind)), None)

    def when_done(self, done: Callable[[Request], None]) -> None:
        """Call *done* for each request once all that its callback returned has been handled."""
        remove_request = self._slot.remove_request

        def remove_and_tell(request: Request) -> None:
            done(request)
            remove_request(request)

        self._slot.remove_request = remove_and_tell

    def when_downloaded(self, tell: Callable[[Request, Response | Exception], None]) -> None:
        """Call *tell* with what the last middleware made of a request, unless it is another."""
        manager = self._downloader.middleware
        download = manager.download_async

        async def download_and_tell(send: Send, request: Request) -> Any:
            try:
                result = await download(send, request)
            except Exception as error:
                tell(request, error)
                raise
            if isinstance(result, Response):
                tell(request, result)
            return result

        manager.download_async = download_and_tell

    def stop_silent_resends(self) -> None:
        """If a connection drops, Twisted and aiohttp send a GET again at once, below the gate."""
        get_handler = getattr(self._downloader.handlers, "_get_handler", lambda _: None)
        for handler in map(get_handler, ("http", "https")):
            for part, flag in (("_pool", "retryAutomatically"), ("_session", "_retry_connection")):
                if hasattr(client := getattr(handler, part, None), flag):
                    setattr(client, flag, False)

    def track_queue(self) -> None:
        """No scheduler lists its requests, and ours does not hand out those that must wait."""
        enqueue_request = self.scheduler.enqueue_request

        def enqueue_and_track(request: Request) -> bool:
            if is_queued := bool(enqueue_request(request)):
                self._queued[request] = self._queued.get(request, 0) + 1
            return is_queued

        self.scheduler.enqueue_request = enqueue_and_track

    def queued(self) -> list[Request]:
        """The requests that are in the scheduler, of those that came since track_queue()."""
        return [request for request, count in self._queued.items() for _ in range(count)]

    def unsaved_requests(self, is_queue_saved: bool) -> int:
        if not is_queue_saved:
            return len(self.scheduler) if hasattr(self.scheduler, "__len__") else 0
        return len(getattr(self.scheduler, "mqs", None) or ())

    def _hook_scheduler(self) -> None:
        next_request, is_idle = self.scheduler.next_request, self._engine.spider_is_idle

        def next_scheduled_request() -> Request | None:
            request: Request | None = next_request()
            if request is not None:
                if self._queued and (count := self._queued.pop(request, 0)) > 1:
                    self._queued[request] = count - 1
                if request in self._scheduled:
                    request = request.copy()  # yielded twice, and all tracking is by identity
                self._scheduled.add(request)
            return request

        def is_idle_but_for_shelved() -> bool:
            if not (shelved := self._listener.shelved()):
                return bool(is_idle())
            return (
                self.active == shelved
                and self._engine._start is None
                and self._engine.scraper.slot.is_idle()
                and (self._needs_backout() or not self.scheduler.has_pending_requests())
            )

        self.scheduler.next_request = next_scheduled_request
        self._engine.spider_is_idle = is_idle_but_for_shelved

    def _needs_backout(self) -> bool:
        return self.active - self._listener.freed_places() >= self.concurrency

    def _hook_downloader(self) -> None:
        downloader, listener = self._downloader, self._listener
        needs_backout, send = downloader.needs_backout, downloader.handlers.download_request_async

        def left(request: Request) -> None:
            self._scheduled.discard(request)
            listener.left_downloader(request)

        downloader.active = _Active(downloader.active)
        downloader.active.on_remove = left
        downloader.needs_backout = lambda: needs_backout() and self._needs_backout()
        downloader.handlers.download_request_async = lambda request: listener.transfer(
            request, send
        )

    def _hook_closing(self) -> None:
        """No signal says that closing has begun, but every way to close passes through here."""
        close = self._slot.close

        async def end_waits_and_close() -> None:
            self._listener.closing_began()
            await close()
            self._listener.closing_drained()

        self._slot.close = end_waits_and_close


class Slots:
    """Shows each key's pace in its downloader slot, which must then add no wait of its own."""

    def __init__(self, crawler: Crawler) -> None:
        self._downloader: Any = attrgetter("engine.downloader")(crawler)
        self._is_usable = True

    def open_for(self, request: Request, pace: float, lanes: int) -> None:
        if not self._is_usable:
            return
        try:
            _, slot = self._downloader._get_slot(request)
            if hasattr(slot, "jitter"):
                slot.jitter = 0.0
            else:  # before 2.19
                slot.randomize_delay = False
            slot.delay = pace
            slot.concurrency = max(slot.concurrency, lanes)
            # The gate has done the waiting. The slot's timer was set with an older delay.
            slot.lastseen -= pace
            slot.close()
        except (AttributeError, TypeError) as error:
            self._do_without(error)

    def show(self, name: str, pace: float) -> None:
        try:
            if self._is_usable and (slot := self._downloader.slots.get(name)) is not None:
                slot.delay = pace
        except (AttributeError, TypeError) as error:
            self._do_without(error)

    def _do_without(self, error: Exception) -> None:
        self._is_usable = False
        logger.warning(
            "Scrapy's downloader slots are out of reach (%s). Every limit still holds, but "
            "slots will not show the pace, and may add a delay of their own.",
            error,
        )


def spider_download_delay(crawler: Crawler) -> float:
    """Scrapy 2.14 reads this attribute in the slot. Later versions copy it to DOWNLOAD_DELAY."""
    if hasattr(crawler, "_apply_deprecated_spider_attr"):
        return 0.0
    return float(getattr(crawler.spider, "download_delay", None) or 0)


def earlier_request_hooks(crawler: Crawler, earlier: list[Any]) -> list[Callable[[Request], Any]]:
    """The process_request hooks to run again for a request that has waited."""
    hooks: list[Callable[[Request], Any]] = []
    follows_custom = False
    for middleware in earlier:
        hook = getattr(middleware, "process_request", None)
        counts_or_waits = (DownloaderStats, HttpCacheMiddleware, RobotsTxtMiddleware)
        module = type(middleware).__module__
        if not hook or isinstance(middleware, counts_or_waits):
            continue
        follows_custom = follows_custom or not module.startswith("scrapy.")
        # Of Scrapy's own, only the cookies change unless another middleware edits the request.
        if follows_custom or module.endswith(".cookies"):
            hooks.append(_with_spider(crawler, hook))
    return hooks


def _with_spider(crawler: Crawler, hook: Callable[..., Any]) -> Callable[[Request], Any]:
    if argument_is_required(hook, "spider"):
        return lambda request: hook(request=request, spider=crawler.spider)
    return lambda request: hook(request=request)


def has_own_proxy(request: Request) -> bool:
    """Whether the user chose the proxy, rather than Scrapy taking it from the environment."""
    return "proxy" in request.meta and "_scheme_proxy" not in request.meta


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

    def forget(self, request: Request) -> None:
        self._parsers.pop(urlparse_cached(request).netloc, None)


def stock_disk_requests(crawler: Crawler, folder: Path) -> Iterator[Request]:
    """Yield the requests that Scrapy's scheduler left in *folder*, in order, and leave it be."""
    from scrapy.pqueues import ScrapyPriorityQueue, _path_safe

    settings = crawler.settings
    state = json.loads((folder / "active.json").read_text(encoding="utf-8"))
    parts = {_path_safe(k): v for k, v in state.items()} if isinstance(state, dict) else {"": state}
    start_queue = settings["SCHEDULER_START_DISK_QUEUE"]
    # Reading a queue empties it, so each is read from a copy, one host at a time.
    for part, priorities in parts.items():
        if not priorities:
            continue
        with TemporaryDirectory(dir=folder.parent) as scratch:
            queue = build_from_crawler(
                ScrapyPriorityQueue,
                crawler,
                downstream_queue_cls=load_object(settings["SCHEDULER_DISK_QUEUE"]),
                key=str(shutil.copytree(folder / part, Path(scratch, "queue"))),
                startprios=priorities,
                start_queue_cls=load_object(start_queue) if start_queue else None,
            )
            try:
                yield from iter(queue.pop, None)
            finally:
                queue.close()


def _require(owner: object, path: str, owner_name: str) -> None:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        raise UnsupportedScrapy(f"{owner_name}.{path}") from None
