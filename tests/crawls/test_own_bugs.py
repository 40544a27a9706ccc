"""A bug in the package comes to light, and never leaves a crawl hanging."""

import sys
from traceback import walk_stack

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.crawl.trips import Phase
from tests.support import timers
from tests.support.crawls import ADDON


class Fault:
    """Makes the clock or a request raise once, while a function of the package is using it."""

    def __init__(self, function, is_due):
        self._function, self._is_due = function, is_due
        self.has_struck = False

    def before(self, method):
        def faulty(*args):
            if not self.has_struck and self._is_due() and self._is_in_function():
                self.has_struck = True
                raise ZeroDivisionError
            return method(*args)

        return faulty

    def _is_in_function(self):
        return any(
            frame.f_code.co_name == self._function and "scrapy_polite" in frame.f_code.co_filename
            for frame, _ in walk_stack(sys._getframe())
        )


HOOKS_AND_TIMERS = ["done", "left", "downloaded", "_find_binding", "_review", "_pump"]


@pytest.mark.parametrize(
    ("set_up", "function"),
    [
        *(pytest.param({}, name, id=f"pair-{name}") for name in HOOKS_AND_TIMERS),
        *(pytest.param(ADDON, name, id=f"addon-{name}") for name in HOOKS_AND_TIMERS),
        pytest.param({**ADDON, "POLITE_MAX_PARKED": 1}, "is_backlogged", id="addon-is_backlogged"),
    ],
)
@ensureDeferred
async def test_a_bug_of_ours_closes_the_crawl(site, crawl, clock, caplog, set_up, function):
    """Whichever hook or timer raises once, it is logged, and the crawl neither hangs nor lies."""
    fault = Fault(function, lambda: function == "_review" or site.hits)
    clock.monotonic = fault.before(clock.monotonic)

    class Faulty(Request):
        __hash__ = fault.before(Request.__hash__)

    requests = [Faulty(url, meta={"polite_key": "k"}) for url in site.pages("a", 5)]
    keys = {"k": {"interval": 2, "max_wait": 60, "concurrency": 1}}
    spider = await crawl.run(requests, **set_up, POLITE_KEYS=keys)
    assert fault.has_struck
    assert spider.stats["finish_reason"] == "polite_internal_error"
    assert "ZeroDivisionError" in caplog.text


@ensureDeferred
async def test_a_move_that_is_not_in_the_table_raises(crawl):
    """A request cannot be sent before it has been through the middlewares."""
    trips = Runtime.of((await crawl.run()).crawler).crawl.trips
    with pytest.raises(RuntimeError, match="from ENTERING to SENDING"):
        trips.move(trips.begin(Request("http://a/"), is_scheduled=True), Phase.SENDING)


@ensureDeferred
async def test_a_leaked_timer_is_noticed(crawl):
    """The check that follows every crawl can fail, on either reactor."""
    spider = await crawl.run()
    Runtime.of(spider.crawler).clock.callLater(600, print)
    assert timers.cancel_all() == [print]
