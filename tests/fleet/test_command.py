"""``scrapy polite``, against running crawls."""

import json
import re
import subprocess
import sys

import pytest
from pytest_twisted import ensureDeferred
from scrapy.cmdline import execute
from scrapy.settings import Settings

from scrapy_polite import Throttle
from tests.support.site import Reply, about, come_back_in, script
from tests.support.workers import ROOT

ADDON = {"ADDONS": {"scrapy_polite.Addon": 100}}


@pytest.fixture
def polite(capsys):
    """Runs the command in this process, and returns all that it printed."""

    def run(*arguments, code=0, **settings):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            execute(["scrapy", "polite", *arguments], Settings(settings))
        printed = "".join(capsys.readouterr())
        assert ended.value.code == code, printed
        return printed

    return run


@pytest.fixture
def store(tmp_path):
    return {"POLITE_STORE": f"sqlite:///{tmp_path}/store.db"}


@pytest.mark.parametrize("setup", ["pair", "addon", "redis"])
@ensureDeferred
async def test_status_shows_a_hold_and_forget_ends_it(site, crawl, polite, store, setup, request):
    """It names the key, the cause, the time left and the queue, under each scheduler."""
    settings = ADDON if setup == "addon" else {}
    if setup == "redis":
        store = {"POLITE_STORE": request.getfixturevalue("redis_server").url}
        settings = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": store["POLITE_STORE"]}
    site.behave = script(come_back_in(3000))
    _, done = crawl.start(site.pages("a", 5), **store, **settings)

    def is_posted():
        status = json.loads(polite("status", "--json", **store))
        return [(row["queue"], row["queue_is_exact"]) for row in status["keys"]] == [(5, True)]

    def is_shown():
        shown = polite("status", site.url("a", "/"), **store)
        return re.search(r"a\.test .* 5  49 min.* left \(retry-after, status 429\)", shown)

    await crawl.sleep(10)
    # A post expires by Redis's own clock, so a machine that stalls may have to wait for the next.
    await crawl.until(is_posted)
    await crawl.until(is_shown)
    polite("forget", "a.test", **store)
    assert len((await done).pages) == 5
    assert site.hits[-1].start - site.hits[0].end < 3000


@ensureDeferred
async def test_status_shows_pace_quota_and_exits_but_no_false_queue(site, crawl, polite, store):
    """With no worker running, the store's own facts remain and the queue is unknown."""
    site.behave = script(Reply(headers={"RateLimit": '"default";r=7;t=600'}), 403)
    await crawl.run(site.pages("a", 2), DOWNLOAD_DELAY=0.25, POLITE_LOCK_BASE=600, **store)
    await crawl.sleep(0.01)  # the worker's last post lasts for a millisecond
    assert "0 running workers" in polite("status", **store)
    row = polite("status", **store).splitlines()[2]
    assert re.match(r"a\.test +\S+/\w+ +(interval|load) +0 +\? +- +6 left for .* direct \(", row)


def test_hold_stops_a_key_and_its_name_stays_text(polite, store):
    """The hold reaches the store, and a key's control characters never reach the terminal."""
    key = "a\x1b[2J"
    with Throttle.from_settings(store, key) as throttle:
        printed = polite("hold", key, "600", **store) + polite("status", **store)
        assert throttle.next_free_in() == about(600)
    assert "had not seen this key" in printed
    assert re.search(r"a\\x1b\[2J .* left \(operator\)", printed)
    assert "\x1b" not in printed


def test_watch_repeats_until_interrupted(polite, store, clock, monkeypatch):
    """With --json each round is one line, and Ctrl-C is a clean exit."""
    Throttle.from_settings(store, "a").close()
    rounds = iter([None])

    def sleep(_):
        if next(rounds, True):
            raise KeyboardInterrupt

    monkeypatch.setattr(clock, "sleep", sleep)
    printed = polite("status", "--watch", "--json", **store)
    assert [json.loads(line)["keys"] for line in printed.splitlines()] == [[], []]


def test_explain_gives_each_values_source(polite):
    """It shows the key, the rule and the pool, and no login."""
    printed = polite(
        "explain",
        "https://ann:s3cret@www.example.com/",
        "-sPOLITE_MAX_LOAD=20",
        POLITE_KEYS={"*.example.com": {"rate": "30/min"}},
        POLITE_PROXIES=["proxy.test:8080:bob:s3cret"],
    )
    rows = {cells[0]: cells[1:] for cells in (re.split("  +", r) for r in printed.splitlines())}
    assert rows["key"] == ["*.example.com", "a pattern in POLITE_KEYS"]
    assert rows["interval"] == ["2 s", "POLITE_KEYS['*.example.com']['rate']"]
    assert rows["max_load"] == ["0.2 in flight", "POLITE_MAX_LOAD"]
    assert rows["max_hold"] == ["7200 s", "default"]
    assert "s3cret" not in printed


