import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.exceptions import IgnoreRequest
from scrapy.http import Response
from scrapy.utils.defer import deferred_from_coro, maybe_deferred_to_future
from twisted.internet.defer import gatherResults

from tests.support.crawls import PAIR, RETRY, THROTTLE, Recorder
from tests.support.site import Reply, about, come_back_in, most_at_once, script


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"DOWNLOADER_MIDDLEWARES": RETRY},
        {"DOWNLOADER_MIDDLEWARES": THROTTLE},
        {"ROBOTSTXT_OBEY": True},
    ],
    ids=["pair", "retry", "throttle", "robots"],
)
@ensureDeferred
async def test_waiting_requests_block_no_other_host(site, crawl, settings):
    """With two places, a healthy host is crawled to its end while eight requests are held."""
    site.behave = lambda hit: come_back_in(3000) if hit.host == "sick" else Reply()
    healthy = [Request(url, priority=-5) for url in site.pages("well", 5)]
    crawler, done = crawl.start(site.pages("sick", 8) + healthy, CONCURRENT_REQUESTS=2, **settings)
    await crawl.until(lambda: len(crawler.spider.pages) == 5)
    crawl.close(crawler)
    assert sorted((await done).pages) == site.pages("well", 5)
    assert site.hits[-1].start == about(site.hits[0].start)


@ensureDeferred
async def test_max_parked_bounds_what_leaves_the_scheduler(site, crawl):
    """Past POLITE_MAX_PARKED, waiting requests keep their places."""
    crawler, done = crawl.start(
        site.pages("a", 30), DOWNLOAD_DELAY=3000, POLITE_MAX_PARKED=5, CONCURRENT_REQUESTS=2
    )
    await crawl.sleep(60)
    assert crawl.stat(crawler, "scheduler/enqueued") == 30
    assert crawler.engine.needs_backout()
    assert crawl.in_downloader(crawler) == crawl.parked(crawler) == 7
    crawl.close(crawler)
    await done


@pytest.mark.parametrize(
    ("middlewares", "bypass_every"),
    [(PAIR, 99), (RETRY, 99), (PAIR, 1), (PAIR, 2)],
    ids=["pair", "retry", "bypass", "mixed"],
)
@ensureDeferred
async def test_waking_keeps_to_concurrent_requests(site, crawl, middlewares, bypass_every):
    """Requests to many hosts that wake together, beside fresh ones, fill only the places."""
    site.behave = lambda _: Reply(latency=0.4)
    metas = [
        {"polite_delay": int(n < 10), "polite_bypass": not (n + 1) % bypass_every}
        for n in range(20)
    ]
    requests = [
        Request(site.url(f"h{n}", "/"), meta=meta, priority=-n) for n, meta in enumerate(metas)
    ]
    spider = await crawl.run(requests, DOWNLOADER_MIDDLEWARES=middlewares, CONCURRENT_REQUESTS=3)
    assert len(spider.pages) == 20
    assert most_at_once(site.hits) == 3


@pytest.mark.parametrize(
    "settings",
    [{"CONCURRENT_REQUESTS_PER_DOMAIN": 2}, {"DOWNLOAD_SLOTS": {"a.test": {"concurrency": 2}}}],
    ids=str,
)
@ensureDeferred
async def test_waking_keeps_to_the_slots_concurrency(site, crawl, settings):
    """When a hold ends, its line leaves two at a time."""
    site.behave = lambda _: come_back_in(10) if len(site.hits) == 1 else Reply(latency=0.5)
    settings = {"CONCURRENT_REQUESTS_PER_DOMAIN": 8, "POLITE_MAX_LOAD": 0, **settings}
    spider = await crawl.run(site.pages("a", 10), **settings)
    assert len(spider.pages) == 10
    assert most_at_once(site.hits) == 2


@ensureDeferred
async def test_a_parked_request_leaves_with_fresh_cookies(site, crawl):
    """Each request carries the cookie that the answer just before it set."""
    site.behave = lambda _: Reply(headers={"Set-Cookie": f"n={len(site.hits)}; Path=/"})
    await crawl.run(site.pages("a", 5), DOWNLOAD_DELAY=3)
    assert [hit.headers.get("cookie") for hit in site.hits] == [None, "n=1", "n=2", "n=3", "n=4"]


@ensureDeferred
async def test_a_parked_request_leaves_with_fresh_credentials(site, crawl):
    """A middleware's header is that of the moment of departure, and no request is counted twice."""

    class Signer:
        def process_request(self, request):
            request.headers["Authorization"] = str(len(site.hits))

    middlewares = {**PAIR, Signer: 310}
    spider = await crawl.run(
        site.pages("a", 4), DOWNLOADER_MIDDLEWARES=middlewares, DOWNLOAD_DELAY=3
    )
    assert [hit.headers["authorization"] for hit in site.hits] == ["0", "1", "2", "3"]
    assert spider.stats["downloader/request_count"] == 4


