"""Each crawl leaves a record, and `scrapy polite summary` reads those of a night."""

import json
import re
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.cmdline import execute

from scrapy_polite.reporting import minutes
from scrapy_polite.reporting.runs import writing
from scrapy_polite.stores import sqlite
from tests.support.commands import in_own_process
from tests.support.crawls import ADDON, Recorder
from tests.support.site import Reply, come_back_in, script
from tests.support.workers import wait_until
from tests.support.world import Outcome, World

either = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    def move_to(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    move_to("UTC")
    yield move_to
    monkeypatch.undo()
    time.tzset()


class Summary:
    def __init__(self, capsys):
        self._capsys = capsys

    def text(self, *arguments):
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            execute(["scrapy", "polite", "summary", *arguments])
        self.code = ended.value.code
        return "".join(self._capsys.readouterr())

    def data(self, *arguments):
        found = json.loads(self.text("--json", *arguments))
        assert self.code == any(run["complete"] is False for run in found["runs"])
        return found

    def only_run(self, *arguments):
        (run,) = self.data(*arguments)["runs"]
        return run


@pytest.fixture
def summary(project, capsys):
    return Summary(capsys)


def named(name):
    return type("Spider", (Recorder,), {"name": name})


def records(path):
    with closing(sqlite3.connect(path)) as db:
        return dict(db.execute("SELECT name, text FROM polite_records WHERE name LIKE '%run:%'"))


@either
@ensureDeferred
async def test_a_night_is_shown_with_the_worst_first(site, crawl, summary, set_up):
    refusals = [come_back_in(5), come_back_in(90)]

    def behave(hit):
        count = sum(each.host == hit.host for each in site.hits)
        if hit.host in ("slow", "slower") and count == 2:
            return refusals[hit.host == "slower"]
        is_dead = (hit.host, hit.path) == ("gappy", "/page/3")
        return Reply(403 if hit.host == "wall" and count > 10 else 502 if is_dead else 200)

    site.behave = behave
    for host in ["fine", "slow", "wall", "slower", "gappy", "also-fine"]:
        await crawl.run(site.pages(host, 60), named(host + "_spider" * 9), **set_up)
    text = summary.text()
    assert summary.code == 1
    assert re.search(
        r"^6 runs since Nov 13 \S+ UTC: 1 incomplete, 5 complete.\n\nincomplete .*\n"
        r"wall_\S+ +Nov 14 00:00  polite_gave_up +50  wall.test  blocked, status 403\n\n"
        r"slowed most .*\nslower_.* 1 min 30 s  slower.test  retry-after, status 429\n"
        r"slow_.* 5.0 s  slow.test .*\n\nsome pages failed .*\ngappy_.* 1  gappy.test  HTTP 502",
        text,
    ), text
    assert max(map(len, text.splitlines())) <= 100
    runs = summary.data()["runs"]
    assert sum(key["requests"] for run in runs for key in run["keys"]) == len(site.hits)
    (key,) = runs[1]["keys"]
    assert (key["key"], key["refusals"], key["failed"], key["held_seconds"]) == (
        "slower.test",
        1,
        0,
        90,
    )
    assert summary.only_run("--spider", "fine" + "_spider" * 9)["complete"] is True


@pytest.mark.parametrize(
    ("status", "settings", "reason", "is_complete"),
    [
        (200, {"CLOSESPIDER_PAGECOUNT": 1}, "closespider_pagecount", True),
        (200, {"CLOSESPIDER_TIMEOUT": 2}, "closespider_timeout", False),
        (200, {"POLITE_STORE": "memory"}, "finished", True),
        (403, {}, "finished", False),
        (302, {}, "finished", False),
        (403, {"HTTPERROR_ALLOW_ALL": True}, "finished", False),
        (404, {}, "finished", False),
        (404, {"HTTPERROR_ALLOWED_CODES": [404]}, "finished", True),
    ],
)
@ensureDeferred
async def test_what_counts_as_complete(site, crawl, summary, status, settings, reason, is_complete):
    """A robots.txt that was served does not make up for the pages."""
    reply = Reply(status, {"Location": "/again"}, latency=1)
    site.behave = lambda hit: Reply() if "robots" in hit.path else reply
    await crawl.run(site.pages("a", 9), **settings, ROBOTSTXT_OBEY=True, CONCURRENT_REQUESTS=1)
    run = summary.only_run()
    assert (run["reason"], run["complete"]) == (reason, is_complete)
    if reason == "finished" and status >= 400 and not is_complete:
        assert re.search(rf"only failures +\d+  a.test  HTTP {status}", summary.text())


@either
@pytest.mark.parametrize("jobdir", [None, "job"])
@ensureDeferred
async def test_last_nights_hold_is_named_as_the_cause(site, crawl, summary, set_up, jobdir):
    site.behave = script(200, come_back_in(86400, 503))
    for _ in range(2):
        await crawl.run(site.pages("a", 5), **set_up, JOBDIR=jobdir, CONCURRENT_REQUESTS=1)
    rows = re.findall(r"polite_gave_up +[45]  a.test  retry-after, status 503", summary.text())
    assert len(rows) == 2


@pytest.mark.parametrize("method", ["__init__", "open_spider"])
@ensureDeferred
async def test_a_run_that_fails_to_start_is_incomplete(crawl, summary, method):
    """That is so even in a process that lives on."""

    def fail(self):
        raise OSError("the database is away")

    with pytest.raises(OSError, match="database"):
        await crawl.run(ITEM_PIPELINES={type("Broken", (), {method: fail}): 1})
    await crawl.sleep(45)
    assert summary.only_run()["complete"] is False


@ensureDeferred
async def test_a_running_crawl_is_shown_as_it_goes(site, crawl, summary, clock):
    site.behave = script(200, come_back_in(600))
    _, done = crawl.start(site.pages("a", 5), CONCURRENT_REQUESTS=1)
    await crawl.sleep(300)
    run, text = summary.only_run(), summary.text()
    clock.sleep(60)  # its heartbeat is now as old as a killed run's
    silent = summary.only_run()
    await done
    assert (run["complete"], run["reason"], run["waiting"]) == (None, None, 4)
    assert 288 < run["keys"][0]["held_seconds"] <= 300
    assert "1 running" in text
    assert (silent["complete"], silent["reason"]) == (False, "killed")
    assert summary.only_run()["complete"]


@pytest.mark.parametrize("store", [None, "redis_server"])
def test_a_killed_run_is_incomplete_at_once(site, worker, summary, request, store):
    url = request.getfixturevalue(store).url if store else ""
    option = f"-sPOLITE_STORE={url}"

    def runs():
        return json.loads(summary.text("--json", option))["runs"]

    running = worker(site.pages("a", 3000), DOWNLOAD_DELAY=0.1, POLITE_STORE=url)
    wait_until(lambda: any(run["keys"] for run in runs()))
    running.kill()
    run = summary.only_run(option)
    assert (run["reason"], run["complete"]) == ("killed", False)
    assert 0 < run["keys"][0]["requests"] <= len(site.hits)


@ensureDeferred
async def test_a_site_gets_its_requests_hour_by_hour(site, crawl, summary, clock, zone):
    """Runs that overlap add up, under whichever key each of them reached the host."""
    clock.sleep(3600 - 120)
    urls = site.pages("a", 200)
    await_all = [
        crawl.run(urls[:100], POLITE_KEYS={"a.test/page*": {"interval": 2}}),
        crawl.run(
            [Request(url, meta={"polite_key": "mine"}) for url in urls[100:]], DOWNLOAD_DELAY=3
        ),
        crawl.run(site.pages("www.a", 3)),
    ]
    for done in await_all:
        await done
    found = summary.data(site.url("a", "/any").upper())
    assert [(hour["hour"][11:16], hour["requests"]) for hour in found["hours"]] == [
        ("00:00", 100),
        ("01:00", 100),
    ]
    assert (found["busiest_minute"]["requests"], len(found["runs"])) == (50, 2)
    assert summary.data("mine")["requests"] == summary.data("a.test/page*")["requests"] == 100
    assert summary.data("a.test", "--since", "2023-11-14 01:00")["requests"] == 100
    zone("Asia/Kolkata")
    text = summary.text("a.test")
    assert re.search(
        r"Tue Nov 14 06:00 +200 +0 +50 at 06:28\nCounted apart: www.a.test got 3", text
    ), text
    assert "b.test got 0 requests" in summary.text("b.test")


@ensureDeferred
async def test_records_are_kept_for_thirty_days(site, crawl, summary, clock, project):
    await crawl.run(site.pages("a", 1))
    clock.sleep(25 * 3600)
    assert ("0 runs since" in summary.text(), summary.code) == (True, 0)
    assert summary.only_run("--since", "2d") == summary.only_run("--since", "2023-11-13T22:00Z")
    clock.sleep(29 * 86400)
    await crawl.run()
    assert len(summary.data("--since", "1000d")["runs"]) == len(records(project)) == 1


@ensureDeferred
async def test_a_shared_store_needs_no_project(site, crawl, summary, project, redis_server):
    """Even the last answer is counted, and each record expires."""
    (project.parents[1] / "scrapy.cfg").unlink()
    assert ("Set POLITE_STORE" in summary.text(), summary.code) == (True, 1)
    assert "no crawl has made" in summary.text("-sPOLITE_STORE=sqlite:///store.db")
    for url in (redis_server.url, "sqlite:///store.db"):
        await crawl.run(site.pages("a", 7), POLITE_STORE=url, POLITE_STORE_PREFIX="[p]:")
        options = f"-sPOLITE_STORE={url}", "-sPOLITE_STORE_PREFIX=[p]:"
        assert summary.only_run(*options)["keys"][0]["requests"] == 7
        assert summary.data(options[0])["runs"] == []
    assert all(
        0 < redis_server.client.ttl(key) <= 30 * 86400 for key in redis_server.client.keys("*run:*")
    )
    assert not project.parent.exists()


def test_a_broad_crawl_leaves_a_record_of_bounded_size(summary, project, monkeypatch):
    """Its totals are exact, and it keeps the keys that mattered."""
    monkeypatch.setattr(minutes, "MAX_SITES", 100)
    monkeypatch.setattr(minutes, "MAX_BYTES", 1000)
    world = World(lambda flight: Outcome(403 if flight.key == "h7.test" else 200))
    for number in range(400):
        world.send(0, f"h{number}.test")
    world.send_many(20, "busy.test").run()
    (text,) = records(project).values()
    keys = {key["key"]: key["requests"] for key in summary.only_run()["keys"]}
    assert (len(keys), sum(keys.values())) == (writing.MAX_KEYS + 1, 420)
    assert {"busy.test", "h7.test"} < keys.keys()
    assert len(text) < 12_000
    assert "only its busiest sites" in summary.text("h300.test")


@ensureDeferred
async def test_records_hold_no_secret_and_print_no_control_character(site, crawl, summary, project):
    site.behave = lambda _: Reply(403)
    url = site.url("a", "/?api_key=hunter2").replace("//", "//ann:hunter2@")
    crawler, done = crawl.start(
        [
            Request(url, meta={"polite_key": "x\x1b[2J api_key=hunter2"}),
            Request(url, meta={"polite_delay": 9}),
        ],
        named("s\x1b[2J"),
    )
    await crawl.sleep(1)
    crawl.close(crawler, f"failed at {url}\n")
    await done
    assert "hunter2" not in str(records(project))
    assert "\x1b" not in summary.text() + summary.text("\x1b")


@ensureDeferred
async def test_a_locked_file_neither_stops_nor_slows_a_crawl(
    site, crawl, summary, project, caplog, monkeypatch
):
    """The record is written off the loop, and catches up once it can."""
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT", 0)
    await crawl.run(spider=named("first"))
    put, threads = sqlite.SqliteBackend.put_records, set()
    monkeypatch.setattr(
        sqlite.SqliteBackend,
        "put_records",
        lambda *a: threads.add(threading.current_thread()) or put(*a),
    )
    with closing(sqlite3.connect(project, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        _, done = crawl.start(site.pages("a", 30), DOWNLOAD_DELAY=1)
        await crawl.sleep(20)
    await done
    assert max(site.gaps()) < 1.1
    assert caplog.text.count("records cannot be written") == 1
    assert summary.only_run("--spider", "recorder")["keys"][0]["requests"] == 30
    assert threading.current_thread() not in threads


@ensureDeferred
async def test_a_damaged_record_hides_no_other_and_a_newer_one_is_refused(crawl, summary, project):
    await crawl.run()
    (name,) = records(project)
    for text, words in [
        ('{"format":1}', "1 record could not be read"),
        ('{"format":2}', "Upgrade"),
    ]:
        with closing(sqlite3.connect(project)) as db, db:
            db.execute("REPLACE INTO polite_records VALUES (?, 1e12, ?)", (f"{name}0", text))
        assert words in summary.text()
        assert summary.code == (words == "Upgrade")


@pytest.mark.parametrize("since", ["yesterday", "-1h", "2999-01-01", "2023-13-01"])
def test_a_bad_since_is_named(summary, since):
    assert (f"--since is {since!r}" in summary.text(f"--since={since}"), summary.code) == (True, 1)


@pytest.mark.wall_clock
def test_the_tools_leave_no_record(site, project, monkeypatch):
    monkeypatch.delenv("SCRAPY_SETTINGS_MODULE")
    folder, url = project.parents[1], f"http://127.0.0.1:{site.ports[0]}/"
    (folder / "scrapy.cfg").write_text("[settings]\ndefault = mine")
    spider = f'''
class Spider(__import__("scrapy").Spider):
    name, start_urls = "s", ["{url}"]
    def parse(self, response):
        """@url {url}"""
'''
    (folder / "mine.py").write_text(
        f"ADDONS = {ADDON['ADDONS']}\nSPIDER_MODULES = ['mine']{spider}"
    )
    tools = [("fetch", url), ("shell", url, "-c", "1"), ("parse", url, "--spider=s"), ("check",)]
    for arguments in [*tools, ("crawl", "s")]:
        assert in_own_process(folder, *arguments).code == 0
    assert (len(site.hits), len(records(project))) == (5, 1)


@ensureDeferred
async def test_a_bad_path_of_ours_leaves_a_record_too(crawl, summary):
    with pytest.raises(ValueError, match="POLITE_FAILURES_FILE"):
        await crawl.run(POLITE_FAILURES_FILE="scrapy.cfg/failures")
    await crawl.sleep(45)
    assert summary.only_run()["reason"] == "failed to start"


def test_a_process_that_ends_at_once_still_leaves_its_record(worker, summary):
    worker(ITEM_PIPELINES={"missing.Pipeline": 1}).finish()
    assert summary.only_run()["reason"] == "failed to start"
