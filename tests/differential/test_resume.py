"""Projects that are stopped, and then run again on the saved queue."""

from functools import partial

from scrapy import signals
from scrapy.exceptions import IgnoreRequest
from scrapy.utils.defer import deferred_from_coro

from tests.differential.project import AFTER, BEFORE, PAGES, Middleware, Project, WithFiles, is_page
from tests.differential.table import Table
from tests.support.site import Reply

table = Table()
row = partial(table.row, saves_queue=True, endings=("shutdown", "finished"))


class Interrupted(Project):
    """Gets a Ctrl-C at its first item, while a host has asked for a pause.

    Stock Scrapy ignores the pause. Our set-ups have requests waiting for that host when they close.
    """

    pausing_host, pause = "a", 5
    has_paused = has_stopped = False

    def serve(self, hit):
        reply = super().serve(hit)
        if hit.host == self.pausing_host and hit.path != "/" and not self.world.run:
            if not self.has_paused:
                reply.headers["Retry-After"] = str(self.pause)
                reply.latency += 0.05  # so a request that has passed the middlewares has left
            self.has_paused = True
        return reply

    async def start(self):
        if not self.world.run:
            self.crawler.signals.connect(self.scraped, signals.item_scraped)
        yield self.request("/", self.parse)

    def scraped(self):
        if not self.has_stopped:
            self.has_stopped = True
            self.stop()

    def stop(self):
        deferred_from_coro(self.crawler.stop_async())


@row(items=12)
class CtrlC(Interrupted):
    """Each page is fetched in one run or the other."""

    links = [f"/page/{n}" for n in range(12)]
    config = {"CONCURRENT_REQUESTS": 2}


@row(items=12, endings=("closespider_itemcount", "finished"))
class ItemCount(CtrlC):
    """CLOSESPIDER_ITEMCOUNT ends the first run."""

    @classmethod
    def configure(cls):
        return {**cls.config, "CLOSESPIDER_ITEMCOUNT": 0 if cls.world.run else 1}

    def stop(self):
        pass


@row(items=9, errbacks=1, shows="(3, False)")
class RequestsSurviveWhole(Interrupted):
    """Saved requests keep their body, data and errback, and are still retried and redirected."""

    links = [*PAGES, "/once/503", "/redirect/307/b/away", "/always/404", "/about"]
    echoes = ["x-token", "content-length"]

    def follow(self, link):
        options = {"headers": {"X-Token": "1"}, "cb_kwargs": {"via": link}, "priority": 3}
        return self.request(link, method="POST", body="data", **options)

    def page(self, response, via):
        sent, keys = response.request, sorted(response.meta.keys() - {"download_slot"})
        yield self.item(response, via=via, meta=keys, sent=(sent.priority, sent.dont_filter))


@row(items=6, shows="/detail")
class CallbacksYieldRequests(Interrupted):
    """Callbacks that end while the crawl closes have their requests saved."""

    pausing_host = "b"

    def page(self, response):
        yield self.request(f"b:/detail/{response.url[-1]}", self.detail)

    def detail(self, response):
        yield self.item(response)


# The second run waits for the rest of the pause.
cut_short = partial(row, items=6, at_least_once=True, time_limit=90)


class CutShort(Interrupted):
    """The host's pause is over a minute, so the first run closes without waiting for its end."""

    pausing_host, pause = "files", 70

    def serve(self, hit):
        reply = super().serve(hit)
        if "Retry-After" in reply.headers:
            reply.latency = 0.05  # so that other pages come to wait for this host
        return reply


@cut_short(shows="/price/5")
class CallbacksAwaitDownloads(CutShort):
    """A callback whose download is cut off runs again, so items are compared as sets."""

    async def page(self, response):
        yield self.item(
            response, price=(await self.download(f"files:/price/{response.url[-1]}")).body
        )


@cut_short(shows="/price/5")
class GraceEndsWhileCallbacksAwaitDownloads(CallbacksAwaitDownloads):
    """The pause is short, and the project's grace is shorter still."""

    pause = 5
    config = {"POLITE_SHUTDOWN_GRACE": 1}


