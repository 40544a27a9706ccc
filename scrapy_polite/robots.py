"""Parks the pages that wait for a robots.txt, and keeps the delays that it asks for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Response
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.httpobj import urlparse_cached
from twisted.internet.defer import Deferred

from scrapy_polite._scrapy import Engine, RobotsParsers
from scrapy_polite.errors import Throttled
from scrapy_polite.hints import RobotsDelays
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.waiting import WaitingRoom


@dataclass
class Fetch:
    """One robots.txt on its way, and the pages that wait for it."""

    host: str
    netloc: str
    pages: dict[Request, Deferred[Any]] = field(default_factory=dict)
    has_direct_page: bool = False
    is_answered: bool = False  # with a file, or with the word that there is none
    refusal: Throttled | None = None


class Robots:
    """Scrapy reads a robots.txt that it could not get as "allow all".

    So when we refuse to send one, its pages are refused with it, and the next page asks again.
    """

    def __init__(
        self, crawler: Crawler, middleware: Any, engine: Engine, room: WaitingRoom, journal: Journal
    ) -> None:
        self._engine = engine
        self._room = room
        self._journal = journal
        self._agent: str | None = crawler.settings["ROBOTSTXT_USER_AGENT"]
        self._fetches: dict[str, Fetch] = {}
        self._refusals: dict[Request, Throttled] = {}
        self._delays: dict[str, dict[str, RobotsDelays]] = {}  # by host, then by port
        self._to_ask_again: set[str] = set()
        self.unread_hosts: set[str] = set()
        self._parsers = RobotsParsers(middleware, self._wait_for_parser) if middleware else None
        # A download from a pipeline's open_spider has asked for its robots.txt before we exist.
        for netloc in self._parsers.underway() if self._parsers else ():
            request = Request(f"http://{netloc}/")
            host = urlparse_cached(request).hostname or ""
            fetch = self._fetches[netloc] = Fetch(host, netloc, has_direct_page=True)
            deferred_from_coro(self._fetch(request, fetch))

    def fetch_of(self, request: Request) -> Fetch | None:
        """The fetch, if *request* is Scrapy's own request for a robots.txt or a redirect of it."""
        if not self._fetches or not request.meta.get("dont_obey_robotstxt"):
            return None
        first_url = request.meta.get("redirect_urls", [request.url])[0]
        netloc, _, path = first_url.partition("://")[2].partition("/")
        is_ours = path == "robots.txt" and not self._engine.is_scheduled(request)
        return self._fetches.get(netloc) if is_ours else None

    def take_refusal(self, request: Request) -> Throttled | None:
        return self._refusals.pop(request, None)

    def response_received(self, request: Request, response: Response) -> None:
        if not (fetch := self.fetch_of(request)):
            return
        fetch.is_answered = response.status < 500 and response.status != 429
        if 200 <= response.status < 300:
            delays = RobotsDelays.parse(response.body)
            self._journal.unreadable(fetch.host, delays.unreadable)
            if delays:
                self._delays.setdefault(fetch.host, {})[fetch.netloc] = delays

    def crawl_delay(self, host: str, request: Request) -> float:
        if host not in self._delays:
            return 0.0
        agent = self._agent or (request.headers.get("User-Agent") or b"").decode("latin-1")
        return max(delays.delay_for(agent) or 0.0 for delays in self._delays[host].values())

    async def _wait_for_parser(self, request: Request) -> Any:
        assert self._parsers
        url = urlparse_cached(request)
        if url.netloc in self._to_ask_again:
            self._to_ask_again.remove(url.netloc)
            self._parsers.forget(request)
        fetch = self._fetches.get(url.netloc)
        if fetch is None and self._parsers.has(request):
            return await self._parsers.get(request)
        is_first = fetch is None
        if fetch is None:
            fetch = self._fetches[url.netloc] = Fetch(url.hostname or "", url.netloc)
        arrival = fetch.pages[request] = Deferred[Any]()
        fetch.has_direct_page |= not self._engine.is_scheduled(request)
        if is_first:
            deferred_from_coro(self._fetch(request, fetch))
        return await self._room.park(request, arrival)

    async def _fetch(self, request: Request, fetch: Fetch) -> None:
        assert self._parsers
        parser, failure = None, None
        try:
            await self._parsers.get(request)
            # Of those that wait on one fetch, Scrapy gives only the first the parser.
            parser = await self._parsers.get(request)
        except Exception as error:
            failure = error
        del self._fetches[fetch.netloc]
        if fetch.is_answered:
            self.unread_hosts.discard(fetch.host)
        else:
            self.unread_hosts.add(fetch.host)
        if fetch.refusal or failure:
            self._to_ask_again.add(fetch.netloc)
        for page, arrival in fetch.pages.items():
            if fetch.refusal:
                self._refusals[page] = Throttled(*fetch.refusal.args)
            if failure:
                arrival.errback(failure)
            else:
                arrival.callback(parser)
