"""Projects that lean on Scrapy's own handling of cookies, redirects, logins, bodies and errors."""

import gzip

from scrapy import FormRequest, signals
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.exceptions import StopDownload
from scrapy.http import JsonRequest

from tests.differential.project import PAGES, Project, html, on_hosts
from tests.differential.table import Table
from tests.support.site import Reply

table = Table()
# A key's last page that keeps failing is waited for, for a minute.
WAITS_A_MINUTE = {"time_limit": 80}


@table.row(items=7, shows="session=1")
class SessionCookie(Project):
    """The index sets a cookie, which pages and retries send back."""

    links = [*PAGES, "/once/503"]
    echoes = ["cookie"]

    def index(self):
        reply = super().index()
        reply.headers["Set-Cookie"] = "session=1"
        return reply


@table.row(items=9, shows="user=carol")
class CookieJars(Project):
    """Three users log in through a redirect, each with a jar of their own."""

    echoes = ["cookie"]

    def serve(self, hit):
        if hit.path.startswith("/login/"):
            return Reply(302, {"Set-Cookie": f"user={hit.path[7:]}; Path=/", "Location": "/home"})
        return super().serve(hit)

    async def start(self):
        for user in ("alice", "bob", "carol"):
            meta = {"cookiejar": user}
            yield self.request(f"/login/{user}", self.parse, meta=meta, dont_filter=True)

    def parse(self, response):
        for link in PAGES[:3]:
            yield self.request(f"{link}?{response.meta['cookiejar']}", meta=response.meta)


@table.row(items=6, shows="/page/5 n=5")
class CookiesOnEachRequest(Project):
    """Each request gives one cookie a value of its own, by argument or by header."""

    echoes = ["cookie"]

    def follow(self, link):
        if (n := link[-1]) in "135":
            return self.request(link, cookies={"n": n})
        return self.request(link, headers={"Cookie": f"n={n}"}, meta={"dont_merge_cookies": True})


@table.row(items=4, shows="c.test", has_same_traffic=False)
class Redirects(Project):
    """Redirects stay on a host, cross hosts, chain, and lead to a page that was already seen."""

    links = [
        "/redirect/301/a/one",
        "/redirect/302/b/two",
        "/redirect/307/b/redirect/308/c/three",
        "/redirect/302/b/once/503",
        "/redirect/302/a/",
    ]
    echoes = ["referer"]

    def item(self, response):
        return super().item(response, via=response.meta["redirect_urls"])


@table.row(items=1, shows="b.test")
class MetaRefresh(Project):
    """A page redirects to another host in its HTML."""

    links = ["/old"]

    def serve(self, hit):
        if hit.path == "/old":
            return html(f'<meta http-equiv="refresh" content="1; url={self.url("b:/new")}">')
        return super().serve(hit)


@table.row(items=6, errbacks=1, shows="IgnoreRequest")
class RedirectLoops(Project):
    """One loop ends at the dupefilter, and an unfiltered one at REDIRECT_MAX_TIMES."""

    links = [*PAGES, "/loop/filtered", "/loop/free"]
    config = {"REDIRECT_MAX_TIMES": 4}

    def serve(self, hit):
        return Reply(302, {"Location": hit.path}) if "loop" in hit.path else super().serve(hit)

    def follow(self, link):
        return self.request(link, dont_filter=link.endswith("free"))


@table.row(items=8, shows="Basic dXNlcjpzZWNyZXQ=", deprecated=True)
class HttpAuth(Project):
    """The login goes to its own host, also on a retry, and does not follow a redirect away."""

    http_user, http_pass = "user", "secret"
    links = [*PAGES, "/once/503", "/redirect/302/b/away"]
    echoes = ["authorization"]

    @property
    def http_auth_domain(self):
        return self.url("a:").removeprefix("http://")


@table.row(items=8, shows="Basic dXNlcjpzZWNyZXQ=")
class OwnProxy(Project):
    """Each request names a proxy with a login. The site is that proxy too."""

    links = [*PAGES, "/once/503", "/redirect/302/b/away"]
    echoes = ["proxy-authorization"]

    def follow(self, link):
        proxy = self.url("proxy:").replace("//", "//user:secret@")
        return self.request(link, meta={"proxy": proxy})


