"""`scrapy polite check`, run in a project as its owner would run it."""

import json
from textwrap import dedent

import pytest

from tests.support.commands import in_own_process, in_this_process
from tests.support.crawls import ADDON, NO_STOCK_RETRY, PAIR

WITH_PAIR = f"DOWNLOADER_MIDDLEWARES = {PAIR}"
WITH_ADDON = f"ADDONS = {ADDON['ADDONS']}"
AGENT = "USER_AGENT = 'bot (+https://mine.example)'"
OWN_MIDDLEWARES = {"DOWNLOADER_MIDDLEWARES": {"mine.middlewares.Proxy": 300}}
MIDDLEWARES = """\
import time as clock
from scrapy.downloadermiddlewares.retry import RetryMiddleware
class Proxy:
    pass
class Sleeper(RetryMiddleware):
    def process_response(self, request, response):
        self.crawler.engine.pause()
        clock.sleep(60)  # time.sleep in a comment is no call
def wait_for_the_database():
    clock.sleep(1)
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        (folder / "mine/spiders").mkdir(parents=True)
        self.write("../scrapy.cfg", "[settings]\ndefault = mine.settings")
        self.write("middlewares.py", MIDDLEWARES)
        self.write("spiders/__init__.py", "")
        self.spider("plain")

    def write(self, name, text):
        (self.folder / "mine" / name).write_text(text)

    def spider(self, name, settings=None, more=""):
        text = f"""\
            import scrapy
            class Spider(scrapy.Spider):
                name = {name!r}
                custom_settings = {settings!r}
                {more}
        """
        self.write(f"spiders/{name}.py", dedent(text))

    def check(self, settings, *arguments, where=in_this_process):
        self.write("settings.py", f"SPIDER_MODULES = ['mine.spiders']; {AGENT}\n{settings}\n")
        run = where(self.folder, "polite", "check", *arguments)
        assert "Traceback" not in run.stderr, run.stderr
        return run.code, run.stdout or run.stderr

    def data(self, settings, *arguments):
        code, text = self.check(settings, "--json", *arguments)
        assert code == (not json.loads(text)["ok"])
        return json.loads(text)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def lines(data, words):
    (finding,) = [each for each in data["findings"] if words in each["problem"]]
    return [where["line"] for where in finding["where"]]


def test_the_addon_paces_a_spider_with_middlewares_of_its_own(project):
    """The table says what binds each, and no file is made."""
    project.spider("own", OWN_MIDDLEWARES, "download_delay = 2")
    settings = f"{WITH_ADDON}\nPOLITE_STORE = 'sqlite:///store.db'"
    code, text = project.check(settings, where=in_own_process)
    assert (code, text.splitlines()[-1]) == (0, "Nothing to change.")
    assert "own      yes    add-on  DOWNLOAD_DELAY = 2 in the spider" in text
    assert "plain    yes    add-on  what the site can spare, up to 8 in flight" in text
    assert sorted(path.name for path in project.folder.iterdir()) == ["mine", "scrapy.cfg"]


def test_spiders_that_drop_the_pair_are_one_error(project):
    """It gives each one's line, and only the spiders that are asked about count."""
    for number in range(12):
        project.spider(f"own{number:02}", OWN_MIDDLEWARES)
    code, text = project.check(WITH_PAIR)
    assert (code, text.count("would run unpaced")) == (1, 1)
    assert "own00, own01, own02 and 9 more  NO" in text
    assert "mine/spiders/own00.py:4: own00" in text
    assert len(lines(project.data(WITH_PAIR), "unpaced")) == 12
    assert project.check(WITH_PAIR, "plain")[0] == 0
    assert not project.data(WITH_PAIR, "nobody")["ok"]
    assert not project.data("SPIDER_MODULES = []")["ok"]


def test_a_spider_that_fails_to_load_hides_no_other(project):
    """What a module prints stays out of the data."""
    project.write("spiders/broken.py", "print('hello')\nimport missing")
    project.write("spiders/typo.py", "\n\ndef (")
    data = project.data(WITH_ADDON)
    assert (data["ok"], [row["name"] for row in data["spiders"]]) == (False, ["plain"])
    assert lines(data, "ModuleNotFoundError") == ["mine/spiders/broken.py:2"]
    assert lines(data, "SyntaxError") == ["mine/spiders/typo.py:3"]


