"""POLITE_KEYS gives a budget of its own to a name or to a pattern of hosts."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.errors import SettingError
from tests.support.crawls import ADDON, Recorder
from tests.support.site import Reply, Site, come_back_in, keeps_interval

# A second request to a key is refused, so the count of pages is the count of keys.
ONCE = {"interval": 600, "max_wait": 300}


def on(key, url):
    return Request(url, meta={"polite_key": key})


@ensureDeferred
async def test_a_pattern_makes_its_hosts_one_key(site, crawl):
    """Hosts that match share one budget, and a host that does not has its own."""
    urls = [site.url(host, "/") for host in ("a.shop", "b.shop", "other")]
    spider = await crawl.run(urls, POLITE_KEYS={"*.shop.test": ONCE})
    assert sorted(hit.host for hit in site.hits) == ["a.shop", "other"]
    assert [error.key for error in spider.errors] == ["*.shop.test"]


@ensureDeferred
async def test_a_name_spans_hosts_and_beats_the_spiders(site, crawl):
    """The spider's polite_key binds all its hosts, unless a request names another."""

    class Named(Recorder):
        polite_key = "api"

    requests = [site.url("a", "/"), site.url("b", "/"), on("files", site.url("c", "/"))]
    spider = await crawl.run(requests, Named, POLITE_KEYS={"api": ONCE, "files": ONCE})
    assert sorted(hit.host for hit in site.hits) == ["a", "c"]
    assert [error.key for error in spider.errors] == ["api"]


@ensureDeferred
async def test_a_lockout_on_one_name_leaves_another_running(site, crawl):
    """After a 403 on site.download, the same host still gets site.search."""
    site.behave = lambda hit: Reply(403, {}) if hit.path == "/file" else Reply()

    class Searcher(Recorder):
        def failed(self, failure):
            super().failed(failure)
            if len(self.failures) == 1:
                for key in ("download", "search"):
                    request = on(f"site.{key}", site.url("a", f"/{key}"))
                    yield request.replace(errback=self.failed)

    keys = {"site.download": {"lock_base": 600, "max_wait": 300}, "site.search": {"lock_base": 600}}
    first = on("site.download", site.url("a", "/file"))
    spider = await crawl.run([first], Searcher, POLITE_KEYS=keys)
    assert site.paths() == ["/file", "/search"]
    assert spider.errors[1].retry_in == pytest.approx(600, abs=30)


@ensureDeferred
async def test_an_unknown_field_suggests_the_nearest(crawl):
    """The crawl does not start, and the error names the rule and what was probably meant."""
    with pytest.raises(SettingError, match=r"maxwait .*POLITE_KEYS\['api'\].*mean max_wait\?"):
        await crawl.run(POLITE_KEYS={"api": {"maxwait": 5}})


@pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
@ensureDeferred
async def test_a_slot_keeps_its_pool_when_its_host_has_a_rule_too(crawl, set_up):
    """No request of the slot goes direct, or sooner than the slot's rule allows."""
    with Site(proxies=1) as site:
        pool = {"interval": 0.2, "proxies": [f"127.0.0.1:{site.ports[1]}"]}
        requests = [Request(url, meta={"download_slot": "vip"}) for url in site.pages("a", 3)]
        await crawl.run(requests, **set_up, POLITE_KEYS={"vip": pool, "a.test": {"rate": "99/s"}})
    assert [hit.port for hit in site.hits] == [site.ports[1]] * 3
    assert keeps_interval(site.hits, 0.2)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("rules", [{}, {"a.test": {}}], ids=["plain", "with a rule"])
@ensureDeferred
async def test_a_hosts_wait_outlives_the_knowledge_of_its_address(
    site, crawl, tmp_path, status, rules
):
    """The next run does not know the address until the host has answered again."""
    settings = {"POLITE_GROUP_BY": "ip", "POLITE_KEYS": rules, "RETRY_TIMES": 0}
    settings["POLITE_STORE"] = f"sqlite:///{tmp_path}/store.db"
    site.behave = lambda _: come_back_in(9999, status)
    for _ in range(2):
        await crawl.run(site.pages("a", 1), **settings)
    assert len(site.hits) == 1
