"""Our hooks in a running engine, and the private state that we read there."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sized
from functools import partial, wraps
from itertools import count
from math import inf
from operator import attrgetter
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import scrapy
from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.http import Response
from scrapy.utils.deprecate import argument_is_required

from scrapy_polite._util.guard import Guard

Send = Callable[[Request], Coroutine[Any, Any, Response]]
Hook = Callable[[Request], Any]

# While requests wait with us, the engine reads on in start(), and its loop never sleeps. Python
# then lets no other thread run, not even the name resolver, so the very transfer that they wait
# for cannot begin. The loop therefore takes a nap after this many reads.
READS_PER_NAP = 8

# Without any one of these a promise would be broken, so the crawl does not start.
_REQUIRED = (
    "_process_start_next",
    "_slot.close",
    "_slot.nextcall.schedule",
    "_slot.remove_request",
    "_slot.scheduler.next_request",
    "_start",
    "downloader.active",
    "downloader.handlers.download_request_async",
    "downloader.middleware.download_async",
    "downloader.middleware.methods",
    "downloader.middleware.middlewares",
    "downloader.total_concurrency",
    "scraper.slot.active",
    "scraper.slot.is_idle",
)


class UnsupportedScrapy(RuntimeError):
    """This Scrapy lacks a private part that a promise rests on."""

    def __init__(self, missing: str) -> None:
        super().__init__(
            f"scrapy-polite needs {missing}, which Scrapy {scrapy.__version__} lacks here. "
            "Nothing is sent, rather than crawling unthrottled. Upgrade scrapy-polite, or use "
            "an earlier Scrapy with its own engine and downloader."
        )


class Listener(Protocol):
    """What the hooks call. `crawl.Crawl` implements each method, and explains it."""

    # Whether so much waits in our scheduler that a lazy start() should not add to it. It is None
    # under any other scheduler.
    is_backlogged: Callable[[], bool] | None
    shelved: Sized

    def is_full(self) -> bool: ...
    def is_any_waiting(self) -> bool: ...
    def nap(self) -> Awaitable[None]: ...
    def is_handed_back(self, request: Request) -> bool: ...
    def entered(self, request: Request, is_scheduled: bool) -> None: ...
    def transfer(self, send: Send, request: Request) -> Awaitable[Response]: ...
    def continued(self, request: Request, onward: Request) -> Awaitable[Request]: ...
    def downloaded(self, request: Request, result: Response | Request | Exception) -> None: ...
    def left(self, request: Request) -> None: ...
    def done(self, request: Request) -> None: ...
    def closing_began(self) -> None: ...
    def closing_drained(self) -> None: ...


class _Active(set[Request]):
    """The downloader's set of requests. Every request is added and removed, whatever its route."""

    __slots__ = ("handed_out", "on_add", "on_remove")

    on_add: Callable[[Request, bool], object]  # is also told whether the request was scheduled
    on_remove: Callable[[Request], object]
    handed_out: set[Request]  # by the scheduler, and not yet added here

    def add(self, request: Request) -> None:
        set.add(self, request)
        is_scheduled = request in self.handed_out
        self.handed_out.discard(request)
        self.on_add(request, is_scheduled)

    def remove(self, request: Request) -> None:
        set.remove(self, request)
        self.on_remove(request)


