"""Parks the pages that wait for a robots.txt, and keeps the delays that it asks for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from scrapy import Request, signals
from scrapy.downloadermiddlewares.robotstxt import RobotsTxtMiddleware
from scrapy.http import Response
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy.components import RobotsParsers, lines_of
from scrapy_polite.config import meta
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.errors import Throttled
from scrapy_polite.hints import RobotsDelays, read_hints
from scrapy_polite.policy.state import Pace
from scrapy_polite.policy.turns import UNREAD_DELAY

# A file that has failed is asked for again after a minute. That pause doubles, up to an hour.
FIRST_RETRY, LONGEST_RETRY = 60.0, 3600.0
GOOD_FOR = 86400.0  # RFC 9309, 2.4
# A request that no page waits for must not keep a lane, or the spider open, for long.
REFRESH_TIMEOUT = 30.0


@dataclass
class Fetch:
    """One robots.txt on its way, and the pages that wait for it."""

    host: str
    netloc: str
    pages: list[Trip] = field(default_factory=list)
    is_refresh: bool = False  # no page waits, since they go by the parser from before
    old_parser: Any = None
    has_direct_page: bool = False
    has_failed: bool = False  # its latest try
    is_answered: bool = False  # with a file, or with the word that there is none
    error: Throttled | None = None  # why it was not sent


class Robots(Part):
    """Takes the place of RobotsTxtMiddleware's wait for a parser.

    Scrapy reads a robots.txt that it could not get as "allow all". So a robots.txt that fails keeps
    its last try for as long as its key's breaker waits. When we turn a robots.txt away, its pages
    are turned away with it, and the next page asks again. A file that has failed for good, or has
    grown old, is *refreshed* in the background when a page of its host comes by.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._agent: str | None = core.context.crawler.settings["ROBOTSTXT_USER_AGENT"]
        self._fetches: dict[str, Fetch] = {}
        self._delays: dict[str, dict[str, RobotsDelays]] = {}  # by host, then by port
        self._to_ask_again: set[str] = set()  # netlocs
        # By netloc, when to refresh the file, and the pause if that fails.
        self._refreshes: dict[str, tuple[float, float]] = {}
        self._unread_hosts: set[str] = set()  # whose Crawl-delay is still unknown
        if (middleware := core.engine.middleware(RobotsTxtMiddleware)) is None:
            return
        self._parsers = RobotsParsers(middleware, self._wait_for_parser)
        core.context.crawler.signals.connect(self._response_received, signals.response_received)
        # A download from a pipeline's open_spider has asked for its robots.txt before we exist.
        for netloc in self._parsers.underway():
            request = Request(f"http://{netloc}/")
            host = urlparse_cached(request).hostname or ""
            fetch = self._fetches[netloc] = Fetch(host, netloc, has_direct_page=True)
            deferred_from_coro(self._fetch(request, fetch))

    def fetch_of(self, trip: Trip) -> Fetch | None:
        """The fetch, if the trip is Scrapy's own request for a robots.txt or a redirect of it."""
        return self._fetch_of(trip.request) if self._fetches and not trip.is_scheduled else None

    def prepare(self, trip: Trip) -> None:
        """A refresh gets one try, so that its failures cannot hold the pages of its host."""
        if (fetch := self.fetch_of(trip)) and fetch.is_refresh:
            settings = self._context.crawler.settings
            trip.request.meta.update(
                dont_retry=True,
                dont_cache=not settings.getbool("HTTPCACHE_IGNORE_MISSING"),
                download_timeout=min(settings.getfloat("DOWNLOAD_TIMEOUT"), REFRESH_TIMEOUT),
            )

    def _fetch_of(self, request: Request) -> Fetch | None:
        netloc = meta.robots_netloc(request)
        return self._fetches.get(netloc) if netloc else None

    def _response_received(self, request: Request, response: Response) -> None:
        if not (fetch := self._fetch_of(request)):
            return
        status = response.status
        # A refusal, as in a block, does not say that a file which we have read is gone.
        is_absent = (
            status in (404, 410) if fetch.is_refresh else 300 <= status < 500 and status != 429
        )
        is_file = 200 <= status < 300 and status != 202
        is_challenge = read_hints(lines_of(response.headers), 0).is_challenge
        fetch.is_answered = (is_file or is_absent) and not is_challenge
        if fetch.is_answered:
            self._delays.get(fetch.host, {}).pop(fetch.netloc, None)
        if fetch.is_answered and is_file:
            delays = RobotsDelays.parse(response.body)
            self._context.journal.unreadable(delays.unreadable)
            if delays:
                self._delays.setdefault(fetch.host, {})[fetch.netloc] = delays
                visit_times = delays.visit_times_for(self._agent or meta.user_agent(request))
                if visit_times and (
                    route := self._context.route(Request(f"http://{fetch.netloc}/"))
                ):
                    self._context.journal.advice.visit_times_seen(route, visit_times)

    def floor(self, trip: Trip) -> Pace | None:
        """The least gap that robots.txt asks of the request's host, whichever key it draws on."""
        if not (self._delays or self._fetches or self._unread_hosts):
            return None
        request, host = trip.request, urlparse_cached(trip.request).hostname or ""
        if self._delays.get(host):
            agent = self._agent or meta.user_agent(request)
            if delay := max(each.delay_for(agent) or 0.0 for each in self._delays[host].values()):
                return Pace(delay, "crawl-delay")
        # A Crawl-delay counts from the request for the robots.txt that states it.
        return UNREAD_DELAY if self.fetch_of(trip) or host in self._unread_hosts else None

    async def _wait_for_parser(self, request: Request) -> Any:
        url = urlparse_cached(request)
        if url.netloc in self._to_ask_again:
            self._to_ask_again.remove(url.netloc)
            self._parsers.take(url.netloc)
        fetch = self._fetches.get(url.netloc)
        if fetch is None and self._parsers.has(request):
            due, _ = self._refreshes.setdefault(url.netloc, self._after_an_answer())
            if self._clock.seconds() < due or self._context.is_closing:
                return await self._parsers.get(request)
            fetch = self._fetches[url.netloc] = Fetch(url.hostname or "", url.netloc)
            fetch.is_refresh, fetch.old_parser = True, self._parsers.take(url.netloc)
            deferred_from_coro(self._fetch(request, fetch))
        if fetch and fetch.is_refresh:
            return fetch.old_parser
        is_first = fetch is None
        fetch = self._fetches[url.netloc] = fetch or Fetch(url.hostname or "", url.netloc)
        fetch.pages.append(trip := self._trips.of(request, Phase.IN_MIDDLEWARES))
        fetch.has_direct_page |= not trip.is_scheduled
        # Parked first, since a robots.txt from the cache can come before this returns.
        arrival = self._trips.park(trip, Phase.ROBOTS)
        if is_first:
            deferred_from_coro(self._fetch(request, fetch))
        if isinstance(parser := await arrival, Exception):
            raise parser
        return parser

    def _after_an_answer(self) -> tuple[float, float]:
        return self._clock.seconds() + GOOD_FOR, FIRST_RETRY

    async def _fetch(self, request: Request, fetch: Fetch) -> None:
        parser, failure = None, None
        try:
            await self._parsers.get(request)
            # Scrapy gives the parser only to the first caller that waited, so we ask again.
            parser = await self._parsers.get(request)
        except Exception as error:
            failure = error
        del self._fetches[fetch.netloc]
        if fetch.is_answered:
            self._unread_hosts.discard(fetch.host)
            self._refreshes[fetch.netloc] = self._after_an_answer()
        else:
            _, pause = self._refreshes.get(fetch.netloc, (0.0, FIRST_RETRY))
            due = self._clock.seconds() + pause
            self._refreshes[fetch.netloc] = due, min(2 * pause, LONGEST_RETRY)
            if fetch.is_refresh:
                self._parsers.put_back(fetch.netloc, fetch.old_parser)
                return
            self._unread_hosts.add(fetch.host)
        if fetch.error or failure:
            self._to_ask_again.add(fetch.netloc)
        elif fetch.has_failed:
            self._context.journal.robots_unreadable(fetch.netloc)
        for trip in fetch.pages:
            if fetch.error and trip.phase is Phase.ROBOTS:
                trip.error = Throttled(*fetch.error.args)
            self._trips.wake(trip, Phase.IN_MIDDLEWARES, failure or parser)
