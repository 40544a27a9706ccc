"""The canary, redirects, bad proxies and robots.txt in an outage, in real crawls."""

import json
from collections import Counter

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import ADDON, PAIR, Component
from tests.support.site import Reply, Site, script

either_set_up = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])


def with_dead_links(site, count=6, **index):
    dead = [site.url("a", f"/dead/{n}") for n in range(count)]
    site.behave = lambda hit: (
        Reply(502) if "dead" in hit.path else Reply(body="\n".join(dead), **index)
    )
    return [site.url("a", "/")]


class Stamping(Component):
    def process_request(self, request):
        request.headers["X-Stamp"] = "seen"


@either_set_up
@ensureDeferred
async def test_no_page_is_fetched_again_behind_the_projects_back(site, crawl, set_up):
    """Dead links are told from an outage by waiting, and each ends with its real error."""
    spider = await crawl.run(with_dead_links(site), **set_up)
    assert (site.paths().count("/"), spider.stats["finish_reason"]) == (1, "finished")
    assert [error.response.status for error in spider.errors] == [502] * 6


@either_set_up
@ensureDeferred
async def test_the_users_canary_goes_through_every_middleware(site, crawl, tmp_path, set_up):
    """It reaches no callback, cache or failure file, and its success ends the waiting."""
    middlewares = {**({} if set_up else PAIR), Stamping: 990}
    spider = await crawl.run(
        with_dead_links(site),
        **set_up,
        DOWNLOADER_MIDDLEWARES=middlewares,
        HTTPCACHE_ENABLED=True,
        HTTPCACHE_DIR=str(tmp_path / "cache"),
        POLITE_CANARY=True,
    )
    assert spider.stats["polite/canary/count"] == site.paths().count("/") - 1 > 0
    assert {hit.headers["x-stamp"] for hit in site.hits} == {"seen"}
    assert (len(spider.pages), spider.stats["polite/failure/count"]) == (1, 6)


@ensureDeferred
async def test_the_canary_takes_the_pages_own_proxy(crawl):
    """It never goes direct where the project's requests do not."""
    with Site(lambda hit: Reply(200 if hit.path == "/page/0" else 502), proxies=1) as site:
        meta = {"proxy": f"http://ann:secret@127.0.0.1:{site.ports[1]}"}
        requests = [Request(url, meta=meta) for url in site.pages("a", 4)]
        await crawl.run(requests, POLITE_CANARY="/health")
    assert "/health" in site.paths()
    assert {(hit.port, "proxy-authorization" in hit.headers) for hit in site.hits} == {
        (site.ports[1], True)
    }


