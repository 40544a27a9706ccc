"""Projects that differ in how the spider finds its pages, and in what its requests carry."""

from dataclasses import replace
from itertools import count

from scrapy import Request, signals
from scrapy.dupefilters import RFPDupeFilter
from scrapy.exceptions import CloseSpider, DontCloseSpider, IgnoreRequest
from scrapy.linkextractors import LinkExtractor
from scrapy.spiders import CrawlSpider, Rule, SitemapSpider
from scrapy.utils.defer import deferred_from_coro, maybe_deferred_to_future
from scrapy.utils.request import fingerprint
from twisted.internet.defer import gatherResults

from tests.differential.project import PAGES, Project, html, is_page, work
from tests.differential.table import Table
from tests.support.site import Reply

table = Table()


class Tree(Project):
    """Every page links to the index and to two pages below it, three levels deep."""

    def serve(self, hit):
        below = [f"{hit.path}{n}/" for n in (0, 1) if hit.path.count("/") < 4]
        return html("".join(f'<a href="{self.url(link)}">link</a>' for link in ["/", *below]))


@table.row(items=14, shows="'link_text': 'link'")
class Rules(CrawlSpider, Tree):
    """A CrawlSpider follows its rule through a tree."""

    rules = [Rule(LinkExtractor(r"/\d/$"), "page", follow=True, errback="failed")]

    async def start(self):
        yield Request(self.url("/"))

    def item(self, response):
        return {"url": response.url, "link_text": response.meta["link_text"]}


@table.row(items=7, shows="'depth': 2")
class DepthLimit(Tree):
    """A breadth-first crawl of the tree stops at DEPTH_LIMIT."""

    config = {
        "DEPTH_LIMIT": 2,
        "DEPTH_PRIORITY": 1,
        "SCHEDULER_MEMORY_QUEUE": "scrapy.squeues.FifoMemoryQueue",
    }

    def parse(self, response):
        yield {"url": response.url, "depth": response.meta["depth"]}
        yield from response.follow_all(css="a", callback=self.parse, errback=self.failed)


@table.row(items=6, shows="b.test/page/2")
class Sitemaps(SitemapSpider, Project):
    """A SitemapSpider goes from robots.txt through an index to the sitemaps of two hosts."""

    sitemap_rules = [("/page/", "page")]

    @property
    def sitemap_urls(self):
        return [self.url("/robots.txt")]

    def serve(self, hit):
        match hit.path:
            case "/robots.txt":
                return Reply(body=f"Sitemap: {self.url('/index.xml')}")
            case "/index.xml":
                return self.sitemap("sitemapindex", "sitemap", ["/map.xml", "b:/map.xml"])
            case "/map.xml":
                return self.sitemap("urlset", "url", [f"{hit.host}:{p}" for p in PAGES[:3]])
        return super().serve(hit)

    def sitemap(self, root, tag, links):
        entries = "".join(f"<{tag}><loc>{self.url(link)}</loc></{tag}>" for link in links)
        return Reply(
            headers={"Content-Type": "text/xml; charset=utf-8"}, body=f"<{root}>{entries}</{root}>"
        )


@table.row(items=8, shows="b.test/allowed")
class Offsite(Project):
    """Links and redirects that leave allowed_domains are dropped, unless a request allows it."""

    allowed_domains = ["a.test"]
    links = [*PAGES, "www.a:/sub", "b:/away", "/redirect/302/b/moved", "b:/allowed"]

    def follow(self, link):
        return self.request(link, meta={"allow_offsite": "allowed" in link})


@table.row(items=9)
class Duplicates(Project):
    """Equal requests are filtered, and equal dont_filter requests are not."""

    def parse(self, response):
        yield from map(self.request, PAGES * 2)
        yield from (self.request(PAGES[0], dont_filter=True) for _ in range(3))


class ByPath:
    def fingerprint(self, request):
        return fingerprint(Request(request.url.partition("?")[0]))


@table.row(items=1)
class OwnFingerprinter(Project):
    """The project's fingerprinter ignores the query."""

    links = [f"/search?session={n}" for n in range(4)]
    config = {"REQUEST_FINGERPRINTER_CLASS": ByPath}

    def item(self, response):
        return {"body": response.body}


class ByLanguage:
    def fingerprint(self, request):
        return fingerprint(request, include_headers=["Accept-Language"])


