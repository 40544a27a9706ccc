import pytest
from pytest_twisted import ensureDeferred

from tests.support.crawls import PAIR, RETRY, THROTTLE, Recorder


@pytest.fixture
def said(caplog):
    caplog.set_level("INFO")
    return lambda: [
        (r.levelname, r.getMessage()) for r in caplog.records if r.name == "scrapy_polite"
    ]


@pytest.mark.parametrize("middlewares", [PAIR, RETRY, THROTTLE], ids=["pair", "retry", "throttle"])
@ensureDeferred
async def test_one_line_gives_the_policy(crawl, said, middlewares):
    """It gives the values in force for the middlewares that are on, and nothing is warned of."""
    await crawl.run(DOWNLOADER_MIDDLEWARES=middlewares, POLITE_MAX_LOAD="30", POLITE_BACKOFF_BASE=3)
    (line,) = [line for _, line in said() if line.startswith("Polite policy")]
    assert ("max_load 30," in line) == (middlewares is not RETRY)
    assert ("backoff 3 s" in line) == (middlewares is not THROTTLE)
    assert {level for level, _ in said()} == {"INFO"}


@pytest.mark.parametrize(
    ("middlewares", "warning"),
    [
        ({"scrapy_polite.BackoffRetryMiddleware": 560}, "RetryMiddleware is still on"),
        ({**RETRY, "scrapy_polite.ThrottleMiddleware": 800}, "before the HTTP cache"),
    ],
)
@ensureDeferred
async def test_a_set_up_that_will_not_work_is_warned_of(
    crawl, said, tmp_path, middlewares, warning
):
    """Scrapy's own retries beside ours, or a throttle ahead of the cache, earn one warning."""
    cache = {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path)}
    await crawl.run(DOWNLOADER_MIDDLEWARES=middlewares, **cache)
    assert [warning in line for level, line in said() if level == "WARNING"] == [True]


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ({}, 0),
        ({"CONCURRENT_REQUESTS_PER_DOMAIN": 4}, 1),
        ({"DOWNLOAD_SLOTS": {"a": {"concurrency": 4}, "b": {"concurrency": 4}}}, 1),
        ({"CONCURRENT_REQUESTS_PER_DOMAIN": 4, "POLITE_MAX_LOAD": 400}, 0),
    ],
)
@ensureDeferred
async def test_one_line_says_when_max_load_binds_first(crawl, said, settings, lines):
    """It is said only of a concurrency that the user set, and cannot reach."""
    await crawl.run(**{"POLITE_MAX_LOAD": 50, **settings})
    assert sum("and 400 all of them" in line for _, line in said()) == lines


TEMPLATE = {"DOWNLOAD_DELAY": 1, "CONCURRENT_REQUESTS_PER_DOMAIN": 1}


@pytest.mark.parametrize(
    ("project", "own", "words", "advises"),
    [
        (TEMPLATE, {}, "at most 1/s (DOWNLOAD_DELAY = 1 in settings.py) and one request", True),
        (TEMPLATE, {"DOWNLOAD_DELAY": 1}, "(DOWNLOAD_DELAY = 1 in the spider)", False),
        ({"DOWNLOAD_DELAY": 0.5}, {}, "at most 2/s (DOWNLOAD_DELAY = 0.5 in settings.py).", False),
    ],
)
@ensureDeferred
async def test_the_start_names_the_settings_that_bind(crawl, said, project, own, words, advises):
    """Deleting is advised only for the template's lines, since any other may be a term of use."""
    spider = type("Own", (Recorder,), {"custom_settings": own})
    await crawl.run([], spider, **project)
    (line,) = [line for _, line in said() if line.startswith("Each site gets")]
    assert words in line
    assert ("delete" in line) == advises
