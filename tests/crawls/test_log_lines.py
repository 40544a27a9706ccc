"""The log, the stats and the signals say why a crawl is waiting."""

import logging
import re
import sqlite3
import threading

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request, Spider
from scrapy.core.scheduler import Scheduler
from scrapy.utils.test import get_crawler
from twisted.internet.task import Clock

from scrapy_polite import Throttle, signals
from scrapy_polite.config import Config
from scrapy_polite.config.keys import Keys
from scrapy_polite.gate.notices import Notice
from scrapy_polite.policy.answers import Answer, Kind, Reading
from scrapy_polite.policy.state import Hold
from scrapy_polite.reporting import board, log, tally
from scrapy_polite.reporting.journal import MAX_THROTTLED_LINES, Journal
from scrapy_polite.reporting.text import duration
from scrapy_polite.stores.memory import MemoryStore
from scrapy_polite.stores.sqlite import SqliteBackend
from tests.support.crawls import ADDON, Recorder
from tests.support.site import Reply, come_back_in, script


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO)

    def matching(pattern):
        ours = (r.getMessage() for r in caplog.records if r.name.startswith("scrapy_polite"))
        return [line for line in ours if re.search(pattern, line)]

    return matching


class Listener(Recorder):
    async def start(self):
        self.events = []
        for name in ("hold", "outage", "recovery", "lockout", "give_up"):
            self.crawler.signals.connect(
                lambda event, name=name: self.events.append((name, event)),
                getattr(signals, name),
                weak=False,
            )
        async for request in super().start():
            yield request


@ensureDeferred
async def test_each_hold_has_a_line_at_both_ends(site, crawl, lines):
    """Two holds give four lines in order, two signals, their stats and a row at close."""
    site.behave = script(come_back_in(20), 200, come_back_in(10, 503))
    spider = await crawl.run(site.pages("a", 3), Listener)
    assert lines("^Holding|^The hold") == [
        "Holding a.test for 20.0 s after status 429 (retry-after)",
        "The hold on a.test is over after 20 s",
        "Holding a.test for 10.0 s after status 503 (retry-after)",
        "The hold on a.test is over after 10 s",
    ]
    assert [(name, e.key, e.cause, e.status) for name, e in spider.events] == [
        ("hold", "a.test", "retry-after", 429),
        ("hold", "a.test", "retry-after", 503),
    ]
    assert spider.stats["polite/hold/cause_count/retry-after"] == 2
    assert spider.stats["polite/refusal/status_count/429"] == 1
    (table,) = lines("^Sent 5 requests to 1 key")
    assert re.search(r"\na\.test +5 .* m?s +2 +0 +2 +30 s ", table)


@ensureDeferred
async def test_an_outage_has_a_line_and_a_signal_at_both_ends(site, crawl, lines):
    """A site that goes down and comes back is reported once each way."""
    site.behave = script(200, *[502] * 8)
    spider = await crawl.run(site.pages("a", 4), Listener)
    assert [line[:14] for line in lines("failing|is back")] == ["a.test keeps f", "a.test is back"]
    assert [name for name, _ in spider.events if name != "hold"] == ["outage", "recovery"]


@ensureDeferred
async def test_a_lockout_has_a_line_at_both_ends(site, crawl, lines):
    """An exit's lockout is logged when it begins and ends, and its signal names the exit."""
    site.behave = script(200, 403)
    spider = await crawl.run(site.pages("a", 3), Listener, POLITE_LOCK_BASE=30, DOWNLOAD_DELAY=1)
    began, ended = lines("lock")
    assert began == "Exit direct is locked out of a.test for 30 s after status 403"
    assert ended == "The lockout of direct from a.test is over after 30 s"
    assert [(name, event.exit) for name, event in spider.events] == [("lockout", "direct")]


@pytest.mark.parametrize("settings", [{}, ADDON], ids=["pair", "addon"])
@ensureDeferred
async def test_the_periodic_line_names_the_key_the_cause_and_the_time(site, crawl, lines, settings):
    """During a long hold the line says who waits for what, and a forget ends the hold's story."""
    site.behave = script(come_back_in(3000))
    crawler, done = crawl.start(site.pages("a", 5), **settings)
    await crawl.sleep(121)
    assert [re.sub(r"until [\d:]+", "until T", line) for line in lines("^Waiting")] == [
        f"Waiting: 5 requests. a.test (5) is held for {left} min more, until T "
        f"(retry-after, status 429). At this pace the queue takes about {left} min"
        for left in (49, 48)
    ]
    await Throttle.from_crawler(crawler, "a.test").forget()
    assert len((await done).pages) == 5
    assert len(lines("^Holding a.test .*, until")) == len(lines("^The hold on a.test is")) == 1
    assert not lines("held for another")


@ensureDeferred
async def test_a_hold_from_elsewhere_is_logged(site, crawl, lines, tmp_path):
    """A worker that waits on a hold that it did not begin says so, once."""
    store = {"POLITE_STORE": f"sqlite:///{tmp_path}/store.db"}
    with Throttle.from_settings(store, "a.test") as throttle:
        throttle.hold(600)
    await crawl.run(site.pages("a", 1), **store)
    (line,) = lines("held for another")
    assert re.fullmatch(r"a\.test is held for another 9 min 59 s, until [\d:]+ \(operator\)", line)


@ensureDeferred
async def test_many_throttled_requests_are_loud_but_few_lines(site, crawl, lines):
    """Past the first lines, ours become one count."""

    class NoErrback(Listener):
        failed = None

    site.behave = script(come_back_in(99999))
    spider = await crawl.run(site.pages("a", 60), NoErrback)
    most = MAX_THROTTLED_LINES
    assert spider.stats["polite/throttled/count"] == 60
    assert len(lines("^Throttled: ")) == most
    assert lines(f"^Lines left out of the log: {60 - most} Throttled")
    assert [(name, event.cause) for name, event in spider.events] == [("give_up", "max_hold")]


