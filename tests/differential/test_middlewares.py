"""Projects with downloader middlewares of their own, before ours and after."""

from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.exceptions import IgnoreRequest
from scrapy.http import Response
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred, DeferredLock, DeferredSemaphore

from tests.differential.project import (
    AFTER,
    BEFORE,
    PAGES,
    Middleware,
    Project,
    is_page,
    on_hosts,
    work,
)
from tests.differential.table import Table
from tests.support.site import Reply

table = Table()


def before_and_after(middleware, **fields):
    """Add the project twice, with the middleware on either side of ours."""

    def add(project):
        for side, position in (("Before", BEFORE), ("After", AFTER)):
            body = {"middlewares": {middleware: position}, "__doc__": project.__doc__}
            table.row(**fields)(type(project.__name__ + side, (project,), body))
        return project

    return add


class Authorized(Project):
    echoes = ["authorization"]


class Sign(Middleware):
    def process_request(self, request):
        request.headers["Authorization"] = f"signed-{request.url[-1]}"


@before_and_after(Sign, items=8, shows="signed-5")
class Signs(Authorized):
    """A middleware signs each request in a header, retries and redirects included."""

    links = [*PAGES, "/once/503", "/redirect/302/b/away"]


class SignSlowly(Sign):
    async def process_request(self, request):
        await work(0.06)
        super().process_request(request)


@before_and_after(SignSlowly, items=3, shows="signed-2")
class SignsSlowly(Authorized):
    """A middleware awaits a signing service."""

    links = PAGES[:3]


class SignTheOldWay(Middleware):
    def process_request(self, request, spider):
        request.headers["Authorization"] = spider.name

    def process_response(self, request, response, spider):
        return response

    def process_exception(self, request, exception, spider):
        return None


@before_and_after(SignTheOldWay, items=6, shows="/page/5 project", deprecated=True)
class TakesTheSpider(Authorized):
    """A middleware's methods take the old ``spider`` argument."""


class Reroute(Middleware):
    def process_request(self, request):
        if is_page(request) and "//a." in request.url:
            return request.replace(url=request.url.replace("//a.", "//api.") + "?key=1")
        return None


@before_and_after(Reroute, items=6, shows="api.test/page/5?key=1")
class ReturnsARequest(Project):
    """A middleware sends pages to a scraping API instead."""


class SignACopy(Middleware):
    def process_request(self, request):
        if request.meta.pop("is_signed", False):
            return None
        headers = {"Authorization": "signed"}
        return request.replace(headers=headers, meta={"is_signed": True}, dont_filter=True)


@before_and_after(SignACopy, items=7, shows="/once/503 signed")
class ReturnsASignedCopy(Authorized):
    """A middleware returns a signed copy, and takes its mark off so that a retry is signed."""

    links = [*PAGES, "/once/503"]


class MoveTokenToHeader(Middleware):
    def process_request(self, request):
        if is_page(request):
            request.headers["Authorization"] = request.meta.pop("token")


@before_and_after(MoveTokenToHeader, items=6, shows="/page/5 secret")
class TakesFromMeta(Authorized):
    """A middleware moves a token out of meta, and would raise KeyError on a second pass."""

    def follow(self, link):
        return self.request(link, meta={"token": "secret"})


class Stub(Middleware):
    async def process_request(self, request):
        if request.url[-1] in "135":
            return Response(request.url, body=b"stub")
        return None


@before_and_after(Stub, items=6, shows="stub")
class ReturnsAResponse(Project):
    """A middleware answers half of the pages itself."""


class Reject(Middleware):
    def process_request(self, request):
        if error := {"1": IgnoreRequest, "3": ValueError, "5": OSError}.get(request.url[-1]):
            raise error


@before_and_after(Reject, items=3, errbacks=3, shows="ValueError")
class Raises(Project):
    """A middleware ignores one page, has a bug on another, and an error worth retrying on one."""


class Dedupe(Middleware):
    def process_request(self, request):
        if request.url in (seen := self.spider.world.database):
            return self.seen_before(request)
        seen.add(request.url)
        return None

    def seen_before(self, request):
        raise IgnoreRequest


@before_and_after(Dedupe, items=6, errbacks=2, shows="IgnoreRequest")
class Dedupes(Project):
    """A middleware, and not the dupefilter, ignores URLs that it has seen."""

    links = [*PAGES, *PAGES[:2]]

    def follow(self, link):
        return self.request(link, dont_filter=True)


