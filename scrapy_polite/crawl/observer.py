"""Looks on while Scrapy paces the crawl by itself, under POLITE_OBSERVE_ONLY."""

from __future__ import annotations

import logging
from collections.abc import Callable

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.http import Response
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._scrapy.components import lines_of, watch_transfers
from scrapy_polite._util.clock import LoopClock
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import Config, meta
from scrapy_polite.config.keys import Route
from scrapy_polite.crawl.cache import is_cached
from scrapy_polite.crawl.context import route_of
from scrapy_polite.hints import RobotsDelays, read_hints
from scrapy_polite.policy.answers import Answer, Kind, Reading, read
from scrapy_polite.policy.hindsight import Hindsight
from scrapy_polite.policy.state import KeyState
from scrapy_polite.reporting import tally
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.reporting.log import forgiving_guard
from scrapy_polite.reporting.reporter import Reporter

logger = logging.getLogger("scrapy_polite")


class Observer:
    """Stands in the throttle's place as a middleware, and tallies what each site said and got.

    It changes no request, and opens no store.
    """

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        self._config = config = Config.from_settings(crawler.settings).for_observing()
        self._guard = forgiving_guard("An error in scrapy-polite, whose figures may be wrong")
        self._clock = LoopClock(self._guard)
        self._journal = Journal(crawler, self._clock, config.keys)
        self._journal.tallies.is_observed = True
        self._reporter = Reporter(crawler, config, self._clock, self._journal)
        self._known = Recent[str, Hindsight](tally.MAX_KEYS)
        self._delays = Recent[str, RobotsDelays](tally.MAX_KEYS)  # by host
        self._is_watching = False
        crawler.signals.connect(self._response_received, signals.response_received)
        logger.info("POLITE_OBSERVE_ONLY is on: Scrapy paces this crawl, and we only look on")

    def process_request(self, request: Request) -> None:
        if not self._is_watching:  # only by now is the downloader whole
            self._is_watching = True
            self._guard.wrap(watch_transfers)(self._crawler, self._guard.wrap(self._departed))

    def _departed(self, request: Request) -> Callable[[Response | Exception], None] | None:
        if (route := self._route(request)) is None:
            return None
        key, now, delay = route.key, self._clock.seconds(), self._crawl_delay(route, request)
        known = self._known.get(key, Hindsight())
        self._journal.tallies.of(key, now).early += known.is_early(now, delay)
        self._known.put(key, known._replace(departed=now))

        def answered(result: Response | Exception) -> None:
            reading, took = self._read(result), self._clock.seconds() - now
            known = self._known.get(key, Hindsight()).after(reading, took, now + took)
            self._known.put(key, known)
            state = KeyState(pace=known.allowed_pace(route.nest.rules, delay))
            self._journal.answered(key, Answer(reading, "", now, took), state)

        return self._guard.wrap(answered)

    def _response_received(self, request: Request, response: Response) -> None:
        """No retry has taken this response's place, so it is the page's last."""
        if (route := self._route(request)) is None:
            return
        if netloc := meta.robots_netloc(request):
            if 200 <= response.status < 300:
                host = urlparse_cached(Request(f"http://{netloc}/")).hostname or ""
                self._delays.put(host, RobotsDelays.parse(response.body))
        elif not is_cached(response) and self._read(response).kind in tally.REFUSALS:
            self._journal.tallies.of(route.key, self._clock.seconds()).given_up += 1

    def _route(self, request: Request) -> Route | None:
        return route_of(self._config.keys, request, getattr(self._crawler.spider, meta.KEY, None))

    def _crawl_delay(self, route: Route, request: Request) -> float:
        if not (delays := self._delays.get(route.host)):
            return 0.0
        agent = self._crawler.settings["ROBOTSTXT_USER_AGENT"]
        return delays.delay_for(agent or meta.user_agent(request)) or 0.0

    def _read(self, result: Response | Exception) -> Reading:
        if isinstance(result, Exception):
            return Reading(Kind.FAILED)
        hints = read_hints(lines_of(result.headers), self._clock.seconds())
        return read(result.status, hints, self._config.overload_codes, self._config.retry_codes)
