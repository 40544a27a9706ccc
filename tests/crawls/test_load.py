import pytest
from pytest_twisted import ensureDeferred

from tests.support.crawls import THROTTLE
from tests.support.site import Reply, keeps_interval, rests


@ensureDeferred
async def test_a_real_site_gets_its_rest(site, crawl):
    """The throttle alone sends one at a time, and rests three times the response at 25%."""
    site.behave = lambda _: Reply(latency=0.04)
    await crawl.run(site.pages("a", 4), DOWNLOADER_MIDDLEWARES=THROTTLE, POLITE_MAX_LOAD=25)
    assert len(site.hits) == 4
    assert min(rests(site.hits)) >= 0.12


@pytest.mark.parametrize(
    "settings",
    [
        {"DOWNLOAD_DELAY": 0.1},
        {"DOWNLOAD_SLOTS": {"a.test": {"delay": 0.1}}},
        {"DOWNLOAD_SLOTS": '{"a.test": {"delay": 0.1}}', "AUTOTHROTTLE_ENABLED": True},
    ],
    ids=str,
)
@ensureDeferred
async def test_scrapys_delays_are_floors(site, crawl, settings):
    """Neither free lanes nor AutoThrottle bring requests closer than the user's delay."""
    await crawl.run(site.pages("a", 6), POLITE_MAX_LOAD=0, AUTOTHROTTLE_START_DELAY=0, **settings)
    assert len(site.hits) == 6
    assert keeps_interval(site.hits, 0.1)


@pytest.mark.filterwarnings("ignore:.*download_delay")
@ensureDeferred
async def test_the_spiders_download_delay_is_a_floor(site, crawl):
    """The old spider attribute still binds, although the throttle overwrites the slot's delay."""
    await crawl.run(site.pages("a", 5), type("Slow", (crawl.Recorder,), {"download_delay": 0.15}))
    assert len(site.hits) == 5
    assert keeps_interval(site.hits, 0.15)