@table.row(items=3, shows="/page/0 fr")
class FingerprintsHeaders(Project):
    """The project's fingerprinter tells requests for one URL apart by a header."""

    config = {"REQUEST_FINGERPRINTER_CLASS": ByLanguage}
    echoes = ["accept-language"]

    def parse(self, response):
        for language in ("de", "en", "fr"):
            yield self.request(PAGES[0], headers={"Accept-Language": language})


class PagesAreNeverSeen(RFPDupeFilter):
    def request_seen(self, request):
        return not is_page(request) and super().request_seen(request)


@table.row(items=13)
class OwnDupefilter(Project):
    """A subclass of Scrapy's dupefilter lets some duplicates through."""

    links = [*PAGES, "/about"] * 2
    config = {"DUPEFILTER_CLASS": f"{__name__}.PagesAreNeverSeen"}


@table.row(items=3)
class VetoWhenScheduled(Project):
    """A request_scheduled handler drops half of the pages, and any URL that comes twice."""

    def parse(self, response):
        self.crawler.signals.connect(self.scheduled, signals.request_scheduled)
        return super().parse(response)

    def scheduled(self, request):
        if request.url[-1] in "135" or request.url in self.world.database:
            raise IgnoreRequest
        self.world.database.add(request.url)


@table.row(items=7, shows="'trail': ['/', 'list']")
class PassesDataOn(Project):
    """Data goes from page to page in cb_kwargs and meta=response.meta, across hosts."""

    links = [*PAGES, "/once/503"]

    def follow(self, link):
        return self.request(link, self.listing, meta={"trail": ["/"]}, cb_kwargs={"via": link})

    def listing(self, response, via):
        response.meta["trail"].append("list")
        link = f"b:/detail/{via[-6:]}"
        yield self.request(link, self.detail, meta=response.meta, cb_kwargs={"via": via})

    def detail(self, response, via):
        yield self.item(response, via=via, trail=response.meta["trail"])


class Varied(Project):
    links = [*PAGES, "/once/503", "/redirect/302/b/away"]


@table.row(items=8, shows="retry_times")
class ItemsHoldMetaKeys(Varied):
    """Items name each key in response.meta but the slot, with the type of its value."""

    def item(self, response):
        types = {key: type(value).__name__ for key, value in sorted(response.meta.items())}
        types.pop("download_slot", None)
        return {"url": response.url, "meta": types}


@table.row(items=6, shows="'slot': 'a.test'")
class ItemsHoldTheSlot(Project):
    """Items note the download slot, which Scrapy chose for half of the pages."""

    def follow(self, link):
        return self.request(link, meta={"download_slot": "odd"} if link[-1] in "135" else {})

    def item(self, response):
        return {"url": response.url, "slot": response.meta.get("download_slot")}


class TaggedRequest(Request):
    pass


@table.row(items=8, shows="TaggedRequest")
class RequestsComeBackAsSent(Varied):
    """The callback finds its request's class, priority, flags and headers."""

    def follow(self, link):
        return self.request(link, kind=TaggedRequest, priority=5, flags=["tag"])

    def item(self, response):
        sent = response.request
        fields = sent.priority, sent.dont_filter, sent.flags, sorted(sent.headers.items())
        return {"url": response.url, "class": type(sent).__name__, "fields": fields}


@table.row(items=8)
class LambdaCallbacks(Varied):
    """No request can be serialized."""

    def follow(self, link):
        return self.request(link, lambda response: self.item(response, via=link))


@table.row(items=1, shows="/page/5", set_ups=("pair", "addon"))
class SharedList(Project):
    """Requests fill one list, which works only where the queue is in memory."""

    def parse(self, response):
        return [self.request(link, meta={"found": found}) for found in [[]] for link in PAGES]

    def page(self, response):
        (found := response.meta["found"]).append(response.url)
        if len(found) == len(PAGES):
            yield {"found": sorted(found)}


@table.row(items=2, shows="from a file")
class NoNetwork(Project):
    """The spider reads a data: URL and a file."""

    async def start(self):
        (path := self.world.folder / "seed.txt").write_text("from a file")
        for url in ("data:,inline", path.as_uri()):
            yield Request(url, self.page, errback=self.failed)

    def item(self, response):
        return {"body": response.body}


@table.row(items=3, crashes=3)
class BuggyCallback(Project):
    """The callback raises on half of the pages."""

    def page(self, response):
        yield self.item(response, ratio=1 / (int(response.url[-1]) % 2))


