"""The README and each task page, followed in a new `scrapy startproject`.

The lines to delete, the settings, the spider, the commands and the log lines are all read from the
page. Only the addresses change: every host resolves to loopback, and speaks plain HTTP.
The commands run in this process and on virtual time, but for the fleet's workers.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.commands import in_this_process
from tests.support.site import Reply, about, come_back_in, most_at_once, rests, script
from tests.support.workers import ROOT, TIME_LIMIT

TASKS = ROOT / "docs/tasks"
# As `python -m scrapy`, with every host on loopback.
WORKER = """
from tests.support import loopback
from scrapy.cmdline import execute

loopback.install()
execute()
"""


class Page:
    """The parts of a markdown page that a reader copies."""

    def __init__(self, path):
        self.text = path.read_text("utf-8")
        self.settings, *self.spiders = self.blocks("python")
        self.commands = "".join(self.blocks("sh")).splitlines()
        self.log_lines = "".join(self.blocks("text")).splitlines()

    @property
    def lines_to_delete(self):
        sentence = re.search(r"delete the lines((?:\s+(?:and\s+)?`[^`]+`)+)", self.text)[1]
        return re.findall(r"`([^`]+)`", sentence)

    def blocks(self, language):
        return re.findall(rf"^```{language}\n(.*?)^```", self.text, re.DOTALL | re.MULTILINE)


README = Page(ROOT / "README.md")


class Project:
    """A new Scrapy project, edited as a page says. Its processes end with the test."""

    def __init__(self, folder, site, stack):
        self.folder, self._site, self._stack = folder, site, stack
        self._logs = []

    def follow(self, name, redis_url=""):
        """Take both of the README's steps, and then the page's."""
        page = Page(TASKS / name)
        [spider] = page.spiders or Page(TASKS / "one-site.md").spiders
        self.create(spider)
        pasted = page.settings.replace("redis://localhost:6379/0", redis_url)
        self.edit_settings(README.settings + pasted, README.lines_to_delete)
        return page

    def create(self, spider):
        self.run("scrapy startproject mine .")
        (self.folder / "mine/spiders/pasted.py").write_text(self.on_loopback(spider), "utf-8")

    def edit_settings(self, added, deleted=()):
        settings = self.folder / "mine/settings.py"
        lines = settings.read_text("utf-8").splitlines()
        for line in deleted:
            lines.remove(line)
        settings.write_text("\n".join([*lines, added]), "utf-8")

    def on_loopback(self, text):
        return re.sub(r"https://([\w.]+\.example)", rf"http://\1:{self._site.ports[0]}", text)

    def _arguments(self, command):
        program, *arguments = shlex.split(self.on_loopback(command))
        assert program == "scrapy"
        return arguments

    def start_worker(self, command):
        """Return a function that waits for the process to succeed, and returns its output."""
        path = self.folder / f"log-{len(self._logs)}.txt"
        with path.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", WORKER, *self._arguments(command)],
                cwd=self.folder,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
                stdout=log,
                stderr=log,
            )
        self._logs.append(path)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

        def finish():
            code, output = process.wait(TIME_LIMIT), path.read_text()
            assert code == 0, output
            assert "Traceback" not in output, output
            return output

        return finish

    def run(self, command, exit_code=0):
        result = in_this_process(self.folder, *self._arguments(command))
        output = result.stdout + result.stderr
        assert result.code == exit_code, output
        assert "Traceback" not in output, output
        return output

    def rows(self, name):
        path = self.folder / name
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def titles(self, *names):
        return sorted(row["title"] for name in names for row in self.rows(name))


@pytest.fixture
def project(tmp_path, site):
    with ExitStack() as stack:
        yield Project(tmp_path, site, stack)


def assert_logged(page, log):
    """Each log line of the page is in the log, but for its counts and durations."""
    assert page.log_lines
    for line in page.log_lines:
        is_table_row = re.match(r"\S+\.example ", line)
        promised = f"\n{line.split()[0]} 0 " if is_table_row else line
        pattern = ".*".join(re.escape(shape(part)) for part in promised.split("…"))
        assert re.search(pattern, shape(log)), f"{line}\nis not in\n{log}"


def shape(text):
    """Without counts, durations and padding. Statuses and percentages stay."""
    text = re.sub(r"(?<!status )(?<![\d.])\d[\d.,]*(?![\d.%])( (ms|s|min)\b)?", "N", text)
    return re.sub(r" +", " ", text).replace("N requests", "N request")


def html(title, links=()):
    body = f"<title>{title}</title>" + "".join(f'<a href="{link}">link</a>' for link in links)
    return Reply(headers={"Content-Type": "text/html"}, latency=0.02, body=body)


def shop(paths, refused=None, dead=None):
    """A front page that links to *paths*. One may be refused once, and one may always fail."""
    refusals = {refused: come_back_in(2)}

    def behave(hit):
        if hit.path == "/robots.txt":
            return Reply(latency=0.02, body="")
        if hit.path == dead:
            return Reply(502)
        links = ["/", "mailto:owner@shop.example", "tel:123", "javascript:void(0)", *paths]
        return refusals.pop(hit.path, None) or html(hit.path, links)

    return behave


def wait_after_the_refusal(hits):
    [refusal] = [hit for hit in hits if hit.status == 429]
    [retry] = [hit for hit in hits if hit.path == refusal.path and hit.start > refusal.start][:1]
    return retry.start - refusal.end


PATHS = [f"/item/{n}" for n in range(8)]


OWN_MIDDLEWARES = """
    custom_settings = {"DOWNLOADER_MIDDLEWARES": {"mine.middlewares.MineDownloaderMiddleware": 543}}
