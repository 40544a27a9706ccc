import random

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite import get_retry_request
from tests.support.crawls import PAIR, RETRY, THROTTLE, Recorder
from tests.support.site import Reply, about, come_back_in, rests, script

either = pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])


@ensureDeferred
async def test_retries_wait_longer_each_time(site, crawl):
    """The wait doubles from a second, and the jitter adds less than a second."""
    site.behave = script(502, 502)
    await crawl.run(site.pages("a", 1))
    first, second = rests(site.hits)
    assert (1 < first < 2, 2 < second < 3) == (True, True)


@either
@ensureDeferred
async def test_the_backoff_follows_its_settings(site, crawl, middlewares):
    """Each retry waits its power of the factor, and DOWNLOAD_DELAY on top."""
    site.behave = script(502, 502, 502)
    settings = {"POLITE_BACKOFF_BASE": 3, "POLITE_BACKOFF_JITTER": "none", "RETRY_TIMES": 3}
    await crawl.run(
        site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares, DOWNLOAD_DELAY=0.5, **settings
    )
    assert rests(site.hits) == about([3.5, 6.5, 12.5])


@either
@ensureDeferred
async def test_nothing_waits_after_the_last_try(site, crawl, clock, middlewares):
    """The last failure is reported at once, whatever wait it asks for."""
    site.behave = script(503, 503, come_back_in(3000))
    spider = await crawl.run(
        site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares, POLITE_OVERLOAD_PAUSE=0
    )
    assert [error.response.status for error in spider.errors] == [429]
    assert clock.monotonic() == about(site.hits[-1].end)


@either
@pytest.mark.parametrize(("stated", "base"), [(30, 20), (20, 30), (0, 30), ("soon", 30)])
@ensureDeferred
async def test_the_longer_of_backoff_and_retry_after_wins(site, crawl, middlewares, stated, base):
    """Retry-After lengthens the wait, and neither a short one nor an unreadable one shortens it."""
    site.behave = script(come_back_in(stated))
    backoff = {"POLITE_BACKOFF_BASE": base, "POLITE_BACKOFF_JITTER": "none"}
    spider = await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares, **backoff)
    assert rests(site.hits) == about([30])
    assert spider.stats.get("polite/unreadable_headers", 0) == (stated == "soon")


@ensureDeferred
async def test_a_date_is_measured_against_the_sites_clock(site, crawl):
    """A Retry-After date is obeyed although the site's clock is years behind."""
    day = "Sun, 06 Nov 1994 08:49"
    site.behave = script(Reply(503, {"Date": f"{day}:07 GMT", "Retry-After": f"{day}:37 GMT"}))
    await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=RETRY)
    assert rests(site.hits) == about([30])


@ensureDeferred
async def test_a_wait_past_max_hold_ends_the_tries(site, crawl):
    """With no throttle, a retry is given up rather than sent sooner than the site asked."""
    site.behave = script(come_back_in(7201))
    spider = await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=RETRY)
    assert (len(site.hits), len(spider.errors), spider.stats["retry/max_reached"]) == (1, 1, 1)


@ensureDeferred
async def test_jitter_follows_the_seed(site, crawl, caplog):
    """Seeding the random module repeats a retry's wait, and another seed changes it."""
    caplog.set_level("DEBUG")
    spider = await crawl.run()
    for seed in (1, 1, 2):
        random.seed(seed)
        get_retry_request(Request("http://a.test/"), spider=spider)
    first, again, other = [line for line in caplog.messages if line.startswith("Backing off")]
    assert first == again != other


class Insistent(Recorder):
    options = {}

    def parse(self, response):
        if response.body:
            yield from super().parse(response)
        elif retry := get_retry_request(
            response.request, spider=self, reason="empty", **self.options
        ):
            yield retry


@pytest.mark.parametrize("middlewares", [PAIR, RETRY, THROTTLE], ids=["pair", "retry", "throttle"])
@ensureDeferred
async def test_a_callback_can_ask_for_a_delayed_retry(site, crawl, middlewares):
    """The helper's retry is counted, and waits out its backoff under either middleware."""
    site.behave = script(Reply(body=""))
    spider = await crawl.run(site.pages("a", 1), Insistent, DOWNLOADER_MIDDLEWARES=middlewares)
    assert 1 < rests(site.hits)[0] < 2
    assert (len(spider.pages), spider.stats["retry/reason_count/empty"]) == (1, 1)


@ensureDeferred
async def test_the_helper_takes_a_wait_and_scrapys_options(site, crawl):
    """It waits as long as it is told, and returns None when the given tries are spent."""

    class Spider(Insistent):
        options = {"wait": 20, "max_retry_times": 1, "stats_base_key": "empty"}

    site.behave = lambda _: Reply(body="")
    spider = await crawl.run(site.pages("a", 1), Spider)
    assert rests(site.hits) == about([20])
    assert spider.stats["empty/max_reached"] == 1


@ensureDeferred
async def test_the_helper_warns_if_nothing_will_wait(site, crawl, caplog):
    """With neither middleware on, the helper says that its retry goes at once."""
    site.behave = script(Reply(body=""))
    await crawl.run(site.pages("a", 1), Insistent, DOWNLOADER_MIDDLEWARES={})
    assert "the retry will not wait" in caplog.text


@either
@ensureDeferred
async def test_polite_delay_holds_back_one_request_once(site, crawl, middlewares):
    """The request leaves that much later, and its redirect does not wait again."""
    site.behave = script(200, Reply(302, {"Location": "/next"}))
    delayed = Request(site.url("a", "/late"), meta={"polite_delay": 30})

    class Spider(Recorder):
        def parse(self, response):
            self.responses.append(response)
            yield from [delayed] if len(self.responses) == 1 else []

    spider = await crawl.run(site.pages("a", 1), Spider, DOWNLOADER_MIDDLEWARES=middlewares)
    assert site.paths() == ["/page/0", "/late", "/next"]
    assert rests(site.hits) == about([30, 0])
    assert spider.stats["polite/wait_count/backoff"] == 1


@ensureDeferred
async def test_a_bad_polite_delay_fails_only_its_request(site, crawl):
    """The errback gets an error that names the meta key, and the crawl goes on."""
    bad = Request(site.url("a", "/bad"), meta={"polite_delay": "later"})
    spider = await crawl.run([bad, *site.pages("a", 1)])
    assert site.paths() == ["/page/0"]
    assert "polite_delay is 'later'" in str(spider.errors[0])