def test_time_on_hold_ends_with_the_hold_or_with_the_crawl(lines):
    """A hold whose end is noticed late keeps its length, and one that runs on gets no line."""
    crawler, clock = get_crawler(Spider, {"TWISTED_REACTOR": None}), Clock()
    journal = Journal(crawler, clock, Keys(crawler.settings))
    journal.notice("a", Notice("hold", "overload", 2, 429))
    clock.advance(3)
    journal.holds.review(MemoryStore(clock), lambda _: Hold())
    journal.notice("a", Notice("hold", "overload", 600, 429))
    clock.advance(5)
    journal.holds.close()
    assert lines("is over") == ["The hold on a is over after 2.0 s"]
    assert (journal.tallies["a"].holds, journal.tallies["a"].held_for) == (2, 7)


@ensureDeferred
async def test_the_records_are_opened_off_the_loop(site, crawl, monkeypatch, tmp_path):
    """Opening a SQLite file waits for as long as another process has it locked."""
    connect, threads = sqlite3.connect, []

    def note_thread(*args, **options):
        threads.append(threading.current_thread())
        return connect(*args, **options)

    monkeypatch.setattr(sqlite3, "connect", note_thread)
    await crawl.run(site.pages("a", 1), POLITE_STORE=f"sqlite:///{tmp_path}/store.db")
    _of_the_store, thread = threads
    assert thread is not threading.current_thread()


def test_many_keys_cost_bounded_lines_stats_and_memory(lines):
    """However many hosts are held, the totals stay exact and the busiest key stays in the table."""
    crawler, clock = get_crawler(Spider, {"TWISTED_REACTOR": None}), Clock()
    journal = Journal(crawler, clock, Keys(crawler.settings))
    answer = Answer(Reading(Kind.OVERLOADED, 429), "", 0, 0.1)
    for key in ["busy", "busy", *map(str, range(tally.MAX_KEYS + 100))]:
        journal.answered(key, answer, None)
        journal.notice(key, Notice("hold", "overload", 5, 429))
    clock.advance(5)
    journal.holds.review(MemoryStore(clock), lambda _: Hold())
    journal.log.flush()
    assert len(lines("")) <= 2 * log.MAX_LINES + 2
    assert sum(name.startswith("polite/") for name in crawler.stats.get_stats()) == 5
    assert len(journal.tallies) <= tally.MAX_KEYS
    title, _, first, *others = journal.tallies.closing_table(5).splitlines()
    assert title.startswith("Sent 10102 requests to over 10000 keys")
    assert (first.split()[0], len(others)) == ("busy", tally.ROWS - 1)


@ensureDeferred
async def test_a_strangers_text_stays_text_and_logins_stay_out(site, crawl, lines):
    """No line of ours holds a key's control characters or a URL's login."""
    site.behave = script(come_back_in(5), Reply(429, {"Retry-After": "99999"}))
    url = site.url("a", "/").replace("//", "//ann:hunter2@")
    meta = {"polite_key": "x\x1b[2J\n%s", "proxy": f"http://127.0.0.1:{site.ports[0]}"}
    await crawl.run([Request(url, meta=meta)])
    assert lines(r"^Holding x\\x1b\[2J\\n%s ")
    assert lines("^Throttled: ")
    assert not lines("\x1b|hunter2")


def test_durations_have_two_units_at_most():
    """A length reads at a glance, from milliseconds to days."""
    assert [duration(s) for s in (0, 0.027, 1.04, 59.7, 580, 3601, 90000)] == [
        *("0 s", "27 ms", "1.0 s", "1 min", "9 min 40 s", "1 h", "1 d 1 h")
    ]


@ensureDeferred
async def test_an_error_in_the_monitor_is_logged_and_ends_nothing(site, crawl, lines, caplog):
    """Its timer goes on, and so still finds the end of a hold. The crawl goes on too."""

    class CannotBeCountedOnce(Scheduler):
        has_failed = False

        def has_pending_requests(self):
            return super().__len__() > 0

        def __len__(self):
            if site.hits and not self.has_failed:
                self.has_failed = True
                raise ZeroDivisionError
            return super().__len__()

    site.behave = script(come_back_in(10), Reply(latency=10))
    _, done = crawl.start(site.pages("a", 1), SCHEDULER=CannotBeCountedOnce)
    await crawl.sleep(15)
    assert lines("An error in scrapy-polite's reporting")
    assert "ZeroDivisionError" in caplog.text
    assert lines("^The hold on a.test is over")
    assert (await done).pages == site.pages("a", 1)


@ensureDeferred
async def test_an_error_in_a_post_is_logged_and_ends_nothing(
    site, crawl, monkeypatch, lines, caplog, tmp_path
):
    """The records' thread goes on, and so does the crawl."""
    errors, put = [ZeroDivisionError()], SqliteBackend.put_records

    def fail_once(*args):
        if errors:
            raise errors.pop()
        put(*args)

    site.behave = script(Reply(latency=10))
    monkeypatch.setattr(SqliteBackend, "put_records", fail_once)
    crawler, done = crawl.start(site.pages("a", 2), POLITE_STORE=f"sqlite:///{tmp_path}/store.db")
    await crawl.sleep(5)
    assert lines("may miss this crawl")
    assert "ZeroDivisionError" in caplog.text
    (post,) = board.read_posts(crawler.settings, Config.from_settings(crawler.settings))
    assert post.waiting == {"a.test": 1}
    assert len((await done).pages) == 2