@ensureDeferred
async def test_a_wait_for_a_place_comes_before_the_middlewares_too(site, crawl):
    """A request that waited only for CONCURRENT_REQUESTS is signed after that wait."""

    class Signer:
        def process_request(self, request):
            request.headers["Authorization"] = str(sum(bool(hit.end) for hit in site.hits))

    class Spider(Recorder):
        async def start(self):
            downloads = [self.crawler.engine.download_async(Request(url)) for url in self.requests]
            await maybe_deferred_to_future(gatherResults(map(deferred_from_coro, downloads)))
            return
            yield

    urls = [site.url("a", "/"), site.url("b", "/")]
    site.behave = script(Reply(latency=0.5))
    await crawl.run(
        urls, Spider, DOWNLOADER_MIDDLEWARES={**PAIR, Signer: 310}, CONCURRENT_REQUESTS=1
    )
    assert [hit.headers["authorization"] for hit in site.hits] == ["0", "1"]


@ensureDeferred
async def test_one_request_object_can_be_yielded_twice(site, crawl):
    """Both passes are sent, and neither leaves the key's lane taken."""

    class Spider(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if len(self.responses) == 1:
                yield from [Request(site.url("a", "/twice"), dont_filter=True)] * 2

    assert len((await crawl.run(site.pages("a", 1), Spider)).pages) == 3


@pytest.mark.parametrize("position", [560, 990])
@ensureDeferred
async def test_other_middlewares_cannot_leak_a_lane(site, crawl, position):
    """The line moves on when another middleware drops, answers or replaces a request."""

    class Meddler:
        def process_request(self, request):
            if request.url.endswith("1"):
                raise IgnoreRequest
            if request.url.endswith("2"):
                return Response(request.url)
            return request.replace(url=site.url("a", "/x")) if request.url.endswith("3") else None

        def process_response(self, request, response):
            if request.url.endswith("4"):
                raise IgnoreRequest
            return (
                request.replace(url=site.url("a", "/y")) if request.url.endswith("5") else response
            )

    spider = await crawl.run(site.pages("a", 7), DOWNLOADER_MIDDLEWARES={**PAIR, Meddler: position})
    assert sorted(url.rpartition("/")[2] for url in spider.pages) == ["0", "2", "6", "x", "y"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:scrapy_redis")
@pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")
@ensureDeferred
async def test_no_worker_hoards_a_scrapy_redis_queue(site, crawl, redis_server):
    """It parks only CONCURRENT_REQUESTS, and hands all it took back when it closes."""
    crawler, done = crawl.start(
        site.pages("a", 20),
        DOWNLOAD_DELAY=3000,
        CONCURRENT_REQUESTS=2,
        SCHEDULER="scrapy_redis.scheduler.Scheduler",
        DUPEFILTER_CLASS="scrapy_redis.dupefilter.RFPDupeFilter",
        SCHEDULER_PERSIST=True,
        REDIS_URL=redis_server.url,
    )
    await crawl.sleep(60)
    taken = crawl.in_downloader(crawler)
    crawl.close(crawler)
    await done
    assert taken == 4
    assert redis_server.client.zcard("recorder:requests") == 19


@pytest.mark.parametrize(
    "set_up",
    [{}, {"POLITE_MAX_PARKED": 20}, {"ADDONS": {"scrapy_polite.Addon": 100}}],
    ids=["pair", "pair at its most parked", "addon"],
)
@pytest.mark.parametrize("places", [1, 3])
@ensureDeferred
async def test_a_redirect_goes_before_the_parked_pages_though_they_fill_every_place(
    site, crawl, set_up, places
):
    def redirect(hit):
        if len(site.hits) == 1:  # so that all the other pages are parked
            return come_back_in(30)
        is_source = hit.path.startswith("/page")
        return Reply(302, {"Location": f"/signed{hit.path}"}) if is_source else Reply()

    site.behave = redirect
    settings = {"CONCURRENT_REQUESTS": places, **set_up}
    spider = await crawl.run(site.pages("a", 40), **settings)

    assert len(spider.pages) == 40
    last_visit = {hit.path: n for n, hit in enumerate(site.hits)}
    ages = [last_visit[f"/signed/page/{n}"] - last_visit[f"/page/{n}"] for n in range(40)]
    assert max(ages) <= 5 * places


@pytest.mark.parametrize("set_up", [{}, {"ADDONS": {"scrapy_polite.Addon": 100}}])
@ensureDeferred
async def test_a_higher_priority_goes_before_the_parked_pages_too(site, crawl, set_up):
    class Urgent(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if len(self.responses) == 3:
                self.sent_before = len(site.hits)
                yield Request(site.url("a", "/urgent"), priority=1)

    site.behave = lambda hit: come_back_in(30) if len(site.hits) == 1 else Reply(latency=0.2)
    settings = {"CONCURRENT_REQUESTS": 1, **set_up}
    spider = await crawl.run(site.pages("a", 40), Urgent, **settings)
    assert site.paths().index("/urgent") <= spider.sent_before + 10 < 40


@ensureDeferred
async def test_many_of_a_higher_priority_keep_to_max_parked(site, crawl):
    class Urgent(Recorder):
        most = 0

        def parse(self, response):
            self.responses.append(response)
            self.most = max(self.most, crawl.in_downloader(self.crawler))
            if len(self.responses) == 1:
                yield from (Request(url, priority=1) for url in site.pages("b", 30))

    site.behave = lambda hit: come_back_in(30) if len(site.hits) == 1 else Reply()
    settings = {"CONCURRENT_REQUESTS": 2, "POLITE_MAX_PARKED": 5}
    spider = await crawl.run(site.pages("a", 10), Urgent, **settings)
    assert len(spider.pages) == 40
    assert spider.most <= 7
