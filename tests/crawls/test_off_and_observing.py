"""Switched off or only observing, the package leaves a project as stock Scrapy would run it."""

import logging
import random
import re

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request, Spider
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.settings import Settings

from scrapy_polite import Throttle, get_retry_request
from scrapy_polite.config import Config
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.errors import FormatError, SettingError
from tests.support.crawls import ADDON, PAIR, Recorder
from tests.support.site import Reply, about, come_back_in, script

OFF, OBSERVING = {"POLITE_ENABLED": "False"}, {"POLITE_OBSERVE_ONLY": "1"}
STOCK = {"DOWNLOADER_MIDDLEWARES": {}}
either_mode = pytest.mark.parametrize("mode", [OFF, OBSERVING], ids=["off", "observing"])


def stock_stats(spider):
    kept = ("downloader/re", "retry/", "scheduler/", "finish_reason")
    return {k: v for k, v in spider.stats.items() if k.startswith(kept) and "bytes" not in k}


@either_mode
@pytest.mark.parametrize(
    "set_up",
    [{}, ADDON, {"DOWNLOADER_MIDDLEWARES": {name: place for name, place in PAIR.items() if place}}],
    ids=["pair", "addon", "beside the stock retry"],
)
@ensureDeferred
async def test_it_behaves_as_stock(site, crawl, mode, set_up, redis_server):
    """A wait of an hour is ignored, the stats are Scrapy's, and nothing reaches the store."""
    site.behave = lambda hit: come_back_in(3000) if hit.path.endswith("1") else Reply()
    stock = await crawl.run(site.pages("a", 4), **STOCK)
    settings = {"POLITE_STORE": redis_server.url, "POLITE_KEYS": {"a.test": {"rate": "1/h"}}}
    ours = await crawl.run(site.pages("a", 4), **set_up, **mode, **settings)
    assert (sorted(ours.pages), stock_stats(ours)) == (sorted(stock.pages), stock_stats(stock))
    assert ours.stats["retry/count"] == 2
    assert (Runtime.find(ours.crawler), redis_server.client.keys()) == (None, [])


@either_mode
@ensureDeferred
async def test_autothrottle_stays_in_charge(site, crawl, mode):
    """Its start delay binds, just as in stock Scrapy."""
    site.behave = lambda _: Reply(404)  # after which AutoThrottle does not lower its delay

    async def gaps_with(settings):
        site.hits.clear()
        random.seed(0)
        await crawl.run(site.pages("a", 3), **settings, AUTOTHROTTLE_ENABLED=True)
        return site.gaps()

    stock = await gaps_with(STOCK)
    assert await gaps_with(mode) == about(stock)
    assert min(stock) >= 2.5  # the start delay is 5 s, and Scrapy varies it by half


@ensureDeferred
async def test_a_project_that_calls_us_still_runs_when_we_are_off(site, crawl, caplog):
    """Even a bad setting of ours cannot stop it."""

    class Calls(Recorder):
        async def parse(self, response):
            throttle = Throttle.from_crawler(self.crawler, "a.test")
            await throttle.hold("1h")
            self.responses.append(await throttle.next_free_in())
            yield get_retry_request(response.request, spider=self, max_retry_times=1, wait=3000)

    spider = await crawl.run(site.pages("a", 1), Calls, **OFF, POLITE_LEASE="soon")
    assert spider.responses == [0, 0]
    assert not [r for r in caplog.records if "polite" in r.name and r.levelno > logging.INFO]


async def save_queue(crawl, site, job):
    site.behave = script(200, come_back_in(3000))
    requests = [Request(url, priority=-n) for n, url in enumerate(site.pages("a", 6))]
    crawler, done = crawl.start(requests, **job)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued") == 7)
    crawl.close(crawler)
    return (await done).pages


@either_mode
@ensureDeferred
async def test_the_saved_queue_is_handed_back(site, crawl, tmp_path, mode, caplog):
    """Plain Scrapy can then resume it, with none of our notes on its requests."""
    caplog.set_level(logging.INFO)
    job = {"JOBDIR": str(tmp_path), "CONCURRENT_REQUESTS": 1}
    pages = await save_queue(crawl, site, {**job, **ADDON})
    with pytest.raises(SettingError, match="with the add-on and POLITE_ENABLED = False"):
        await crawl.run(**job, **mode)
    second = await crawl.run(**job, **ADDON, **mode, CLOSESPIDER_PAGECOUNT=1)
    assert "Handed 5 saved requests back" in caplog.text
    third = await crawl.run(**job, **STOCK)
    assert sorted(pages + second.pages + third.pages) == site.pages("a", 6)
    assert third.pages
    assert not [
        name
        for each in second.responses + third.responses
        for name in each.meta
        if "polite" in name
    ]


