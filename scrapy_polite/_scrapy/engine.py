"""Our hooks in a running engine, and the private state that we read there."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sized
from functools import partial
from itertools import count, takewhile
from math import inf
from operator import attrgetter
from typing import Any, Protocol
from weakref import WeakSet

import scrapy
from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.http import Response

from scrapy_polite._scrapy import pools
from scrapy_polite._util.guard import Guard

Send = Callable[[Request], Coroutine[Any, Any, Response]]
# Scrapy's chain of middlewares, given what is to follow the last of them.
Download = Callable[[Callable[[Request], Awaitable[Any]], Request], Awaitable[Any]]

# While requests wait with us, the engine reads on in start(), and its loop never sleeps. Python
# then lets no other thread run, not even the name resolver, so the very transfer that they wait
# for cannot begin. The loop therefore takes a nap after this many reads.
READS_PER_NAP = 8

# Without any one of these a promise would be broken, so the crawl does not start.
_REQUIRED = (
    "_process_start_next",
    "crawl",
    "spider_is_idle",
    "downloader.needs_backout",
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
    "scraper.slot.active",
    "scraper.slot.is_idle",
)


class UnsupportedScrapy(RuntimeError):
    """This Scrapy lacks a private part that a promise rests on."""

    def __init__(self, missing: str) -> None:
        super().__init__(
            f"scrapy-polite needs {missing}, which Scrapy {scrapy.__version__} lacks here. "
            "The crawl stops, rather than going on unpaced. Upgrade scrapy-polite, or use "
            "an earlier Scrapy with its own engine and downloader."
        )


class Listener(Protocol):
    """What the hooks call. `crawl.Crawl` implements each method, and explains it."""

    # Whether so much waits in our scheduler that a lazy start() should not add to it. It is None
    # under any other scheduler.
    is_backlogged: Callable[[], bool] | None
    shelved: Sized

    def is_full(self, *, is_urgent: bool = False) -> bool: ...
    def is_any_waiting(self) -> bool: ...
    def nap(self) -> Awaitable[None]: ...
    def is_handed_back(self, request: Request) -> bool: ...
    def entered(self, request: Request, is_scheduled: bool) -> None: ...
    def transfer(self, send: Send, request: Request) -> Awaitable[Response]: ...
    def download(
        self, middlewares: Download, to_slot: Send, request: Request
    ) -> Awaitable[Any]: ...
    def downloaded(self, request: Request, result: Response | Request | Exception) -> None: ...
    def left(self, request: Request) -> None: ...
    def done(self, request: Request) -> None: ...
    def closing_began(self) -> None: ...
    def closing_drained(self) -> None: ...


class Engine:
    """Scrapy's engine as `crawl/` sees it. Building it patches nothing: `install` does that."""

    def __init__(self, crawler: Crawler) -> None:
        engine: Any = crawler.engine
        _require(engine, "ExecutionEngine", *_REQUIRED)
        self._middlewares: tuple[Any, ...] = tuple(engine.downloader.middleware.middlewares)
        if robots := self.middleware(RobotsTxtMiddleware):
            _require(robots, "RobotsTxtMiddleware", "_parsers", "robot_parser")
        self._engine = engine
        self._slot = engine._slot
        self._downloader = engine.downloader
        self._handed_out: set[Request] = set()  # by the scheduler, and not yet in the downloader
        self._interrupted: WeakSet[Request] = WeakSet()  # their downloads were cancelled
        self._older_than_hooks = WeakSet(self._downloader.active)
        self._extra_takes = 0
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

    def take_one_more(self) -> None:
        """Have the engine take a request from its scheduler, even if every place is taken."""
        self._extra_takes += 1

    def is_about_to_take(self) -> bool:
        """Whether a call of `take_one_more` is still pending, and the engine is free to act."""
        return self._extra_takes > 0 and not self._engine.needs_backout()

    def concurrency(self) -> float:
        return self._downloader.total_concurrency or inf

    def is_braking(self) -> bool:
        """Whether Scrapy itself would start no scheduled request, however many places are free."""
        return bool(self._engine.paused or self._engine.scraper.slot.needs_backout())

    def in_scraper(self) -> set[Request]:
        """The requests whose callback, errback or items are being worked on."""
        return set(self._engine.scraper.slot.active)

    def middleware(self, kind: type) -> Any:
        return next((found for found in self._middlewares if isinstance(found, kind)), None)

    def has_middleware_after(self, middleware: object, *methods: str) -> bool:
        """Whether a middleware with one of these methods lies between this one and the download."""
        later = takewhile(lambda each: each is not middleware, reversed(self._middlewares))
        return middleware is not None and any(
            hasattr(each, name) for each in later for name in methods
        )

    def should_have_met_hooks(self, request: Request) -> bool:
        return request in self._downloader.active and request not in self._older_than_hooks

    def in_downloader(self) -> int:
        return len(self._downloader.active)

    def distinct(self, request: Request) -> Request:
        """A spider may yield one object twice, and requests are tracked by identity."""
        return request.copy() if request in self._downloader.active else request

    def watch_next_connection(self, *, must_be_new: bool) -> pools.Connection:
        return pools.watch_next_connection(self._downloader.handlers, must_be_new=must_be_new)

    def empty_queue(self) -> list[Request]:
        """Take what Scrapy's scheduler has in memory, since no scheduler can list its requests."""
        queue = getattr(self.scheduler, "mqs", None)
        return [] if queue is None else list(iter(queue.pop, None))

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
            self._extra_takes = 0 if request is None else max(self._extra_takes - 1, 0)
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
            is_full = needs_backout() and listener.is_full(is_urgent=self._extra_takes > 0)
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
        entered, left = guard.wrap(listener.entered), guard.wrap(listener.left)
        downloaded = guard.wrap(listener.downloaded)
        manager, handlers = self._downloader.middleware, self._downloader.handlers
        middlewares, send = manager.download_async, handlers.download_request_async

        async def download_and_tell(to_slot: Send, request: Request) -> Any:
            entered(request, request in self._handed_out)
            self._handed_out.discard(request)
            try:
                result = await listener.download(middlewares, to_slot, request)
                downloaded(request, result)
            except asyncio.CancelledError:
                self._interrupted.add(request)
                raise
            except Exception as error:
                downloaded(request, error)
                raise
            finally:
                left(request)
            return result

        manager.download_async = download_and_tell
        handlers.download_request_async = partial(listener.transfer, send)

    def _hook_endings(self, listener: Listener, guard: Guard) -> None:
        remove_request, close = self._slot.remove_request, self._slot.close
        done = guard.wrap(listener.done)

        def tell_and_remove(request: Request) -> None:
            # With no reactor, a second Ctrl-C cancels every task. Those requests are not done.
            if request not in self._interrupted:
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
