"""Time passes in other middlewares, both before a request's turn and after it."""

import pytest
from scrapy.utils.defer import maybe_deferred_to_future

from tests.support.crawls import PAIR, sleep
from tests.support.site import about
from tests.support.world import Outcome, World

OK = Outcome(200, 0.01)


class KeepsTheFirstPage:
    async def process_request(self, request):
        if request.meta["page"] == 0:
            await maybe_deferred_to_future(sleep(2))


def test_a_pause_stops_a_request_that_is_on_its_way_to_the_gate():
    """Its key is free and nobody is ahead of it, and still it leaves only after the pause."""
    world = World([OK], DOWNLOADER_MIDDLEWARES={**PAIR, KeepsTheFirstPage: 1})
    world.send(0).at(1, world.pause).at(9, world.unpause).run()
    assert world.starts == about([9])


@pytest.mark.parametrize("key", ["a", "a/search"])
def test_a_late_middleware_brings_no_two_requests_closer(key):
    """The lane is taken after it, for a host and for a key within it.

    A window is taken to be a second longer than it is.
    """
    middlewares = {**PAIR, KeepsTheFirstPage: 990}
    world = World([OK], DOWNLOADER_MIDDLEWARES=middlewares, POLITE_KEYS={key: {"quota": "1/min"}})
    assert world.send(0, key).send(1, key, at=0.5).run().starts == about([2, 63])
