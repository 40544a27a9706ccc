"""Scrapy's other commands, and a crawl with no reactor, each in a process of its own."""

import json
import signal

import pytest
from scrapy.settings import default_settings

from tests.support.commands import in_own_process
from tests.support.crawls import ADDON, PAIR, QUIET
from tests.support.site import Reply, come_back_in, rests, script
from tests.support.workers import wait_until


@pytest.mark.wall_clock
@pytest.mark.parametrize(
    "command", [["fetch"], ["shell", "-c", "response.text"]], ids=lambda c: c[0]
)
def test_a_command_backs_off_too(site, tmp_path, command):
    """It prints the good answer, after the wait that the site asked for."""
    site.behave = script(come_back_in(0.2), Reply(body="at last"))
    settings = {**QUIET, "DOWNLOADER_MIDDLEWARES": json.dumps(PAIR), "POLITE_BACKOFF_BASE": 0}
    options = [f"-s{name}={value}" for name, value in settings.items()]
    result = in_own_process(tmp_path, *command, f"http://127.0.0.1:{site.ports[0]}/", *options)
    assert result.stdout.strip() == "at last", result.stderr
    assert "ERROR" not in result.stderr
    assert rests(site.hits)[0] >= 0.2


@pytest.mark.wall_clock
@pytest.mark.parametrize("set_up", [{"DOWNLOADER_MIDDLEWARES": PAIR}, ADDON], ids=["pair", "addon"])
@pytest.mark.parametrize(
    "command", [["fetch"], ["shell", "-c", "response.text"]], ids=lambda c: c[0]
)
def test_a_command_shows_the_sites_own_answer(site, tmp_path, command, set_up):
    """It neither sits out a long wait, nor takes the hold that the project remembers."""
    (tmp_path / "scrapy.cfg").touch()
    refusal = Reply(429, {"Retry-After": "3000"}, body="later")
    site.behave = script(refusal, refusal, Reply(body="now"))
    options = [f"-s{name}={json.dumps(value)}" for name, value in {**QUIET, **set_up}.items()]
    for words, answer in ((command, "later"), (["fetch"], "later"), (command, "now")):
        result = in_own_process(tmp_path, *words, f"http://127.0.0.1:{site.ports[0]}/", *options)
        assert result.stdout.strip() == answer, result.stderr
    assert "retry-after, status 429" in in_own_process(tmp_path, "polite", "status").stdout


@pytest.mark.wall_clock
@pytest.mark.parametrize("set_up", [{"DOWNLOADER_MIDDLEWARES": PAIR}, ADDON], ids=["pair", "addon"])
def test_fetch_says_why_it_cannot_go(site, tmp_path, set_up):
    """A wait that is stated during the command itself is still obeyed."""
    site.behave = lambda _: come_back_in(3000)
    settings = {**QUIET, **set_up, "ROBOTSTXT_OBEY": True}
    options = [f"-s{name}={json.dumps(value)}" for name, value in settings.items()]
    result = in_own_process(tmp_path, "fetch", f"http://127.0.0.1:{site.ports[0]}/", *options)
    assert site.paths() == ["/robots.txt"]
    assert "Throttled" in result.stderr


if hasattr(default_settings, "TWISTED_REACTOR_ENABLED"):

    def test_a_crawl_needs_no_reactor(site, worker):
        """Robots.txt, holds and retries work, and closing ends a wait and a hanging transfer."""
        fine = script(Reply(404), come_back_in(0.2))
        stuck = {"held": come_back_in(3000), "hung": Reply(latency=3000)}
        site.behave = lambda hit: stuck.get(hit.host) or fine(hit)
        process = worker(
            [site.url("held", "/"), site.url("hung", "/"), *site.pages("a", 3)],
            TWISTED_REACTOR_ENABLED=False,
            ROBOTSTXT_OBEY=True,
            CLOSESPIDER_PAGECOUNT=4,
            POLITE_SHUTDOWN_GRACE=0.1,
        ).finish()
        assert sorted(process.pages) == site.pages("a", 3), process.log
        [refusal] = [hit for hit in site.hits if (hit.host, hit.status) == ("a", 429)]
        assert rests([hit for hit in site.hits if hit.path == refusal.path])[0] >= 0.2
        assert "2 requests were left unsent" in process.log
        assert "ERROR" not in process.log

    def test_a_second_ctrl_c_leaves_running_transfers_in_jobdir(site, worker, tmp_path):
        """It cancels every task, and the requests that they were sending do not count as done."""
        settings = {**ADDON, "TWISTED_REACTOR_ENABLED": False, "JOBDIR": tmp_path / "job"}
        urls, site.behave = [site.url(host, "/") for host in "abc"], lambda _: Reply(latency=3000)
        first = worker(urls, **settings, POLITE_SHUTDOWN_GRACE=3000)
        wait_until(lambda: len(site.hits) == 3)
        first.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Closing spider" in first.log)
        first.process.send_signal(signal.SIGINT)
        first.finish()
        site.behave = lambda _: Reply()
        assert sorted(worker(**settings).finish().pages) == urls

    def test_aiohttps_pool_keeps_no_request_back(site, worker):
        """One that it queued would leave when a connection came free, even during a hold."""
        site.behave = script(Reply(), *[Reply(latency=3000)] * 6)
        rules = {"a.test": {"concurrency": 6, "max_load": 0}}
        settings = {"TWISTED_REACTOR_ENABLED": False, "CONCURRENT_REQUESTS_PER_DOMAIN": 2}
        worker(site.pages("a", 9), POLITE_KEYS=rules, **settings)
        wait_until(lambda: len(site.hits) >= 7)
        assert len(site.hits) == 7

    def test_aiohttp_sends_nothing_again_by_itself(site, worker):
        """A request whose kept connection was closed goes again in its turn."""
        site.behave = script(Reply(latency=0.6), Reply(hang_up=True))
        process = worker(
            site.pages("a", 2),
            TWISTED_REACTOR_ENABLED=False,
            DOWNLOAD_DELAY=0.4,
            CONCURRENT_REQUESTS=1,
        ).finish()
        assert (len(process.pages), len(site.hits)) == (2, 3)
        # The second request leaves as the slow answer ends, and the third a whole delay later.
        assert site.hits[2].start - site.hits[0].end >= 0.4
