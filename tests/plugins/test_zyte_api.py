"""scrapy-zyte-api, in front of a mock of its API. It needs asyncio, so workers run the crawls."""

import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic
from urllib.parse import urlsplit

import pytest

from tests.support.site import Hit, Reply, Site, come_back_in, keeps_interval, script


class Extract(BaseHTTPRequestHandler):
    """Answers as if it had fetched the URL that it is asked for."""

    def do_POST(self):
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        url = urlsplit(query["url"])
        self.server.queries.append(query)
        self.server.hits.append(hit := Hit(url.hostname, url.path, monotonic()))
        reply = self.server.behave(hit)
        headers = {"Content-Type": "text/plain", **reply.headers}
        answer = {
            "url": query["url"],
            "statusCode": reply.status,
            "httpResponseBody": b64encode(reply.body.encode()).decode(),
            "httpResponseHeaders": [{"name": k, "value": v} for k, v in headers.items()],
        }
        hit.end = monotonic()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Extract) as server:
        server.hits, server.queries, server.behave = [], [], script()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def settings(api, set_up):
    return {
        **set_up,
        "ADDONS": {**set_up.get("ADDONS", {}), "scrapy_zyte_api.Addon": 500},
        "ZYTE_API_KEY": "not-a-real-key",
        "ZYTE_API_URL": f"http://127.0.0.1:{api.server_port}/",
    }


def pages(host, count):
    return [f"http://{host}/page/{n}" for n in range(count)]


def test_the_hosts_rule_binds_also_after_a_redirect(api, settings, worker):
    """A redirect keeps the first host's slot in meta, and is still paced as the second host."""
    api.behave = lambda hit: (
        Reply(302, {"Location": f"http://b.test{hit.path}"}) if hit.host == "a.test" else Reply()
    )
    rules = {"a.test": {"rate": "20/s"}, "b.test": {"rate": "4/s"}}
    done = worker(pages("a.test", 5), POLITE_KEYS=rules, **settings).finish()
    assert sorted(done.pages) == pages("b.test", 5)
    assert keeps_interval([hit for hit in api.hits if hit.host == "a.test"], 0.05)
    assert keeps_interval([hit for hit in api.hits if hit.host == "b.test"], 0.25)
    assert "No request of this run used" not in done.log


def test_the_sites_retry_after_holds_its_host(api, settings, worker):
    """A 429 that the API passes on is waited out, under the name of the host."""
    api.behave = script(come_back_in(0.5))
    done = worker(pages("a.test", 4), **settings).finish()
    refused, *later = api.hits
    assert len(done.pages) == 4
    assert all(hit.start - refused.end >= 0.5 for hit in later)
    assert not [line for line in done.log.splitlines() if "polite" in line and "api@" in line]


def test_its_fallback_handler_sends_nothing_again_by_itself(settings, worker, site):
    """A plain request whose kept connection was closed waits for its turn."""
    site.behave = script(Reply(), Reply(hang_up=True))
    plain = [{"url": url, "meta": {"zyte_api_automap": False}} for url in site.pages("a", 2)]
    assert len(worker(plain, DOWNLOAD_DELAY=0.4, **settings).finish().pages) == 2
    assert keeps_interval(site.hits, 0.4)


def test_a_request_for_the_api_is_not_sent_around_a_pool(api, settings, worker):
    """The API ignores our proxy and would pass its login on, so only other requests may leave."""
    with Site(proxies=1) as site:
        plain = {"url": site.url("b", "/plain"), "meta": {"zyte_api_automap": False}}
        pool = [f"127.0.0.1:{site.ports[1]}:anna:proxy-secret"]
        done = worker([*pages("a.test", 1), plain], POLITE_PROXIES=pool, **settings).finish()
    assert not api.queries
    assert [error["type"] for error in done.events("error")] == ["NotSupported"]
    assert [hit.port for hit in site.hits] == site.ports[1:]
    assert done.pages == [plain["url"]]
