"""A machine's clock may be set back, or differ from the next machine's."""

import json
import pickle
import time
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.stores.sqlite import SqliteBackend
from scrapy_polite.stores.swapping import Swap
from tests.fleet.test_store_settings import REDIS_SCHEDULER, pytestmark  # noqa: F401


def test_the_sqlite_stores_time_runs_on(tmp_path, clock):
    """That is so for a process that was running, and for one that starts afterwards."""

    def now(backend):
        return backend.swap([Swap(str(time.monotonic()), "", "{}", 1)], 0, 1e18).now

    with closing(SqliteBackend(tmp_path / "db", "")) as running:
        before = now(running)
        clock.clock_error = -3600
        with closing(SqliteBackend(tmp_path / "db", "")) as later:
            assert before <= now(running) <= now(later) < before + 1


@ensureDeferred
async def test_a_saved_departure_that_lies_ahead_does_not_stop_the_crawl(site, crawl, tmp_path):
    """The clock was set back between two runs."""
    ahead = time.time() + 3600
    state = {"format": 3, "key": "a.test", "departed": ahead, "rests": [ahead + 0.1]}
    (tmp_path / "polite-state.jsonl").write_text(json.dumps(state) + "\n")
    assert len((await crawl.run(site.pages("a", 2), JOBDIR=str(tmp_path))).pages) == 2


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@ensureDeferred
async def test_a_shared_request_carries_no_time_of_day(site, crawl, redis_server):
    """Under scrapy-redis's scheduler, it says how long is left of its wait."""
    settings = {**REDIS_SCHEDULER, "REDIS_URL": redis_server.url, "SCHEDULER_PERSIST": True}
    crawler, done = crawl.start(
        [Request(site.url("a", "/"), meta={"polite_delay": 600})], **settings
    )
    await crawl.until(lambda: crawl.parked(crawler))
    server = crawl.scheduler(crawler).server
    await crawl.close(crawler)
    await done
    server.connection_pool.disconnect()
    (saved,) = redis_server.client.zrange("recorder:requests", 0, -1)
    times = [value for value in pickle.loads(saved)["meta"].values() if isinstance(value, float)]
    assert times == [pytest.approx(600, abs=1)]