def test_the_projects_own_waits_are_named(project):
    """They are no error, since the spider is still paced."""
    project.spider("naps", more="def parse(self, response): from time import sleep; sleep(1)")
    own = {**NO_STOCK_RETRY, "mine.middlewares.Sleeper": 550}
    data = project.data(f"{WITH_ADDON}\nDOWNLOADER_MIDDLEWARES = {own}", "naps")
    assert data["ok"]
    assert lines(data, "blocks the loop") == ["mine/middlewares.py:8", "mine/spiders/naps.py:5"]
    assert lines(data, "engine.pause") == ["mine/middlewares.py:7"]
    assert lines(data, "retry code of its own") == ["mine/middlewares.py:5"]


CACHE_LAST = {**PAIR, "scrapy_polite.ThrottleMiddleware": 800}
TWO_RETRIES = {name: place for name, place in PAIR.items() if place}
NO_CLOSING = "EXTENSIONS = {'scrapy.extensions.closespider.CloseSpider': None}"
THROTTLE_ONLY = {"scrapy_polite.ThrottleMiddleware": 950}


@pytest.mark.parametrize(
    ("first", "second", "words", "is_ok"),
    [
        (WITH_ADDON, "POLITE_MAXLOAD = 50", "Did you mean POLITE_MAX_LOAD", False),
        (WITH_ADDON, "POLITE_KEYS = {'a.test': {'rate': 5}}", "a rate such as", False),
        (WITH_ADDON, "POLITE_STORE = 'redis://:pw@a.test:x'", "not a Redis URL", False),
        (WITH_ADDON, "POLITE_KEYS = {'a.test': {}}", "does not bind www.a.test", True),
        (WITH_ADDON, "POLITE_REPLAY_FILE = 'gone.jsonl'", "there is no file", False),
        (WITH_ADDON, "POLITE_STORE = 'sqlite:////proc/none/x.db'", "cannot make", False),
        (WITH_ADDON, "POLITE_STORE = 'sqlite:///scrapy.cfg'", "not a SQLite file", False),
        (WITH_ADDON, "POLITE_STORE = 'sqlite:///mine'", "is a directory", False),
        (WITH_ADDON, "POLITE_FAILURES_FILE = 'scrapy.cfg/%(name)s/x'", "cannot make", False),
        (WITH_ADDON, "POLITE_REPORT_FILE = '/proc/report.html'", "cannot make", False),
        (WITH_ADDON, "JOBDIR = 'scrapy.cfg'", "cannot make", False),
        (
            f"{WITH_ADDON}; CLOSESPIDER_TIMEOUT = 60",
            NO_CLOSING,
            "CLOSESPIDER_TIMEOUT will never",
            True,
        ),
        (WITH_ADDON, "POLITE_KEYS = {'a': {'during': {'8-18': 'hold'}}}", "time zone", False),
        (WITH_ADDON, "USER_AGENT = 'bot'", "no way to reach you", True),
        (WITH_ADDON, "POLITE_ENABLED = False", "leaves the pace to Scrapy", True),
        (WITH_ADDON, "SCHEDULER = 'scrapy_redis.scheduler.Scheduler'", "DUPEFILTER_CLASS", False),
        (WITH_ADDON, "SCHEDULER = 'scrapy.core.scheduler.Scheduler'", "own SCHEDULER", True),
        ("", "POLITE_PROXIES = ['p.test:1']", "cannot take effect", False),
        ("", f"DOWNLOADER_MIDDLEWARES = {TWO_RETRIES}", "RetryMiddleware is still on", True),
        ("", f"DOWNLOADER_MIDDLEWARES = {THROTTLE_ONLY}", "Middleware is not on", True),
        ("HTTPCACHE_ENABLED = 1", f"DOWNLOADER_MIDDLEWARES = {CACHE_LAST}", "HTTP cache", True),
        ("DOWNLOADER_MIDDLEWARES = {'mine.middlewares.Proxy': 1}", WITH_PAIR, "set twice", True),
        (WITH_PAIR, "DOWNLOADER_MIDDLEWARES = {'mine.middlewares.Proxy': 1}", "set twice", False),
    ],
    ids=lambda value: value if isinstance(value, str) and "=" not in value else "",
)
def test_a_finding_gives_the_line_of_its_setting(project, first, second, words, is_ok):
    """Only a spider that would run unpaced, or could not start, fails the check."""
    project.spider("plain", more="start_urls = ['https://www.a.test/']")
    data = project.data(f"{first}\n{second}")
    assert (lines(data, words), data["ok"]) == (["mine/settings.py:3"], is_ok)


