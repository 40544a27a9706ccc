"""Runs a project on a set-up, and compares what it got with what stock Scrapy gave it."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps

import pytest
from pytest_twisted import ensureDeferred
from scrapy import signals
from scrapy.settings import default_settings
from twisted.internet.defer import CancelledError

from tests.differential.project import BEFORE, Project, World
from tests.support.crawls import PAIR
from tests.support.site import Site

SET_UPS = ("pair", "addon", "fleet")
# These are ordinary projects, so they do not get the lean value of the other tests.
ORDINARY = {"CONCURRENT_ITEMS": default_settings.CONCURRENT_ITEMS}
HUNG = "hung"


@dataclass(frozen=True)
class Row:
    """A project, how to run it, and what stock Scrapy gives it over all runs."""

    project: type[Project]
    items: int
    errbacks: int = 0
    crashes: int = 0  # exceptions that leave a callback or a pipeline
    endings: tuple[str, ...] = ("finished",)  # one run for each
    shows: str = ""  # text in some item or errback, which proves that the row does what it says
    saves_queue: bool = False
    at_least_once: bool = False  # compare as sets, and allow crashes in work that is done again
    # The site serves the same pages as often, and each middleware sees as many requests.
    # Not so where failed requests go again, or where the crawl is cut short at some moment.
    has_same_traffic: bool = True
    set_ups: tuple[str, ...] = SET_UPS
    deprecated: bool = False
    # Virtual seconds after which a run counts as hung. With a limit of hours, a deadlock would
    # pass as soon as some timeout broke it. A row that has a reason to wait longer says so.
    time_limit: float = 20


@dataclass
class Outcome:
    items: Counter
    errbacks: Counter
    crashes: Counter
    served: Counter
    calls: Counter
    endings: tuple[str, ...]


class Table:
    """The rows of one test module."""

    def __init__(self):
        self._rows = []
        self._stock = {}

    def row(self, **fields):
        def add(project):
            self._rows.append(Row(project, **fields))
            return project

        return add

    def as_test(self):
        allow = pytest.mark.filterwarnings("ignore::scrapy.exceptions.ScrapyDeprecationWarning")
        cases = [
            pytest.param(
                row, set_up, id=f"{row.project.__name__}-{set_up}", marks=[allow] * row.deprecated
            )
            for row in self._rows
            for set_up in row.set_ups
        ]

        @pytest.mark.parametrize(("row", "set_up"), cases)
        @ensureDeferred
        async def test(row, set_up, crawl, tmp_path, request):
            """The project gets the items, errbacks and traffic that stock Scrapy gives it."""
            if row not in self._stock:
                self._stock[row] = await _run(crawl, row, {}, tmp_path / "stock")
            _check_stock(row, self._stock[row])
            ours = await _run(crawl, row, _settings(set_up, request), tmp_path / set_up)
            if differences := _differences(row, self._stock[row], ours):
                pytest.fail("\n".join([row.project.__doc__, *differences]), pytrace=False)

        return test


def _settings(set_up, request):
    if set_up == "pair":
        return {"DOWNLOADER_MIDDLEWARES": PAIR}
    settings = {"ADDONS": {"scrapy_polite.Addon": 100}}
    if set_up == "fleet":
        settings["SCHEDULER"] = "scrapy_polite.RedisScheduler"
        settings["REDIS_URL"] = request.getfixturevalue("redis_server").url
    return settings


async def _run(crawl, row, set_up, folder):
    folder.mkdir()
    if row.saves_queue:
        saving = {"SCHEDULER_PERSIST": True} if "REDIS_URL" in set_up else {"JOBDIR": str(folder)}
        set_up = {**set_up, **saving}
    crashes, calls, endings = [], [], []
    own = {**row.project.middlewares, _Bystander: BEFORE - 1}
    middlewares = {_counted(kind, calls): place for kind, place in own.items()}
    middlewares = {**set_up.get("DOWNLOADER_MIDDLEWARES", {}), **middlewares}
    with Site() as site:
        world = World(site, folder)
        project = type(row.project.__name__, (_Watched, row.project), {})
        project.world, project.crashes = world, crashes
        while len(endings) < len(row.endings) and HUNG not in endings:
            settings = {**project.configure(), **set_up, "DOWNLOADER_MIDDLEWARES": middlewares}
            endings.append(await _run_once(crawl, project, ORDINARY | settings, row.time_limit))
            world.run += 1
    served = [(hit.host, hit.path) for hit in site.hits if 200 <= hit.status < 400]
    tallies = map(_tally, (world.items, world.errbacks, crashes, served, calls))
    return Outcome(*tallies, tuple(endings))


class _Bystander:
    def process_request(self, request):
        pass


def _counted(kind, calls):
    """The middleware, noting in *calls* each request that it is given."""
    if not hasattr(kind, "process_request"):
        return kind

    @wraps(kind.process_request)
    def process_request(self, request, **more):
        calls.append(kind.__name__)
        return kind.process_request(self, request, **more)

    return type(kind.__name__, (kind,), {"process_request": process_request})


async def _run_once(crawl, project, settings, time_limit):
    """Return the reason why the crawl closed."""
    from twisted.internet import reactor

    crawler, done = crawl.start(spider=project, **settings)

    def give_up():
        crawl.close(crawler, HUNG)
        timers.append(reactor.callLater(1, done.cancel))

    timers = [reactor.callLater(time_limit, give_up)]
    try:
        await done
    except Exception:
        if timers[0].active():
            raise
    finally:
        has_hung = not timers[0].active()
        for timer in timers:
            with suppress(ValueError):  # it has fired
                timer.cancel()
    if has_hung:
        return HUNG
    project.world.items.extend(crawler.spider.left_behind())
    return crawler.stats.get_value("finish_reason")


class _Watched:
    """Connects a project's spider to its site, and records its items and crashes."""

    @classmethod
    def from_crawler(cls, crawler, **_):
        spider = super().from_crawler(crawler)
        cls.world.site.behave = spider.serve
        crawler.signals.connect(spider._scraped, signals.item_scraped)
        crawler.signals.connect(spider._crashed, signals.spider_error)
        crawler.signals.connect(spider._crashed, signals.item_error)
        return spider

    def _scraped(self, item):
        self.world.items.append(item)

    def _crashed(self, failure):
        # On the default reactor, Scrapy reports its own cancelling of an unfinished start().
        if failure.type is not CancelledError:
            self.crashes.append(failure.type.__name__)


