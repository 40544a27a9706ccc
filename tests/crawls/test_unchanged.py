"""On a healthy site, only the timing of requests differs from that of stock Scrapy."""

from collections import Counter

from hypothesis import strategies as st
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future

from tests.support.crawls import PAIR, sleep
from tests.support.examples import crawls_given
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