@pytest.mark.parametrize("set_up", [{}, ADDON, "fleet"], ids=["pair", "addon", "fleet"])
@pytest.mark.parametrize(("location", "lost"), [("/soon", 1), ("/login?next={}", 4)])
@ensureDeferred
async def test_a_redirect_to_one_place_is_waited_out(site, crawl, request, set_up, location, lost):
    """Only the pages whose callback got the notice are lost. The others are asked for again."""
    if set_up == "fleet":
        redis_url = request.getfixturevalue("redis_server").url
        set_up = {**ADDON, "SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_url}

    def behave(hit):
        is_closed = len(site.hits) > 3 and hit.start < site.hits[3].start + 25
        if is_closed and hit.path.startswith("/page"):
            return Reply(302, {"Location": location.format(hit.path)}, latency=0.02)
        return Reply(latency=0.02)

    site.behave = behave
    spider = await crawl.run(site.pages("a", 60), **set_up)
    assert len(set(site.pages("a", 60)) - set(spider.pages)) == lost
    assert len(spider.pages) == 60


@ensureDeferred
async def test_a_cookie_check_that_comes_back_is_no_block(site, crawl):
    """No page is asked for again, although every one is redirected to the same place."""

    def behave(hit):
        if hit.path.startswith("/check"):
            return Reply(302, {"Location": hit.query.partition("=")[2] + "?ok=1"}, latency=0.02)
        is_page = len(site.hits) <= 5 or hit.query == "ok=1"
        return Reply(latency=0.1) if is_page else Reply(302, {"Location": f"/check?to={hit.path}"})

    site.behave = behave
    spider = await crawl.run(site.pages("a", 60))
    assert (len(spider.pages), len(site.hits)) == (60, 5 + 55 * 3)
    assert site.hits[-1].start - site.hits[0].start < 3


@either_set_up
@ensureDeferred
async def test_a_redirects_target_is_retried_as_in_scrapy(site, crawl, set_up):
    """The first URL may be a ticket that works once, or may start a job."""
    site.behave = script(Reply(302, {"Location": "/file"}), 503, 503)
    spider = await crawl.run([site.url("a", "/ticket")], **set_up)
    assert (site.paths(), len(spider.pages)) == (["/ticket", "/file", "/file", "/file"], 1)


def with_links_that_expire(site):
    """Host b is down for its first 30 s, and takes a link from host a for only 10 s."""

    def behave(hit):
        now = hit.start - site.hits[0].start
        if hit.host == "a":
            return Reply(302, {"Location": site.url("b", f"/signed/{now:.0f}")})
        if hit.path == "/":
            return Reply()
        return Reply(503 if now < 30 else 200 if now < int(hit.path[8:]) + 10 else 403)

    site.behave = behave
    file = Request(site.url("a", "/file"), headers={"Authorization": "own"})
    return [site.url("b", "/"), file]


@either_set_up
@ensureDeferred
async def test_a_link_that_expired_in_an_outage_is_fetched_afresh(site, crawl, set_up):
    """The project sees one redirect and none of our notes, and the target sees no login."""
    requests = with_links_that_expire(site)
    _, response = (await crawl.run(requests, **set_up)).responses
    assert (site.paths().count("/file"), response.status) == (2, 200)
    assert {hit.host for hit in site.hits if "authorization" in hit.headers} == {"a"}
    assert response.meta["redirect_urls"] == [requests[1].url]
    assert not [name for name in response.meta if "polite" in name]


@ensureDeferred
async def test_an_overloaded_verdict_on_a_redirect_is_retried(site, crawl):
    """The redirect is not followed, though its cookie is kept."""

    class Judging(crawl.Recorder):
        def polite_verdict(self, response):
            return "overloaded" if response.status == 302 else None

    site.behave = script(Reply(302, {"Location": "/busy", "Set-Cookie": "session=new"}))
    spider = await crawl.run([site.url("a", "/page")], Judging)
    assert (site.paths(), spider.pages) == (["/page"] * 2, [site.url("a", "/page")])
    assert site.hits[1].headers["cookie"] == "session=new"


@ensureDeferred
async def test_the_failure_file_leaves_out_what_the_spider_handles(site, crawl, tmp_path):
    """The spider may well ask for such a page again itself."""
    site.behave = lambda hit: Reply(int(hit.path[1:4]))
    meta = {"handle_httpstatus_list": [403, 429]}
    requests = [Request(site.url(f"h{n}", f"/{n}"), meta=meta) for n in (403, 429, 430)]
    await crawl.run(requests, POLITE_FAILURES_FILE=str(path := tmp_path / "failed.jsonl"))
    assert [json.loads(line)["status"] for line in path.read_text().splitlines()] == [430]


@ensureDeferred
async def test_a_saved_queue_of_dead_pages_comes_to_an_end(site, crawl, tmp_path):
    """With nothing to compare them with, later runs spend their tries one probe at a time."""
    site.behave = lambda _: Reply(502)
    settings = {"JOBDIR": str(tmp_path)}
    requests, errors = site.pages("a", 3), []
    for _ in range(12):
        spider = await crawl.run(requests, **settings)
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
        spider = await crawl.run(site.pages("a", 40), POLITE_PROXIES=pool)
    assert (len(spider.pages), spider.stats["polite/exit_set_aside/count"]) == (40, 1)
    assert sum(hit.status == status for hit in site.hits) <= 3
    assert "polite/outage/count" not in spider.stats


@either_set_up
@ensureDeferred
async def test_robots_txt_is_the_probe_of_a_site_that_is_down(site, crawl, set_up):
    """It outlasts its tries, and no page goes before it has been read."""
    rules = Reply(body="User-agent: *\nDisallow: /page")
    site.behave = lambda hit: (
        Reply(503) if len(site.hits) <= 4 else rules if hit.path == "/robots.txt" else Reply()
    )
    await crawl.run([*site.pages("a", 6), site.url("a", "/open")], ROBOTSTXT_OBEY=True, **set_up)
    assert site.paths() == ["/robots.txt"] * 5 + ["/open"]


@pytest.mark.parametrize("refusal", [Reply(500), Reply(429), Reply(hang_up=True)], ids=str)
@ensureDeferred
async def test_a_robots_txt_that_fails_on_a_working_site_allows_all(site, crawl, caplog, refusal):
    """That is so once the patience has ended, and one warning says it."""
    site.behave = lambda hit: refusal if hit.path == "/robots.txt" else Reply()
    spider = await crawl.run(site.pages("a", 5), ROBOTSTXT_OBEY=True)
    assert len(spider.pages) == 5
    assert caplog.text.count("so all pages are allowed") == 1


@ensureDeferred
async def test_a_fresh_link_that_is_always_refused_comes_to_an_end(site, crawl):
    """The redirect that each retry gets is no success, so the key's time runs out."""
    site.behave = lambda hit: (
        Reply(302, {"Location": f"/signed/{len(site.hits)}"}) if hit.path == "/file" else Reply(503)
    )
    spider = await crawl.run([site.url("a", "/"), site.url("a", "/file")])
    assert len(spider.failures) == 2


@pytest.mark.parametrize(("method", "status"), [("DELETE", 302), ("GET", 303), ("POST", 302)])
@ensureDeferred
async def test_a_redirect_that_means_done_is_never_sent_again(site, crawl, method, status):
    """That is so however many lead to one place, and even if its status is listed."""
    site.behave = lambda hit: Reply() if hit.path == "/" else Reply(status, {"Location": "/"})
    requests = [Request(url, method=method) for url in site.pages("a", 10)]
    await crawl.run([site.url("a", "/"), *requests], RETRY_HTTP_CODES=[status])
    assert sum(path != "/" for path in site.paths()) == 10


@ensureDeferred
async def test_redirects_to_one_place_stay_within_the_projects_filters(site, crawl, tmp_path):
    """The probes do not carry an offsite redirect past allowed_domains, or leave pages saved."""

    class Confined(crawl.Recorder):
        allowed_domains = ["a.test"]

    login = Reply(302, {"Location": site.url("elsewhere", "/login")})
    site.behave = lambda hit: Reply() if hit.path == "/" else login
    urls = [site.url("a", "/"), *site.pages("a", 12)]
    spider = await crawl.run(urls, Confined, JOBDIR=str(tmp_path))
    assert {hit.host for hit in site.hits} == {"a"}
    assert (len(set(site.paths())), spider.stats["finish_reason"]) == (13, "finished")


@ensureDeferred
async def test_a_retry_from_the_source_leaves_the_targets_proxy_behind(crawl, monkeypatch):
    """The source is exempt from the proxy, which must not see its login."""
    with Site(proxies=1) as site:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{site.ports[1]}")
        monkeypatch.setenv("no_proxy", "a.test")
        await crawl.run(with_links_that_expire(site))
    assert [hit.port for hit in site.hits if hit.host == "a"] == [site.ports[0]] * 2


@pytest.mark.parametrize(
    ("location", "body", "most_sends"),
    [
        ("/index.php?threads/{}/", "ok", 1),
        ("/get?f=/page/{}", b"\1", 1),
        ("/get?f=/page/{}", "ok", 9),
    ],
    ids=["bare query", "file", "like a login"],
)
@ensureDeferred
async def test_redirects_to_real_pages_lose_none(site, crawl, location, body, most_sends):
    """Pages that cannot be told from a login's cost the patience, and are then fetched."""

    def behave(hit):
        number = hit.path.removeprefix("/page/")
        if number.isdigit() and len(site.hits) > 5:
            return Reply(302, {"Location": location.format(number)}, latency=0.02)
        return Reply(headers={"Content-Type": "application/pdf"} if body != "ok" else {}, body=body)

    site.behave = behave
    spider = await crawl.run(site.pages("a", 40), DOWNLOAD_DELAY=0.05)
    assert len(set(spider.pages)) == 40
    assert max(Counter(hit.path for hit in site.hits if "page" in hit.path).values()) <= most_sends


@pytest.mark.parametrize("host", ["a", "elsewhere"])
@ensureDeferred
async def test_a_block_keeps_its_pages_if_the_login_is_out_of_reach(site, crawl, host):
    """It is forbidden by robots.txt, or outside allowed_domains."""

    class Confined(crawl.Recorder):
        allowed_domains = ["a.test"]

    def behave(hit):
        if hit.path == "/robots.txt":
            return Reply(body="User-agent: *\nDisallow: /login")
        is_closed = len(site.hits) > 3 and hit.start < site.hits[3].start + 25
        login = site.url(host, f"/login?next={hit.path}")
        return Reply(302, {"Location": login}, latency=0.02) if is_closed else Reply(latency=0.02)

    site.behave = behave
    assert len((await crawl.run(site.pages("a", 60), Confined, ROBOTSTXT_OBEY=True)).pages) == 56
