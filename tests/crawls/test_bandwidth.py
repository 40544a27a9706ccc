"""A rule's `bandwidth` decides when the next request leaves, by the bytes on the wire."""

import gzip
import random
from itertools import accumulate

import pytest
from pytest_twisted import ensureDeferred

from scrapy_polite import Throttle
from scrapy_polite.config import values
from scrapy_polite.errors import SettingError
from tests.support.crawls import ADDON, FileSpider, files_settings
from tests.support.site import Reply, most_at_once, script

either = pytest.mark.parametrize("set_up", [{}, ADDON], ids=["pair", "addon"])
RULE = {"POLITE_KEYS": {"a.test": {"bandwidth": "10 kB/s"}}}
PAGE = Reply(body="x" * 20_000)


def gaps_of(seconds, count):
    """The headers count too."""
    return pytest.approx([seconds + 0.008] * count, abs=0.008)


@pytest.mark.parametrize(
    ("text", "bandwidth"),
    [
        ("2 MB/s", 2e6),
        ("500 KiB/s", 512_000),
        (" 1.5GB / hour", 1.5e9 / 3600),
        ("1,000 KB per second", 1e6),
        ("2 MBps", 2e6),
        ("8 Mbit/s", 1e6),
        ("300 bytes/10s", 30),
        (None, None),
        (0, None),
    ],
)
def test_a_bandwidth_is_read(text, bandwidth):
    assert values.bandwidth("x", text) == pytest.approx(bandwidth)


@pytest.mark.parametrize(
    "text", [2000, "2 MB", "2 Mb/s", "2 mbps", "0 MB/s", "2/s", "-1 B/s", True]
)
def test_a_bandwidth_that_could_mean_two_things_is_refused(text):
    with pytest.raises(SettingError, match="2 MB/s"):
        values.bandwidth("x", text)


@either
@pytest.mark.parametrize("latency", [0, 0.5, 5])
@ensureDeferred
async def test_requests_in_flight_are_charged_the_mean_size(site, crawl, set_up, latency):
    """The first goes alone, since no size is known. A slow site still gets the whole bandwidth."""
    site.behave = lambda _: Reply(body=PAGE.body, latency=latency)
    await crawl.run(site.pages("a", 12), **set_up, **RULE)
    assert site.gaps()[0] == pytest.approx(max(latency, 2), abs=0.02)
    assert min(site.gaps()) >= 2
    assert site.gaps()[3:] == gaps_of(2, 8)


@pytest.mark.parametrize("latency", [0.01, 3])
@ensureDeferred
async def test_mixed_sizes_keep_to_the_bandwidth_and_use_it(site, crawl, latency):
    draw = random.Random(1)
    sizes = [draw.choice([1000, 1000, 5000, 50_000]) for _ in range(150)]
    site.behave = script(*(Reply(body="x" * size, latency=latency) for size in sizes))
    await crawl.run(site.pages("a", len(sizes)), **RULE)
    times = [hit.start - site.hits[0].start for hit in site.hits]
    # Only what is in flight can be ahead of the bandwidth.
    ahead = [total - 10_000 * at for total, at in zip(accumulate(sizes), times, strict=True)]
    assert max(ahead) <= 50_000 * most_at_once(site.hits)
    assert times[-1] < 1.2 * sum(sizes) / 10_000


@ensureDeferred
async def test_bytes_count_as_they_came_over_the_wire(site, crawl):
    body = gzip.compress(random.Random(1).randbytes(10_000) + bytes(500_000))
    site.behave = lambda _: Reply(headers={"Content-Encoding": "gzip"}, body=body)
    spider = await crawl.run(site.pages("a", 4), **RULE)
    assert site.gaps() == gaps_of(len(body) / 10_000, 3)
    assert {len(response.body) for response in spider.responses} == {510_000}


@ensureDeferred
async def test_a_transfer_that_fails_counts_too(site, crawl):
    site.behave = script(Reply(body="x" * 400_000, cut_short=True))
    await crawl.run(site.pages("a", 1), **RULE)
    assert site.gaps()[0] > 19


@ensureDeferred
async def test_a_pause_earns_no_burst_and_robots_txt_sets_no_size(site, crawl):
    site.behave = lambda hit: Reply() if "robots" in hit.path else Reply(body=PAGE.body, latency=1)
    crawler, done = crawl.start(site.pages("a", 8), **RULE, ROBOTSTXT_OBEY=True)
    await crawl.sleep(3.5)
    await Throttle.from_crawler(crawler, "a.test").hold(100)
    await done
    assert min(site.gaps()[1:]) >= 2


@ensureDeferred
async def test_files_are_paced(site, crawl, tmp_path):
    site.behave = lambda _: PAGE
    await crawl.run(site.pages("a", 5), FileSpider, **RULE, **files_settings(tmp_path))
    assert site.gaps() == gaps_of(2, 4)


@pytest.mark.parametrize("store", ["project", "redis_server"])
@ensureDeferred
async def test_processes_share_a_bandwidth(site, crawl, store, request):
    url = getattr(request.getfixturevalue(store), "url", None)
    site.behave = lambda _: PAGE
    runs = [crawl.run(site.pages("a", 12)[n::3], **RULE, POLITE_STORE=url) for n in range(3)]
    for done in runs:
        await done
    assert min(site.gaps()) >= 2
    assert site.hits[-1].start - site.hits[0].start < 24


@pytest.mark.parametrize(("bandwidth", "wait"), [("10 kB/s", 50), ("100 kB/s", 5), (None, 0)])
@ensureDeferred
async def test_the_next_run_owes_the_bytes_at_its_own_bandwidth(
    site, crawl, project, bandwidth, wait
):
    site.behave = script(Reply(body="x" * 500_000))
    await crawl.run(site.pages("a", 1), **RULE)
    await crawl.run(site.pages("a", 1), POLITE_KEYS={"a.test": {"bandwidth": bandwidth}})
    assert wait <= site.gaps()[0] < wait + 2


@ensureDeferred
async def test_an_operator_or_the_hours_can_give_a_bandwidth(site, crawl):
    site.behave = lambda _: Reply(body=PAGE.body, latency=1)
    rule = {"concurrency": 1, "during": {"00:01-00:02 UTC": {"bandwidth": "2 kB/s"}}}
    crawler, done = crawl.start(site.pages("a", 60), POLITE_KEYS={"a.test": rule})
    await crawl.sleep(10.5)
    await Throttle.from_crawler(crawler, "a.test").set(bandwidth="5 kB/s", seconds=20)
    await done
    gaps = {round(gap) for gap in site.gaps()}
    assert ({1, 4, 10} <= gaps, round(site.gaps()[-1])) == (True, 1)


@ensureDeferred
async def test_a_redirect_does_not_set_the_size(site, crawl):
    def behave(hit):
        is_file = hit.path.startswith("/file")
        return (
            Reply(body=PAGE.body, latency=1)
            if is_file
            else Reply(302, {"Location": f"/file{hit.path}"})
        )

    site.behave = behave
    await crawl.run(site.pages("a", 10), **RULE)
    files = [hit for hit in site.hits if hit.status == 200]
    assert (len(files), most_at_once(files)) == (10, 1)
