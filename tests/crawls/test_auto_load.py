"""What a user sees of max_load "auto"."""

import json
import subprocess
import sys

import pytest
from pytest_twisted import ensureDeferred

from tests.support.site import Reply


@ensureDeferred
async def test_the_load_that_was_found_is_shown(site, crawl, caplog, tmp_path):
    """The log, the report and `status` all give it, with what stops it from rising."""
    caplog.set_level("INFO")
    site.behave = lambda _: Reply(latency=0.03)
    store, report = f"sqlite:///{tmp_path}/store.db", tmp_path / "report.html"
    settings = {"POLITE_STORE": store, "POLITE_REPORT_FILE": report, "LOGSTATS_INTERVAL": 0.2}
    await crawl.run(
        site.pages("a", 40), POLITE_MAX_LOAD="auto", CONCURRENT_REQUESTS_PER_DOMAIN=1, **settings
    )
    words = "a load of 50% (the most that its concurrency allows)"
    assert f"goes at {words}" in caplog.text
    assert words in caplog.messages[-2]
    assert words in report.read_text("utf-8")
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
    assert (row["load"], row["load_limit"]) == (50, "concurrency")


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        (
            {"DOWNLOAD_DELAY": 1, "CONCURRENT_REQUESTS_PER_DOMAIN": 1},
            "DOWNLOAD_DELAY = 1 and CONCURRENT_REQUESTS_PER_DOMAIN = 1",
        ),
        ({"DOWNLOAD_DELAY": 0.5, "POLITE_MAX_LOAD": "auto"}, "DOWNLOAD_DELAY = 0.5"),
        ({"DOWNLOAD_DELAY": 0.5}, None),
        ({"POLITE_MAX_LOAD": "auto"}, None),
    ],
    ids=str,
)
@ensureDeferred
async def test_the_start_says_which_lines_to_delete(crawl, caplog, settings, lines):
    """It does so for Scrapy's template, and for any setting that keeps "auto" from working."""
    caplog.set_level("INFO")
    await crawl.run(**settings)
    said = [line for line in caplog.messages if "To let the load decide" in line]
    assert [f"delete {lines} from" in line for line in said] == [True] * bool(lines)
