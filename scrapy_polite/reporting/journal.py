"""The one place that the rest of the package reports to."""

from __future__ import annotations

import logging

from scrapy import Request
from scrapy.crawler import Crawler

from scrapy_polite.clock import Clock
from scrapy_polite.errors import Throttled
from scrapy_polite.policy.answers import Answer
from scrapy_polite.policy.settling import Notice
from scrapy_polite.policy.state import KeyState
from scrapy_polite.reporting.text import printable

logger = logging.getLogger("scrapy_polite")

_GIVE_UP_REASONS = {
    "max_hold": "it asks for a wait of %(seconds).0f s, which is past max_hold",
    "crawl-delay": "its robots.txt asks for a delay of %(seconds).0f s, which is past max_hold",
    "give_up_after": "it has been down for too long; the next probe is in %(seconds).0f s",
}


class Journal:
    def __init__(self, crawler: Crawler, clock: Clock) -> None:
        self._crawler = crawler
        self._clock = clock
        self._has_explained_403 = False

    def notice(self, key: str, notice: Notice) -> None:
        self._count(f"polite/{notice.event}/count")
        fields = {**notice._asdict(), "key": printable(key)}
        fields["after"] = f"status {notice.status}" if notice.status else "no response"
        if notice.event == "hold":
            logger.info("Holding %(key)s for %(seconds).1f s after %(after)s (%(cause)s)", fields)
        elif notice.event == "outage":
            logger.warning("%(key)s is down (%(after)s), and gets only single probes", fields)
        elif notice.event == "recovery":
            logger.info("%(key)s is back after %(seconds).0f s", fields)
        elif notice.event == "lockout":
            logger.info("Exit %(exit)s is locked out of %(key)s for %(seconds).0f s", fields)
        else:
            logger.warning("Giving up on %(key)s: " + _GIVE_UP_REASONS[notice.cause], fields)

    def answered(self, key: str, request: Request, answer: Answer, state: KeyState | None) -> None:
        """*state* is the key's once the answer is settled."""
        self._count("polite/answers")

    def first_answer_refused(self, key: str, request: Request) -> None:
        if not self._has_explained_403:
            self._has_explained_403 = True
            logger.warning(
                "The very first answer from %s is a 403. That is rarely a rate limit, so waiting "
                "will not help: the site may not want this client. The User-Agent sent was: %s",
                printable(key),
                printable((request.headers.get("User-Agent") or b"(none)").decode("latin-1")),
            )

    def waited(self, key: str, cause: str, seconds: float) -> None:
        self._count(f"polite/wait_count/{cause}")

    def throttled(self, request: Request, refusal: Throttled) -> None:
        self._count("polite/throttled/count")
        self._count(f"polite/throttled/reason_count/{refusal.reason}")
        logger.warning("Throttled: %s was %s", printable(request), refusal)

    def unreadable(self, key: str, count: int) -> None:
        if count:
            self._count("polite/unreadable_headers", count)

    def exit_set_aside(self, exit: str, why: str, seconds: float) -> None:
        self._count("polite/exit_set_aside/count")
        logger.warning("Exit %s is set aside for %.0f s: %s", exit, seconds, printable(why))

    def set_aside(self, request: Request | None, why: str, place: str) -> None:
        """A request was taken out of the shared queue for good. None if it cannot be read."""
        self._count("polite/set_aside/count")
        what = printable(request or "A request")
        logger.error("%s is set aside in %s, because %s", what, place, printable(why))

    def _count(self, name: str, count: int = 1) -> None:
        assert self._crawler.stats
        self._crawler.stats.inc_value(name, count)