"""


def test_the_readme(project, site):
    """Its one line paces a spider with middlewares of its own, and keeps the project's add-ons."""
    site.behave = shop(PATHS[:2], refused="/")
    project.create(Page(TASKS / "one-site.md").spiders[0] + OWN_MIDDLEWARES)
    project.edit_settings('ADDONS = {"tests.support.crawls.IdleAddon": 1}\n' + README.settings)
    assert re.search(r"shop +yes +add-on +DOWNLOAD_DELAY = 1", project.run("scrapy polite check"))
    log = project.run("scrapy crawl shop -O pages.jsonl")
    assert project.titles("pages.jsonl") == ["/", *PATHS[:2]]
    assert wait_after_the_refusal(site.hits) >= 2  # the template's delay adds jitter
    assert_logged(README, log)
    assert "IdleAddon" in log
    assert "Scrapy's template wrote both lines" in log


def test_the_readmes_pair(project):
    """It is paced too, and `check` names the spider whose own middlewares would drop it."""
    project.create(Page(TASKS / "one-site.md").spiders[0])
    project.edit_settings(f"DOWNLOADER_MIDDLEWARES = {README.spiders[0]}")
    assert re.search(r"shop +yes +pair", project.run("scrapy polite check"))
    with (project.folder / "mine/spiders/pasted.py").open("a") as spider:
        spider.write(OWN_MIDDLEWARES)
    said = project.run("scrapy polite check", exit_code=1)
    assert "drops ThrottleMiddleware" in said
    assert re.search(r"mine/spiders/pasted\.py:\d+: shop", said)


def test_own_retry_code(project, site):
    """An empty page is retried after the backoff, a delay is kept, and a 403 holds the site."""
    site.behave = script(Reply(body=""), Reply(body=""), Reply(body="not ready"), 403)
    page = project.follow("own-retry-code.md")
    check, crawl = page.commands
    assert "Nothing to change" in project.run(check)
    assert_logged(page, project.run(crawl))
    _, backoff, delay, hold = rests(site.hits)
    assert 2 <= backoff <= 3  # with its jitter
    assert [delay, hold] == about([1, 300])


def test_one_site(project, site):
    """Every live page arrives once. The dead page is in the failure file, and can be replayed."""
    site.behave = shop([*PATHS[:4], "/old", *PATHS[4:]], refused="/", dead="/old")
    page = project.follow("one-site.md")
    [command] = page.commands

    log = project.run(command)

    assert_logged(page, log)
    assert project.titles("pages.jsonl") == ["/", *PATHS]
    assert wait_after_the_refusal(site.hits) == about(2)
    [failure] = project.rows("failures.jsonl")
    assert failure["url"].endswith("/old")
    assert site.hits[0].headers["user-agent"].startswith("shopbot")

    site.behave = lambda hit: html(hit.path)
    project.run(f"{command} {re.search(r'`(-s POLITE_REPLAY_FILE=.*?)`', page.text)[1]}")
    assert project.titles("pages.jsonl") == ["/", *PATHS, "/old"]
    assert project.rows("failures.jsonl") == []