@ensureDeferred
async def test_explain_gives_the_keys_that_a_crawl_uses(site, crawl, polite, store):
    """It lists them from the innermost, and `hold` takes a rule's name as it was written."""
    settings = {
        "POLITE_KEYS": {"https://api.shop.test/search*": {"per": "header:Key", "quota": "9/min"}},
        "POLITE_GROUP_BY": "domain",
        "DEFAULT_REQUEST_HEADERS": {"Key": "s3cret"},
        **store,
    }
    await crawl.run([url := site.url("api.shop", "/search?q=1")], **settings)
    printed = polite("explain", url, **settings)
    explained = re.findall(r"(?m)^(?:within the )?key +(\S+)", printed)
    used = [row["key"] for row in json.loads(polite("status", "--json", **settings))["keys"]]
    assert explained[1:] == ["api.shop.test/search*", "api.shop.test", "shop.test"]
    assert sorted(explained) == sorted(used)
    assert "9 in 60 s" in printed
    assert "s3cret" not in printed
    held = polite("hold", "https://api.shop.test/search*", "60", **settings)
    assert held.startswith("api.shop.test/search* is held")


@ensureDeferred
async def test_set_changes_a_running_crawl(site, crawl, polite, store):
    """Status and explain show the change until it is unset."""
    _, done = crawl.start(site.pages("a", 3), **store, **ADDON, DOWNLOAD_DELAY=3000)
    await crawl.until(lambda: site.hits)
    said = polite("set", "a.test", "rate=50/s", "max_load=auto", "--for", "1h", **store)
    assert said.startswith("a.test has rate=50/s max_load=auto, until")
    assert len((await done).pages) == 3
    assert re.search(
        r"Set on a.test: .*rate=50/s \((1 h|59 min.*) left\)", polite("status", **store)
    )
    explained = polite("explain", "a.test", **store)
    assert re.search(r"interval +0.02 s +scrapy polite set rate=50/s, until", explained)
    polite("unset", "a.test", **store)
    assert "polite set" not in polite("explain", "a.test", **store)
    (row,) = json.loads(polite("status", "--json", **store))["keys"]
    assert row["set"] == []
    documented = (ROOT / "docs" / "operating.md").read_text("utf-8").split("Field of a key")[1]
    first_cells = re.findall(r"(?m)^\| ([^|]+)\|", documented.split("\n## ")[0])
    assert set(re.findall("`(\\w+)`", "".join(first_cells))) == row.keys()


@ensureDeferred
async def test_the_commands_work_on_a_stopped_jobdir(site, crawl, polite, tmp_path):
    """They are refused while its crawl runs, and what they change applies at the resume."""
    job, urls = {"JOBDIR": str(tmp_path), **ADDON}, site.pages("a", 3) + site.pages("b", 3)
    site.behave = lambda _: come_back_in(3000) if len(site.hits) <= 2 else Reply()
    crawler, done = crawl.start(urls, **job, DOWNLOAD_DELAY=3000)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued") == 8)
    assert "A crawl is running" in polite("forget", "--all", code=1, **job)
    crawl.close(crawler)
    await done

    def rows():
        return json.loads(polite("status", "--json", **job))["keys"]

    assert [(row["key"], row["queue"]) for row in rows()] == [("a.test", 3), ("b.test", 3)]
    assert "Held 2 keys for 2 h" in polite("hold", "--all", "2h", **job)
    assert [row["hold"]["cause"] for row in rows()] == ["operator"] * 2
    assert "of 2 keys" in polite("forget", "--all", **job)
    for key in ("a.test", "b.test"):
        polite("set", key, "interval=0", **job, DOWNLOAD_DELAY=3000)
    resumed, done = crawl.start(**job, DOWNLOAD_DELAY=3000)
    await crawl.until(lambda: crawl.stat(resumed, "response_received_count") == 4)
    crawl.close(resumed)  # the two retries still have DOWNLOAD_DELAY in their backoff
    await done


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("status", 1, "no crawl has made"),
        ("status -sPOLITE_STORE=memory", 1, "-s POLITE_STORE=sqlite:///"),
        ("status -sPOLITE_STOR=x", 1, "Did you mean POLITE_STORE?"),
        ("hold a soon", 1, "SECONDS is 'soon'"),
        ("explain http://", 1, "not a URL with a host"),
        ("explain a.test --spider none", 1, "no spider 'none'"),
        ('set * rate=1/s -sPOLITE_KEYS={"*":{"per":"host"}}', 1, "a key of its own"),
        ("set a rate", 1, "FIELD=VALUE"),
        ("set a rate=fast", 1, "a rate such as"),
        ("set a rate=1/s --for soon", 1, "--for is 'soon'"),
        ("set --all rate=1/s", 2, "--all goes with hold and forget only"),
        ("forget a --all", 2, "forget KEY"),
        ("status -sPOLITE_STORE=memory -sJOBDIR=nowhere", 1, "no crawl has made"),
        ("hold a", 2, "hold KEY SECONDS"),
        ("status --jsno", 2, "--jsno is not an option"),
    ],
)
def test_a_mistake_gets_a_message(polite, store, tmp_path, arguments, code, message):
    """Each says what to change, fails, and leaves no file behind."""
    assert message in polite(*arguments.split(), code=code, **store)
    assert not list(tmp_path.iterdir())


@pytest.mark.wall_clock
def test_the_entry_point_is_light(tmp_path):
    """Every scrapy command imports it, so it loads no more of the package and no reactor."""
    code = "import sys, scrapy_polite.cli.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert sum(name.startswith("scrapy_polite") for name in loaded) == 3
    assert "twisted.internet.reactor" not in loaded
