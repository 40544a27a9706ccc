"""Requests that were given up are written down, and can be replayed."""

import json
from collections import namedtuple
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from http import HTTPStatus
from uuid import uuid4

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Field, Item, Request
from scrapy.http import JsonRequest
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred

from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.reporting.failures import file, values
from tests.support.crawls import ADDON, RETRY, Recorder
from tests.support.site import Reply, come_back_in, script

Point = namedtuple("Point", "x y")
Colour = Enum("Colour", "RED")


class Beer(Item):
    name = Field()


@dataclass
class Hop:
    alpha: Decimal


@dataclass
class Doubler:
    amount: int

    def __post_init__(self):
        self.amount *= 2


VALUES = {
    "plain": [None, True, 1, 2**70, 1.5, "é\ud800", {"a": []}],
    "bytes": [b"text", b"\xff\x00"],
    "collections": [(1, (2,)), {1}, frozenset({"a"}), {1: 2, (3,): 4}, {"$tuple": [1]}],
    "times": [date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=timezone.utc), timedelta(1, 2, 3)],
    "numbers": [Decimal("1.10"), float("inf"), uuid4()],
    "objects": [Beer(name=("a",)), Hop(Decimal(5)), Point(1, 2), Colour.RED, HTTPStatus.OK],
}


class Maker(Recorder):
    """Takes a function from the spider to its requests, so that they can name its methods."""

    async def start(self):
        for request in self.requests(self):
            yield request

    def detail(self, response, **kwargs):
        self.responses.append(response)

    def strict(self, response, handle):
        self.responses.append(response)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "failures.jsonl"


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def line(url, **request):
    return json.dumps({"format": 1, "spider": "recorder", "url": url, "request": request})


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))


@ensureDeferred
async def test_it_tells_no_from_silence_from_never_asked(site, crawl, path):
    """Each way to be given up has its line, and a 404 or a retry that succeeded has none."""
    replies = {
        "busy": Reply(503),
        "denied": Reply(403),
        "gone": Reply(404),
        "mute": Reply(hang_up=True),
        "shut": come_back_in(99999),
    }
    flaky = script(500)
    site.behave = lambda hit: replies.get(hit.host) or flaky(hit)
    urls = [site.url(host, "/") for host in (*replies, "flaky")]
    spider = await crawl.run(urls, POLITE_FAILURES_FILE=path)
    assert {r["key"]: (r["outcome"], r.get("status"), r["tries"]) for r in read(path)} == {
        "busy.test": ("refused", 503, 3),
        "denied.test": ("refused", 403, 1),
        "mute.test": ("unanswered", None, 3),
        "shut.test": ("unsent", None, 1),
    }
    assert spider.stats["polite/failure/count"] == len(read(path))


@pytest.mark.parametrize("settings", [{}, {"DOWNLOADER_MIDDLEWARES": RETRY}], ids=["pair", "alone"])
@ensureDeferred
async def test_a_replay_has_the_callbacks_and_their_arguments(site, crawl, path, settings):
    """The request comes back whole, with fresh tries, past a dupefilter that has seen it."""

    def requests(spider):
        own = {"meta": {"kept": VALUES}, "cb_kwargs": VALUES, "headers": {"X-Tag": b"\xe9"}}
        url = site.url("a", "/")
        yield JsonRequest(url, spider.detail, data={"q": 1}, errback=spider.failed, **own)

    settings = {**settings, "JOBDIR": str(path.parent / "job")}
    site.behave = script(502, 502, 502, 502, 502)
    await crawl.run(requests, Maker, POLITE_FAILURES_FILE=path, **settings)
    assert "left_out" not in read(path)[0]
    spider = await crawl.run(None, Maker, POLITE_REPLAY_FILE=path, USER_AGENT="new", **settings)
    (request,) = [response.request for response in spider.responses]
    assert (type(request), request.method, request.body) == (JsonRequest, "POST", b'{"q": 1}')
    assert (request.callback, request.errback) == (spider.detail, spider.failed)
    assert repr(request.cb_kwargs) == repr(request.meta["kept"]) == repr(VALUES)
    assert (site.hits[-1].headers["user-agent"], site.hits[-1].headers["x-tag"]) == ("new", "é")