@table.row(items=6, shows="[200, 200, 404]")
class InlineDownloads(Project):
    """Each callback awaits several downloads at once, with few places in CONCURRENT_REQUESTS."""

    config = {"CONCURRENT_REQUESTS": 2}

    async def page(self, response):
        links = ["/once/503", "/redirect/302/b/price", "/always/404"]
        downloads = gatherResults([deferred_from_coro(self.download(link)) for link in links])
        parts = await maybe_deferred_to_future(downloads)
        yield self.item(response, parts=[part.status for part in parts])


@table.row(items=6)
class DownloadsItsOwnRequestAgain(Project):
    """The callback downloads the very request that it was called for."""

    async def page(self, response):
        yield self.item(await self.crawler.engine.download_async(response.request))


@table.row(items=6, shows="/page/5", has_same_traffic=False)
class AbandonsADownload(Project):
    """The index's callback stops waiting for a slow download, and goes on with its links."""

    def serve(self, hit):
        return Reply(latency=0.2) if hit.path == "/slow" else super().serve(hit)

    async def parse(self, response):
        download = deferred_from_coro(self.download("/slow")).addErrback(lambda _: None)
        await work(0.05)
        download.cancel()
        return list(super().parse(response))


@table.row(items=7, shows="/token")
class DownloadsInStart(Project):
    """start() awaits a download, and yields an item before its requests."""

    async def start(self):
        yield self.item(await self.download("/token"))
        for link in PAGES:
            yield self.request(link)


@table.row(items=6)
class FeedsWhenIdle(Project):
    """A spider_idle handler adds the pages in batches."""

    async def start(self):
        self.batches = [PAGES[:2], PAGES[2:4]]
        self.crawler.signals.connect(self.idle, signals.spider_idle)
        for link in PAGES[4:]:
            yield self.request(link)

    def idle(self):
        if self.batches:
            for link in self.batches.pop():
                self.crawler.engine.crawl(self.request(link))
            raise DontCloseSpider


@table.row(items=20)
class LazyStart(Project):
    """start() waits for an empty scheduler whenever the engine is busy."""

    config = {"CONCURRENT_REQUESTS": 2, "POLITE_MAX_PARKED": 4}

    def numbers(self):
        return range(20)

    async def start(self):
        for n in self.numbers():
            self.read = n
            if self.crawler.engine.needs_backout():
                await self.crawler.signals.wait_for(signals.scheduler_empty)
            yield self.request(f"/page/{n}")


@table.row(items=1, endings=("enough",), shows="False", has_same_traffic=False)
class EndlessLazyStart(LazyStart):
    """Such a start() has no end, and is read only a little ahead of the crawl."""

    fetched = 0

    def numbers(self):
        return count()

    def serve(self, hit):
        return replace(super().serve(hit), latency=0.1)  # else no time would pass between pages

    def page(self, response):
        self.fetched += 1
        if self.fetched == 20:
            yield {"read_far_ahead": self.read > 200}
            raise CloseSpider("enough")


@table.row(items=6)
class StartWaitsForEachBatch(Project):
    """start() waits for an empty scheduler after every second request."""

    async def start(self):
        for n, link in enumerate(PAGES):
            yield self.request(link)
            if n % 2:
                await self.crawler.signals.wait_for(signals.scheduler_empty)


@table.row(items=7)
class Pauses(Project):
    """One callback pauses the engine while it works."""

    async def page(self, response):
        if response.url.endswith(PAGES[2]):
            self.crawler.engine.pause()
            await work(0.1)
            self.crawler.engine.unpause()
            yield self.request("/after")
        yield self.item(response)


@table.row(items=8, time_limit=30)
class AutoThrottle(Varied):
    """AutoThrottle is on, with one request at a time."""

    config = {"AUTOTHROTTLE_ENABLED": True, "CONCURRENT_REQUESTS": 1}


@table.row(items=9, errbacks=1, shows="'retry/count': 1")
class ReportsItsStats(Varied):
    """The project reports Scrapy's counts of requests, responses and retries."""

    links = [*Varied.links, "/always/404"]

    def left_behind(self):
        names = ["downloader/request_count", "downloader/response_count", "retry/count"]
        names += ["response_received_count", "item_scraped_count", "request_depth_max"]
        return [{name: self.crawler.stats.get_value(name) for name in names}]


test_same_as_stock = table.as_test()
