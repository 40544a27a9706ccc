import pickle

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.exceptions import IgnoreRequest
from scrapy.spidermiddlewares.httperror import HttpError

from scrapy_polite import Throttled
from scrapy_polite.stores.state_file import NAME as STATE_FILE
from tests.support.site import Reply, about, come_back_in, rests, script

OBEY = {"ROBOTSTXT_OBEY": True}
# What the bad host answers, the settings under which that ends it, and the words in the log.
CASES = {
    "retry-after": (come_back_in(9000), {}, "past max_hold"),
    "on robots.txt": (come_back_in(9000), OBEY, "past max_hold"),
    "crawl-delay": (Reply(body="User-agent: *\nCrawl-delay: 9000"), OBEY, "robots.txt asks"),
}
DOWN = come_back_in(25, 503), {}, "failed for too long"


def for_each(cases):
    return pytest.mark.parametrize(("reply", "settings", "why"), cases.values(), ids=cases)


@for_each(CASES)
@ensureDeferred
async def test_with_no_saved_queue_requests_fail(site, crawl, caplog, reply, settings, why):
    """Each reaches its errback as Throttled, logged and counted, and other hosts are crawled."""
    site.behave = lambda hit: reply if hit.host == "bad" else Reply()
    spider = await crawl.run(site.pages("bad", 6) + site.pages("good", 3), **settings)
    assert sorted(spider.pages) == site.pages("good", 3)
    assert [(type(error), error.key) for error in spider.errors] == [(Throttled, "bad.test")] * 6
    assert spider.stats["polite/throttled/count"] == 6
    assert spider.stats["finish_reason"] == "polite_gave_up"
    assert "Giving up on bad.test" in caplog.text
    assert why in caplog.text


@ensureDeferred
async def test_with_no_saved_queue_a_host_that_stays_down_fails_its_requests(site, crawl, caplog):
    """The page of the last probe goes on to its own last try, and the others get Throttled."""
    refusal, _, why = DOWN
    site.behave = lambda hit: refusal if hit.host == "bad" else Reply()
    spider = await crawl.run(site.pages("bad", 20) + site.pages("good", 3))
    assert sorted(spider.pages) == site.pages("good", 3)
    assert [type(error) for error in spider.errors] == [Throttled] * 19 + [HttpError]
    assert {error.key for error in spider.errors[:-1]} == {"bad.test"}
    assert spider.stats["polite/throttled/count"] == 19
    assert spider.stats["finish_reason"] == "polite_gave_up"
    assert f"Giving up on bad.test: it has {why}" in caplog.text


@for_each({**CASES, "down": DOWN})
@ensureDeferred
async def test_a_saved_queue_keeps_them(site, crawl, tmp_path, caplog, reply, settings, why):
    """Other work is finished, the crawl closes with its own reason, and a resume fetches them."""
    site.behave = lambda hit: reply if hit.host == "bad" else Reply()
    settings = {
        "JOBDIR": str(tmp_path),
        "CONCURRENT_REQUESTS": 2,
        "POLITE_MAX_PARKED": 2,
        **settings,
    }
    first = await crawl.run(site.pages("bad", 8) + site.pages("good", 3), **settings)
    assert (sorted(first.pages), first.errors) == (site.pages("good", 3), [])
    assert first.stats["finish_reason"] == "polite_gave_up"
    assert why in caplog.text
    (tmp_path / STATE_FILE).unlink()
    site.behave = lambda _: Reply()
    assert sorted((await crawl.run(**settings)).pages) == site.pages("bad", 8)


@pytest.mark.parametrize(
    ("failure", "runs"), [(Reply(502), 1), (Reply(hang_up=True), 2)], ids=["502", "silent"]
)
@ensureDeferred
async def test_a_resume_probes_a_host_that_was_down(site, crawl, tmp_path, failure, runs):
    """Pages that may be at fault are kept for one more run, and others for as long as it takes."""
    settings = {"JOBDIR": str(tmp_path)}
    site.behave = lambda _: failure
    for run in range(runs):
        spider = await crawl.run([] if run else site.pages("a", 6), **settings)
        assert (spider.stats["finish_reason"], spider.errors) == ("polite_gave_up", [])
    site.behave = lambda _: Reply()
    assert sorted((await crawl.run(**settings)).pages) == site.pages("a", 6)


