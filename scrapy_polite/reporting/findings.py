"""Says in plain words what the failure model has concluded about a key, and says it once."""

from __future__ import annotations

import logging

from scrapy_polite._util.clock import Alarm, Clock
from scrapy_polite._util.recent import Recent
from scrapy_polite.policy.settling import Notice
from scrapy_polite.reporting.text import printable, rate
from scrapy_polite.reporting.volume import Volume

logger = logging.getLogger("scrapy_polite")

MAX_KEYS = 1000
# The next few answers can overturn a conclusion about a limit, so it has to stand for this long.
STANDS_FOR = 30.0
# A key's dead pages get a line when they reach one of these numbers, and a last one at closing.
_PAGE_COUNTS = (3, 30, 300, 3000)
_PAGES = "%d pages on %s keep failing, but the site is up. They use up their own tries."
_ABOUT_A_LIMIT = {
    "limit": "%(key)s refuses requests when we go faster, so it is kept to about %(rate)s. "
    "A faster rate is tried from time to time.",
    "lifted": "%(key)s no longer refuses a faster rate, so its learned limit is dropped.",
    "chance": "%(key)s refuses some requests at any pace. They are retried, and it is not slowed.",
}
_WARNINGS = {
    "patience": "%(key)s has failed for as long as it was worth waiting, and its pages may be at "
    "fault. Each now gets its tries, and ends with its own answer.",
    "challenge": "%(key)s answers with a challenge (status %(status)d), and has never served us a "
    "page. Waiting will not help: the site may not want this client.",
    "uplink": "Many hosts in a row give no answer, so our own connection may be down. Until one "
    "answers, new hosts get only single probes, and their pages keep their tries.",
}


class Findings:
    """The journal passes on each finding."""

    def __init__(self, clock: Clock, volume: Volume) -> None:
        self._clock = clock
        self._volume = volume
        self._dead_pages = Recent[str, int](MAX_KEYS)
        self._logged = Recent[str, set[str]](MAX_KEYS)
        self._pending: dict[str, tuple[float, Notice]] = {}  # each with the time that it is due
        self._alarm = Alarm(clock, self._log_the_due)

    def tell(self, key: str, finding: Notice) -> None:
        if finding.cause == "page":
            self._dead_pages.put(key, count := self._dead_pages.get(key, 0) + 1)
            if count in _PAGE_COUNTS and self._volume.allows("finding"):
                logger.info(_PAGES, count, printable(key))
        elif finding.cause in _WARNINGS:
            self._log(key, finding)
        else:
            due, earlier = self._pending.get(key, (0.0, None))
            if earlier is None or earlier.cause != finding.cause:
                due = self._clock.seconds() + STANDS_FOR
            self._pending[key] = due, finding
            self._alarm.ring_within(due - self._clock.seconds())

    def sum_up(self) -> None:
        self._alarm.cancel()
        while self._pending:
            key, (_, finding) = self._pending.popitem()
            if self._logged.get(key, set()).isdisjoint(_ABOUT_A_LIMIT):
                self._log(key, finding)
        for key, count in self._dead_pages.items():
            is_news = count > _PAGE_COUNTS[0] and count not in _PAGE_COUNTS
            if is_news and self._volume.allows("finding"):
                logger.info(_PAGES, count, printable(key))

    def _log_the_due(self) -> None:
        for key, (due, finding) in list(self._pending.items()):
            if (left := due - self._clock.seconds()) > 0:
                self._alarm.ring_within(left)
            else:
                del self._pending[key]
                self._log(key, finding)

    def _log(self, key: str, finding: Notice) -> None:
        logged, cause = self._logged.get(key, set()), finding.cause
        is_news = cause not in logged and (cause != "lifted" or "limit" in logged)
        if is_news and self._volume.allows("finding"):
            self._logged.put(key, logged | {cause})
            pace = rate(finding.seconds) if finding.seconds else ""
            fields = {"key": printable(key), "status": finding.status, "rate": pace}
            level = logging.WARNING if cause in _WARNINGS else logging.INFO
            logger.log(level, (_WARNINGS | _ABOUT_A_LIMIT)[cause], fields)
