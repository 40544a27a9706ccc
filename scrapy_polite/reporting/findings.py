"""Says in plain words what the failure model has concluded about a key, and says it once."""

from __future__ import annotations

from logging import INFO, WARNING

from scrapy_polite._util.clock import Clock
from scrapy_polite._util.recent import Recent
from scrapy_polite.gate.notices import Notice
from scrapy_polite.reporting.log import LimitedLog
from scrapy_polite.reporting.text import printable, rate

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
    "answers, their pages keep their tries.",
}


class Findings:
    """Remembers what has been said of each key. The journal passes on each finding.

    A finding about a limit is pending at first, and the monitor has it logged once it has stood.
    """

    def __init__(self, clock: Clock, log: LimitedLog) -> None:
        self._clock = clock
        self._log = log
        self._dead_pages = Recent[str, int](MAX_KEYS)
        self._said = Recent[str, set[str]](MAX_KEYS)
        self._pending: dict[str, tuple[float, Notice]] = {}  # each with the time that it is due

    def tell(self, key: str, finding: Notice) -> None:
        if finding.cause == "page":
            self._dead_pages.put(key, count := self._dead_pages.get(key, 0) + 1)
            if count in _PAGE_COUNTS:
                self._log.write("finding", INFO, _PAGES, count, printable(key))
        elif finding.cause in _WARNINGS:
            self._say(key, finding)
        else:
            due, earlier = self._pending.get(key, (0.0, None))
            if earlier is None or earlier.cause != finding.cause:
                due = self._clock.seconds() + STANDS_FOR
            self._pending[key] = due, finding

    def log_settled(self) -> None:
        for key, (due, finding) in list(self._pending.items()):
            if due <= self._clock.seconds():
                del self._pending[key]
                self._say(key, finding)

    def sum_up(self) -> None:
        """At closing, a pending finding is logged unless it would contradict an earlier line."""
        for key, (_, finding) in self._pending.items():
            if self._said.get(key, set()).isdisjoint(_ABOUT_A_LIMIT):
                self._say(key, finding)
        self._pending.clear()
        for key, count in self._dead_pages.items():
            if count > _PAGE_COUNTS[0] and count not in _PAGE_COUNTS:
                self._log.write("finding", INFO, _PAGES, count, printable(key))

    def _say(self, key: str, finding: Notice) -> None:
        said, cause = self._said.get(key, set()), finding.cause
        if cause in said or (cause == "lifted" and "limit" not in said):
            return
        pace = rate(finding.seconds) if finding.seconds else ""
        fields = {"key": printable(key), "status": finding.status, "rate": pace}
        level = WARNING if cause in _WARNINGS else INFO
        if self._log.write("finding", level, (_WARNINGS | _ABOUT_A_LIMIT)[cause], fields):
            self._said.put(key, said | {cause})
