"""Projects with an HTTP cache. The first run fills the cache, and the second uses it."""

from functools import partial

from scrapy.extensions.httpcache import FilesystemCacheStorage

from tests.differential.project import BEFORE, PAGES, Middleware, Project, is_page
from tests.differential.table import Table
from tests.support.site import Reply

table = Table()
row = partial(table.row, endings=("finished", "finished"))


class Cached(Project):
    """Each page says which run fetched it."""

    @classmethod
    def configure(cls):
        return {"HTTPCACHE_ENABLED": True, "HTTPCACHE_DIR": str(cls.world.folder), **cls.config}

    def item(self, response):
        return super().item(response, run=self.world.run, cached="cached" in response.flags)


@row(items=14, errbacks=2, shows="'cached': True")
class DummyPolicy(Cached):
    """Pages, a redirect and a 404 are all replayed."""

    links = [*PAGES, "/redirect/301/b/moved", "/always/404"]


@row(items=12, shows="'cached': True")
class DbmStorage(Cached):
    """The cache is a DBM file, which one thread has open."""

    config = {"HTTPCACHE_STORAGE": "scrapy.extensions.httpcache.DbmCacheStorage"}


@row(items=14, shows="/once/503")
class FailuresAreNotStored(Cached):
    """A 503 is kept out of the cache, and the answer to its retry is replayed."""

    links = [*PAGES, "/once/503"]
    config = {"HTTPCACHE_IGNORE_HTTP_CODES": [503]}


@row(items=12, errbacks=2)
class StoredFailure(Cached):
    """A page that always answers 500 reaches the errback in both runs."""

    links = [*PAGES[:3], "/always/500", *PAGES[3:]]


@row(items=12, errbacks=2, shows="IgnoreRequest")
class IgnoreMissing(Cached):
    """The second run is offline, and also asks for two pages that were never stored."""

    @classmethod
    def configure(cls):
        return {**super().configure(), "HTTPCACHE_IGNORE_MISSING": cls.world.run == 1}

    def parse(self, response):
        yield from super().parse(response)
        if self.world.run:
            yield from map(self.request, ["/new", "b:/new"])


@row(items=12, shows="'cached': True")
class DontCache(Cached):
    """Half of the requests go round the cache."""

    def follow(self, link):
        return self.request(link, meta={"dont_cache": link[-1] in "024"})


@row(items=12, shows="'cached': True")
class Revalidation(Cached):
    """Every page is stale at once, and a 304 brings it back."""

    config = {"HTTPCACHE_POLICY": "scrapy.extensions.httpcache.RFC2616Policy"}
    cache_control = "max-age=0"
    trouble = None  # the answer to the first revalidation of one page

    def serve(self, hit):
        if hit.path == "/":
            return self.index()
        if self.trouble and hit.path == PAGES[2] and self.visits(hit) == 2:
            return self.trouble
        if hit.headers.get("if-none-match") == '"1"':
            return Reply(304, body="")
        return Reply(200, {"ETag": '"1"', "Cache-Control": self.cache_control}, body=hit.path)


@row(items=12, shows="'cached': True")
class StillFresh(Revalidation):
    """Pages within their max-age are not asked for again."""

    cache_control = "max-age=3600"


@row(items=12)
class RevalidationMeets429(Revalidation):
    """A revalidation is refused, and its retry gets the 304."""

    trouble = Reply(429)


@row(items=12)
class RevalidationMeets503(Revalidation):
    """The stale page stands in for a server error."""

    trouble = Reply(503)


@row(items=12)
class MustRevalidateMeets503(Revalidation):
    """The stale page may not stand in, so the revalidation is retried."""

    cache_control = "max-age=0, must-revalidate"
    trouble = Reply(503)


@row(items=12, has_same_traffic=False)
class RevalidationIsCutOff(Revalidation):
    """The connection drops during a revalidation."""

    trouble = Reply(hang_up=True)


class Expiring(FilesystemCacheStorage):
    def retrieve_response(self, spider, request):
        if (spider.world.run, request.url) in spider.world.database:
            return None
        return super().retrieve_response(spider, request)


class ExpireOnLeavingTheQueue(Middleware):
    def process_request(self, request):
        if is_page(request):
            self.spider.world.database.add((self.spider.world.run, request.url))


@row(items=12)
class StaleEntryExpiresInTheQueue(Revalidation):
    """An entry that could be revalidated when its request was queued is gone when it leaves."""

    config = {**Revalidation.config, "HTTPCACHE_STORAGE": Expiring}
    middlewares = {ExpireOnLeavingTheQueue: BEFORE}


@row(items=12)
class FreshEntryExpiresInTheQueue(Cached):
    """An entry that would have answered when its request was queued is gone when it leaves."""

    config = {"HTTPCACHE_STORAGE": Expiring}
    middlewares = {ExpireOnLeavingTheQueue: BEFORE}


test_same_as_stock = table.as_test()