@ensureDeferred
async def test_secrets_are_left_out_and_named(site, crawl, path):
    """No cookie, authorization, login or password reaches the file."""
    url = site.url("a", "/").replace("//", "//joe:s3cret@")
    proxy = f"http://bob:s3cret@127.0.0.1:{site.ports[0]}"
    headers = {"Authorization": "s3cret", "X-Api-Key": "s3cret", "Referer": url}
    meta = {"http_pass": "s3cret", "proxy": proxy, "a": [{"access_token": "s3cret", "at": url}]}
    requests = [
        Request(url, headers=headers, cookies={"id": "s3cret"}, meta={**meta, "page_token": "p2"}),
        Request(site.url("b", "/"), method="POST", body="user=joe&password=s3cret"),
        Request(url.replace("a.test", "c.test"), meta={"spare_proxy": "bob:s3cret/#@p.test:1"}),
    ]
    site.behave = lambda _: Reply(403)
    await crawl.run(requests, POLITE_FAILURES_FILE=path)
    assert not any(secret in path.read_text() for secret in ("s3cret", "joe", "bob", "Basic"))
    first, second, _ = sorted(read(path), key=lambda record: record["key"])
    assert {"cookies", "headers.Authorization", "meta.http_pass"} <= first["left_out"].keys()
    assert first["request"]["meta"]["page_token"] == "p2"
    assert "password" in second["cannot_replay"]


@ensureDeferred
async def test_what_cannot_be_saved_is_named_and_kept(site, crawl, path, caplog):
    """A lost value is named, and a request that cannot go without it stays in the file."""

    def requests(spider):
        yield Request(site.url("a", "/"), meta={"odd": object(), "twice": Doubler(1), "fine": 1})
        yield Request(site.url("b", "/"), lambda _: None)
        yield Request(site.url("c", "/"), spider.strict, cb_kwargs={"handle": object()})

    site.behave = script(403, 403, 403)
    await crawl.run(requests, Maker, POLITE_FAILURES_FILE=path)
    spider = await crawl.run(None, Maker, POLITE_FAILURES_FILE=path, POLITE_REPLAY_FILE=path)
    assert [response.meta["fine"] for response in spider.responses] == [1]
    assert sorted(record["key"] for record in read(path)) == ["b.test", "c.test"]
    assert "lack what was not saved: meta.odd (1), meta.twice (1)" in caplog.text
    assert caplog.text.count("is not replayed: its callback") == 2


@pytest.mark.parametrize("settings", [{}, ADDON], ids=["pair", "addon"])
@ensureDeferred
async def test_replaying_into_the_same_file_loses_nothing(site, crawl, path, settings):
    """Stopped halfway, it leaves just the unfinished requests, and the next run empties it."""
    urls = site.pages("a", 6)
    write(path, "\n".join(map(line, urls)))
    settings = {**settings, "POLITE_FAILURES_FILE": path, "POLITE_REPLAY_FILE": path}
    site.behave = script(200, 403, come_back_in(600))
    crawler, done = crawl.start(**settings)
    await crawl.until(lambda: crawl.stat(crawler, "polite/hold/count") and len(read(path)) == 7)
    assert {record["url"] for record in read(path)} == set(urls)  # as a kill would leave it
    await crawl.close(crawler)
    first = await done
    assert sorted(first.pages + [record["url"] for record in read(path)]) == urls
    second = await crawl.run(**settings)
    assert sorted(first.pages + second.pages) == urls
    assert read(path) == []


@pytest.mark.parametrize("settings", [{}, ADDON], ids=["pair", "addon"])
@pytest.mark.parametrize("reads_on", [False, True], ids=["stops reading", "reads on at closing"])
@ensureDeferred
async def test_a_replay_that_closes_between_two_lines_keeps_each_unsent_line_once(
    site, crawl, path, settings, reads_on
):
    resumed = Deferred()

    class PausesAfterOne:
        async def process_start(self, start):
            yield await anext(start)
            await maybe_deferred_to_future(resumed)
            async for request in start:
                yield request

    class ClosesSlowly:
        async def close_spider(self):
            if reads_on:
                resumed.callback(None)
                await maybe_deferred_to_future(crawl.sleep(0.1))

    urls = site.pages("a", 4)
    write(path, "\n".join(map(line, urls)))
    crawler, done = crawl.start(
        **settings,
        POLITE_FAILURES_FILE=path,
        POLITE_REPLAY_FILE=path,
        SPIDER_MIDDLEWARES={PausesAfterOne: 1},
        ITEM_PIPELINES={ClosesSlowly: 1},
    )
    await crawl.until(lambda: crawl.stat(crawler, "response_received_count"))
    await crawl.close(crawler)
    assert (await done).pages == urls[:1]
    assert [record["url"] for record in read(path)] == urls[1:]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@ensureDeferred