@table.row(items=7, shows="application/json", deprecated=True)
class Posts(Project):
    """Forms and JSON go to one URL with different bodies, and are retried and redirected."""

    echoes = ["content-type", "content-length"]

    def parse(self, response):
        for text in ("x", "xx", "xx"):
            yield self.request("/search", kind=FormRequest, formdata={"q": text})
            yield self.request("/search", kind=JsonRequest, data={"q": text})
        for link in ("/once/503", "/redirect/303/a/as-get", "/redirect/307/b/as-post"):
            yield self.request(link, kind=FormRequest, formdata={"q": "x"})

    def item(self, response):
        request = response.request
        return super().item(response, sent=(type(request).__name__, request.method, request.body))


@table.row(items=3, errbacks=2, shows="unpacked")
class CompressedBodies(Project):
    """Bodies are gzipped: good ones, a refusal, a corrupt one and one that unpacks too large."""

    links = ["/good/1", "/good/2", "/refused", "/corrupt", "/huge"]
    config = {"DOWNLOAD_MAXSIZE": 10_000}

    def serve(self, hit):
        if hit.path == "/":
            return self.index()
        body = gzip.compress(b"unpacked" * (10_000 if hit.path == "/huge" else 1))
        status = 429 if hit.path == "/refused" and self.visits(hit) == 1 else 200
        body = b"not gzip" if hit.path == "/corrupt" else body
        return Reply(status, {"Content-Encoding": "gzip"}, body=body)


# Twisted pools the connection of a download that it stops until the loop has closed it. Stock
# Scrapy sometimes sends another page on it, and then sends that page again.
NOT_KEPT = {"Connection": "close"}


@table.row(items=6, errbacks=3)
class MaxSize(Project):
    """Three pages are over DOWNLOAD_MAXSIZE."""

    links = [*PAGES, "/big/1", "/big/2", "/big/3"]
    config = {"DOWNLOAD_MAXSIZE": 2000}

    def serve(self, hit):
        return Reply(200, NOT_KEPT, body="x" * 3000) if "big" in hit.path else super().serve(hit)


@table.row(items=3, errbacks=3, shows="download_stopped")
class StopAtTheHeaders(Project):
    """A signal handler stops each page's download, half of them with a failure."""

    signal = signals.headers_received

    def serve(self, hit):
        return self.index() if hit.path == "/" else Reply(200, NOT_KEPT)

    def parse(self, response):
        self.crawler.signals.connect(self.stop, self.signal)
        return super().parse(response)

    def stop(self, request):
        raise StopDownload(fail=request.url[-1] in "135")

    def item(self, response):
        return {"url": response.url, "flags": response.flags}


@table.row(items=3, errbacks=3, shows="download_stopped")
class StopInTheBody(StopAtTheHeaders):
    """The same, once the first bytes of the body are in."""

    signal = signals.bytes_received


@table.row(items=7, errbacks=1, shows="dataloss", has_same_traffic=False, **WAITS_A_MINUTE)
class CutBodies(Project):
    """Two bodies end early, and the project accepts one of them."""

    links = [*PAGES, "/cut/accepted", "/cut/refused"]

    def serve(self, hit):
        if "cut" in hit.path:
            return Reply(200, {"Content-Length": "99", "Connection": "close"})
        return super().serve(hit)

    def follow(self, link):
        return self.request(link, meta={"download_fail_on_dataloss": "accepted" not in link})

    def item(self, response):
        return super().item(response, flags=response.flags)


@table.row(items=4, errbacks=5, shows="HttpError")
class ErrorStatuses(Project):
    """Some pages fail once, and others are gone, forbidden or broken for good."""

    links = [f"/always/{status}" for status in (400, 401, 500, 403, 404)]
    links += [f"host{status}:/once/{status}" for status in (408, 429, 502, 503)]


@table.row(items=6, errbacks=3, has_same_traffic=False, time_limit=1000)
class DeadEnds(Project):
    """One page outlasts its own timeout, one host hangs up, and one link has an unknown scheme."""

    links = [*PAGES, "/slow", "dead:/page/0", "gopher://a.test/"]

    def serve(self, hit):
        if hit.host == "dead":
            return Reply(hang_up=True)
        return Reply(latency=60) if hit.path == "/slow" else super().serve(hit)

    def follow(self, link):
        return self.request(link, meta={"download_timeout": 10} if "slow" in link else {})