@cut_short(shows="/price/5")
class CallbacksCatchDownloadErrors(CallbacksAwaitDownloads):
    """Such a callback catches the error and yields nothing. Items are compared as sets."""

    async def page(self, response):
        try:
            async for item in super().page(response):
                yield item
        except Exception:
            self.logger.warning("No price for %s", response.url)


@cut_short(shows="files.test/5.pdf")
class PipelineAwaitsFiles(CutShort, WithFiles):
    """A page whose file is cut off is fetched again, so items are compared as sets."""


class AddPrice(Middleware):
    async def process_request(self, request):
        if is_page(request):
            price = await self.spider.download(f"files:/price/{request.url[-1]}")
            request.headers["X-Price"] = price.body


@cut_short(shows="/price/5")
class MiddlewareAwaitsDownloads(CutShort):
    """A page whose middleware's download is cut off is kept. Items are compared as sets."""

    middlewares = {AddPrice: BEFORE}
    echoes = ["x-price"]


@row(items=6, has_same_traffic=False)
class WaitingForRobotsTxt(Interrupted):
    """Pages wait for a robots.txt whose host has asked for a pause."""

    links = [*PAGES[:3], *(f"b:{page}" for page in PAGES[3:])]
    config = {"ROBOTSTXT_OBEY": True}
    pausing_host = "b"


class LastingDedupe(Middleware):
    def process_request(self, request):
        if is_page(request):
            if request.url in (seen := self.spider.world.database):
                raise IgnoreRequest
            seen.add(request.url)


@row(items=6)
class LastingDedupeBefore(Interrupted):
    """A middleware before ours ignores URLs that it has seen in any run."""

    middlewares = {LastingDedupe: BEFORE}


@row(items=6)
class LastingDedupeAfter(Interrupted):
    """A middleware after ours ignores URLs that it has seen in any run."""

    middlewares = {LastingDedupe: AFTER}


@row(items=6)
class LastingDedupeWhenScheduled(Interrupted):
    """A request_scheduled handler drops URLs that it has seen in any run."""

    def parse(self, response):
        self.crawler.signals.connect(self.scheduled, signals.request_scheduled)
        return super().parse(response)

    def scheduled(self, request):
        if request.url in self.world.database:
            raise IgnoreRequest
        self.world.database.add(request.url)


@row(items=7, shows="'pages': 6", set_ups=("pair", "addon"))
class SpiderState(Interrupted):
    """The spider counts its pages in ``state``, which JOBDIR keeps."""

    def page(self, response):
        self.state["pages"] = self.state.get("pages", 0) + 1
        return super().page(response)

    def left_behind(self):
        return [self.state] if self.world.run else []


@row(items=6, endings=("finished", "finished"))
class NothingLeft(Project):
    """After a run that finished, the saved dupefilter leaves the next run nothing to do."""


@table.row(items=1, endings=("shutdown",))
class CtrlCDuringATransfer(Interrupted):
    """The transfer finishes, and its page reaches the callback."""

    links = ["/slow"]

    def serve(self, hit):
        return Reply(latency=0.5) if hit.path == "/slow" else Project.serve(self, hit)

    def follow(self, link):
        self.crawler.signals.connect(self.stop, signals.request_reached_downloader)
        return self.request(link, method="POST")


@table.row(items=1, endings=("closespider_pagecount",), shows="19.pdf")
class ClosesWhileAnItemAwaitsItsFiles(WithFiles):
    """The item comes out with all of its files."""

    links = ["/page/0"]
    config = {"CLOSESPIDER_PAGECOUNT": 3}

    def files(self, n):
        return [f"files:/{file}.pdf" for file in range(20)]


class Blocklist(Middleware):
    def process_request(self, request):
        if self.spider.world.run and is_page(request):
            raise IgnoreRequest


@row(items=1, errbacks=3, has_same_traffic=False)
class BlocklistIsAddedLater(Interrupted):
    """A middleware that is new in the second run sees all of the saved requests."""

    middlewares = {Blocklist: BEFORE}
    links = ["/first"]

    def page(self, response):
        yield self.item(response)
        for link in PAGES[:3]:
            yield self.request(link, meta={"polite_delay": 5})

    def scraped(self):
        self.crawler.engine.pause()
        super().scraped()


test_same_as_stock = table.as_test()
