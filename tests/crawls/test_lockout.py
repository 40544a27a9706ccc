"""A site's refusal locks the exit out of that key, unless it is the page that is forbidden."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.site import Reply, Site


@pytest.fixture
def site():
    with Site(proxies=2) as site:
        site.pool = [f"127.0.0.1:{port}" for port in site.ports[1:]]
        yield site


@ensureDeferred
async def test_a_403_is_retried_through_another_exit_with_no_backoff(site, crawl):
    """The exit that was refused is not used again, and every page arrives."""
    site.behave = lambda hit: Reply(403 if hit.port == site.hits[0].port else 200)
    spider = await crawl.run(site.pages("a", 4), POLITE_PROXIES=site.pool, POLITE_BACKOFF_BASE=100)
    assert len(spider.pages) == 4
    assert [hit.status for hit in site.hits] == [403, 200, 200, 200, 200]
    assert site.ports[0] not in {hit.port for hit in site.hits}


@ensureDeferred
async def test_a_403_fails_once_no_exit_is_free(site, crawl):
    """With tries to spare, the page is asked for once through each exit, and then fails."""
    site.behave = lambda _: Reply(403)
    spider = await crawl.run(site.pages("a", 1), POLITE_PROXIES=site.pool, RETRY_TIMES=9)
    assert sorted(hit.port for hit in site.hits) == sorted(site.ports[1:])
    assert [error.response.status for error in spider.errors] == [403]


@ensureDeferred
async def test_a_proxy_that_the_user_set_wins(site, crawl):
    """It gets its own login and none from the pool."""
    meta = {"proxy": f"http://me:mine@{site.pool[1]}"}
    requests = [Request(url, meta=meta) for url in site.pages("a", 3)]
    await crawl.run(requests, POLITE_PROXIES=[f"{site.pool[0]}:pool:theirs"])
    seen = [(hit.port, hit.headers["proxy-authorization"]) for hit in site.hits]
    assert seen == [(site.ports[2], "Basic bWU6bWluZQ==")] * 3


@pytest.mark.parametrize(("first", "lines"), [(403, 1), (200, 0)])
@ensureDeferred
async def test_a_403_as_first_answer_is_explained_once(site, crawl, caplog, first, lines):
    """The line shows the User-Agent that was sent, and a later 403 earns none."""
    site.behave = lambda _: Reply(first if len(site.hits) == 1 else 403)
    await crawl.run(site.pages("a", 3), USER_AGENT="mybot/1.0")
    said = [message for message in caplog.messages if "rarely a rate limit" in message]
    assert len(said) == lines
    assert all("mybot/1.0" in message for message in said)
