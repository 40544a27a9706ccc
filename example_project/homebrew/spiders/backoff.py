"""Four statuses, to watch the waits grow in the log.

200 and 201 succeed. 500 is retried after about 1, 2 and 4 seconds, plus jitter, and then fails.
501 fails at once, since it is not in Scrapy's RETRY_HTTP_CODES.
"""

from collections.abc import AsyncIterator

from scrapy import Request
from scrapy.http import Response

from homebrew.spiders.base import DemoSpider


class BackoffSpider(DemoSpider):
    name = "backoff"
    custom_settings = {
        "LOG_LEVEL": "DEBUG",  # scrapy-polite logs each wait at this level.
        "RETRY_TIMES": 3,
        "POLITE_OVERLOAD_PAUSE": 0,  # A hold on the whole key would hide the backoff.
    }

    async def start(self) -> AsyncIterator[Request]:
        for status in (200, 201, 500, 501):
            yield Request(self.url_for(f"/status/{status}"), self.fetched, errback=self.on_error)

    def fetched(self, response: Response) -> None:
        self.logger.info("Fetched %s: HTTP %d", response.url, response.status)
