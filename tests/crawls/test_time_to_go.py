"""The `Waiting:` line and `status` say how long the queue will take, and are about right."""

import json
import logging
import re

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite.hints import parse_duration
from tests.support.crawls import ADDON
from tests.support.site import Reply
from tests.support.world import Outcome, World


def slowed(during):
    return {"POLITE_KEYS": {"a": {"rate": "1/s", "during": during}}}


def first_estimate(text):
    word, length = re.search(r"Waiting: .* takes (about|at least) (.*)", text).groups()
    return word, parse_duration(length)


@pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (["a"], {"DOWNLOAD_DELAY": 2}),
        (["a"], {"POLITE_KEYS": {"a": {"rate": "1/s"}}, "POLITE_MAX_PARKED": 10}),
        (["a"], {"POLITE_KEYS": {"a": {"quota": "50/5min"}}}),
        (["a"], {}),
        (["a"], slowed({"00:00-00:05 UTC": {"rate": "1/min"}})),
        (["a"], slowed({"00:00-00:10 UTC": {"quota": "10/hour"}})),
        (["a"], slowed({"00:02-00:30 UTC": "hold"})),
        (["a", "b"], {"POLITE_KEYS": {"a": {"rate": "1/3s"}}}),
        (["a/x", "a/y"], {"POLITE_KEYS": {"a": {"rate": "1/s"}, "a/x": {}, "a/y": {}}}),
        ([f"h{n}" for n in range(60)], {"CONCURRENT_REQUESTS": 4}),
        ([f"h{n}" for n in range(240)], {"CONCURRENT_REQUESTS": 4}),
    ],
    ids=lambda value: str(value)[:80],
)
def test_the_waiting_line_is_right_within_a_quarter(caplog, set_up, keys, settings):
    caplog.set_level(logging.INFO)
    world = World([Outcome(took=4)], **set_up, **settings, LOGSTATS_INTERVAL=30)
    for key in keys:
        world.send_many(240 // len(keys), key)
    left = world.run().now - 30
    assert first_estimate(caplog.text) == ("about", pytest.approx(left, rel=0.25))


@pytest.mark.parametrize(
    "outcome", [Outcome(took=1, quota=(0, 300)), Outcome(502)], ids=["quota", "outage"]
)
def test_a_sites_own_quota_or_an_outage_gives_only_the_least_time(caplog, outcome):
    caplog.set_level(logging.INFO)
    world = World([Outcome(took=1), outcome], LOGSTATS_INTERVAL=30).send_many(5).run()
    word, seconds = first_estimate(caplog.text)
    assert (word, 0 < seconds < world.now - 30) == ("at least", True)


@pytest.mark.parametrize("is_fleet", [False, True])
@ensureDeferred
async def test_status_gives_each_keys_time(site, crawl, project, polite, request, caplog, is_fleet):
    caplog.set_level(logging.INFO)
    settings = {"POLITE_KEYS": json.dumps({"a.test": {"rate": "1/10s"}})}
    if is_fleet:
        url = request.getfixturevalue("redis_server").url
        settings |= {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": url}
    options = [f"-s{name}={value}" for name, value in settings.items()]
    site.behave = lambda _: Reply(latency=0.1)
    _, done = crawl.start(site.pages("a", 19), **settings)
    await crawl.sleep(65)
    (row,), shown = (
        json.loads(polite("status", "--json", *options))["keys"],
        polite("status", *options),
    )
    await done
    assert (row["queue"], row["to_go"]) == (12, pytest.approx(120, abs=1))
    # A post in Redis expires by the wall clock, and without it the queue is only a lower bound.
    assert re.search("At this pace the queue of a.test takes (about|at least) 2 min", shown)
    assert first_estimate(caplog.text) == ("about", pytest.approx(120, abs=11))
