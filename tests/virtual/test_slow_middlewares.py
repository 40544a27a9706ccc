"""Time passes in other middlewares, both before a request's turn and after it."""

import pytest
from twisted.internet.task import deferLater

from tests.support.virtual import Outcome, World

OK = Outcome(200, 0.01)


class Keeps:
    """Keeps one page for two seconds."""

    def __init__(self, world, page):
        self._clock, self._page = world.clock, page

    async def process_request(self, request):
        if request.meta["page"] == self._page:
            await deferLater(self._clock, 2)

    async def process_response(self, request, response):
        return response


def test_a_pause_stops_a_request_that_is_on_its_way_to_the_gate():
    """Its key is free and nobody is ahead of it, and still it leaves only after the pause."""
    world = World([OK])
    world.engine.add_middleware(0, Keeps(world, 0))
    world.send(0).at(1, world.engine.pause).at(9, world.engine.unpause).run()
    assert world.starts == pytest.approx([9], abs=0.06)


@pytest.mark.parametrize("key", ["a", "a/search"])
def test_a_late_middleware_brings_no_two_requests_closer(key):
    """The lane is taken after it, for a host and for a key within it."""
    world = World([OK], POLITE_KEYS={key: {"quota": "1/min"}})
    world.engine.add_middleware(len(world.middlewares), Keeps(world, 0))
    first, second = world.send_many(2, key).run().starts
    assert 60 <= second - first < 64