class DedupeInADatabase(Dedupe):
    async def process_request(self, request):
        await work()
        return super().process_request(request)


@before_and_after(DedupeInADatabase, items=6, errbacks=2, shows="IgnoreRequest")
class DedupesAsync(Dedupes):
    """The middleware awaits its record of seen URLs."""


class DedupeWithAResponse(Dedupe):
    def seen_before(self, request):
        return Response(request.url, status=304)


@before_and_after(DedupeWithAResponse, items=6, errbacks=2, shows="HttpError")
class DedupesWithAResponse(Dedupes):
    """The middleware answers a URL that it has seen with a 304."""


class Budget(Middleware):
    spent = 0

    def process_request(self, request):
        self.spent += is_page(request)
        if self.spent > len(PAGES):
            raise IgnoreRequest


@before_and_after(Budget, items=6)
class CountsRequests(Project):
    """A middleware allows a number of pages, which is just enough."""


class Unrepeatable(Middleware):
    def __init__(self):
        self.sessions = DeferredSemaphore(2)

    async def process_request(self, request):
        await maybe_deferred_to_future(self.sessions.acquire())
        request.meta["passes"] = request.meta.get("passes", 0) + 1

    def process_response(self, request, response):
        self.sessions.release()
        return response


@before_and_after(Unrepeatable, items=6, shows="'passes': 1")
class BorrowsASession(Project):
    """A middleware lends each request one of two sessions, and says that it must run once."""

    def item(self, response):
        return super().item(response, passes=response.meta["passes"])


class RenewToken(Middleware):
    def process_response(self, request, response):
        if response.status == 401:
            return request.replace(headers={"Authorization": "renewed"}, dont_filter=True)
        return response


@before_and_after(RenewToken, items=6, shows="renewed")
class RepeatsAfterA401(Authorized):
    """A middleware turns each 401 into the same request with a new token."""

    def serve(self, hit):
        is_refused = hit.path != "/" and "authorization" not in hit.headers
        return Reply(401) if is_refused else super().serve(hit)


class Rescue(Middleware):
    def process_exception(self, request, exception):
        return Response(request.url, body=b"rescued")


@before_and_after(Rescue, items=7, shows="rescued")
class RescuesErrors(Project):
    """A middleware makes a response out of a download error."""

    links = [*PAGES, "dead:/page/0"]

    def serve(self, hit):
        return Reply(hang_up=True) if hit.host == "dead" else super().serve(hit)


class RetryCaptchas(RetryMiddleware):
    def process_response(self, request, response):
        if response.body == b"captcha":
            return self._retry(request, "captcha") or response
        return super().process_response(request, response)


@table.row(items=7, shows="b'/page/5'")
class OwnRetryMiddleware(Project):
    """A subclass of Scrapy's RetryMiddleware also retries pages by their body."""

    links = [*PAGES, "/once/503"]
    middlewares = {"scrapy.downloadermiddlewares.retry.RetryMiddleware": None, RetryCaptchas: 551}

    def serve(self, hit):
        is_captcha = hit.path in PAGES and self.visits(hit) == 1
        return Reply(body="captcha") if is_captcha else super().serve(hit)


class FetchToken(Middleware):
    async def process_request(self, request):
        if is_page(request):
            request.headers["Authorization"] = await self.token(request)

    async def token(self, request):
        return (await self.spider.download(self.spider.token_link(request))).body


@before_and_after(FetchToken, items=3, shows="/page/2 /token")
class DownloadsFromTheSameHost(Authorized):
    """A middleware downloads a token from the page's own host, for each page."""

    links = PAGES[:3]

    def token_link(self, request):
        return request.url.partition("/page/")[0] + "/token"


@before_and_after(FetchToken, items=18, shows="/page/0 /token")
class DownloadsFromEachOfManyHosts(DownloadsFromTheSameHost):
    """The same, on more hosts than CONCURRENT_REQUESTS has places."""

    links = on_hosts(18)


@before_and_after(FetchToken, items=18, shows="/page/0 /token")
class DownloadsFromAnotherHost(Authorized):
    """Pages on more hosts than CONCURRENT_REQUESTS has places get tokens from one login host."""

    links = on_hosts(18)

    def token_link(self, request):
        return "login:/token"


