"""The canary, bad proxies and robots.txt after an outage, in real crawls."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import ADDON, PAIR
from tests.support.site import Reply, Site, script

either_set_up = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])


def with_dead_links(site, count=6, **index):
    dead = [site.url("a", f"/dead/{n}") for n in range(count)]
    site.behave = lambda hit: (
        Reply(502) if "dead" in hit.path else Reply(body="\n".join(dead), **index)
    )
    return [site.url("a", "/")]


@either_set_up
@ensureDeferred
async def test_the_canary_is_seen_only_by_the_site(site, crawl, caplog, tmp_path, set_up):
    """It is counted in its stat, and reaches no callback, no cache and no saved file."""
    caplog.set_level("INFO")
    cache = {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(tmp_path / "cache")}
    spider = await crawl.run(with_dead_links(site), **set_up, **cache, JOBDIR=str(tmp_path / "job"))
    canaries = site.paths().count("/") - 1
    assert spider.stats["polite/canary/count"] == canaries > 0
    assert spider.stats["downloader/request_count"] == len(site.hits) - canaries
    assert (len(spider.pages), spider.stats["finish_reason"]) == (1, "finished")
    assert [error.response.status for error in spider.errors] == [502] * 6
    assert "pages on a.test keep failing, but the site is up" in caplog.text
    assert "http://" not in (tmp_path / "job" / "polite-state.jsonl").read_text()


@pytest.mark.parametrize("why", ["switched off", "POST", "from a CDN"])
@ensureDeferred
async def test_some_pages_are_never_fetched_again(site, crawl, why):
    """With no canary, the waiting pages are the probes."""
    (url,) = with_dead_links(site, headers={"Age": "7"} if why == "from a CDN" else {})
    request = Request(url, method="POST" if why == "POST" else "GET")
    await crawl.run([request], POLITE_CANARY=why != "switched off", POLITE_GIVE_UP_AFTER=0.3)
    assert site.paths().count("/") == 1


@ensureDeferred
async def test_a_canary_from_a_cdn_proves_nothing(site, crawl):
    """The site stays down, and the pages keep their tries until it is really back."""
    cached = Reply(headers={"CF-Cache-Status": "HIT"})
    site.behave = script(200, 521, 521, cached, 521, 521)
    spider = await crawl.run(site.pages("a", 4), RETRY_TIMES=1, POLITE_BACKOFF_BASE=0.5)
    assert sorted(spider.pages) == site.pages("a", 4)
    assert (spider.stats["polite/outage/count"], spider.stats["retry/count"]) == (1, 2)


@ensureDeferred
async def test_the_canary_leaves_with_fresh_cookies(site, crawl):
    """An old session would make the site refuse it."""
    site.behave = script(200, Reply(502, {"Set-Cookie": "session=new"}), 502)
    await crawl.run(site.pages("a", 4), DOWNLOAD_DELAY=0.02)
    assert (site.hits[3].path, site.hits[3].headers["cookie"]) == (site.paths()[0], "session=new")


@ensureDeferred
async def test_a_saved_queue_of_dead_pages_comes_to_an_end(site, crawl, tmp_path):
    """With nothing to compare them with, later runs spend their tries one probe at a time."""
    site.behave = lambda _: Reply(502)
    settings = {"JOBDIR": str(tmp_path), "POLITE_GIVE_UP_AFTER": 0.04, "RETRY_TIMES": 1}
    requests, errors = site.pages("a", 3), []
    for _ in range(12):
        spider = await crawl.run(requests, **settings, POLITE_BACKOFF_BASE=0)
        requests, errors = [], errors + spider.errors
        if spider.stats["finish_reason"] == "finished":
            break
    assert [error.response.status for error in errors] == [502] * 3


@pytest.mark.parametrize("status", [502, 503])
@pytest.mark.parametrize("works_at_first", [False, True])
@ensureDeferred
async def test_a_proxy_that_answers_5xx_itself_is_set_aside(crawl, status, works_at_first):
    """No page is lost, and it is the only one that is set aside."""

    def behave(hit):
        is_bad = hit.port == site.ports[1] and not (works_at_first and len(site.hits) < 15)
        return Reply(status if is_bad else 200)

    with Site(behave, proxies=3) as site:
        pool = [f"127.0.0.1:{port}" for port in site.ports[1:]]
        spider = await crawl.run(site.pages("a", 80), POLITE_PROXIES=pool)
    assert (len(spider.pages), spider.stats["polite/exit_set_aside/count"]) == (80, 1)
    assert sum(hit.status == status for hit in site.hits) <= 3
    assert "polite/outage/count" not in spider.stats


@either_set_up
@ensureDeferred
async def test_robots_txt_is_asked_for_again_after_an_outage(site, crawl, set_up):
    """Only the probe that finds the site back can go before it."""
    rules = Reply(body="User-agent: *\nDisallow: /page")
    site.behave = lambda hit: (
        Reply(503) if len(site.hits) <= 4 else rules if hit.path == "/robots.txt" else Reply()
    )
    await crawl.run([*site.pages("a", 6), site.url("a", "/open")], ROBOTSTXT_OBEY=True, **set_up)
    served = [hit.path for hit in site.hits if hit.status == 200]
    assert served[1] == "/robots.txt"
    assert "/open" in served
    assert not [path for path in served[1:] if path.startswith("/page")]


@ensureDeferred
async def test_a_robots_txt_that_fails_on_a_working_site_allows_all(site, crawl, caplog):
    """It is asked for once more, and then there is one warning."""
    site.behave = lambda hit: Reply(500 if hit.path == "/robots.txt" else 200)
    spider = await crawl.run(site.pages("a", 5), ROBOTSTXT_OBEY=True, DOWNLOADER_MIDDLEWARES=PAIR)
    assert (len(spider.pages), site.paths().count("/robots.txt")) == (5, 4)
    assert caplog.text.count("fails although the site is up") == 1