class Engine:
    """Scrapy's engine as `crawl/` sees it. Building it patches nothing: `install` does that."""

    def __init__(self, crawler: Crawler) -> None:
        engine: Any = crawler.engine
        _require(engine, "ExecutionEngine", *_REQUIRED)
        self.middlewares: tuple[Any, ...] = tuple(engine.downloader.middleware.middlewares)
        if robots := self.middleware(RobotsTxtMiddleware):
            _require(robots, "RobotsTxtMiddleware", "_parsers", "robot_parser")
        self._engine = engine
        self._slot = engine._slot
        self._downloader = engine.downloader
        self._handed_out: set[Request] = set()  # by the scheduler, and not yet in the downloader
        # None until a download is cancelled, since every page would pay to look in a WeakSet.
        self._interrupted: WeakSet[Request] | None = None
        # Weak, since a scheduler that serializes a request hands out another object for it.
        self._queued: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self.scheduler: Any = self._slot.scheduler
        self.download: Send = engine.download_async
        self.wake: Callable[[], None] = self._slot.nextcall.schedule

    def install(self, listener: Listener, guard: Guard) -> None:
        """Put the hooks in. An exception in *listener* goes to *guard*, and Scrapy carries on."""
        self._hook_scheduling(listener, guard)
        self._hook_downloader(listener, guard)
        self._hook_endings(listener, guard)

    def schedule(self, request: Request) -> None:
        self._engine.crawl(request)

    def concurrency(self) -> float:
        return self._downloader.total_concurrency or inf

    def is_braking(self) -> bool:
        """Whether Scrapy itself would start no scheduled request, however many places are free."""
        return bool(self._engine.paused or self._engine.scraper.slot.needs_backout())

    def in_scraper(self) -> set[Request]:
        """The requests whose callback, errback or items are being worked on."""
        return set(self._engine.scraper.slot.active)

    def middleware(self, kind: type) -> Any:
        return next((found for found in self.middlewares if isinstance(found, kind)), None)

    def request_hook(self, middleware: Any) -> Hook:
        """The middleware's process_request, with or without a spider argument as it needs."""
        method = middleware.process_request
        if argument_is_required(method, "spider"):
            return lambda request: method(request=request, spider=self._engine.spider)
        return lambda request: method(request=request)

    def replace_request_hook(self, middleware: Any, hook: Hook) -> None:
        """Have Scrapy call *hook* in place of the middleware's process_request."""
        methods, original = self._downloader.middleware.methods, middleware.process_request
        renamed = wraps(original)(partial(hook))  # Scrapy's messages name the method
        # A new deque, since a request may be on its way through the old one.
        methods["process_request"] = deque(
            renamed if method == original else method for method in methods["process_request"]
        )

    def remove_request_hook(self, middleware: Any) -> None:
        """Have Scrapy no longer call the middleware's process_request."""
        methods, original = self._downloader.middleware.methods, middleware.process_request
        methods["process_request"] = deque(
            method for method in methods["process_request"] if method != original
        )

    def distinct(self, request: Request) -> Request:
        """A spider may yield one object twice, and requests are tracked by identity."""
        return request.copy() if request in self._downloader.active else request

    def stop_silent_resends(self) -> None:
        """If a connection drops, Twisted and aiohttp send a GET again at once, below the gate."""
        get_handler = getattr(self._downloader.handlers, "_get_handler", lambda _: None)
        for handler in map(get_handler, ("http", "https")):
            for part, flag in (("_pool", "retryAutomatically"), ("_session", "_retry_connection")):
                if hasattr(client := getattr(handler, part, None), flag):
                    setattr(client, flag, False)

    def track_queue(self) -> None:
        """Make `queued` work, as no scheduler can list its requests. Call it before `install`."""
        enqueue_request, next_request = self.scheduler.enqueue_request, self.scheduler.next_request

        def enqueue_and_track(request: Request) -> bool:
            if is_queued := bool(enqueue_request(request)):
                self._queued[request] = self._queued.get(request, 0) + 1
            return is_queued

        def next_and_untrack() -> Request | None:
            request: Request | None = next_request()
            if request is not None and (copies := self._queued.pop(request, 0)) > 1:
                self._queued[request] = copies - 1
            return request

        self.scheduler.enqueue_request = enqueue_and_track
        self.scheduler.next_request = next_and_untrack

    def queued(self) -> list[Request]:
        return [request for request, copies in self._queued.items() for _ in range(copies)]

    def queue_length(self, *, in_memory_only: bool = False) -> int:
        queue = getattr(self.scheduler, "mqs", None) if in_memory_only else self.scheduler
        return len(queue) if hasattr(queue, "__len__") else 0  # type: ignore[arg-type]

    def _hook_scheduling(self, listener: Listener, guard: Guard) -> None:
        engine, downloader = self._engine, self._downloader
        next_request, is_idle = self.scheduler.next_request, engine.spider_is_idle
        needs_backout, read_start = downloader.needs_backout, engine._process_start_next
        is_backlogged = listener.is_backlogged and guard.wrap(listener.is_backlogged)
        is_any_waiting = guard.wrap(listener.is_any_waiting)
        crawl, reads = engine.crawl, count(1)

        def schedule(request: Request) -> None:
            # A handler of request_scheduled might drop a request that it sees for a second time.
            if engine.spider and listener.is_handed_back(request):
                self.scheduler.enqueue_request(request)
                self.wake()
            else:
                crawl(request)

        def hand_out() -> Request | None:
            request: Request | None = next_request()
            if request is not None:
                self._handed_out.add(request := self.distinct(request))
            return request

        def is_idle_but_for_shelved() -> bool:
            if not (shelved := len(listener.shelved)):
                return bool(is_idle())
            return (
                len(downloader.active) == shelved
                and engine._start is None
                and engine.scraper.slot.is_idle()
                and (listener.is_full() or not self.scheduler.has_pending_requests())
            )

        def is_full_or_backlogged() -> bool:
            is_full = needs_backout() and listener.is_full()
            return bool(is_full or (is_backlogged and is_backlogged()))

        async def read_start_and_yield() -> None:
            await read_start()
            # While it needs to back out, the engine reads start() without letting the loop run.
            # A backlog can last for the whole crawl, so the loop gets its turn here.
            if is_backlogged and is_backlogged() and not self._slot.closing:
                self.wake()
                await self._slot.nextcall.wait()
            if next(reads) % READS_PER_NAP == 0 and is_any_waiting() and not engine.needs_backout():
                await listener.nap()

        self.scheduler.next_request = hand_out
        engine.crawl = schedule
        engine.spider_is_idle = is_idle_but_for_shelved
        downloader.needs_backout = is_full_or_backlogged
        engine._process_start_next = read_start_and_yield

    def _hook_downloader(self, listener: Listener, guard: Guard) -> None:
        downloader, downloaded = self._downloader, guard.wrap(listener.downloaded)
        manager, handlers = downloader.middleware, downloader.handlers
        download, send = manager.download_async, handlers.download_request_async

        async def download_and_tell(to_slot: Send, request: Request) -> Any:
            try:
                result = await download(to_slot, request)
                if isinstance(result, Request):
                    result = await listener.continued(request, result)
            except asyncio.CancelledError:
                self._interrupted = self._interrupted or WeakSet()
                self._interrupted.add(request)
                raise
            except Exception as error:
                downloaded(request, error)
                raise
            downloaded(request, result)
            return result

        under_way, active = downloader.active, _Active()
        active.on_add, active.on_remove = guard.wrap(listener.entered), guard.wrap(listener.left)
        active.handed_out = self._handed_out
        downloader.active = active
        for request in under_way:  # a pipeline can download before the spider has opened
            active.add(request)
        manager.download_async = download_and_tell
        handlers.download_request_async = partial(listener.transfer, send)

    def _hook_endings(self, listener: Listener, guard: Guard) -> None:
        remove_request, close = self._slot.remove_request, self._slot.close
        done = guard.wrap(listener.done)

        def tell_and_remove(request: Request) -> None:
            # With no reactor, a second Ctrl-C cancels every task. Those requests are not done.
            if not (self._interrupted and request in self._interrupted):
                done(request)
            remove_request(request)

        async def end_waits_and_close() -> None:
            """No signal says that closing has begun, but every way to close passes here."""
            guard.wrap(listener.closing_began)()
            await close()
            guard.wrap(listener.closing_drained)()

        self._slot.remove_request = tell_and_remove
        self._slot.close = end_waits_and_close


def _require(owner: object, owner_name: str, *paths: str) -> None:
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            raise UnsupportedScrapy(f"{owner_name}.{path}") from None
