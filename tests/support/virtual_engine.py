"""Stands in for Scrapy's engine on a virtual clock, which the real one cannot run on.

It has the parts that our hooks go into, and calls them in the same order as Scrapy does.
"""

from collections import deque
from types import SimpleNamespace

from scrapy import Request
from twisted.internet.defer import Deferred


class VirtualEngine:
    """*handler* makes each transfer. *on_result* stands for every callback and errback."""

    def __init__(self, clock, middlewares, concurrency, handler, on_result):
        self._clock, self._middlewares, self._on_result = clock, middlewares, on_result
        self._is_woken = False
        self.queue, self.spider = deque(), True
        self.paused, self._start, self._process_start_next = False, None, None
        self.spider_is_idle = lambda: not (self.queue or self.downloader.active)
        self._slot = SimpleNamespace(
            close=self._nothing,
            nextcall=SimpleNamespace(schedule=self._wake),
            remove_request=lambda _: None,
            scheduler=SimpleNamespace(
                next_request=self._next_request, enqueue_request=self.queue.append
            ),
        )
        self.scraper = SimpleNamespace(
            slot=SimpleNamespace(active=(), is_idle=lambda: True, needs_backout=lambda: False)
        )
        self.downloader = SimpleNamespace(
            active=set(),
            total_concurrency=concurrency,
            needs_backout=lambda: len(self.downloader.active) >= concurrency,
            handlers=SimpleNamespace(download_request_async=handler),
            middleware=SimpleNamespace(
                download_async=self._through_middlewares,
                middlewares=middlewares,
            ),
        )

    def crawl(self, request):
        self.queue.append(request)
        self._dispatch()

    def add_middleware(self, position, middleware):
        self._middlewares.insert(position, middleware)

    def pause(self):
        self.paused = True

    def unpause(self):
        self.paused = False
        self._wake()

    def needs_backout(self):
        return hasattr(self._slot, "closing") or self.downloader.needs_backout()

    def begin_closing(self):
        self._slot.closing = Deferred.fromCoroutine(self._slot.close())

    def download(self, request):
        """As engine.download_async, where a request that is returned comes straight back."""
        Deferred.fromCoroutine(self._fetch(request, self.download))

    async def download_async(self, request):
        """Only a canary comes this way, and no callback hears of it."""
        await self._fetch(request, self.download, lambda *_: None)

    def _next_request(self):
        return self.queue.popleft() if self.queue else None

    async def _nothing(self):
        pass

    def _wake(self):
        if not self._is_woken:
            self._is_woken = True
            self._clock.callLater(0, self._woken)

    def _woken(self):
        self._is_woken = False
        self._dispatch()

    def _dispatch(self):
        while not (self.paused or self.needs_backout()):
            if (request := self._slot.scheduler.next_request()) is None:
                return
            Deferred.fromCoroutine(self._fetch(request, self.queue.append))

    async def _fetch(self, request, again, on_result=None):
        downloader = self.downloader
        downloader.active.add(request)
        try:
            send = downloader.handlers.download_request_async
            result = await downloader.middleware.download_async(send, request)
        except Exception as error:
            result = error
        downloader.active.remove(request)
        if isinstance(result, Request):
            again(result)
        else:
            (on_result or self._on_result)(request, result)
        self._slot.remove_request(request)
        self._wake()

    async def _through_middlewares(self, send, request):
        backward = self._middlewares[::-1]
        try:
            for middleware in self._middlewares:
                if result := await middleware.process_request(request):
                    return result
            if isinstance(result := await send(request), Request):
                return result
        except Exception as error:
            for middleware in backward:
                if result := await middleware.process_exception(request, error):
                    return result
            raise
        for middleware in backward:
            if isinstance(result := await middleware.process_response(request, result), Request):
                break
        return result
