"""POLITE_KEYS gives a budget of its own to a name or to a pattern of hosts."""

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.errors import SettingError
from tests.support.crawls import Recorder
from tests.support.site import Reply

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
