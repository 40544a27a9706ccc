"""What both spiders share: where the site is, and how a failure is logged."""

from urllib.parse import urljoin

from scrapy import Request, Spider
from scrapy.spidermiddlewares.httperror import HttpError
from twisted.python.failure import Failure


class DemoSpider(Spider):
    # Set by the DemoSite extension, which learns its port only as the crawl starts.
    site_url: str

    def url_for(self, path: str) -> str:
        return urljoin(self.settings["DEMO_SITE_URL"] or self.site_url, path)

    def on_error(self, failure: Failure) -> None:
        """The errback: called once the retries are spent, or with scrapy_polite.Throttled."""
        request: Request = failure.request  # type: ignore[attr-defined]  # Scrapy adds it.
        error = failure.value
        if isinstance(error, HttpError):
            self.report_failure(request.url, f"HTTP {error.response.status}")
        else:
            self.report_failure(request.url, f"{type(error).__name__}: {error}")

    def report_failure(self, url: str, reason: str) -> None:
        self.logger.warning("Failed %s: %s", url, reason)