@pytest.mark.parametrize(
    ("own", "urls", "outcome"),
    [
        ({"b.test": {}}, [], "error"),
        ({"b.test": {}}, ["https://www.a.test/"], "error"),
        ({"www.a.test": {"concurrency": 2}}, ["https://www.a.test/"], "error"),
        ({"b.test": {}}, ["https://b.test/"], "note"),
        ({"www.a.test": {"rate": "9/s"}}, ["https://www.a.test/"], "note"),
        ({"WWW.A.test/": {"interval": 9}}, ["https://www.a.test/"], None),
    ],
)
def test_a_spiders_own_rules_that_drop_the_projects_limit(project, own, urls, outcome):
    """It is only a note if the spider is known to crawl other sites."""
    project.spider("own", {"POLITE_KEYS": own}, f"start_urls = {urls}")
    data = project.data(f"{WITH_ADDON}\nPOLITE_KEYS = {{'www.a.test': {{'rate': '1/s'}}}}")
    assert (data["ok"], len(data["findings"])) == (outcome != "error", bool(outcome))
    if outcome:
        assert lines(data, "the project's rate for www.a.test") == ["mine/spiders/own.py:4"]


TOOLS = """\
from requests import Session, get
session = Session()
class Client:
    def fetch(self, url): return session.get(url) or fetch(url)
def fetch(url): return Client().fetch(url)
def unused(url): return get(url)
"""
FETCHER = """\
import scrapy, urllib.request, requests as web
from ..tools import fetch
class Spider(scrapy.Spider):
    name = "fetcher"
    def parse(self, response, requests):
        requests.get("a variable, and not the library")
        web.Session()
        urllib.request.urlopen(response.url)
        fetch(response.url)
        deferToThread(web.head, response.url)
    def closed(self, reason):
        web.post("the project's own webhook")
"""


def test_fetches_that_go_around_scrapy_are_named(project):
    """So are those in the project's code that the spider uses, however indirectly."""
    project.write("tools.py", TOOLS)
    project.write("spiders/fetcher.py", FETCHER)
    found = lines(project.data(WITH_ADDON), "fetched with requests")
    assert found == [*(f"mine/spiders/fetcher.py:{n}" for n in (7, 8, 10)), "mine/tools.py:2"]


def test_no_advice_is_only_to_delete_a_wait(project):
    wait = "from twisted.internet import task\nclass Slow:\n    def f(self): task.deferLater()"
    project.write("slow.py", wait)
    own = {"mine.middlewares.Sleeper": 550, "mine.slow.Slow": 1}
    findings = project.data(f"{WITH_ADDON}\nDOWNLOADER_MIDDLEWARES = {own}")["findings"]
    changes = [each["change"] for each in findings if "is not on" not in each["problem"]]
    assert len(changes) == 4
    assert all("replace it before you delete it" in change for change in changes)
    assert all(word in changes[0] for word in ("interval", "polite_verdict", "polite_delay"))


@pytest.mark.parametrize(
    ("line", "has_contact"),
    [
        ("del USER_AGENT", False),
        ("USER_AGENT = 'mine (+http://www.yourdomain.com)'", False),
        ("USER_AGENT = 'Mozilla/5.0 (X11; rv:128.0) Gecko/20100101 Firefox/128.0'", False),
        ("USER_AGENT = 'my.bot/1.0'", False),
        ("USER_AGENT = 'bot/1.0 (ops@mine.example)'", True),
        ("USER_AGENT = 'bot (+https://mine.example/2024/bot)'", True),
        ("USER_AGENT = 'bot (mine.example)'", True),
        ("USER_AGENT = 'bot'; DEFAULT_REQUEST_HEADERS = {'From': 'ops@mine.example'}", True),
    ],
)
def test_a_user_agent_needs_a_way_to_reach_its_owner(project, line, has_contact):
    assert ("no way to reach you" in project.check(f"{WITH_ADDON}\n{line}")[1]) != has_contact


def test_the_hosts_that_spiders_share_are_listed(project):
    project.spider("one", more="start_urls = ['https://A.test:8/x']; allowed_domains = ['a.test']")
    project.spider("two", more="allowed_domains = ['a.test', 'b.test']")
    shared = [{"host": "a.test", "spiders": ["one", "two"]}]
    assert project.data(WITH_ADDON)["shared_hosts"] == shared
    assert project.data(WITH_ADDON, "plain")["shared_hosts"] == []
    code, text = project.check(WITH_ADDON)
    assert (code, "a.test        one, two" in text, "Nothing to change" in text) == (0, True, True)