@table.row(items=9, shows="'status': 429")
class HandlesItsOwnErrors(Project):
    """Retries are off, and the callback sees every status."""

    links = [*PAGES, "/once/429", "/once/503", "/always/403"]
    config = {"RETRY_ENABLED": False, "HTTPERROR_ALLOW_ALL": True}


@table.row(items=1, errbacks=3)
class RetryOptions(Project):
    """Requests limit their own retries, and the project retries a 404."""

    config = {"RETRY_HTTP_CODES": [404, 503]}

    def parse(self, response):
        yield self.request("/once/503", meta={"dont_retry": True})
        yield self.request("b:/once/503", meta={"max_retry_times": 0})
        yield self.request("c:/once/404")
        yield self.request("d:/once/500")


@table.row(items=6, shows="'tries': 2")
class RetriesFromTheCallback(Project):
    """The callback retries each page with Scrapy's own function, until the tries are spent."""

    def page(self, response):
        retry = get_retry_request(response.request, spider=self, reason="empty")
        yield retry or self.item(response, tries=response.meta["retry_times"])


@table.row(items=7, errbacks=1, shows="mirror.test")
class FallsBackInTheErrback(Project):
    """The errback asks a mirror for a page that is gone."""

    links = [*PAGES, "/always/404"]

    def failed(self, failure):
        super().failed(failure)
        yield self.request("mirror:/copy")


@table.row(items=5, errbacks=2, shows="IgnoreRequest", has_same_traffic=False, **WAITS_A_MINUTE)
class RobotsTxt(Project):
    """robots.txt forbids a page, is missing, is broken, fails once, or is on another host."""

    config = {"ROBOTSTXT_OBEY": True}
    links = ["/page/0", "/private", "missing:/private", "broken:/private"]
    links += ["flaky:/page/0", "moved:/page/0", "moved:/private"]

    def serve(self, hit):
        if hit.path != "/robots.txt":
            return super().serve(hit)
        if hit.host == "flaky" and self.visits(hit) == 1:
            return Reply(503)
        return {
            "missing": Reply(404),
            "broken": Reply(500),
            "moved": Reply(301, {"Location": self.url("/robots.txt")}),
        }.get(hit.host, Reply(body="User-agent: *\nDisallow: /private"))


@table.row(items=20)
class RobotsTxtOfManyHosts(RobotsTxt):
    """More hosts wait for their robots.txt than CONCURRENT_REQUESTS has places."""

    links = on_hosts(20)


@table.row(items=40, time_limit=60)
class RedirectsToLinksThatExpire(Project):
    """A quick host redirects to a slower one, with links that last for twenty of its requests."""

    links = [f"/page/{n}" for n in range(40)]
    config = {"CONCURRENT_REQUESTS": 4, "DOWNLOAD_SLOTS": {"files.test": {"delay": 1}}}

    def serve(self, hit):
        made = [each.path for each in self.world.site.hits if each.host == "a"]
        if hit.host == "files":
            return Reply(403) if hit.path not in made[-20:] else Reply()
        is_index = hit.path == "/"
        return self.index() if is_index else Reply(302, {"Location": self.url(f"files:{hit.path}")})


@table.row(items=6)
class ClosesConnectionsUnannounced(Project):
    """With retries off, a server drops every other request, each on a connection that it kept."""

    config = {"RETRY_ENABLED": False, "CONCURRENT_REQUESTS": 1}

    def serve(self, hit):
        return super().serve(hit) if len(self.world.site.hits) % 2 else Reply(hang_up=True)


@table.row(items=6, shows="'slot': 'a.test'")
class PassesOnItsSlot(Project):
    """Each page on another host is given the slot of the page that links to it."""

    links = on_hosts(6)

    def parse(self, response):
        for link in self.links:
            yield self.request(link, meta={"download_slot": response.meta["download_slot"]})

    def item(self, response):
        return super().item(response, slot=response.meta["download_slot"])


@table.row(items=100)
class ManyCredentials(Project):
    """Each page has an API key of its own, and the first answer is slow."""

    links = [f"/page/{n}" for n in range(100)]
    config = {"POLITE_KEYS": {"a.test": {"per": "header:X-Key", "rate": "1/s"}}}

    def serve(self, hit):
        return (
            Reply(body=hit.path, latency=0.3)
            if len(self.world.site.hits) == 2
            else super().serve(hit)
        )

    def follow(self, link):
        return self.request(link, headers={"X-Key": link})


test_same_as_stock = table.as_test()