async def test_a_bom_crlf_and_a_torn_last_line_do_not_stop_it(site, crawl, path, encoding):
    """Each whole line is replayed, and a repeated one only once."""
    a, b = site.pages("a", 2)
    write(path, "\r\n".join([line(a), "", line(b), line(a), line(a)[:30]]), encoding)
    assert sorted((await crawl.run(POLITE_REPLAY_FILE=path)).pages) == [a, b]


@ensureDeferred
async def test_a_new_line_does_not_join_a_torn_one(site, crawl, path):
    """After a crash in mid-line, the next run's failures are still whole lines."""
    write(path, line("http://old.test/") + "\n" + line("http://torn.test/")[:30])
    site.behave = script(403)
    await crawl.run(site.pages("a", 1), POLITE_FAILURES_FILE=path)
    assert [record["url"] for record in read(path)] == ["http://old.test/", *site.pages("a", 1)]


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (line("http://a.test/")[:30], "is not one JSON object"),
        ("[]", "is not a failure"),
        ('{"format": 2}', "is in format 2"),
        ('{"format": 1}', "lacks 'spider'"),
        (line("http://a.test/", callback="gone"), "gone, is not a method"),
        (line("http://a.test/", **{"class": "pathlib:Path"}), "is not a Request"),
    ],
)
@ensureDeferred
async def test_any_other_bad_line_is_named_by_number(site, crawl, path, bad, why):
    """The crawl does not start, and the file stays as it was."""
    text = "\n".join([line(site.url("a", "/")), bad, line(site.url("b", "/"))])
    write(path, text)
    with pytest.raises(FormatError, match=f"Line 2 of .*{why}"):
        await crawl.run(POLITE_REPLAY_FILE=path, POLITE_FAILURES_FILE=path)
    assert (site.hits, path.read_text()) == ([], text)


def test_a_last_line_is_torn_only_if_it_is_cut_short(path, caplog):
    """A cut at any byte is passed over, but a whole last line with a mistake is named."""
    whole = line("http://a.test/é", meta={"a": {"b": [True, -1.5, "}"]}})
    for length in range(1, len(whole)):
        write(path, whole[:length])
        assert list(file.read(path)) == []
        assert caplog.text.count(f"Line 1 of {path} was cut short") == length
    write(path, whole[:-1] + ",}")
    with pytest.raises(FormatError, match="Line 1"):
        list(file.read(path))


@pytest.mark.parametrize("name", ["POLITE_REPLAY_FILE", "POLITE_FAILURES_FILE"])
@ensureDeferred
async def test_an_unusable_path_is_an_error_at_start(crawl, tmp_path, name):
    """A directory is refused, with the name of the setting."""
    with pytest.raises(SettingError, match=name):
        await crawl.run(**{name: tmp_path})


@pytest.mark.parametrize("name", ["pathlib:Path", "builtins:print", "this:s"])
def test_a_line_builds_only_data(name):
    """A name that is not an imported item, enum or named tuple is neither imported nor called."""
    with pytest.raises(ValueError, match="is not a"):
        values.decode({"$object": [name, {}]})


@ensureDeferred
async def test_a_post_that_closing_cut_off_is_unanswered(site, crawl, path):
    """It may have taken effect, so the file does not call it unsent."""
    site.behave = lambda _: Reply(latency=60)
    post = Request(site.url("a", "/"), method="POST")
    crawler, done = crawl.start([post], POLITE_FAILURES_FILE=path, POLITE_SHUTDOWN_GRACE=0)
    await crawl.until(lambda: site.hits)
    await crawl.close(crawler)
    await done
    assert [(r["outcome"], r["reason"]) for r in read(path)] == [("unanswered", "closing")]


@ensureDeferred
async def test_a_direct_download_is_listed_and_a_robots_txt_is_not(site, crawl, path):
    """A pipeline's download has a line that cannot be replayed, since no callback waits for it."""

    class Downloader(Recorder):
        async def parse(self, response):
            await self.crawler.engine.download_async(Request(site.url("a", "/image")))

    site.behave = lambda hit: Reply(200 if hit.path == "/" else 403)
    await crawl.run([site.url("a", "/")], Downloader, POLITE_FAILURES_FILE=path, ROBOTSTXT_OBEY=1)
    (record,) = read(path)
    assert record["url"] == site.url("a", "/image")
    assert "direct download" in record["cannot_replay"]
