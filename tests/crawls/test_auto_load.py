"""What a user sees of max_load "auto"."""

import html
import json
import re
import signal
import subprocess
import sys
import time

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.reporting.tally import describe_load
from tests.support.site import Reply, most_at_once
from tests.support.workers import wait_until


@ensureDeferred
async def test_the_load_that_was_found_is_shown(site, crawl, caplog, tmp_path):
    """The log, the report and `status` all give it, with what stops it from rising."""
    caplog.set_level("INFO")
    site.behave = lambda _: Reply(latency=0.03)
    store, report = f"sqlite:///{tmp_path}/store.db", tmp_path / "report.html"
    settings = {"POLITE_STORE": store, "POLITE_REPORT_FILE": report, "LOGSTATS_INTERVAL": 0.2}
    await crawl.run(site.pages("a", 60), CONCURRENT_REQUESTS_PER_DOMAIN=2, **settings)
    (words,) = re.findall(r"[\d.]+ in flight \(.*\)", caplog.messages[-2])
    assert re.search(r"a\.test .*has [\d.]+ in flight", caplog.text)
    assert words in html.unescape(report.read_text("utf-8"))
    command = [
        sys.executable,
        "-m",
        "scrapy",
        "polite",
        "status",
        "--json",
        f"-sPOLITE_STORE={store}",
    ]
    (row,) = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=60))["keys"]  # noqa: ASYNC221
    assert describe_load(row["load"], row["load_limit"] or "") == words


@pytest.mark.parametrize(("load", "at_once"), [("auto", 4), (100, 1)])
@ensureDeferred
async def test_a_slow_body_is_load_only_under_a_number(site, crawl, load, at_once):
    """Under "auto" it counts against the concurrency alone."""
    site.behave = lambda _: Reply(body_takes=0.8)
    await crawl.run(site.pages("a", 6), POLITE_MAX_LOAD=load, CONCURRENT_REQUESTS_PER_DOMAIN=4)
    assert most_at_once(site.hits) == at_once


def test_a_suspended_process_earns_no_rest(site, worker):
    """At this ceiling, two seconds of the site's own time would earn a rest of over a minute."""
    site.behave = lambda hit: Reply(latency=0.5 if len(site.hits) == 2 else 0)
    gentle = {"AUTOTHROTTLE_ENABLED": True, "AUTOTHROTTLE_TARGET_CONCURRENCY": 0.02}
    crawl = worker(site.pages("a", 3), **gentle)
    wait_until(lambda: len(site.hits) == 2)
    crawl.process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    crawl.process.send_signal(signal.SIGCONT)
    assert len(crawl.finish().pages) == 3
