"""POLITE_METRICS_PORT serves a bounded set of figures that Prometheus accepts."""

import logging
import re
import socket
import subprocess
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pytest_twisted import ensureDeferred
from scrapy import Request

from scrapy_polite.config.values import ports
from scrapy_polite.errors import SettingError
from scrapy_polite.reporting import metrics
from tests.support.crawls import ADDON
from tests.support.servers import free_port, is_listening, require
from tests.support.site import come_back_in, script


def scrape(port):
    with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        return response.read().decode()


def samples(text):
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(s.name, *filter(None, map(s.labels.get, ("key", "cause")))): s.value for s in found}


def promtool_findings(text):
    require("promtool", "prometheus")
    run = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    return run.returncode, run.stdout + run.stderr


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@ensureDeferred
async def test_the_figures_of_a_held_key_are_served(site, crawl, caplog, monkeypatch, taken_port):
    """They are on the first free port of loopback, for a bounded number of keys, until closing."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(metrics, "MAX_KEYS", 3)
    site.behave = script(200, come_back_in(3000))
    setting = f"{taken_port}-{min(taken_port + 200, 65535)}"
    crawler, done = crawl.start(site.pages("a", 5), **ADDON, POLITE_METRICS_PORT=setting)
    await crawl.until(lambda: crawl.stat(crawler, "retry/count"))
    for n in range(5):
        crawler.engine.crawl(Request(site.url("b", f"/{n}"), meta={"polite_key": f'odd "\\\n{n}'}))
    port = int(re.search(r"served on 127\.0\.0\.1, port (\d+)", caplog.text)[1])
    await crawl.until(lambda: crawl.stat(crawler, "polite/answers") == 7)
    await crawl.until(lambda: samples(scrape(port)).get(("polite_queued_requests", "a.test")) == 4)
    text = scrape(port)
    crawl.close(crawler)
    await done
    found = samples(text)
    assert found["polite_requests_total", "a.test"] == 2
    assert found["polite_requests_total", "(other)"] == 3
    assert found["polite_refusals_total", "a.test"] == 1
    assert found["polite_holds_total", "a.test", "retry-after"] == 1
    assert found["polite_waits_total", "a.test", "backoff"] == 1
    assert found["polite_hold_remaining_seconds", "a.test"] == pytest.approx(3000, abs=60)
    assert found["polite_max_load_ratio", "a.test"] == 1
    assert found["polite_pace_seconds", "a.test"] > 0
    assert len({name[1] for name in found}) == 4
    assert promtool_findings(text) == (0, "")
    await crawl.until(lambda: not is_listening(port))


@ensureDeferred
async def test_a_port_that_is_taken_costs_no_page(site, crawl, caplog, taken_port):
    """An error says so."""
    assert len((await crawl.run(site.pages("a", 1), POLITE_METRICS_PORT=taken_port)).pages) == 1
    assert "No metrics are served" in caplog.text


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (9410, ("127.0.0.1", 9410, 9410)),
        ([9410, 9419], ("127.0.0.1", 9410, 9419)),
        ("9410,9419", ("127.0.0.1", 9410, 9419)),
        ("0.0.0.0:9410-9419", ("0.0.0.0", 9410, 9419)),
        ("[::1]:9410", ("::1", 9410, 9410)),
    ],
)
def test_the_forms_of_the_setting(value, expected):
    """Without an address it is loopback."""
    assert ports("PORT", value) == expected


@pytest.mark.parametrize("value", [0, 70000, "9419-9410", "http://a:1", True, [1, 2, 3]])
def test_a_bad_port_says_what_is_allowed(value):
    """It stops the crawl at start."""
    with pytest.raises(SettingError, match="9410-9419"):
        ports("PORT", value)


@ensureDeferred
async def test_the_port_is_free_once_the_crawl_has_closed(site, crawl, caplog):
    """So the next crawl of the process can take it."""
    port = free_port()
    for _ in range(4):
        await crawl.run(site.pages("a", 1), POLITE_METRICS_PORT=port)
    assert "No metrics are served" not in caplog.text
