"""scrapy-rotating-proxies picks the proxy, and names the download slot after it."""

import logging
from base64 import b64encode
from itertools import cycle

import pytest
from pytest_twisted import ensureDeferred

from tests.plugins.conftest import dump
from tests.support.site import Site, about, come_back_in, script

MIDDLEWARES = {
    "rotating_proxies.middlewares.RotatingProxyMiddleware": 610,
    "rotating_proxies.middlewares.BanDetectionMiddleware": 620,
}
PASSWORD = "proxy-secret"
TOKEN = b64encode(f"anna:{PASSWORD}".encode()).decode()

# Its middlewares still take the `spider` argument, which Scrapy has deprecated.
pytestmark = pytest.mark.filterwarnings(
    r"ignore:(RotatingProxy|BanDetection)Middleware\.process_\w+\(\) requires a spider argument"
)


@pytest.fixture
def site():
    with Site(proxies=3) as site:
        yield site


@pytest.fixture
def settings(site, set_up, monkeypatch):
    """Each proxy has a host name, and so a slot, of its own. They are picked in turn."""
    proxies = [f"http://anna:{PASSWORD}@proxy-{port}.test:{port}" for port in site.ports[1:]]
    turns = cycle(proxies)
    monkeypatch.setattr("rotating_proxies.expire.Proxies.get_random", lambda _: next(turns))
    middlewares = {**set_up.get("DOWNLOADER_MIDDLEWARES", {}), **MIDDLEWARES}
    return {**set_up, "DOWNLOADER_MIDDLEWARES": middlewares, "ROTATING_PROXY_LIST": proxies}


@pytest.mark.parametrize("name", ["a.test", "*.test"])
@ensureDeferred
async def test_a_rule_for_the_host_binds_over_all_proxies(site, crawl, settings, caplog, name):
    """Three proxies together keep the rate that the rule gives to the site."""
    spider = await crawl.run(site.pages("a", 7), POLITE_KEYS={name: {"rate": "1/s"}}, **settings)
    assert len(spider.pages) == 7
    assert {hit.port for hit in site.hits} == set(site.ports[1:])
    assert site.gaps() == about([1] * 6)
    assert "No request of this run used" not in caplog.text


@ensureDeferred
async def test_retry_after_holds_every_proxy(site, crawl, settings):
    """With no rule at all, a wait that one proxy was told to keep is kept by the others too."""
    site.behave = script(come_back_in(30))
    spider = await crawl.run(site.pages("a", 6), **settings)
    refused, *later = site.hits
    assert len(spider.pages) == 6
    assert {hit.port for hit in later} - {refused.port}
    assert later[0].start - refused.end == about(30)


@ensureDeferred
async def test_no_proxy_password_is_kept_or_shown(site, crawl, settings, caplog, tmp_path):
    """The proxies get the login, and our keys, log lines, stats and store do not."""
    caplog.set_level(logging.DEBUG)
    site.behave = script(200, come_back_in(30))
    store = f"sqlite:///{tmp_path}/polite.db"
    spider = await crawl.run(site.pages("a", 6), POLITE_STORE=store, **settings)
    assert len(spider.pages) == 6
    assert {hit.headers["proxy-authorization"] for hit in site.hits} == {f"Basic {TOKEN}"}
    ours = [r.getMessage() for r in caplog.records if r.name.startswith("scrapy_polite")]
    stored = dump(tmp_path / "polite.db")
    assert "a.test" in stored
    assert "proxy-" not in stored
    assert any("a.test" in line for line in ours)
    assert not any(secret in repr([ours, spider.stats, stored]) for secret in (PASSWORD, TOKEN))
