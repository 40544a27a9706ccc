"""A pool under scrapy-playwright and Chromium. Workers run the crawls that need the browser."""

import json
import shutil
from base64 import b64decode, b64encode

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.exceptions import NotSupported

from tests.crawls.test_report import OFFLINE
from tests.plugins.browser_worker import SEEN
from tests.support.crawls import ADDON, PAIR
from tests.support.servers import Tinyproxy, TlsSite, free_port, require
from tests.support.site import Reply, Site
from tests.support.workers import TIME_LIMIT

LOGINS = [("anna", "first-secret"), ("bob", "second-secret")]
TOKENS = [b64encode(f"{user}:{password}".encode()).decode() for user, password in LOGINS]
IN_WORKER = "tests.plugins.browser_worker"
HANDLER = "scrapy_playwright.handler.ScrapyPlaywrightDownloadHandler"
# The last of two equal flags counts, and the proxies' address has to resolve.
FLAGS = [*OFFLINE, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture
def browse(worker):
    require("chromium", "chromium")

    def run(requests, pool, set_up=ADDON, **settings):
        middlewares = {**set_up.get("DOWNLOADER_MIDDLEWARES", {}), f"{IN_WORKER}.Witness": 1}
        done = worker(
            requests,
            **{**set_up, "DOWNLOADER_MIDDLEWARES": middlewares},
            POLITE_PROXIES=pool,
            DOWNLOAD_HANDLERS={"http": HANDLER, "https": HANDLER},
            PLAYWRIGHT_LAUNCH_OPTIONS={"executable_path": shutil.which("chromium"), "args": FLAGS},
            PLAYWRIGHT_DEFAULT_NAVIGATION_TIMEOUT=TIME_LIMIT * 1000,
            **settings,
        ).finish()
        shown = done.log + repr(done.summary)
        assert not [secret for secret in (*TOKENS, *dict(LOGINS).values()) if secret in shown]
        return done

    return run


@pytest.fixture
def site():
    """Its two proxies each demand a login, and then answer with ``site.answer``."""

    def behave(hit):
        token = dict(zip(site.ports[1:], TOKENS, strict=True)).get(hit.port)
        if hit.headers.get("proxy-authorization") != f"Basic {token}":
            return Reply(407, {"Proxy-Authenticate": 'Basic realm="proxy"'})
        return site.answer(hit)

    with Site(behave, proxies=2) as site:
        site.answer = lambda hit: Reply(body=f"through {hit.port}")
        site.pool = [entry(port, login) for port, login in zip(site.ports[1:], LOGINS, strict=True)]
        yield site


def entry(port, login):
    return f"http://{':'.join(login)}@127.0.0.1:{port}"


def in_browser(url, **meta):
    return {"url": url, "meta": {"playwright": True, **meta}}


def seen_by(done):
    return [json.loads(line.partition(SEEN)[2]) for line in done.log.splitlines() if SEEN in line]


def page_hits(site):
    """Without the browser's own requests, and the tries that were asked for a login."""
    return [hit for hit in site.hits if hit.path.startswith("/page") and hit.status != 407]


def test_a_403_is_retried_through_the_other_exit(site, browse):
    """The refused exit is locked out, and its cookie and its open page do not follow the retry."""
    first, second = site.ports[1:]
    refusal = Reply(403, {"Set-Cookie": "marked=1"}, body="refused")
    site.answer = lambda hit: refusal if hit.port == first else Reply(body="welcome")
    requests = [in_browser(url, playwright_include_page=True) for url in site.pages("a", 1)]
    done = browse(requests, site.pool, {"DOWNLOADER_MIDDLEWARES": PAIR}, COOKIES_ENABLED=False)
    assert [(hit.port, hit.status) for hit in page_hits(site)] == [(first, 403), (second, 200)]
    assert "cookie" not in page_hits(site)[1].headers
    assert [seen["text"] for seen in seen_by(done)] == ["welcome"]
    assert "playwright_context" not in seen_by(done)[0]["meta"]
    assert done.summary["stats"]["polite/lockout/count"] == 1
    assert done.summary["stats"]["playwright/context_count"] == 2


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_dead_proxy_and_a_wrong_login_are_set_aside(browse, tmp_path, scheme):
    """They cost the request no try, and the pages then arrive through a real proxy."""
    with (
        TlsSite(tmp_path) if scheme == "https" else Site() as site,
        Tinyproxy(tmp_path, *LOGINS[0]) as proxy,
        Site(lambda _: Reply(407, {"Proxy-Authenticate": 'Basic realm="proxy"'})) as strict,
    ):
        urls = [f"{scheme}://127.0.0.1:{site.ports[0]}/page/{n}" for n in range(2)]
        pool = [entry(port, LOGINS[0]) for port in (free_port(), strict.ports[0], proxy.port)]
        done = browse(
            list(map(in_browser, urls)),
            pool,
            PLAYWRIGHT_CONTEXTS={"default": {"ignore_https_errors": True}},
            RETRY_TIMES=0,
        )
    assert sorted(done.pages) == urls
    assert done.summary["stats"]["polite/exit_set_aside/count"] == 2
    assert not {"polite/hold/count", "polite/lockout/count"} & set(done.summary["stats"])
    assert scheme == "https" or all("tinyproxy" in hit.headers["via"] for hit in site.hits)
    assert not [hit for hit in site.hits if "proxy-authorization" in hit.headers]


def test_a_tunnel_that_is_refused_with_no_407_needs_retry_exceptions(browse, tmp_path):
    """Chromium hides tinyproxy's 401 to a wrong login, so the retry shows which exit is bad."""
    with TlsSite(tmp_path) as site, Tinyproxy(tmp_path, *LOGINS[1]) as proxy:
        url = f"https://127.0.0.1:{site.ports[0]}/page"
        done = browse(
            [in_browser(url)],
            [entry(proxy.port, login) for login in LOGINS],
            PLAYWRIGHT_CONTEXTS={"default": {"ignore_https_errors": True}},
            RETRY_EXCEPTIONS=["playwright.async_api.Error"],
        )
    assert done.pages == [url]
    assert done.summary["stats"]["polite/exit_set_aside/count"] == 1


def test_a_sites_own_401_is_not_about_the_proxy(site, browse):
    """The site is not given the exit's login, and the exit is not set aside."""
    challenge = Reply(401, {"WWW-Authenticate": 'Basic realm="site"'})
    site.answer = lambda hit: challenge if hit.path == "/page/1" else Reply()
    callback = f"{IN_WORKER}.mark_page"
    requests = [
        in_browser(url, playwright_page_init_callback=callback) for url in site.pages("a", 2)
    ]
    done = browse(requests, site.pool[:1])
    assert "polite/exit_set_aside/count" not in done.summary["stats"]
    assert done.log.count("The page is marked") == 2
    assert all(callback in seen["meta"] for seen in seen_by(done))
    assert {hit.path for hit in page_hits(site)} == {"/page/0", "/page/1"}
    assert not [hit for hit in site.hits if "authorization" in hit.headers]


def test_logins_that_differ_only_in_password_get_a_context_each(site, browse):
    """Two rules can use one gateway and one user name, where the password picks the country."""
    passwords = {"a": "first-secret", "b": "second-secret"}
    site.behave = lambda hit: (
        Reply()
        if "proxy-authorization" in hit.headers
        else Reply(407, {"Proxy-Authenticate": 'Basic realm="proxy"'})
    )
    rules = {
        f"{host}.test": {"proxies": [entry(site.ports[1], ("anna", password))]}
        for host, password in passwords.items()
    }
    browse([in_browser(site.url(host, "/page")) for host in passwords], None, POLITE_KEYS=rules)
    tokens = {hit.host: hit.headers["proxy-authorization"].split()[1] for hit in page_hits(site)}
    assert {host: b64decode(token).decode() for host, token in tokens.items()} == {
        host: f"anna:{password}" for host, password in passwords.items()
    }


@pytest.mark.parametrize(
    ("meta", "settings", "reason"),
    [
        ({"playwright_context": "mine"}, {}, "its own browser context"),
        ({"playwright_context_kwargs": {"user_data_dir": "profile"}}, {}, "user_data_dir"),
        ({}, {"PLAYWRIGHT_MAX_CONTEXTS": 1}, "PLAYWRIGHT_MAX_CONTEXTS"),
    ],
    ids=["context", "profile", "limit"],
)
@ensureDeferred
async def test_a_request_that_cannot_have_an_exits_context_is_refused(
    site, crawl, meta, settings, reason
):
    """Its errback gets the reason, and it never reaches a download handler."""
    request = Request(**in_browser(site.url("a", "/page"), **meta))
    [error] = (await crawl.run([request], POLITE_PROXIES=site.pool, **ADDON, **settings)).errors
    assert isinstance(error, NotSupported)
    assert reason in str(error)
    assert not [password for _, password in LOGINS if password in str(error)]
    assert not site.hits
