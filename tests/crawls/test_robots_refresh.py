"""A robots.txt that has failed, or has grown old, is asked for again, and no page waits for it."""

from itertools import pairwise

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.support.crawls import ADDON
from tests.support.site import Reply, script

either = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
FORBIDS = Reply(body="User-agent: *\nDisallow: /private")


def robots(site, behave):
    site.behave = lambda hit: behave(hit) if hit.path == "/robots.txt" else Reply()
    return lambda: [hit.start for hit in site.hits if hit.path == "/robots.txt"]


def at(site, moments, path="/page"):
    return [Request(site.url("a", f"{path}/{n}"), meta={"polite_delay": n}) for n in moments]


@either
@pytest.mark.parametrize("failure", [Reply(503), Reply(hang_up=True)], ids=["503", "dropped"])
@ensureDeferred
async def test_a_file_that_failed_is_obeyed_once_it_comes(site, crawl, clock, set_up, failure):
    """It is asked for after a minute, and then less often."""
    asked = robots(site, lambda _: failure if clock.now < 700 else FORBIDS)
    requests = [*at(site, range(0, 1500, 5)), *at(site, [300, 1400], "/private")]
    spider = await crawl.run(requests, ROBOTSTXT_OBEY=True, **set_up)
    assert [path for path in site.paths() if "private" in path] == ["/private/300"]
    assert len(spider.pages) == 301
    pauses = [later - earlier for earlier, later in pairwise(asked()) if later - earlier > 50]
    assert pauses == pytest.approx([60, 120, 240, 480], abs=12)


@pytest.mark.parametrize(
    ("second", "fetched"),
    [
        (Reply(body="User-agent: *\nAllow: /"), 1),
        (404, 1),
        (503, 0),
        (403, 0),
        (Reply(200, {"cf-mitigated": "challenge"}), 0),
        (Reply(latency=99), 0),
    ],
    ids=["changed", "gone", "503", "403", "challenge", "hangs"],
)
@ensureDeferred
async def test_a_file_is_read_again_after_a_day(site, crawl, monkeypatch, second, fetched):
    """A failure keeps the old file."""
    monkeypatch.setattr("scrapy_polite.crawl.robots.GOOD_FOR", 500)  # a day costs too many timers
    asked = robots(site, script(FORBIDS, second))
    requests = [*at(site, [0, 1, 400, 600]), *at(site, [2, 640], "/private")]
    await crawl.run(requests, ROBOTSTXT_OBEY=True)
    assert len(asked()) == 2
    assert sum("private" in path for path in site.paths()) == fetched
    (page,) = [hit for hit in site.hits if hit.path == "/page/600"]
    assert page.start - site.hits[0].start < 602
