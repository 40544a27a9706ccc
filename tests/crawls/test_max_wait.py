"""A request whose turn is too far away is refused at once, loudly, and uses up nothing."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Throttled
from tests.support.crawls import Recorder
from tests.support.fleet import KEY


@pytest.mark.parametrize("has_errback", [True, False])
@ensureDeferred
async def test_a_refusal_is_loud(site, crawl, caplog, has_errback):
    """It reaches any errback, is logged and counted even with none, and is never retried."""

    class Bare(Recorder):
        async def start(self):
            for url in self.requests:
                yield Request(url, errback=self.failed if has_errback else None)

    keys = {KEY: {"interval": 600, "max_wait": 300}}
    spider = await crawl.run(site.pages("a", 2), Bare, POLITE_KEYS=keys)
    assert len(site.hits) == 1
    assert [type(error) for error in spider.errors] == [Throttled] * has_errback
    assert any(r.levelname == "WARNING" and "max_wait" in r.getMessage() for r in caplog.records)
    assert spider.stats["polite/throttled/count"] == 1
    assert "retry/count" not in spider.stats
