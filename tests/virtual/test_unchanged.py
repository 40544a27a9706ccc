"""On a healthy site, only the timing of requests differs from that of stock Scrapy."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scrapy import Request
from scrapy.http import Response
from twisted.internet.task import Clock, deferLater

from scrapy_polite.crawl.trips import Phase
from tests.support.virtual import Outcome, World
from tests.support.virtual_engine import VirtualEngine


class Middleware:
    """Counts what it sees, and then does what its name says."""

    def __init__(self, name, clock):
        self.seen, self._name, self._clock = Counter(), name, clock

    async def process_request(self, request):
        self.seen[request.url] += 1
        if self._name == "wraps the URL":
            request._set_url(f"{request.url}-wrapped")
        elif self._name == "is slow":
            await deferLater(self._clock, 0.3)
        elif self._name == "names a user":
            request.meta["user"] = request.meta["page"] % 2
        elif self._name == "returns a copy" and not request.meta.get("is_copy"):
            return request.replace(meta={**request.meta, "is_copy": True})
        elif self._name == "answers some" and request.meta["page"] % 3 == 0:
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


def crawl_with_stock(chosen, sent):
    clock, urls = Clock(), []

    async def transfer(request):
        urls.append(request.url)
        return Response(request.url)

    own = [Middleware(name, clock) for name, _ in chosen]
    engine = VirtualEngine(clock, own, 100, transfer, lambda *_: None)
    for page, (place, is_direct, _) in enumerate(sent):
        request = Request(f"http://{place}/{page}", meta={"page": page})
        (engine.download if is_direct else engine.crawl)(request)
    clock.pump([1] * 10)
    return urls, own


@given(limits, middlewares, arrivals)
def test_the_site_and_each_middleware_see_what_they_would_in_stock(settings, chosen, sent):
    """That holds for any limits, with the middlewares before ours or after."""
    chosen = sorted(chosen, key=lambda each: each[1])
    world = World([Outcome(200, 0.1)], **settings)
    own = [Middleware(name, world.clock) for name, _ in chosen]
    for position, (middleware, (_, is_later)) in enumerate(zip(own, chosen, strict=True)):
        world.engine.add_middleware(position + 2 * is_later, middleware)
    for page, (place, is_direct, at) in enumerate(sent):
        world.send(page, place, is_direct=is_direct, at=at)
    urls, stock = crawl_with_stock(chosen, sent)
    assert sorted(flight.url for flight in world.run().flights) == sorted(urls)
    assert [each.seen for each in own] == [each.seen for each in stock]
    assert sorted(ending.page for ending in world.endings) == list(range(len(sent)))


def test_endless_direct_downloads_do_not_starve_the_pages():
    """The two take turns at their key."""
    world = World([Outcome(200, 0.1)]).send_many(100, is_direct=True).send(1000, at=1).run()
    assert next(flight.start for flight in world.flights if flight.page == 1000) < 2


def test_a_move_that_is_not_in_the_table_raises():
    """A request cannot be sent before it has been through the middlewares."""
    trips = World().crawl.trips
    with pytest.raises(RuntimeError, match="from ENTERING to SENDING"):
        trips.move(trips.begin(Request("http://a/"), is_scheduled=True), Phase.SENDING)
