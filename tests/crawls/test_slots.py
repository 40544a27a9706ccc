import pytest
from pytest_twisted import ensureDeferred

from tests.support.crawls import Recorder
from tests.support.site import Reply, about, come_back_in, script


class Onlooker(Recorder):
    def parse(self, response):
        self.responses.append(response)
        self.delay = self.crawler.engine.downloader.slots["a.test"].delay


@ensureDeferred
async def test_the_slot_shows_the_load_aware_pace(site, crawl):
    """Its delay is the response time plus the rest."""
    site.behave = lambda _: Reply(latency=0.5)
    spider = await crawl.run(
        site.pages("a", 1), Onlooker, POLITE_MAX_LOAD=50, POLITE_EXTRA_REST=100
    )
    assert spider.delay == about(101)


@ensureDeferred
async def test_the_slot_never_shows_a_hold(site, crawl):
    """During a long hold its delay is still the steady pace."""
    site.behave = script(come_back_in(3000, 200))
    spider = await crawl.run(site.pages("a", 1), Onlooker, DOWNLOAD_DELAY=100)
    assert spider.delay == 100


@pytest.mark.parametrize("delay", ["AUTOTHROTTLE_START_DELAY", "DOWNLOAD_DELAY"])
@ensureDeferred
async def test_the_slot_adds_no_wait(site, crawl, delay):
    """A delay that Scrapy would put in the slot holds back no request that the gate let go."""
    spider = await crawl.run(
        site.pages("a", 4),
        AUTOTHROTTLE_ENABLED=True,
        POLITE_KEYS={"a.test": {"interval": 0}},
        **{delay: 3000},
    )
    assert len(spider.pages) == 4
    assert site.gaps() == about([0] * 3)
