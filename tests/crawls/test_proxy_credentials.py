"""A proxy's login goes to that proxy, and nowhere else."""

import logging
from base64 import b64encode
from importlib.util import find_spec

import pytest
from pytest_twisted import ensureDeferred
from scrapy.utils.defer import deferred_from_coro

from tests.support.servers import Tinyproxy, TlsSite, free_port
from tests.support.site import Reply, Site

LOGINS = [("anna", "first-secret"), ("bob", "second-secret"), ("carl", "third-secret")]
TOKENS = [b64encode(f"{user}:{password}".encode()).decode() for user, password in LOGINS]
# A 5xx could be the proxy's own, and would set a good one aside in some orders of the requests.
# The backoff is short, since tinyproxy keeps these crawls on the wall clock.
RETRIES = {"RETRY_HTTP_CODES": [409], "POLITE_BACKOFF_BASE": 0.02}
HAS_AIOHTTP_HANDLER = find_spec("scrapy.core.downloader.handlers._aiohttp") is not None

# Scrapy 2.14 sets up TLS in a way that Twisted has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:Passing method to twisted:DeprecationWarning")


def leaks(*things):
    text = repr(things)
    return [secret for secret in (*TOKENS, *dict(LOGINS).values()) if secret in text]


def files_in(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


@pytest.fixture
def proxies(tmp_path):
    with Tinyproxy(tmp_path, *LOGINS[0]) as first, Tinyproxy(tmp_path, *LOGINS[1]) as second:
        yield first.address, second.address


@pytest.fixture
def sites(tmp_path, site):
    """A plain site and a secure one, on which each page fails once and then redirects."""
    with TlsSite(tmp_path) as secure:
        for each in (site, secure):

            def behave(hit, each=each):
                if hit.path == "/end":
                    return Reply()
                is_first = each.paths().count(hit.path) == 1
                return Reply(409) if is_first else Reply(302, {"Location": "/end"})

            each.behave = behave
        yield site, secure


def urls_of(sites):
    return [f"http://127.0.0.1:{sites[0].ports[0]}/a", f"https://127.0.0.1:{sites[1].ports[0]}/a"]


def pool_of(proxies):
    return [
        f"http://anna:first%2Dsecret@{proxies[0]}",
        {"url": proxies[1], "user": "bob", "pass": "second-secret"},
        f"127.0.0.1:{free_port()}:carl:third-secret",
    ]


def check_sites(sites):
    plain, secure = sites
    assert plain.paths() == secure.paths() == ["/a", "/a", "/end"]
    assert all("tinyproxy" in hit.headers["via"] for hit in plain.hits)
    assert not leaks(plain.hits, secure.hits)


@pytest.mark.wall_clock
@ensureDeferred
async def test_logins_reach_a_real_proxy_and_nothing_else(sites, proxies, crawl, caplog, tmp_path):
    """HTTP and HTTPS pass through retries and redirects, and leave no login anywhere."""
    caplog.set_level(logging.DEBUG)
    kept = tmp_path / "kept"
    spider = await crawl.run(
        urls_of(sites),
        POLITE_PROXIES=pool_of(proxies),
        POLITE_STORE=f"sqlite:///{kept}/polite.db",
        HTTPCACHE_ENABLED=True,
        HTTPCACHE_DIR=str(kept),
        HTTPCACHE_IGNORE_HTTP_CODES=[409],
        **RETRIES,
    )
    assert len(spider.pages) == 2
    check_sites(sites)
    assert not any(f"Exit {proxy}" in caplog.text for proxy in proxies)
    requests = [(response.meta, response.request.headers) for response in spider.responses]
    assert not leaks(caplog.text, spider.stats, requests, files_in(kept))


if HAS_AIOHTTP_HANDLER:

    def test_logins_are_as_safe_with_no_reactor(sites, proxies, worker):
        """The same holds on the aiohttp handler, which puts the login into the proxy's URL."""
        done = worker(
            urls_of(sites),
            POLITE_PROXIES=pool_of(proxies),
            TWISTED_REACTOR_ENABLED=False,
            **RETRIES,
        ).finish()
        assert len(done.pages) == 2
        check_sites(sites)
        assert not leaks(done.log, done.summary)

    def test_a_refused_tunnel_shows_no_login_with_no_reactor(sites, proxies, worker):
        """aiohttp's error quotes the proxy's URL, and the log has it without the login."""
        done = worker(
            urls_of(sites)[1:],
            POLITE_PROXIES=[f"{proxies[0]}:bob:second-secret"],
            POLITE_GIVE_UP_AFTER=0.1,
            TWISTED_REACTOR_ENABLED=False,
        ).finish()
        assert [error["type"] for error in done.events("error")] == ["Throttled"]
        assert not leaks(done.log, done.summary)


@pytest.mark.wall_clock
@ensureDeferred
async def test_a_tunnel_with_a_wrong_login_is_the_proxys_fault(
    sites, proxies, crawl, caplog, monkeypatch
):
    """The exit is set aside at no cost in tries, and its login is not shown."""
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr("random.random", lambda: 0.0)  # the first usable exit
    pool = [f"{proxies[0]}:carl:third-secret", f"{proxies[1]}:bob:second-secret"]
    spider = await crawl.run(urls_of(sites)[1:], POLITE_PROXIES=pool, RETRY_TIMES=1, **RETRIES)
    assert len(spider.pages) == 1
    assert spider.stats["polite/exit_set_aside/count"] == 1
    assert not leaks(caplog.text, spider.stats)


@ensureDeferred
async def test_each_exit_sees_only_its_own_login(crawl):
    """As one request is refused from exit to exit, no login follows it, not even to direct."""
    with Site(lambda _: Reply(403), proxies=3) as site:
        first, second, bare = (f"127.0.0.1:{port}" for port in site.ports[1:])
        pool = [f"{first}:anna:first-secret", f"{second}:bob:second-secret", bare, "direct"]
        await crawl.run(site.pages("a", 1), POLITE_PROXIES=pool, RETRY_TIMES=5)
    seen = {hit.port: hit.headers.get("proxy-authorization") for hit in site.hits}
    expected = [None, f"Basic {TOKENS[0]}", f"Basic {TOKENS[1]}", None]
    assert seen == dict(zip(site.ports, expected, strict=True))


@ensureDeferred
async def test_a_saved_queue_has_no_login(crawl, tmp_path):
    """A retry and an abandoned transfer are saved with neither their proxy nor its login."""
    replies = {"a": Reply(500), "b": Reply(latency=20)}
    with Site(lambda hit: replies[hit.host], proxies=1) as site:
        crawler, done = crawl.start(
            [site.url(host, "/saved") for host in replies],
            POLITE_PROXIES=[f"127.0.0.1:{site.ports[1]}:anna:first-secret"],
            JOBDIR=str(tmp_path),
            POLITE_SHUTDOWN_GRACE=0,
        )
        await crawl.until(lambda: len(site.hits) == 2 and crawler.stats.get_value("retry/count"))
        deferred_from_coro(crawler.stop_async())
        await done
    saved = b"".join(files_in(tmp_path))
    assert saved.count(b"/saved") == 2
    assert f"127.0.0.1:{site.ports[1]}".encode() not in b"".join(
        files_in(tmp_path / "requests.queue")
    )
    assert not leaks(saved)
