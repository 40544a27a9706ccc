import signal

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import ADDON, RETRY, FileSpider, files_settings
from tests.support.site import Reply, about, come_back_in, script
from tests.support.workers import wait_until


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"DOWNLOADER_MIDDLEWARES": RETRY},
        {"ROBOTSTXT_OBEY": True},
        {"ROBOTSTXT_OBEY": True, "DOWNLOADER_MIDDLEWARES": RETRY},
    ],
    ids=["pair", "retry", "robots", "retry-robots"],
)
@ensureDeferred
async def test_closing_ends_every_wait(site, crawl, clock, caplog, settings):
    """Held requests go back unsent with no errback, and one line counts them."""
    site.behave = lambda _: come_back_in(3000)
    crawler, done = crawl.start(site.pages("a", 4), **settings)
    failures = 4 if list(settings) == ["DOWNLOADER_MIDDLEWARES"] else 1
    await crawl.until(lambda: crawl.stat(crawler, "retry/count") == failures)
    robots_txt = int("ROBOTSTXT_OBEY" in settings)  # it waits in the downloader too
    await crawl.until(lambda: crawl.in_downloader(crawler) >= 4 + robots_txt)
    began = clock.now
    crawl.close(crawler)
    assert (await done).failures == []
    assert clock.now - began == about(0)
    assert len(site.hits) == failures
    assert caplog.text.count("4 requests were left unsent") == 1


@pytest.mark.parametrize(
    ("limit", "lasts"),
    [({"CLOSESPIDER_PAGECOUNT": 1}, 0), ({"CLOSESPIDER_TIMEOUT": 20}, 20)],
    ids=["page count", "timeout"],
)
@ensureDeferred
async def test_closespider_does_not_sit_out_the_line(site, crawl, clock, limit, lasts):
    """The crawl closes with that reason although its line is hours long."""
    spider = await crawl.run(site.pages("a", 5), DOWNLOAD_DELAY=3000, **limit)
    assert spider.stats["finish_reason"] == next(iter(limit)).lower()
    assert (len(site.hits), clock.now) == (1, about(lasts))


@ensureDeferred
async def test_a_running_transfer_gets_the_grace(site, crawl, clock, caplog):
    """It reaches its callback, and nothing is said to be left."""
    site.behave = script(Reply(latency=100))
    crawler, done = crawl.start(site.pages("a", 1))
    await crawl.until(lambda: site.hits)
    crawl.close(crawler)
    assert (await done).pages == site.pages("a", 1)
    assert clock.now == about(100)
    assert "left unsent" not in caplog.text


@pytest.mark.parametrize("settings", [{}, {"DOWNLOADER_MIDDLEWARES": RETRY}], ids=["pair", "retry"])
@ensureDeferred
async def test_after_the_grace_only_safe_requests_go_back(site, crawl, clock, tmp_path, settings):
    """A hanging GET is saved with all its tries, and a hanging POST fails in its errback."""
    settings = {"JOBDIR": str(tmp_path), "POLITE_SHUTDOWN_GRACE": 30, **settings}
    site.behave = script(Reply(latency=3000), Reply(latency=3000))
    get, post = site.url("a", "/get"), site.url("b", "/post")
    crawler, done = crawl.start([get, Request(post, method="POST")], **settings)
    await crawl.until(lambda: len(site.hits) == 2)
    began = clock.now
    crawl.close(crawler)
    (failure,) = (await done).failures
    assert clock.now - began == about(30)
    assert failure.request.url == post
    assert "POLITE_SHUTDOWN_GRACE" in str(failure.value)
    (response,) = (await crawl.run(**settings)).responses
    assert (response.url, response.meta.get("retry_times")) == (get, None)


@pytest.mark.parametrize(("hold", "saved"), [(90, 2), (110, 0)])
@ensureDeferred
async def test_files_go_if_their_turn_is_within_the_grace(
    site, crawl, clock, tmp_path, hold, saved
):
    """Direct downloads cannot go back, so they leave in time or else fail with Throttled."""
    site.behave = script(come_back_in(hold))
    crawler, done = crawl.start(
        site.pages("a", 2), FileSpider, POLITE_SHUTDOWN_GRACE=100, **files_settings(tmp_path)
    )
    await crawl.until(lambda: crawl.stat(crawler, "retry/count"))
    crawl.close(crawler)
    await done
    if saved:
        assert site.gaps() == about([hold, 0])
    else:  # closing waits only for the retry's backoff, which is one or two seconds
        assert 1 < clock.monotonic() - site.hits[0].end < 2
    assert len(list(tmp_path.glob("full/*"))) == saved
    assert crawl.stat(crawler, "polite/throttled/reason_count/closing") == 2 - saved


@ensureDeferred
async def test_a_robots_txt_cut_short_allows_nothing(site, crawl, tmp_path):
    """A file whose robots.txt could not be had before closing is not fetched."""
    site.behave = script(come_back_in(3000))
    crawler, done = crawl.start(
        site.pages("a", 1), FileSpider, ROBOTSTXT_OBEY=True, **files_settings(tmp_path)
    )
    await crawl.until(lambda: crawl.stat(crawler, "retry/count"))
    crawl.close(crawler)
    await done
    assert site.paths() == ["/robots.txt"]


def test_ctrl_c_ends_the_waits(site, worker):
    """One SIGINT ends a crawl whose line is hours long, with its requests accounted for."""
    site.behave = script(Reply(body="\n".join(site.pages("a", 4))))
    process = worker([site.url("a", "/")], DOWNLOAD_DELAY=3000)
    wait_until(lambda: process.pages)
    process.process.send_signal(signal.SIGINT)
    assert process.finish().summary["reason"] == "shutdown"
    assert "4 requests were left unsent" in process.log


@pytest.mark.parametrize(("status", "wait"), [(429, 2), (429, 9), (429, 45), (302, 9)])
@pytest.mark.parametrize(
    "settings", [{}, ADDON, {"DOWNLOADER_MIDDLEWARES": RETRY}], ids=["pair", "addon", "retry"]
)
@ensureDeferred
async def test_all_holds_together_get_ten_seconds(
    site, crawl, clock, tmp_path, settings, status, wait
):
    """The files' host keeps asking for a wait, and the item comes out without them."""
    site.behave = lambda _: Reply(status, {"Retry-After": str(wait), "Location": "/again"})
    settings = {**settings, **files_settings(tmp_path), "CLOSESPIDER_TIMEOUT": 1}
    settings["MEDIA_ALLOW_REDIRECTS"] = True
    spider = await crawl.run(site.pages("a", 5), FileSpider, **settings)
    assert clock.now < 1 + 10 + 5  # the last retry may still have its backoff to sleep
    assert spider.stats["item_scraped_count"] == 1


@pytest.mark.parametrize("rule", [{"rate": "1/5s"}, {"quota": "2/10s"}], ids=str)
@ensureDeferred
async def test_files_at_their_usual_pace_all_finish(site, crawl, tmp_path, rule):
    """So do those that meet a short hold long after closing began."""
    site.behave = script(*[200] * 8, come_back_in(3))
    settings = {"POLITE_KEYS": {"a.test": rule}, "CLOSESPIDER_TIMEOUT": 1}
    await crawl.run(site.pages("a", 12), FileSpider, **settings, **files_settings(tmp_path))
    assert len(list(tmp_path.glob("full/*"))) == 12
