"""What the browser tests' workers import. It is apart from the tests, so they start sooner."""

import json
import logging
import random

SEEN = "The spider saw "
NO_TIMEOUT = 0  # the test ends a worker that hangs


class Witness:
    """A worker's middleware, outside all others. It logs what the spider is about to get."""

    @classmethod
    def from_crawler(cls, crawler):
        random.random = lambda: 0.0  # the first usable exit
        return cls()

    async def process_response(self, request, response):
        seen = {"meta": repr(request.meta), "status": response.status}
        if page := request.meta.get("playwright_page"):
            pages = [each for context in page.context.browser.contexts for each in context.pages]
            for other in pages:  # the page of an earlier try must not stay open
                if other is not page and not other.is_closed():
                    await other.wait_for_event("close", timeout=NO_TIMEOUT)
            seen["text"] = await page.inner_text("body", timeout=NO_TIMEOUT)
        logging.getLogger(__name__).info("%s%s", SEEN, json.dumps(seen))
        return response

    def process_exception(self, request, exception):
        seen = {"meta": repr(request.meta), "error": str(exception)}
        logging.getLogger(__name__).info("%s%s", SEEN, json.dumps(seen))


async def mark_page(page, request):
    logging.getLogger(__name__).info("The page is marked")
