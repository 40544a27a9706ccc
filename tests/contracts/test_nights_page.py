"""The page "Many spiders every night", followed with a real shell, Scrapyd and Spidermon."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.contracts.test_task_pages import README, TASKS, Page, Project
from tests.support.servers import free_port, is_listening, require
from tests.support.site import Reply
from tests.support.workers import TIME_LIMIT, wait_until

PAGE = Page(TASKS / "nights.md")
MONITORS, SPIDERMON_SETTINGS, OFFICE_HOURS = PAGE.spiders
RUN_ALL, ALERT, SCHEDULE, READ_THE_STORE, ASK_FOR_A_SITE = PAGE.commands
SPIDERS = """
import os, signal, sqlite3, time
import scrapy

class Shop(scrapy.Spider):
    name = "shop"
    start_urls = [f"https://shop.example/{name}/{n}" for name in [name] for n in range(15)]

    def parse(self, response):
        pass

class Walled(Shop):
    name = "walled"
    start_urls = [url.replace("/shop/", "/walled/") for url in Shop.start_urls]
"""
# Once it has a record, it brings its deadline forward by the alarm that `timeout` would get.
STUCK = """
class Stuck(Shop):
    name = "stuck"

    def parse(self, response):
        query = "SELECT 1 FROM polite_records WHERE text LIKE '%stuck%'"
        while not sqlite3.connect(".scrapy/polite.sqlite").execute(query).fetchall():
            time.sleep(0.05)
        os.kill(os.getppid(), signal.SIGALRM)
        time.sleep(200)
"""
SETUP = """
from setuptools import find_packages, setup
setup(name="mine", packages=find_packages(), entry_points={"scrapy": ["settings = mine.settings"]})
"""


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def project(tmp_path, site, stack):
    site.behave = lambda hit: Reply(403 if "walled" in hit.path else 200)
    (folder := tmp_path / "project").mkdir()
    project = Project(folder, site, stack)
    project.create(SPIDERS)
    quiet = "TELNETCONSOLE_ENABLED = REMOTE_CONTROL_ENABLED = False\n"
    project.edit_settings(README.settings + PAGE.settings + quiet, README.lines_to_delete)
    return project


def by_address(project, more=""):
    """Another process does not know our names for loopback."""
    path = project.folder / "mine/spiders/pasted.py"
    path.write_text(path.read_text().replace("shop.example", "127.0.0.1") + more)


def shell(folder, command):
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"env": {**os.environ, "PATH": path}, "text": True, "timeout": TIME_LIMIT}
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, **options)


@pytest.mark.wall_clock
def test_cron(project):
    """The mail goes only after a bad night. A job that is killed keeps no other from starting."""
    (mail := project.folder / "mail").write_text("#!/bin/sh\ncat > mailed.txt")
    mail.chmod(0o755)
    by_address(project, STUCK)
    assert shell(project.folder, f"scrapy crawl shop; {ALERT}").returncode == 0
    assert not (project.folder / "mailed.txt").exists()

    shell(project.folder, f"{RUN_ALL.replace('-P 8', '-P 1')}; {ALERT}")
    mailed = (project.folder / "mailed.txt").read_text()
    assert "2 incomplete, 2 complete" in mailed
    assert ["killed" in line for line in mailed.splitlines() if line.startswith("stuck")] == [True]


def test_the_deadline_is_firm(project, site, clock):
    """It holds even for a transfer that would never end."""
    site.behave = lambda hit: Reply(latency=0 if "robots" in hit.path else 4000)
    project.run("scrapy crawl shop -s DOWNLOAD_TIMEOUT=5000")
    assert clock.now == pytest.approx(3630, abs=2)
    assert "closespider_timeout" in project.run("scrapy polite summary", exit_code=1)


@pytest.mark.wall_clock
def test_scrapyd(project, site, stack, tmp_path):
    """Its jobs leave their records in the store, and share a limit through it."""
    require("curl", "curl")
    by_address(project)
    project.edit_settings('POLITE_KEYS = {"127.0.0.1": {"quota": "20/day"}}')
    (project.folder / "setup.py").write_text(SETUP)
    (home := tmp_path / "scrapyd").mkdir()
    port = free_port()
    (home / "scrapyd.conf").write_text(f"[scrapyd]\nhttp_port = {port}\npoll_interval = 0.2")
    server = subprocess.Popen(
        [sys.executable, "-m", "scrapyd"], cwd=home, stdout=subprocess.DEVNULL
    )
    stack.callback(server.wait)
    stack.callback(server.terminate)
    wait_until(lambda: is_listening(port))
    config = project.folder / "scrapy.cfg"
    config.write_text(config.read_text() + f"\nurl = http://127.0.0.1:{port}/\n")
    deployed = shell(project.folder, "scrapyd-deploy")
    assert '"status": "ok"' in deployed.stdout, deployed

    def here(command):
        return command.replace("localhost:6800", f"127.0.0.1:{port}").replace("/var/lib", str(home))

    def finished():
        with urlopen(f"http://127.0.0.1:{port}/daemonstatus.json") as reply:
            return json.load(reply)["finished"]

    for _ in range(2):
        assert '"status": "ok"' in shell(home, here(SCHEDULE)).stdout
    wait_until(lambda: finished() == 2)
    said = shell(home, here(READ_THE_STORE))
    assert (said.returncode, said.stdout.startswith("2 runs")) == (1, True), said
    assert "127.0.0.1  quota" in said.stdout
    assert 16 < len(site.hits) <= 20  # one job alone sends 16


@pytest.mark.wall_clock
@pytest.mark.parametrize(("spider", "verdict"), [("shop", "OK"), ("walled", "FAIL")])
def test_spidermon(project, spider, verdict):
    by_address(project)
    (project.folder / "mine/monitors.py").write_text(MONITORS)
    project.edit_settings(SPIDERMON_SETTINGS)
    log = shell(project.folder, f"scrapy crawl {spider} -L INFO").stderr
    assert "Should have the expected finished reason(s)... OK" in log, log
    assert f"[Spidermon] {verdict}" in log, log
    assert ("Expecting 'polite/failure/count' to be '<='" in log) == (verdict == "FAIL")


def test_answering_an_owner(project, site, clock):
    clock.sleep(7 * 3600)  # it is 08:00 on a Tuesday in Berlin
    project.edit_settings(OFFICE_HOURS)
    project.run("scrapy crawl shop")
    clock.sleep(3 * 86400)
    assert min(site.gaps()) > 1.99
    assert "shop.example got 16 requests" in project.run(ASK_FOR_A_SITE)
