"""POLITE_METRICS_PORT serves a bounded set of figures that Prometheus accepts."""

import logging
import socket
import subprocess
from contextlib import suppress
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
from tests.support.site import Reply, about, script
from tests.support.workers import TIME_LIMIT


def scrape(port):
    with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=TIME_LIMIT) as response:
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
    """The port above it is kept free for this test."""
    with socket.socket() as server:
        while not server.getsockname()[1]:
            with suppress(OSError):
                server.bind(("127.0.0.1", free_port() - 1))
        server.listen()
        yield server.getsockname()[1]


@ensureDeferred
async def test_the_figures_of_a_held_key_are_served(site, crawl, caplog, taken_port):
    """They are on the first free port of loopback, for a bounded number of keys."""
    caplog.set_level(logging.INFO)
    site.behave = script(Reply(latency=0.1), Reply(429, {"Retry-After": "3000"}, latency=0.1))
    port = taken_port + 1
    crawler, done = crawl.start(
        site.pages("a", 5), **ADDON, POLITE_METRICS_PORT=[taken_port, port], POLITE_MAX_LOAD=100
    )
    await crawl.until(lambda: crawl.stat(crawler, "retry/count"))
    assert f"served on 127.0.0.1, port {port}" in caplog.text
    for n in range(metrics.MAX_KEYS + 2):
        crawler.engine.crawl(Request(site.url("b", f"/{n}"), meta={"polite_key": f'odd "\\\n{n}'}))
    await crawl.sleep(10)
    text = scrape(port)  # the server's thread needs nothing from the loop, so this may block
    crawl.close(crawler)
    await done
    found = samples(text)
    assert found["polite_queued_requests", "a.test"] == 4
    assert found["polite_requests_total", "a.test"] == 2
    assert found["polite_requests_total", "(other)"] == 3
    assert found["polite_refusals_total", "a.test"] == 1
    assert found["polite_holds_total", "a.test", "retry-after"] == 1
    assert found["polite_waits_total", "a.test", "backoff"] == 1
    # The hold began at 0.2 s, and adds two response times. The last look was at 10 s.
    assert found["polite_hold_remaining_seconds", "a.test"] == about(2990.4)
    assert found["polite_max_load_ratio", "a.test"] == 1
    assert found["polite_pace_seconds", "a.test"] == about(0.1)
    assert len({name[1] for name in found}) == metrics.MAX_KEYS + 1
    assert promtool_findings(text) == (0, "")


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
    for _ in range(2):
        await crawl.run(site.pages("a", 1), POLITE_METRICS_PORT=port)
        assert not is_listening(port)
    assert "No metrics are served" not in caplog.text
