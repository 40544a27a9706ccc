"""A wait, a quota or a Crawl-delay that the site states is kept."""

import pytest
from hypothesis import strategies as st
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import PAIR, RETRY, THROTTLE
from tests.support.examples import crawls_given
from tests.support.site import Reply, about, come_back_in, rests, script
from tests.support.world import TIMEOUT, Outcome, World

OK = Outcome()


@ensureDeferred
async def test_retry_after_holds_other_pages_for_real(site, crawl, caplog):
    """The throttle alone holds the key, and one INFO line gives the key, status and length."""
    caplog.set_level("INFO")
    site.behave = script(come_back_in(30))
    await crawl.run(site.pages("a", 3), DOWNLOADER_MIDDLEWARES=THROTTLE)
    assert rests(site.hits) == about([30, 0])
    (line,) = [record for record in caplog.records if record.getMessage().startswith("Holding")]
    assert line.levelname == "INFO"
    assert all(part in line.getMessage() for part in ("a.test", "429", " s "))


@pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])
@pytest.mark.parametrize(
    "headers", [{"Retry-After": "30"}, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "30.0"}]
)
@ensureDeferred
async def test_a_403_that_states_a_wait_is_a_rate_limit(site, crawl, middlewares, headers):
    """It is waited out and retried, although 403 is not among the retried statuses."""
    site.behave = script(Reply(403, headers))
    spider = await crawl.run(site.pages("a", 1), DOWNLOADER_MIDDLEWARES=middlewares)
    assert spider.pages == site.pages("a", 1)
    assert rests(site.hits) == about([30])


@pytest.mark.parametrize(
    ("robots", "settings", "key"),
    [
        ("Crawl-delay: 2", {"DOWNLOAD_DELAY": 1}, None),
        ("Request-rate: 5/10s", {}, None),
        ("Crawl-delay: 1", {"DOWNLOAD_DELAY": 2}, None),
        ("Crawl-delay: 2", {}, "own"),
        ("Crawl-delay: 2", {"POLITE_KEYS": {"*.test": {}}}, None),
    ],
    ids=str,
)
@ensureDeferred
async def test_crawl_delay_is_a_floor_from_the_first_page(site, crawl, robots, settings, key):
    """The slower of robots.txt and the user binds under any key, counted from robots.txt itself."""
    site.behave = lambda _: Reply(body=f"User-agent: *\n{robots}\n")
    requests = [Request(url, meta={"polite_key": key and url}) for url in site.pages("a", 3)]
    await crawl.run(requests, ROBOTSTXT_OBEY=True, **settings)
    assert site.gaps() == about([2] * 3)


@ensureDeferred
async def test_crawl_delay_binds_only_its_host(site, crawl):
    """A host with a long Crawl-delay does not slow another."""
    site.behave = lambda hit: Reply(body="User-agent: *\nCrawl-delay: 500" * (hit.host == "a"))
    requests = site.pages("a", 2) + site.pages("b", 5)
    await crawl.run(requests, ROBOTSTXT_OBEY=True)
    assert (site.gaps("a"), site.gaps("b")) == (about([500] * 2), about([0] * 5))
    assert [hit.host for hit in site.hits[-2:]] == ["a", "a"]


@pytest.mark.parametrize(("status", "tries"), [(429, 0), (503, 2), (502, 1), (403, 0), (200, 0)])
def test_retry_after_holds_the_key_on_any_try(status, tries):
    """Whatever the status and the try, the key's other requests wait as long as was asked."""
    world = World([Outcome(status, retry_after=40), OK]).send(0, tries=tries).send(1, at=1)
    assert [flight.start for flight in world.run().flights if flight.page == 1] == about([40])


def test_a_later_answer_never_shortens_a_hold():
    """Neither a success nor a shorter wait, from requests in flight, ends a stated wait."""
    outcomes = [OK, Outcome(429, 1, 100), Outcome(429, 2, 1), Outcome(200, 3), OK]
    world = World(outcomes, POLITE_MAX_LOAD=0).send_many(4).send(4, at=4).run()
    assert world.starts[:5] == about([0, 0, 0, 0, 103])


class Quota:
    """A fixed window of a minute, whose answers take varying times."""

    def __init__(self, limit, latencies):
        self.limit, self.latencies = limit, latencies
        self.counts = {}

    def __call__(self, flight):
        took = self.latencies[flight.page % len(self.latencies)]
        window = int(flight.start // 60)
        count = self.counts[window] = self.counts.get(window, 0) + 1
        quota = max(self.limit - count, 0), 60 * (window + 1) - flight.start
        return Outcome(200 if count <= self.limit else 429, took, quota=quota)


@crawls_given(20, st.integers(1, 12), st.lists(st.floats(0.01, 1), min_size=1, max_size=7))
def test_a_quota_is_used_in_full_with_no_refusal(limit, latencies):
    """With eight in flight and answers out of order, each window gets exactly its quota."""
    site = Quota(limit, latencies)
    World(site, POLITE_MAX_LOAD=0).send_many(4 * limit).run()
    assert list(site.counts.values()) == [limit] * 4


def test_a_request_that_ends_with_no_statement_still_counts():
    """The site counted it after it wrote a slower answer, whose last request is thus gone."""
    outcomes = [Outcome(quota=(2, 60)), Outcome(took=2, quota=(1, 60)), Outcome(TIMEOUT, 1), OK]
    world = World(outcomes, POLITE_MAX_LOAD=0).send_many(4).run()
    assert world.starts == about([0, 0, 0, 62, 62])


@pytest.mark.parametrize("store", ["memory", "sqlite:///{}/store.db"])
@pytest.mark.parametrize("body_takes", [0, 2])
@ensureDeferred
async def test_a_stated_wait_binds_from_its_headers(site, crawl, tmp_path, store, body_takes):
    """Nothing leaves while the refusal's body arrives, not even on a lane that was granted."""
    refusal = Reply(503, {"Retry-After": "5"}, latency=0.013, body_takes=body_takes)
    site.behave = lambda hit: (
        refusal if len(site.hits) == 20 else Reply(latency=len(site.hits) % 7 / 500)
    )
    await crawl.run(site.pages("a", 100), POLITE_STORE=store.format(tmp_path))
    heard_at = site.hits[19].start + 0.013
    assert [hit for hit in site.hits if heard_at + 0.001 < hit.start < heard_at + 5] == []
    assert len(site.hits) == 101


@ensureDeferred
async def test_a_wait_for_one_url_stops_the_key_only_until_its_status_is_known(site, crawl):
    site.behave = script(200, Reply(202, {"Retry-After": "600"}, body_takes=2))
    await crawl.run(site.pages("a", 30), DOWNLOAD_DELAY=0.01)
    assert site.hits[-1].start - site.hits[0].start < 3
