"""The HTML report."""

import os
import re
import subprocess
import sys

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.errors import SettingError
from scrapy_polite.reporting import timeline
from tests.support.servers import require
from tests.support.site import about, come_back_in, script
from tests.support.workers import TIME_LIMIT

OFFLINE = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# The page allows no script, so it is looked at from a page around it.
VIEWER = """<iframe src="recorder.html" width="1000" onload="
  const page = this.contentDocument, drawn = [...page.images].filter(image => image.naturalWidth);
  document.body.textContent = `charts ${drawn.length} of ${page.images.length},
    bold ${page.querySelectorAll('b').length}, ${page.body.innerText}`"></iframe>"""


@ensureDeferred
async def test_a_browser_shows_the_figures_and_charts(site, crawl, tmp_path):
    """Chromium draws the chart with no network, and shows a key that looks like HTML as text."""
    require("chromium", "chromium")
    site.behave = script(200, come_back_in(10), 502)
    key = '<b>$\\x$"{{ 1 }}</b>'
    requests = [Request(url, meta={"polite_key": key}) for url in site.pages("a", 4)]
    await crawl.run(
        requests, POLITE_REPORT_FILE=str(tmp_path / "%(name)s.html"), POLITE_MAX_LOAD=100
    )
    assert not re.search(r'(src|href)="(?!data:)', (tmp_path / "recorder.html").read_text("utf-8"))

    (viewer := tmp_path / "viewer.html").write_text(VIEWER)
    options = [*OFFLINE, f"--user-data-dir={tmp_path}/profile", "--allow-file-access-from-files"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--no-sandbox")
    command = ["chromium", *options, "--dump-dom", viewer.as_uri()]
    shown = " ".join(run(command).split())
    assert "charts 1 of 1, bold 0," in shown
    assert re.search(r"Requests 6 Mean response time .* Refusals 1 Time on hold 11 s", shown)
    assert '&lt;b&gt;$\\x$"{{ 1 }}&lt;/b&gt;' in shown


def run(command):
    return subprocess.check_output(command, text=True, timeout=TIME_LIMIT)


@ensureDeferred
async def test_the_loop_runs_while_it_is_drawn(crawl, clock, tmp_path, monkeypatch, caplog):
    """Closing waits for the drawing without blocking, and survives its failure."""

    def fail_slowly(_descriptor):
        clock.sleep(60)  # on the loop's own thread, this would stop every timer
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", fail_slowly)
    _, done = crawl.start(POLITE_REPORT_FILE=tmp_path / "report.html")
    await crawl.sleep(30)
    assert clock.now == about(30)
    assert (await done).stats["finish_reason"] == "finished"
    assert clock.now == about(60)
    assert "The report could not be written" in caplog.text


@ensureDeferred
async def test_a_missing_extra_is_an_error_at_start(site, crawl, tmp_path, monkeypatch):
    """The message names the extra, and nothing is sent."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # so Python cannot find it
    with pytest.raises(SettingError, match=re.escape("scrapy-polite[report]")):
        await crawl.run(site.pages("a", 1), POLITE_REPORT_FILE=tmp_path / "report.html")
    assert not site.hits


def test_a_week_takes_bounded_memory():
    """Joining buckets keeps every request, every busy second and every held second."""
    timelines, steps = timeline.Timelines(), range(1, 7 * 86400, 120)
    for now in steps:
        timelines.of("busy", 0).add(now, 0.5, 30)
        timelines["busy"].hold(now, 10)
        timelines.of(str(now), now)
    buckets = timelines["busy"].buckets
    assert len(timelines) <= timeline.MAX_TIMELINES
    assert len(buckets) <= timeline.MAX_BUCKETS
    whole = sum(buckets[1:], buckets[0])
    assert (whole.requests, whole.busy) == (len(steps), len(steps) / 2)
    assert whole.held == 10 * (len(steps) - 1)


def test_a_hold_is_a_bucket_of_its_own():
    """No request from before or after a hold is drawn within it."""
    line = timeline.Timeline(0)
    line.add(1, 0.5, 1)
    line.hold(1, 2)
    line.add(3.5, 0.5, 1)
    (hold,) = [bucket for bucket in line.buckets if bucket.is_hold]
    assert (hold.start, hold.end, hold.requests, hold.busy) == (1, 3, 0, 0)