def test_api(project, site):
    """Every record arrives at the page's rate, and an empty quota and a wall are waited out."""

    def behave(_):
        if len(site.hits) == 300:
            return Reply(body="<h1>Slow down</h1>")
        number = min(len(site.hits), 300)
        is_last = number == 300  # the periodic line comes after a minute
        body = {"results": [{"id": number}], "next": None if is_last else f"?page={number + 1}"}
        empty = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "2"}
        return Reply(headers=empty if number == 3 else {}, body=json.dumps(body))

    site.behave = behave
    page = project.follow("api.md")
    crawl, explain = page.commands

    assert_logged(page, project.run(crawl))

    assert [row["id"] for row in project.rows("orders.jsonl")] == [*range(1, 301)]
    # A reset in whole seconds may have been rounded down, so the hold is one second longer.
    assert site.gaps() == about([0.2, 0.2, 3, *[0.2] * 296, 30])
    assert (project.folder / ".scrapy" / "polite.sqlite").exists()
    assert "POLITE_KEYS" in project.run(explain)


def test_broad_crawl(project, site):
    """A site that asks for an hour is given up, and the other sites are crawled to the end."""
    healthy = ["www.shop.example", "blog.shop.example", "news.example"]

    def behave(hit):
        if hit.path == "/robots.txt":
            return Reply(latency=0.02, body="")
        if hit.host == "sick.example":
            return come_back_in(3600, 503)
        return html(hit.host + hit.path, PATHS[:3])

    site.behave = behave
    page = project.follow("broad-crawl.md")
    urls = "".join(f"https://{host}/\n" for host in ["sick.example", *healthy])
    (project.folder / "sites.txt").write_text(project.on_loopback(urls))
    [command] = page.commands

    assert_logged(page, project.run(command))

    expected = sorted(host + path for host in healthy for path in ["/", *PATHS[:3]])
    assert project.titles("pages.jsonl") == expected
    assert [hit.path for hit in site.hits if hit.host == "sick.example"] == ["/robots.txt", "/"]
    assert ["//sick.example" in row["url"] for row in project.rows("failures.jsonl")] == [True]
    assert most_at_once([hit for hit in site.hits if hit.host.endswith("shop.example")]) == 1


def test_from_autothrottle(project, site):
    """The trial, the switch and the way back give the same items, and the switch keeps the load."""
    site.behave = shop(PATHS[:3])
    page = project.follow("from-autothrottle.md")
    trial, switch, back = page.commands

    log = project.run(switch)
    # At a load of 10%, an answer that took 0.02 s earns a rest of nine times that.
    assert rests(site.hits) == about([0.18] * 4)

    assert_logged(page, project.run(trial) + log)
    assert "Polite policy" not in project.run(back)
    for name in ("before.jsonl", "after.jsonl", "back.jsonl"):
        assert project.titles(name) == ["/", *PATHS[:3]]


@pytest.mark.wall_clock
def test_fleet(project, site, redis_server):
    """Two workers fetch each page once between them, and the page's commands reach their store."""
    site.behave = shop(PATHS, refused="/")
    page = project.follow("fleet.md", redis_server.url)
    first, second, status, *steering = page.commands

    project.edit_settings("TELNETCONSOLE_ENABLED = REMOTE_CONTROL_ENABLED = False")
    workers = [project.start_worker(first), project.start_worker(second)]

    assert_logged(page, "".join(finish() for finish in workers))
    assert project.titles("pages-1.jsonl", "pages-2.jsonl") == ["/", *PATHS]
    assert wait_after_the_refusal(site.hits) >= 2
    for command in steering:
        project.run(command)
    assert re.search(r"shop\.example .* left", project.run(status))


def test_links_lead_somewhere():
    """Each link of the manual names a file, and a heading in it, that exist."""
    for path in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text("utf-8")):
            target = path.parent / name if name else path
            assert target.exists(), f"{path.name} links to {name}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
