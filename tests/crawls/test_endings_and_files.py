"""What a crawl says of what it has left, and how workers share the paths of their files."""

import json
import logging
import re

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import ADDON, Recorder
from tests.support.site import Reply, come_back_in


@pytest.fixture(params=["pair", "addon", "fleet"])
def saved(request, tmp_path):
    if request.param == "fleet":
        url = request.getfixturevalue("redis_server").url
        return {
            "SCHEDULER": "scrapy_polite.RedisScheduler",
            "REDIS_URL": url,
            "SCHEDULER_PERSIST": True,
        }
    return {"JOBDIR": str(tmp_path), **(ADDON if request.param == "addon" else {})}


def endings(caplog):
    return [r.message for r in caplog.records if r.levelname == "WARNING" and "unsent" in r.message]


@ensureDeferred
async def test_a_resume_that_gives_up_at_once_names_the_key_and_the_time(
    site, crawl, saved, caplog
):
    """One warning also counts the requests, and says where they are."""
    site.behave = lambda _: come_back_in(9000)
    await crawl.run(site.pages("a", 4), **saved)
    caplog.clear()
    assert (await crawl.run(**saved)).stats["finish_reason"] == "polite_gave_up"
    (line,) = endings(caplog)
    until = r"a\.test is given up until [\d:]+ \(max_hold\)\. .*scrapy polite forget a\.test.*"
    assert re.fullmatch(rf"4 requests were left unsent\. .*the next run: 4\. {until}", line)


@ensureDeferred
async def test_requests_that_were_turned_away_are_counted_at_the_end(site, crawl, caplog):
    """The crawl says "finished", and the warning says that it has not fetched everything."""
    site.behave = lambda _: come_back_in(9000)
    await crawl.run(site.pages("a", 4))
    (line,) = endings(caplog)
    assert line.startswith("4 requests were left unsent. Failed with Throttled: 4. a.test is given")


@ensureDeferred
async def test_every_worker_of_a_fleet_names_the_key_and_the_cause(
    site, crawl, redis_server, caplog
):
    """So does one that has never had a request of that key."""
    caplog.set_level(logging.INFO)
    fleet = {"SCHEDULER": "scrapy_polite.RedisScheduler", "REDIS_URL": redis_server.url}
    # The first worker logs no such line, so the line is the second's.
    first, first_done = crawl.start(
        site.pages("a", 9), **fleet, DOWNLOAD_DELAY=600, LOGSTATS_INTERVAL=0
    )
    await crawl.until(lambda: crawl.stat(first, "polite/answers"))
    second, second_done = crawl.start(**fleet, DOWNLOAD_DELAY=600)
    await crawl.sleep(61)
    assert re.search(r"requests\. a\.test goes at 6/h \(interval\)", caplog.text)
    assert not crawl.stat(second, "scheduler/dequeued")
    for crawler, done in ((first, first_done), (second, second_done)):
        crawl.close(crawler)
        await done


@ensureDeferred
async def test_a_running_peers_report_is_not_overwritten(site, crawl, tmp_path):
    """A later run may replace it, once that peer has ended."""
    report = {"POLITE_REPORT_FILE": tmp_path / "report.html"}
    first, done = crawl.start(site.pages("first", 2), **report, DOWNLOAD_DELAY=600)
    await crawl.until(lambda: site.hits)
    await crawl.run(site.pages("second", 1), **report)
    crawl.close(first)
    await done
    (other,) = tmp_path.glob("report-*.html")
    assert "second.test" in other.read_text("utf-8")
    assert "first.test" in report["POLITE_REPORT_FILE"].read_text("utf-8")
    await crawl.run(site.pages("third", 1), **report)
    assert "third.test" in report["POLITE_REPORT_FILE"].read_text("utf-8")
    assert len(list(tmp_path.iterdir())) == 2


@ensureDeferred
async def test_both_paths_take_the_time_and_the_worker(site, crawl, tmp_path):
    """One run's two files get the same values, and each run its own."""
    site.behave = lambda _: Reply(502)
    stem = f"{tmp_path}/%(name)s_%(time)s_%(worker)s"
    paths = {"POLITE_REPORT_FILE": f"{stem}.html", "POLITE_FAILURES_FILE": f"{stem}.jsonl"}
    for _ in range(2):
        await crawl.run(site.pages("a", 1), **paths)
    stems = [path.stem for path in tmp_path.iterdir()]
    assert (len(stems), len(set(stems))) == (4, 2)
    assert all(re.fullmatch(r"recorder_\d{4}-\d\d-\d\dT[\d+-]+_[\w.-]+", stem) for stem in stems)


async def fail_once(site, crawl, path, **headers):
    site.behave = lambda _: Reply(502)
    await crawl.run([Request(site.url("a", "/"), headers=headers)], POLITE_FAILURES_FILE=path)
    site.behave, site.hits[:] = lambda _: Reply(), []
    return {"POLITE_FAILURES_FILE": path, "POLITE_REPLAY_FILE": path}


@ensureDeferred
async def test_a_replay_does_not_rewrite_a_running_peers_file(site, crawl, tmp_path, caplog):
    """The peer's new lines could be lost, so the old ones stay."""
    replay = await fail_once(site, crawl, path := tmp_path / "failures.jsonl")
    peer, done = crawl.start(site.pages("b", 2), POLITE_FAILURES_FILE=path, DOWNLOAD_DELAY=600)
    await crawl.until(lambda: site.hits)
    before = path.stat().st_ino, path.read_text()
    assert len((await crawl.run(**replay)).pages) == 1
    assert (path.stat().st_ino, path.read_text()) == before
    assert "another running worker writes to it" in caplog.text
    crawl.close(peer)
    await done


class Restores(Recorder):
    def polite_restore(self, request, left_out):
        assert left_out == ["headers.X-Api-Key"]
        request.headers["X-Api-Key"] = "new"


@pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
@pytest.mark.parametrize("way", ["the spider", "a setting"])
@ensureDeferred
async def test_a_replay_is_sent_only_with_its_secret_header(site, crawl, tmp_path, set_up, way):
    """Without it the request fails unsent, however often, and its line stays in the file."""
    replay = await fail_once(
        site, crawl, path := tmp_path / "failures.jsonl", **{"X-Api-Key": "old"}
    )
    for _ in range(2):
        spider = await crawl.run(**replay, **set_up)
        assert ([error.reason for error in spider.errors], site.hits) == (["no_secret"], [])
        assert json.loads(path.read_text())["left_out"] == {"headers.X-Api-Key": "secret"}
    if way == "the spider":
        spider = await crawl.run([], Restores, **replay, **set_up)
    else:
        spider = await crawl.run(**replay, **set_up, DEFAULT_REQUEST_HEADERS={"X-Api-Key": "new"})
    assert ([hit.headers["x-api-key"] for hit in site.hits], path.read_text()) == (["new"], "")
    assert not [name for name in spider.responses[0].meta if "polite" in name]
