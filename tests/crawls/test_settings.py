import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.errors import SettingError
from tests.support.crawls import RETRY, THROTTLE


@pytest.mark.parametrize(
    ("middlewares", "name", "value"),
    [
        (THROTTLE, "POLITE_MAX_LOAD", "-1"),
        (RETRY, "POLITE_BACKOF_BASE", "1"),
        (RETRY, "RETRY_TIMES", "many"),
        (RETRY, "RETRY_PRIORITY_ADJUST", "low"),
        (RETRY, "RETRY_GIVE_UP_LOG_LEVEL", "LOUD"),
    ],
)
@ensureDeferred
async def test_a_bad_setting_stops_the_crawl_at_start(site, crawl, middlewares, name, value):
    """Under either middleware, nothing is sent."""
    with pytest.raises(SettingError, match=name):
        await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares, **{name: value})
    assert not site.hits
