"""A proxy that is itself at fault is set aside, and no request ever goes around the pool."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.core.downloader.handlers.http11 import HTTP11DownloadHandler
from scrapy.exceptions import NotSupported

from scrapy_polite.errors import SettingError
from tests.support.servers import free_port
from tests.support.site import Reply, Site
from tests.support.world import Outcome, World


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.0)  # the first usable exit
    with Site(proxies=2) as site:
        site.pool = [f"127.0.0.1:{port}" for port in site.ports[1:]]
        yield site


@pytest.mark.parametrize("fault", ["dead", "407"])
@ensureDeferred
async def test_a_faulty_proxy_is_set_aside_for_all_keys(site, crawl, fault):
    """It costs no try and no hold, and a host that comes later never meets it."""
    bad = f"127.0.0.1:{free_port()}" if fault == "dead" else site.pool[0]
    links = "\n".join(site.pages("b", 2))
    site.behave = lambda hit: Reply(407) if hit.port == site.ports[1] else Reply(body=links)
    spider = await crawl.run(site.pages("a", 2), POLITE_PROXIES=[bad, site.pool[1]], RETRY_TIMES=0)
    assert len(spider.pages) == 4
    assert spider.stats["downloader/request_count"] == 5
    assert spider.stats["polite/exit_set_aside/count"] == 1
    assert not {"polite/hold/count", "polite/lockout/count"} & set(spider.stats)


@ensureDeferred
async def test_a_proxy_that_hangs_up_is_set_aside(site, crawl):
    """An error that might be the site's counts against the proxy once another exit works."""
    site.behave = lambda hit: Reply(hang_up=hit.port == site.ports[1])
    random_draw = iter([0.0, 0.0])
    crawl_settings = {"POLITE_PROXIES": site.pool, "RETRY_TIMES": 5}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("random.random", lambda: next(random_draw, 0.9))
        spider = await crawl.run(site.pages("a", 1), **crawl_settings)
    assert len(spider.pages) == 1
    assert spider.stats["polite/exit_set_aside/count"] == 1


@ensureDeferred
async def test_a_dead_pool_fails_visibly(site, crawl):
    """Every request ends in an errback, none goes direct, and the site is not blamed."""
    pool = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    spider = await crawl.run(site.pages("a", 5), POLITE_PROXIES=pool)
    assert [error.reason for error in spider.errors] == ["no_exit"] * 5
    assert "polite/outage/count" not in spider.stats
    assert not site.hits


def test_a_dead_pool_is_probed_early():
    """With no other exit left, a proxy is tried again after a second and not after lock_base."""
    world = World([Outcome(407), Outcome()], POLITE_PROXIES=["p.test:1"]).send(0).run()
    assert world.starts == pytest.approx([0, 1], abs=0.1)


class OwnHandler(HTTP11DownloadHandler):
    pass


@pytest.mark.parametrize("handlers", [{}, {"http": OwnHandler, "https": None}])
@ensureDeferred
async def test_socks_is_refused_by_a_handler_without_it(crawl, handlers):
    """The crawl does not start, and the error says what to do."""
    with pytest.raises(SettingError, match=r"SOCKS proxy 127\.0\.0\.1:1.*DOWNLOAD_HANDLERS"):
        await crawl.run(POLITE_PROXIES=["socks5://127.0.0.1:1"], DOWNLOAD_HANDLERS=handlers)


class UsePlaywright:
    def process_request(self, request):
        request.meta.update(playwright=True, playwright_context="mine")


@pytest.mark.parametrize("position", [100, 990])
@ensureDeferred
async def test_a_browser_context_of_ones_own_is_refused_under_a_pool(site, crawl, position):
    """It would ignore the exit, so the request fails, whichever middleware asked for it."""
    middlewares = {**crawl.PAIR, UsePlaywright: position}
    spider = await crawl.run(
        [Request(site.url("a", "/"))], POLITE_PROXIES=site.pool, DOWNLOADER_MIDDLEWARES=middlewares
    )
    assert [type(error) for error in spider.errors] == [NotSupported]
    assert "names its own browser context" in str(spider.errors[0])
    assert not site.hits
