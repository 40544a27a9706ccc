"""scrapy-zyte-api, in front of a mock of its API."""

import json
import logging
from base64 import b64encode
from urllib.parse import urlsplit

import pytest
from pytest_twisted import blockon
from scrapy import Request
from scrapy.exceptions import NotSupported

from tests.support import crawls
from tests.support.site import Hit, Reply, Site, about, come_back_in, script

# Without the `crawl` fixture, these tests are left out of the pass on the default reactor.
pytestmark = pytest.mark.skipif(
    "config.getoption('reactor') != 'asyncio'", reason="scrapy-zyte-api needs asyncio"
)


class Api:
    """Answers as if it had fetched the URL that it is asked for. Its hits are those fetches."""

    def __init__(self):
        self.hits, self.behave = [], script()

    def extract(self, call):
        url = json.loads(call.body)["url"]
        self.hits.append(hit := Hit(urlsplit(url).hostname, urlsplit(url).path, call.start))
        reply = self.behave(hit)
        headers = {"Content-Type": "text/plain; charset=utf-8", **reply.headers}
        answer = {
            "url": url,
            "statusCode": reply.status,
            "httpResponseBody": b64encode(reply.body.encode()).decode(),
            "httpResponseHeaders": [{"name": k, "value": v} for k, v in headers.items()],
        }
        return Reply(200, {"Content-Type": "application/json"}, body=json.dumps(answer))

    def starts(self, host):
        """Seconds from the first fetch of this host."""
        starts = [hit.start for hit in self.hits if hit.host == host]
        return [start - starts[0] for start in starts]


@pytest.fixture
def api():
    api = Api()
    with Site(api.extract) as server:
        api.url = f"http://127.0.0.1:{server.ports[0]}/"
        yield api


@pytest.fixture
def settings(api, set_up):
    return {
        **set_up,
        "ADDONS": {**set_up.get("ADDONS", {}), "scrapy_zyte_api.Addon": 500},
        "ZYTE_API_KEY": "not-a-real-key",
        "ZYTE_API_URL": api.url,
    }


def pages(host, count):
    return [f"http://{host}/page/{n}" for n in range(count)]


def plain(url):
    return Request(url, meta={"zyte_api_automap": False})


def test_the_hosts_rule_binds_also_after_a_redirect(api, settings, caplog):
    """A redirect keeps the first host's slot in meta, and is still paced as the second host."""
    api.behave = lambda hit: (
        Reply(302, {"Location": f"http://b.test{hit.path}"}) if hit.host == "a.test" else Reply()
    )
    rules = {"a.test": {"rate": "5/s"}, "b.test": {"rate": "1/s"}}
    spider = blockon(crawls.run(pages("a.test", 5), POLITE_KEYS=rules, **settings))
    assert sorted(spider.pages) == pages("b.test", 5)
    # From the third on, the first host is held back by its redirects that still wait.
    assert api.starts("a.test") == about([0, 0.2, 1, 2, 3])
    assert api.starts("b.test") == about([0, 1, 2, 3, 4])
    assert "No request of this run used" not in caplog.text


def test_the_sites_retry_after_holds_its_host(api, settings, caplog):
    """A 429 that the API passes on is waited out, under the name of the host."""
    caplog.set_level(logging.DEBUG)
    api.behave = script(come_back_in(30))
    spider = blockon(crawls.run(pages("a.test", 4), **settings))
    assert len(spider.pages) == 4
    assert api.starts("a.test")[1] == about(30)
    ours = "\n".join(r.getMessage() for r in caplog.records if r.name.startswith("scrapy_polite"))
    assert "Holding a.test" in ours
    assert "api@" not in ours


def test_its_fallback_handler_sends_nothing_again_by_itself(settings, site):
    """A plain request whose kept connection was closed waits for its turn."""
    site.behave = script(Reply(), Reply(hang_up=True))
    requests = [*map(plain, site.pages("a", 2))]
    assert len(blockon(crawls.run(requests, DOWNLOAD_DELAY=2, **settings)).pages) == 2
    assert site.gaps() == about([2, 2])


def test_a_request_for_the_api_is_not_sent_around_a_pool(api, settings):
    """The API ignores our proxy and would pass its login on, so only other requests may leave."""
    with Site(proxies=1) as site:
        requests = [*pages("a.test", 1), plain(site.url("b", "/plain"))]
        pool = [f"127.0.0.1:{site.ports[1]}:anna:proxy-secret"]
        spider = blockon(crawls.run(requests, POLITE_PROXIES=pool, **settings))
    assert not api.hits
    assert [type(error) for error in spider.errors] == [NotSupported]
    assert [hit.port for hit in site.hits] == site.ports[1:]
    assert spider.pages == [requests[1].url]