class FetchTokenOnce(FetchToken):
    def __init__(self):
        self.lock, self.known = DeferredLock(), None

    async def token(self, request):
        await maybe_deferred_to_future(self.lock.acquire())
        self.known = self.known or await super().token(request)
        self.lock.release()
        return self.known


@before_and_after(FetchTokenOnce, items=6, shows="/page/5 /token")
class DownloadsUnderALock(DownloadsFromTheSameHost):
    """The first page downloads the token, while the others wait for a lock."""

    links = PAGES


class FetchAgain(Middleware):
    async def process_response(self, request, response):
        if is_page(request):
            return response.replace(body=(await self.spider.download("/solved")).body)
        return response


@before_and_after(FetchAgain, items=6, shows="/solved")
class DownloadsOnAResponse(Project):
    """A middleware replaces each page with another download from the same host."""


class AwaitLogin(Middleware):
    async def process_request(self, request):
        if is_page(request):
            request.headers["Authorization"] = await self.spider.logged_in()


@before_and_after(AwaitLogin, items=6, shows="/page/5 /login")
class WaitsForAScheduledRequest(Authorized):
    """A middleware holds pages until a login, which it gave to the scheduler, has come back."""

    token = waiters = None

    async def logged_in(self):
        if self.waiters is None:
            self.waiters = []
            self.crawler.engine.crawl(self.request("/login", self.log_in, priority=1))
        if self.token is None:
            self.waiters.append(waiter := Deferred())
            await maybe_deferred_to_future(waiter)
        return self.token

    def log_in(self, response):
        self.token = response.body
        for waiter in self.waiters:
            waiter.callback(None)


class Number(Middleware):
    count = 0

    def process_request(self, request):
        self.count += 1
        request.headers["X-Number"] = str(self.count)


@before_and_after(Number, items=6, shows="7")
class NumbersRequests(Project):
    """A middleware gives each request the next number, and none is skipped."""

    echoes = ["x-number"]
    config = {"DOWNLOAD_DELAY": 1}

    def item(self, response):
        return {"number": response.text.split()[1]}


class ProxyWithLogin(Middleware):
    def process_request(self, request):
        request.meta["proxy"] = f"http://127.0.0.1:{self.spider.world.site.ports[0]}"
        request.headers["Proxy-Authorization"] = "Basic dXNlcjpwYXNz"


@table.row(items=6, shows="dXNlcjpwYXNz")
class LogsInToItsProxy(Project):
    """A middleware gives each request a proxy, with the login in a header."""

    middlewares = {ProxyWithLogin: BEFORE}
    echoes = ["proxy-authorization"]


class WrapInPlace(Middleware):
    def process_request(self, request):
        if is_page(request):
            request._set_url(request.url.replace("/page/", "/wrapped/page/"))


@before_and_after(WrapInPlace, items=6, shows="b'/wrapped/page/5'")
class WrapsUrls(Project):
    """A middleware wraps each URL in place, as clients of scraping APIs do."""


class SwapInToken(Middleware):
    def process_request(self, request):
        if is_page(request) and request.url not in self.spider.tokens:
            return self.spider.request(
                "/token", self.spider.renew, dont_filter=True, cb_kwargs={"page": request}
            )
        return None


@before_and_after(SwapInToken, items=6)
class SwapsInTokenRequests(Project):
    """With one place, a middleware puts a request for a token in each page's stead."""

    config = {"CONCURRENT_REQUESTS": 1}
    tokens = frozenset()

    def renew(self, response, page):
        self.tokens |= {page.url}
        yield page.replace(dont_filter=True)


class SignCopy(Middleware):
    def process_request(self, request):
        if is_page(request) and "X-Signed" not in request.headers:
            return request.replace(
                headers={"X-Signed": len(self.spider.world.site.hits)}, dont_filter=True
            )
        return None


@before_and_after(SignCopy, items=40)
class SignsCopies(Project):
    """A middleware returns a signed copy, which expires after twenty other requests."""

    links = [f"/page/{n}" for n in range(40)]
    config = {"CONCURRENT_REQUESTS": 4}

    def serve(self, hit):
        age = len(self.world.site.hits) - int(hit.headers.get("x-signed", 0))
        return Reply(403) if age > 20 else super().serve(hit)


test_same_as_stock = table.as_test()
