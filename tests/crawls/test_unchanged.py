"""On a healthy site, only the timing of requests differs from that of stock Scrapy."""

from collections import Counter

import pytest
from hypothesis import strategies as st
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future
from scrapy.utils.engine import get_engine_status

from tests.support.crawls import ADDON, PAIR, FileSpider, Recorder, files_settings, sleep
from tests.support.examples import crawls_given
from tests.support.site import about, script
from tests.support.world import Outcome, World


class Middleware:
    """Counts what it sees, and then does what its name says."""

    name: str
    seen: Counter

    async def process_request(self, request):
        self.seen[request.url] += 1
        if self.name == "wraps the URL":
            request._set_url(f"{request.url}-wrapped")
        elif self.name == "is slow":
            await maybe_deferred_to_future(sleep(0.3))
        elif self.name == "names a user":
            request.meta["user"] = request.meta["page"] % 2
        elif self.name == "returns a copy" and not request.meta.get("is_copy"):
            return request.replace(meta={**request.meta, "is_copy": True})
        elif self.name == "answers some" and request.meta["page"] % 3 == 0:
            return Response(request.url)
        return None

    async def process_response(self, request, response):
        return response


NAMES = ["wraps the URL", "is slow", "names a user", "returns a copy", "answers some"]
RULES = [{}, {"rate": "1/s"}, {"quota": "3/min"}, {"per": "meta:user", "rate": "1/s"}]
limits = st.fixed_dictionaries(
    {
        "DOWNLOAD_DELAY": st.sampled_from([0, 0.3, 20]),
        "POLITE_MAX_LOAD": st.sampled_from([0, 50, 250, "auto"]),
        "POLITE_MAX_PARKED": st.sampled_from([0, 3, 5000]),
        "POLITE_GROUP_BY": st.sampled_from(["host", "domain"]),
        "POLITE_KEYS": st.dictionaries(
            st.sampled_from(["a.x.test", "a.x.test/search", "*.x.test/search"]),
            st.sampled_from(RULES),
        ),
        "CONCURRENT_REQUESTS": st.integers(1, 5),
    }
)
middlewares = st.lists(st.tuples(st.sampled_from(NAMES), st.booleans()), max_size=4)
places = st.sampled_from(["a.x.test", "a.x.test/search", "b.x.test/search", "y.test"])
arrivals = st.lists(st.tuples(places, st.booleans(), st.sampled_from([0, 0, 2])), max_size=20)


def seen_in_a_crawl(chosen, sent, ours, **settings):
    """The URLs that the site and each middleware saw, and the pages that came to an end."""
    own = {
        type("Own", (Middleware,), {"name": name, "seen": Counter()}): (990 if is_later else 1) + n
        for n, (name, is_later) in enumerate(chosen)
    }
    world = World([Outcome(200, 0.1)], DOWNLOADER_MIDDLEWARES={**ours, **own}, **settings)
    for page, (place, is_direct, at) in enumerate(sent):
        world.send(page, place, is_direct=is_direct, at=at)
    urls = sorted(flight.url for flight in world.run().flights)
    return urls, [each.seen for each in own], sorted(ending.page for ending in world.endings)


@crawls_given(50, limits, middlewares, arrivals)
def test_the_site_and_each_middleware_see_what_they_would_in_stock(settings, chosen, sent):
    """That holds for any limits, with the middlewares before ours or after."""
    urls, seen, pages = seen_in_a_crawl(chosen, sent, PAIR, **settings)
    assert (urls, seen, pages) == seen_in_a_crawl(chosen, sent, {})
    assert pages == list(range(len(sent)))


@pytest.mark.parametrize("copies_meta", [False, True])
@ensureDeferred
async def test_retry_times_is_dropped_only_from_a_copied_meta(site, crawl, copies_meta):
    """A count that the project has set stays, even if it equals the parent's."""

    class Follows(Recorder):
        def parse(self, response):
            self.responses.append(response)
            if len(self.responses) == 1:
                meta = response.meta if copies_meta else {"retry_times": 1}
                yield Request(site.url("a", "/next"), meta=meta)

    site.behave = script(502)
    first, second = (await crawl.run(site.pages("a", 1), Follows)).responses
    assert first.meta["retry_times"] == 1
    assert second.meta.get("retry_times") == (None if copies_meta else 1)


@ensureDeferred
async def test_the_engines_status_can_be_printed(site, crawl):
    """The telnet console's est() asks the scheduler for the lengths of its queues."""
    crawler, done = crawl.start(site.pages("a", 4), **ADDON, DOWNLOAD_DELAY=10)
    await crawl.sleep(5)
    status = get_engine_status(crawler.engine)
    await done
    assert [value for test, value in status if "qs" in test] == [0, 3]


@ensureDeferred
async def test_requests_that_wait_together_count_that_time_once(site, crawl, tmp_path):
    spider = await crawl.run(
        site.pages("a", 13), FileSpider, DOWNLOAD_DELAY=5, **files_settings(tmp_path)
    )
    waited = sum(ms for name, ms in spider.stats.items() if name.startswith("polite/wait_ms/"))
    assert waited / 1000 == about(60)
