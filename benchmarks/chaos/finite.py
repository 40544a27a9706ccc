"""A crawl of a site that has an end, so that every missing page can be counted."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from random import Random

from benchmarks.chaos.records import Ending
from benchmarks.chaos.tools import PROJECT
from benchmarks.harness.crawl import Crawl, CrawlError, Job, Settings, release_together, wait_until
from benchmarks.harness.site import Hit, Reply, Site

HOSTS, PAGES_PER_HOST, LINKS_PER_PAGE = 4, 100, 2
# The whole site takes about five seconds.
PACE: Settings = {"DOWNLOAD_DELAY": 0.04, "RANDOMIZE_DOWNLOAD_DELAY": False}
MAX_TIME = 60
REFUSED = "refused to start"


class FiniteCrawl:
    """A fault's script starts processes with this, and has it note in `endings` how they end."""

    def __init__(self, stack: ExitStack, folder: Path, random: Random) -> None:
        self.stack = stack
        self.folder = folder
        self.random = random
        self.endings: list[Ending] = []
        self._site = stack.enter_context(Site(self._answer))
        hosts = [self._site.pages(f"host{n}", PAGES_PER_HOST) for n in range(HOSTS)]
        self.start_urls = [pages[0] for pages in hosts]
        self._pages = {page for pages in hosts for page in pages}
        self._crawls: list[Crawl] = []

    def start(self, settings: Settings, workers: int = 1, spider: str = "job") -> list[Crawl]:
        urls = [] if spider == "from_redis" else self.start_urls
        job = Job({**PACE, **settings}, urls, project=PROJECT, command=["crawl", spider])
        crawls = [self.stack.enter_context(Crawl(self.folder, job)) for _ in range(workers)]
        self._crawls += crawls
        if workers > 1:
            release_together(crawls)
        else:
            crawls[0].release()  # without waiting, since its start may be refused
        return crawls

    def go_on_a_while(self) -> None:
        """Returns after about a fifth of the site, at a page that the seed picks."""
        hits = len(self._site.hits) + self.random.randint(60, 100)
        self.require(wait_until(lambda: len(self._site.hits) >= hits, MAX_TIME), "get going")

    def end(self, crawls: list[Crawl], *expected: str) -> None:
        wait_until(lambda: not any(crawl.is_running for crawl in crawls), MAX_TIME)
        missing = len(self._pages.difference(*(crawl.urls("page") for crawl in self._crawls)))
        for crawl in crawls:
            self.endings.append(Ending(_reason(crawl), missing, expected, crawl.is_running))
            crawl.kill()

    def require(self, has_happened: object, what: str) -> None:
        """A crawl that never met its fault would prove nothing."""
        if not has_happened:
            raise CrawlError(f"The crawl in {self.folder} did not {what}")

    def _answer(self, hit: Hit) -> Reply:
        """Only one page links to each, so that no second link can cover up a lost one."""
        first = int(hit.path.rpartition("/")[2]) * LINKS_PER_PAGE + 1
        links = self._site.pages(hit.host, PAGES_PER_HOST)[first : first + LINKS_PER_PAGE]
        return Reply(body="\n".join(links), latency=0.005)


def _reason(crawl: Crawl) -> str | None:
    if crawl.process.returncode and not crawl.events("ready") and "is damaged" in crawl.log:
        return REFUSED
    return next((closed.facts["reason"] for closed in crawl.events("closed")), None)