def _tally(values):
    """Each set-up has a site of its own, so the port is left out."""
    return Counter(re.sub(r"\.test:\d+", ".test", repr(value)) for value in values)


def _check_stock(row, stock):
    got = stock.items.total(), stock.errbacks.total(), stock.crashes.total(), stock.endings
    if got != (row.items, row.errbacks, row.crashes, row.endings) or not any(
        row.shows in text for text in [*stock.items, *stock.errbacks]
    ):
        pytest.fail(f"The row is wrong about stock Scrapy, which gave {got}: {stock}", False)


def _differences(row, stock, ours):
    lines = []
    if ours.endings != stock.endings:
        lines.append(f"ended as {ours.endings}, not {stock.endings}")
    names = ["items", "errbacks"]
    if not row.at_least_once:
        names += ["crashes"] + ["served"] * row.has_same_traffic
    # A request that closing stops after the middlewares goes through them again in the next run.
    if row.has_same_traffic and row.endings == ("finished",):
        names += ["calls"]
    for name in names:
        wanted, got = getattr(stock, name), getattr(ours, name)
        if row.at_least_once:
            wanted, got = Counter(set(wanted)), Counter(set(got))
        for word, tally in (("missing", wanted - got), ("extra", got - wanted)):
            if tally:
                lines.append(f"{tally.total()} {word} {name}, such as:")
                lines += [f"    {text}" for text in sorted(tally)[:3]]
    return lines
