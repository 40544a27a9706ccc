"""What takes another process: kills, signals, a Redis that is really frozen, and Scrapy's tools.

Time is real here, so each test waits for events, and allows for leases and calls that run out.
"""

import json
import signal
import subprocess
import sys

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import ADDON, QUIET, Recorder
from tests.support.shared_queue import PREFIX, at_hit, fleet_at, frontier_keys, serve_links
from tests.support.site import Reply
from tests.support.workers import TIME_LIMIT, wait_until

pytestmark = pytest.mark.wall_clock

TOOL_SPIDER = '''
from scrapy_redis.spiders import RedisSpider

class Job(RedisSpider):
    name = "recorder"

    def parse(self, response):
        """
        @url {url}
        @returns items 1 1
        """
        yield {{"url": response.url}}
'''


class Successor(Recorder):
    """It has a worker process's name, and so its queue."""

    name = "job"


def run_scrapy(folder, *arguments):
    command = [sys.executable, "-m", "scrapy", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, timeout=TIME_LIMIT)


@pytest.mark.parametrize("how", ["in a download", "in a callback", "with Ctrl-C"])
@ensureDeferred
async def test_nothing_is_lost_when_a_worker_dies(site, crawl, worker, redis_server, how):
    """Whatever the first worker held is fetched by the second."""
    urls = site.pages("a", 5) + site.pages("b", 5)
    fleet = fleet_at(redis_server.url, SCHEDULER_PERSIST=True)

    def behave(_):
        if len(site.hits) != 5:
            return Reply()
        return Reply(body="die") if how == "in a callback" else Reply(latency=TIME_LIMIT)

    # It has no peer that could take it for dead, so its lease may be short.
    options = {"POLITE_LEASE": 0.5, "POLITE_SHUTDOWN_GRACE": 0.1}
    first = worker(serve_links(site, urls, behave), **fleet, **options)
    wait_until(lambda: len(site.hits) >= 5)
    if how != "in a callback":
        first.process.send_signal(signal.SIGINT if how == "with Ctrl-C" else signal.SIGKILL)
    first.finish()
    second = await crawl.run(spider=Successor, **fleet)
    assert site.url(site.hits[4].host, site.hits[4].path) in second.pages
    assert set(first.pages + second.pages) >= set(urls)
    assert second.stats["finish_reason"] == "finished"


@ensureDeferred
async def test_workers_ride_out_a_frozen_redis(site, crawl, redis_server, caplog):
    """At the thaw it runs the calls that have timed out, and that loses no page."""
    urls = site.pages("a", 5) + site.pages("b", 5)
    fleet = fleet_at(f"{redis_server.url}?socket_timeout=0.3", SCHEDULER_PERSIST=True)
    is_frozen = []

    def freeze():
        redis_server.freeze()
        is_frozen.append(True)

    at_hit(site, 3, freeze)
    runs = [crawl.run(urls, **fleet) for _ in range(2)]
    await crawl.until(lambda: is_frozen and "is unreachable" in caplog.text)
    await crawl.sleep(0.7)  # so that more calls time out
    redis_server.thaw()
    spiders = [await done for done in runs]
    assert {page for each in spiders for page in each.pages} == set(urls)
    assert [each.stats["finish_reason"] for each in spiders] == ["finished"] * 2


@ensureDeferred
async def test_ctrl_c_does_not_wait_for_a_frozen_store(site, crawl, worker, redis_server, tmp_path):
    """One SIGINT ends the crawl while Redis is frozen, and a resume fetches just what was left."""
    pages, job = site.pages("a", 6), tmp_path / "job"
    at_hit(site, 2, redis_server.freeze)
    store = f"{redis_server.url}?socket_timeout={10 * TIME_LIMIT}"
    first = worker(pages, POLITE_STORE=store, JOBDIR=job)
    wait_until(lambda: len(first.pages) >= 2)
    first.process.send_signal(signal.SIGINT)
    assert first.finish().summary["reason"] == "shutdown"
    second = await crawl.run(JOBDIR=str(job))
    assert sorted(first.pages + second.pages) == pages


@pytest.mark.parametrize("command", ["check", "parse --spider=recorder", "fetch --spider=recorder"])
@ensureDeferred
async def test_a_tool_is_no_worker(site, crawl, redis_server, tmp_path, command):
    """It fetches its own URL, and leaves the saved queue and the start URLs alone."""
    fleet, client = fleet_at(redis_server.url, SCHEDULER_PERSIST=True), redis_server.client
    url = site.url("a", "/tool").replace("a.test", "127.0.0.1")
    crawler, done = crawl.start([Request(url + "/saved", meta={"polite_delay": 3600})], **fleet)
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/enqueued"))
    crawl.close(crawler)
    await done
    (saved,) = client.hkeys(f"{PREFIX}requests")
    client.zadd(f"{PREFIX}delayed", {saved: 0})  # any worker would now take it
    client.rpush("recorder:start_urls", json.dumps({"url": url + "/start"}))
    (tmp_path / "job.py").write_text(TOOL_SPIDER.format(url=url))
    settings = {**fleet, **QUIET, **ADDON, "SPIDER_MODULES": ["job"]}
    (tmp_path / "own.py").write_text("\n".join(f"{k} = {v!r}" for k, v in settings.items()))
    (tmp_path / "scrapy.cfg").write_text("[settings]\ndefault = own\n")
    run = run_scrapy(tmp_path, *command.split(), "recorder" if command == "check" else url)
    assert (run.returncode, site.paths()) == (0, ["/tool"]), run.stderr
    assert client.hkeys(f"{PREFIX}requests") == [saved]
    assert client.llen("recorder:start_urls") == 1


def test_the_shell_is_no_worker(site, redis_server, tmp_path):
    """It fetches its own request, and neither takes from the fleet's queue nor clears it."""
    redis_server.client.zadd("default:requests", {b"theirs": 0})
    settings = {**fleet_at(redis_server.url), **QUIET, "ADDONS": json.dumps(ADDON["ADDONS"])}
    options = [f"--set={name}={value}" for name, value in settings.items()]
    url = site.url("a", "/").replace("a.test", "127.0.0.1")
    run = run_scrapy(tmp_path, "shell", *options, url, "-c", "response.status")
    assert (run.returncode, run.stdout.strip()) == (0, b"200"), run.stderr
    assert frontier_keys(redis_server) == [b"default:requests"]
