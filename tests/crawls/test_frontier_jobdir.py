"""scrapy_polite.Scheduler under JOBDIR: nothing is lost from one run to the next."""

import os
import sqlite3
from contextlib import closing

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request, Spider

from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.frontier.disk_queues import DiskQueues
from scrapy_polite.frontier.order import FIFO, Order
from tests.support.crawls import ADDON, Recorder
from tests.support.site import Reply, about, come_back_in
from tests.support.workers import wait_until


@pytest.fixture
def job(tmp_path):
    return {**ADDON, "JOBDIR": str(tmp_path / "job")}


class QueuesAndStops(Recorder):
    async def start(self):
        self.crawler.engine.pause()
        for request in self.requests:
            self.crawler.engine.crawl(request)
        await self.crawler.engine.close_spider_async(reason="shutdown")
        return
        yield


@pytest.mark.parametrize("queue", ["DownloaderAwarePriorityQueue", "ScrapyPriorityQueue"])
@ensureDeferred
async def test_scrapys_own_jobdir_is_taken_over_whole(site, crawl, job, queue):
    """Every request comes over with its priority, order and meta, and is not seen twice."""
    requests = [Request(url, meta={"n": 1}) for host in "ab" for url in site.pages(host, 3)]
    requests.append(Request(site.url("a", "/start"), meta={"is_start_request": True, "n": 1}))
    requests.append(Request(site.url("a", "/first"), priority=3, meta={"n": 1}))
    stock = {"DOWNLOADER_MIDDLEWARES": {}, "SCHEDULER_PRIORITY_QUEUE": f"scrapy.pqueues.{queue}"}
    await crawl.run(requests, QueuesAndStops, JOBDIR=job["JOBDIR"], **stock)
    assert not site.hits
    spider = await crawl.run(site.pages("a", 3), **job)
    in_order = [hit.path for hit in site.hits if hit.host == "a"]
    assert in_order == ["/first", "/page/2", "/page/1", "/page/0", "/start"]
    assert [response.meta["n"] for response in spider.responses] == [1] * len(requests)
    assert not (await crawl.run(**job)).pages


@ensureDeferred
async def test_another_scheduler_does_not_pass_over_our_queue(site, crawl, job):
    """The start is refused, rather than finishing with the requests unseen."""
    await crawl.run([Request(site.url("a", "/"))], QueuesAndStops, **job)
    with pytest.raises(SettingError, match="POLITE_ENABLED = False"):
        await crawl.run(JOBDIR=job["JOBDIR"])
    assert len((await crawl.run(**job)).pages) == 1


@ensureDeferred
async def test_an_unserializable_request_stays_in_memory(site, crawl, job):
    """It is fetched like any other, and counted as in Scrapy."""
    odd = Request(site.url("a", "/odd"), meta={"function": lambda: None})
    spider = await crawl.run([odd, *site.pages("a", 2)], **job)
    assert len(spider.pages) == 3
    assert spider.stats["scheduler/unserializable"] == 1
    assert spider.stats["scheduler/enqueued/memory"] == 1


class QueuesAllAtOnce(Recorder):
    async def start(self):
        for request in self.requests:
            self.crawler.engine.crawl(request)
        return
        yield


@ensureDeferred
async def test_priority_holds_between_memory_and_disk(site, crawl, job):
    """Requests that cannot be saved take their turns among the saved ones."""
    odd = {"function": lambda: None}
    requests = [
        Request(site.url("a", f"/{priority}"), priority=priority, meta=odd if priority % 2 else {})
        for priority in (2, 5, 1, 4, 0, 3)
    ]
    spider = await crawl.run(requests, QueuesAllAtOnce, **job)
    assert [hit.path for hit in site.hits] == ["/5", "/4", "/3", "/2", "/1", "/0"]
    assert spider.stats["scheduler/dequeued/memory"] == spider.stats["scheduler/dequeued/disk"] == 3


@pytest.mark.parametrize("robots", [False, True])
@pytest.mark.parametrize("meta", [{}, {"polite_key": "named"}])
@ensureDeferred
async def test_a_given_up_keys_requests_wait_for_the_next_run(site, crawl, job, robots, meta):
    """Other hosts finish, and the crawl closes with its own reason. A patient run gets the rest."""
    site.behave = lambda hit: come_back_in(9000, 503) if hit.host == "sick" else Reply()
    sick, well = site.pages("sick", 4), site.pages("well", 3)
    requests = [Request(url, meta=meta) for url in sick] + well
    first = await crawl.run(requests, **job, ROBOTSTXT_OBEY=robots)
    assert (sorted(first.pages), first.errors) == (well, [])
    assert first.stats["finish_reason"] == "polite_gave_up"
    site.behave = lambda _: Reply()
    await crawl.sleep(8900)
    second = await crawl.run(**job, ROBOTSTXT_OBEY=robots, POLITE_MAX_HOLD=None)
    assert sorted(second.pages) == sick
    assert site.gaps("sick")[0] == about(9000)


def test_a_killed_crawl_resumes_with_what_it_was_fetching(site, worker, job):
    """A request stays in the file until its callback is done."""
    urls = site.pages("a", 10)
    site.behave = lambda hit: Reply(
        body="\n".join(urls) if hit.path == "/" else "ok", latency=3000 * (len(site.hits) >= 4)
    )
    # With one request at a time, the fourth leaves only after the third has been answered.
    first = worker([site.url("a", "/")], **job, CONCURRENT_REQUESTS=1)
    wait_until(lambda: len(site.hits) == 4 and len(first.pages) == 3)
    first.kill()
    site.behave = lambda _: Reply()
    second = worker(**job).finish()
    # The kill may come between a callback and the write that says it is done.
    assert sorted({*first.pages[1:], *second.pages} - {site.url("a", "/")}) == urls
    assert site.url("a", site.hits[3].path) in second.pages
    assert len(second.pages) == len(set(second.pages))


def test_many_hosts_share_one_file(tmp_path):
    """Open files do not grow with the hosts, and every key is found again after a reopening."""
    path, spider = tmp_path / "queue", Spider("a")
    with closing(DiskQueues(path, spider)) as queues:
        files_before = len(os.listdir("/dev/fd"))  # noqa: PTH208
        for number in range(1, 2001):
            queues.push(f"h{number}", Request(f"http://h{number}/"), Order(FIFO, FIFO))
        assert len(os.listdir("/dev/fd")) < files_before + 100  # noqa: PTH208
    with closing(DiskQueues(path, spider)) as queues:
        assert dict(queues.lengths()) == {f"h{number}": 1 for number in range(1, 2001)}
        assert queues.pop("h77", None).url == "http://h77/"


def test_a_request_whose_callback_is_gone_is_kept(tmp_path, caplog):
    """It is reported, and is there again once the spider has the callback back."""
    path, spider = tmp_path / "queue", Recorder()
    with closing(DiskQueues(path, spider)) as queues:
        queues.push("a", Request("http://a/", errback=spider.failed), Order(FIFO, FIFO))
    with closing(DiskQueues(path, Spider("other"))) as queues:
        assert queues.pop("a", None) is None
    assert "'failed' not found" in caplog.text
    with closing(DiskQueues(path, spider)) as queues:
        assert queues.pop("a", None).errback == spider.failed


def test_a_newer_or_busy_file_is_refused_by_name(tmp_path):
    """Neither is read, and the message says which it is."""
    path = tmp_path / "queue"
    with closing(DiskQueues(path, Spider("a"))), pytest.raises(FormatError, match="another crawl"):
        DiskQueues(path, Spider("a"))
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(FormatError, match="in format 99"):
        DiskQueues(path, Spider("a"))
