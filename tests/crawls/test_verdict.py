import gzip

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import Verdict
from tests.support.crawls import PAIR, RETRY, Recorder
from tests.support.site import Reply, about, rests, script

either = pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])


def judged_by(judge):
    return type("Judge", (Recorder,), {"polite_verdict": lambda _, response: judge(response)})


@either
@pytest.mark.parametrize("is_zipped", [False, True])
@ensureDeferred
async def test_a_200_can_say_slow_down(site, crawl, middlewares, is_zipped):
    """The spider reads the decoded page once, and its wait is kept before the retry."""
    seen = []

    def judge(response):
        seen.append((response.text, response.meta.get("retry_times", 0)))
        return Verdict("overloaded", wait=20) if "slow" in response.text else None

    zipped = Reply(headers={"Content-Encoding": "gzip"}, body=gzip.compress(b"slow down"))
    site.behave = script(zipped if is_zipped else Reply(body="slow down"))
    spider = await crawl.run(
        site.pages("a", 1), judged_by(judge), DOWNLOADER_MIDDLEWARES=middlewares
    )
    assert [response.text for response in spider.responses] == ["ok"]
    assert seen == [("slow down", 0), ("ok", 1)]
    assert rests(site.hits) == about([20])


@ensureDeferred
async def test_overloaded_counts_as_an_overload_status(site, crawl):
    """A plain string will do, and three in a row hold the key's other pages."""
    spider = judged_by(lambda _: "overloaded" if len(site.hits) <= 3 else None)
    await crawl.run(site.pages("a", 4), spider, CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert rests(site.hits)[:3] == about([0, 0, 0.5])


@ensureDeferred
async def test_overloaded_keeps_a_posts_last_try(site, crawl):
    """The spider has said that the site did not act on it."""
    spider = judged_by(lambda _: "overloaded" if 1 < len(site.hits) < 7 else None)
    post = Request(site.url("a", "/search"), method="POST", meta={"polite_delay": 1})
    await crawl.run([site.url("a", "/"), post], spider)
    assert site.paths() == ["/"] + ["/search"] * 6


@pytest.mark.parametrize(("status", "verdict"), [(503, "fine"), (200, "refused")])
@ensureDeferred
async def test_fine_and_refused_are_final(site, crawl, status, verdict):
    """Neither is retried or holds the key, whatever the status."""
    site.behave = lambda _: Reply(status)
    spider = judged_by(lambda _: verdict)
    await crawl.run(site.pages("a", 2), spider)
    assert sorted(site.paths()) == ["/page/0", "/page/1"]
    assert rests(site.hits) == about([0])


@pytest.mark.parametrize(
    "judge", [lambda _: 1 / 0, lambda _: "slow", lambda _: Verdict("overloaded", wait=-1)]
)
@ensureDeferred
async def test_a_failing_verdict_leaves_it_to_the_status(site, crawl, caplog, judge):
    """The error is logged once, and every page is still fetched."""
    site.behave = script(503)
    spider = await crawl.run(site.pages("a", 2), judged_by(judge))
    assert len(spider.pages) == 2
    assert [
        record.levelname for record in caplog.records if "polite_verdict" in str(record.msg)
    ].count("ERROR") == 1


@ensureDeferred
async def test_robots_txt_is_not_judged(site, crawl):
    """The spider sees only what it asked for."""
    seen = []
    await crawl.run(
        site.pages("a", 1), judged_by(lambda r: seen.append(r.url)), ROBOTSTXT_OBEY=True
    )
    assert seen == site.pages("a", 1)


@ensureDeferred
async def test_a_broken_gzip_body_fails_only_its_page(site, crawl):
    """Scrapy reports it as it would without a verdict, and the key's line moves on."""
    site.behave = script(Reply(headers={"Content-Encoding": "gzip"}, body="not gzip"))
    spider = await crawl.run(site.pages("a", 2), judged_by(lambda _: None))
    assert (len(spider.pages), len(spider.errors)) == (1, 1)