@ensureDeferred
async def test_a_queue_that_cannot_be_read_is_not_handed_back(site, crawl, tmp_path):
    """All of it stays for a spider that has the callback."""

    class Other(Spider):
        name = "recorder"

    job = {"JOBDIR": str(tmp_path), **ADDON}
    pages = await save_queue(crawl, site, job)
    with pytest.raises(FormatError, match="cannot be read"):
        await crawl.run([], Other, **job, **OFF)
    assert sorted(pages + (await crawl.run(**job, **OFF)).pages) == site.pages("a", 6)


@either_mode
@ensureDeferred
async def test_a_fleets_queue_is_not_stranded(site, crawl, redis_server, mode):
    """Its scheduler goes on as a plain shared queue, and keeps no limit."""
    fleet = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    fleet.update(SCHEDULER_PERSIST=True, POLITE_KEYS={"a.test": {"interval": 60}})
    crawler, done = crawl.start(site.pages("a", 8), **fleet)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued") == 8)
    crawl.close(crawler)
    pages = (await done).pages
    redis_server.client.delete("polite:key:a.test")
    assert sorted(pages + (await crawl.run(**fleet, **mode)).pages) == site.pages("a", 8)
    assert max(site.gaps()) < 60
    assert not redis_server.client.keys("polite:key:*")


def observed(caplog):
    (table,) = [message for message in caplog.messages if message.startswith("Observed")]
    heads, *rows = (re.split("  +", row) for row in table.splitlines()[1:])
    return {row[0]: dict(zip(heads, row, strict=True)) for row in rows}


@ensureDeferred
async def test_the_table_and_the_report_say_what_would_have_differed(site, crawl, caplog, tmp_path):
    """Each site gets its early requests, its load, its lost pages and the pace we would keep."""
    caplog.set_level(logging.INFO)

    def behave(hit):
        if hit.path == "/robots.txt":
            return Reply(body="User-agent: *\nCrawl-delay: 100" * (hit.host == "slow"))
        if hit.host == "busy" and hit.path != "/page/0":
            return come_back_in(3000)
        return Reply(latency=0.05)

    site.behave = behave
    urls = [url for host in ("busy", "slow", "ruled", "plain") for url in site.pages(host, 3)]
    await crawl.run(
        urls,
        **OBSERVING,
        ROBOTSTXT_OBEY=True,
        CONCURRENT_REQUESTS=1,
        POLITE_KEYS={"ruled.test": {"rate": "6/min"}},
        POLITE_REPORT_FILE=tmp_path / "report.html",
    )
    rows = observed(caplog)
    busy, slow, plain = rows["busy.test"], rows["slow.test"], rows["plain.test"]
    assert (busy["requests"], busy["refusals"], busy["pages lost"]) == ("8", "6", "2")
    assert busy["early"] == "5"
    assert (slow["early"], slow["we would allow"]) == ("3", "36/h (crawl-delay)")
    assert rows["ruled.test"]["we would allow"] == "6/min (interval)"
    assert (plain["early"], plain["pages lost"]) == ("0", "0")
    assert plain["we would allow"].endswith("(load)")
    first, *_, last = [hit for hit in site.hits if hit.host == "plain"]
    assert plain["in flight"] == f"{3 * 0.05 / (last.end - first.start):.1f}"
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "only looked on" in page
    assert "<dt>Pages lost to refusals</dt><dd>2</dd>" in page


@pytest.mark.parametrize(
    ("settings", "load"),
    [
        ({}, 10),
        ({"AUTOTHROTTLE_TARGET_CONCURRENCY": 2}, 200),
        ({"AUTOTHROTTLE_ENABLED": False}, 800),
        ({"POLITE_MAX_LOAD": 300}, 300),
    ],
)
def test_autothrottles_target_is_the_ceiling(settings, load):
    """That is so only while the project has not chosen a load."""
    gentle = {"AUTOTHROTTLE_ENABLED": True, "AUTOTHROTTLE_TARGET_CONCURRENCY": "0.1"}
    rule = Config.from_settings(Settings({**gentle, **settings})).keys.default.rule
    assert (rule.most_load if rule.finds_load else rule.max_load) == load


@either_mode
@ensureDeferred
async def test_retries_go_on_if_scrapys_middleware_is_named_by_its_class(site, crawl, mode):
    """Only some versions of Scrapy take that entry to switch it off."""
    site.behave = script(502)
    ours = {name: place for name, place in PAIR.items() if place}
    await crawl.run(
        site.pages("a", 1), **mode, DOWNLOADER_MIDDLEWARES={RetryMiddleware: None, **ours}
    )
    assert len(site.hits) == 2
