"""Says in plain words what the diagnosis has concluded about a key, and why."""

import logging

from scrapy_polite._util.recent import Recent
from scrapy_polite.policy.settling import Notice
from scrapy_polite.reporting.text import printable, rate
from scrapy_polite.reporting.volume import Volume

logger = logging.getLogger("scrapy_polite")

MAX_KEYS = 1000
# A key's dead pages get a line when they reach one of these numbers, and a last one at closing.
_PAGE_COUNTS = (3, 30, 300, 3000)
_PAGES = "%d pages on %s keep failing, but the site is up. They use up their own tries."
_MESSAGES = {
    "chance": "A few requests to %(key)s fail now and then, and the next ones succeed. "
    "They are retried, and the site is not slowed.",
    "share": "A large share of the requests to %(key)s fail (status %(status)d), "
    "so it is backed off from while that lasts.",
    "pace": "%(key)s keeps refusing requests (status %(status)d) until we wait, so it seems to "
    "have a limit. Searching for it from %(rate)s.",
    "ban": "%(key)s shuts us out for long when we are too fast (status %(status)d). "
    "Searching for its limit from below, at %(rate)s.",
    "no limit": "Going slower does not help %(key)s, so the limit that was learned is dropped.",
}


class Findings:
    """The journal passes on each finding. A repeat of a key's last one is not logged."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._dead_pages = Recent[str, int](MAX_KEYS)
        self._last = Recent[str, str](MAX_KEYS)

    def tell(self, key: str, finding: Notice) -> None:
        if finding.cause == "page":
            self._dead_pages.put(key, count := self._dead_pages.get(key, 0) + 1)
            if count in _PAGE_COUNTS and self._volume.allows("finding"):
                logger.info(_PAGES, count, printable(key))
        elif self._last.get(key) != finding.cause and self._volume.allows("finding"):
            self._last.put(key, finding.cause)
            pace = rate(finding.seconds) if finding.seconds else ""
            fields = {"key": printable(key), "status": finding.status, "rate": pace}
            logger.info(_MESSAGES[finding.cause], fields)

    def sum_up(self) -> None:
        for key, count in self._dead_pages.items():
            is_news = count > _PAGE_COUNTS[0] and count not in _PAGE_COUNTS
            if is_news and self._volume.allows("finding"):
                logger.info(_PAGES, count, printable(key))
