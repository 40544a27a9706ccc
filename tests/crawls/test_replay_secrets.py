"""What the failure file leaves out of a request is never silently missing from its replay."""

import json

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.http import JsonRequest
from w3lib.url import add_or_replace_parameter

from tests.support.crawls import Recorder
from tests.support.site import Reply

SECRET = "s3c" + "ret"
CURRENCIES = ["EUR", "GBP", "JPY"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "failures.jsonl"


async def fail(site, crawl, path, requests, **settings):
    site.behave = lambda _: Reply(502)
    await crawl.run(requests, POLITE_FAILURES_FILE=path, **settings)
    site.behave, site.hits[:] = lambda _: Reply(), []
    return {"POLITE_FAILURES_FILE": path, "POLITE_REPLAY_FILE": path, **settings}


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("is_labelled", [True, False])
@pytest.mark.parametrize("has_jar", [True, False])
@ensureDeferred
async def test_a_request_is_not_replayed_without_its_own_cookies(
    site, crawl, path, is_labelled, has_jar
):
    """Each line stays until polite_restore puts the cookie back, and none is merged."""

    def with_cookie(request, value):
        own = {"cookies": {"c": value}} if has_jar else {"headers": {"Cookie": f"c={value}"}}
        return request.replace(**own)

    class Restores(Recorder):
        left = list(CURRENCIES)

        def polite_restore(self, request, left_out):
            return with_cookie(request, request.meta.get("label") or self.left.pop())

    plain = Request(site.url("a", "/price"), dont_filter=True)
    requests = [
        with_cookie(plain.replace(meta={"label": name} if is_labelled else {}), name)
        for name in CURRENCIES
    ]
    replay = await fail(site, crawl, path, requests, COOKIES_ENABLED=has_jar)
    await crawl.run(**replay)
    assert (site.hits, len(records(path))) == ([], 3)
    await crawl.run([], Restores, **replay)
    assert sorted(hit.headers["cookie"] for hit in site.hits) == [f"c={c}" for c in CURRENCIES]
    assert records(path) == []


class Restores(Recorder):
    def polite_restore(self, request, left_out):
        if "query.api_key" in left_out:
            return request.replace(url=add_or_replace_parameter(request.url, "api_key", "new"))
        data = json.loads(request.body)
        data["api_key"] = data["login"]["refresh_token"] = "new"
        return request.replace(body=json.dumps(data))


@ensureDeferred
async def test_secrets_in_a_query_or_a_body_are_left_out(site, crawl, path, caplog):
    """The rest of each is kept, and the request is not sent until they are back."""
    url = site.url("a", f"/?q=a%20b&api_key={SECRET}&page_token=2")
    data = {"api_key": SECRET, "login": {"refresh_token": SECRET}, "q": 1}
    requests = [Request(url, headers={"Referer": url}), JsonRequest(site.url("b", "/"), data=data)]
    replay = await fail(site, crawl, path, requests)
    for _ in range(2):
        assert SECRET not in path.read_text()
        assert [error.reason for error in (await crawl.run(**replay)).errors] == ["no_secret"] * 2
    get, post = sorted(records(path), key=lambda record: record["key"])
    assert get["url"] == site.url("a", "/?q=a%20b&page_token=2")
    assert post["left_out"].keys() == {"body.api_key", "body.refresh_token"}
    assert not site.hits

    spider = await crawl.run([], Restores, **replay)
    get, post = sorted((response.request for response in spider.responses), key=lambda r: r.url)
    assert get.url.endswith("page_token=2&api_key=new")
    assert json.loads(post.body) == {"api_key": "new", "login": {"refresh_token": "new"}, "q": 1}


@ensureDeferred
async def test_our_log_lines_show_no_secret_of_a_query(site, crawl, caplog):
    """Scrapy's own lines still do."""
    urls = [site.url("a", f"/{n}?access_token={SECRET}") for n in range(2)]
    await crawl.run(urls, POLITE_KEYS={"a.test": {"interval": 600, "max_wait": 1}})
    ours = [record.getMessage() for record in caplog.records if "polite" in record.name]
    assert [SECRET in line for line in ours if line.startswith("Throttled")] == [False]


@ensureDeferred
async def test_a_line_that_was_written_with_its_secret_still_replays(site, crawl, path):
    """Earlier releases kept the query whole."""
    url = site.url("a", f"/?api_key={SECRET}")
    path.write_text(json.dumps({"format": 1, "spider": "recorder", "url": url, "request": {}}))
    assert (await crawl.run(POLITE_REPLAY_FILE=path)).pages == [url]


@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("", '{"api_key": "SECRET"}\n{"q": 1}\n'),
        ("", "q=red shoes&api_key=SECRET"),
        ("", "<call><api_key>SECRET</api_key></call>"),
        ("", 'Content-Disposition: form-data; name="api_key"\r\n\r\nSECRET'),
        ("", "variables=%7B%22api_key%22%3A%22SECRET%22%7D"),
        ("", '{"url": "http://b.test/?api_key=SECRET&a=1"}'),
        ("?url=http%3A%2F%2Fb.test%2F%3Fapi_key%3DSECRET", ""),
    ],
    ids=["ndjson", "loose form", "xml", "multipart", "json in form", "url in json", "url in url"],
)
@ensureDeferred
async def test_a_secret_in_any_syntax_is_left_out(site, crawl, path, query, body):
    """The request is then not sent without it, and its line stays."""
    url, body = site.url("a", f"/{query}").replace("SECRET", SECRET), body.replace("SECRET", SECRET)
    replay = await fail(site, crawl, path, [Request(url, method="POST", body=body)])
    assert SECRET not in path.read_text()
    await crawl.run(**replay)
    assert (site.hits, len(records(path))) == ([], 1)


@ensureDeferred
async def test_own_cookies_are_known_after_a_redirect(site, crawl, path):
    """Scrapy has moved them to the jar by then. No note of that reaches a callback."""
    replies = {"/old": Reply(301, {"Location": "/new"}), "/new": Reply(502)}
    site.behave = lambda hit: replies[hit.path]
    request = Request(site.url("a", "/old"), cookies={"c": "EUR"})
    spider = await crawl.run([request], POLITE_FAILURES_FILE=path)
    assert "cookies" in records(path)[0]["left_out"]
    assert not [name for name in spider.failures[0].request.meta if "polite" in name]


@ensureDeferred
async def test_no_file_gets_a_secret_of_the_meta_or_the_key(site, crawl, path, project):
    """A replayed request keeps its key."""
    site.behave = lambda _: Reply(429, {"Retry-After": "9999"})
    meta = {"bot_token": SECRET, "polite_key": f"https://a.test/?key={SECRET}"}
    request = Request(site.url("a", f"/x;jsessionid={SECRET}"), meta=meta)
    await crawl.run([request], POLITE_FAILURES_FILE=path)
    (record,) = records(path)
    assert SECRET.encode() not in path.read_bytes() + project.read_bytes()
    assert record["request"]["meta"] == {"polite_key": record["key"]}