@ensureDeferred
async def test_a_host_that_comes_back_is_taken_up_again(site, crawl, tmp_path):
    """While other work keeps the crawl open, a probe's success releases the kept requests."""
    site.behave = lambda _: Reply(502)
    other_work = Request(site.url("b", "/"), meta={"polite_delay": 3000})
    crawler, done = crawl.start([*site.pages("a", 6), other_work], JOBDIR=str(tmp_path))
    await crawl.until(lambda: crawl.stat(crawler, "polite/give_up/count"))
    site.behave = lambda _: Reply()
    await crawl.until(lambda: len(crawler.spider.pages) == 6)
    crawl.close(crawler)
    assert (await done).errors == []


@ensureDeferred
async def test_a_request_that_cannot_be_saved_fails(site, crawl, tmp_path):
    """JOBDIR would drop a request with a lambda in it, so its errback hears of it instead."""
    site.behave = lambda _: come_back_in(9000)
    request = Request(site.url("a", "/"), callback=lambda _: None)
    spider = await crawl.run([request], JOBDIR=str(tmp_path))
    assert [error.reason for error in spider.errors] == ["max_hold"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:scrapy_redis")
@pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")
@ensureDeferred
async def test_scrapy_redis_keeps_them_too(site, crawl, redis_server):
    """Under its own scheduler, the work behind a given-up key is done, and the key's is kept."""
    site.behave = lambda hit: come_back_in(9000) if hit.host == "bad" else Reply()
    good = [Request(url, priority=-5) for url in site.pages("good", 3)]
    spider = await crawl.run(
        site.pages("bad", 12) + good,
        SCHEDULER="scrapy_redis.scheduler.Scheduler",
        DUPEFILTER_CLASS="scrapy_redis.dupefilter.RFPDupeFilter",
        SCHEDULER_PERSIST=True,
        REDIS_URL=redis_server.url,
        CONCURRENT_REQUESTS=2,
    )
    assert (sorted(spider.pages), spider.errors) == (site.pages("good", 3), [])
    assert spider.stats["finish_reason"] == "polite_gave_up"
    assert redis_server.client.zcard("recorder:requests") == 12


@ensureDeferred
async def test_max_hold_can_be_switched_off(site, crawl):
    """The key is then held for however long the site asks."""
    site.behave = script(come_back_in(7300))
    spider = await crawl.run(site.pages("a", 2), POLITE_MAX_HOLD=0)
    assert (spider.errors, rests(site.hits)) == ([], about([7300, 0]))


@ensureDeferred
async def test_throttled_is_never_retried(site, crawl):
    """Not even when RETRY_EXCEPTIONS takes in every exception, and it says when to come back."""
    site.behave = lambda _: come_back_in(9000, 200)
    spider = await crawl.run(site.pages("a", 2), RETRY_EXCEPTIONS=[Exception])
    (error,) = spider.errors
    assert "retry/count" not in spider.stats
    assert not isinstance(error, IgnoreRequest)
    assert pickle.loads(pickle.dumps(error)).retry_in == about(9000)


@ensureDeferred
async def test_probes_of_a_silent_host_do_not_drain_a_small_queue(site, crawl, tmp_path):
    """Two pages with one retry each are probes for a minute, and both are still in the queue."""
    site.behave = lambda _: Reply(hang_up=True)
    spider = await crawl.run(site.pages("a", 2), JOBDIR=str(tmp_path), RETRY_TIMES=1)
    assert 8 <= len(site.hits) <= 11
    assert 60 < sum(site.gaps()) < 63
    assert (spider.stats["finish_reason"], spider.errors) == ("polite_gave_up", [])


@ensureDeferred
async def test_a_name_that_never_answered_does_not_change_the_reason(site, crawl):
    """It is more likely a dead link. Only the pages that never left are said to be "not sent"."""
    site.behave = lambda hit: Reply(hang_up=hit.host == "bad")
    urls = site.pages("bad", 70)
    spider = await crawl.run(urls + site.pages("good", 2))
    assert spider.stats["finish_reason"] == "finished"
    sent = {site.url(hit.host, hit.path) for hit in site.hits}
    unsent = {each.request.url for each in spider.failures if "not sent" in str(each.value)}
    assert unsent == set(urls) - sent != set()
