import json
import logging
import re
from codecs import BOM_UTF8

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from twisted.internet.task import Clock

from scrapy_polite.errors import FormatError
from scrapy_polite.policy.limit import Limit
from scrapy_polite.policy.settling import impose_hold
from scrapy_polite.stores.memory import MemoryStore
from scrapy_polite.stores.state_file import NAME as STATE_FILE
from tests.support.crawls import PAIR, RETRY
from tests.support.site import Reply, about, rests, script


@pytest.mark.parametrize("middlewares", [PAIR, RETRY], ids=["pair", "alone"])
@ensureDeferred
async def test_a_retry_resumes_with_its_tries_and_its_wait(
    site, crawl, tmp_path, caplog, middlewares
):
    """The next run waits for what is left, and gives only the tries that are left."""
    caplog.set_level(logging.DEBUG, "scrapy_polite")
    settings = {"JOBDIR": str(tmp_path), "DOWNLOADER_MIDDLEWARES": middlewares}
    settings["POLITE_OVERLOAD_PAUSE"] = 0  # so that it is not waited for beyond its tries
    site.behave = lambda _: Reply(502)
    crawler, done = crawl.start(site.pages("a", 1), **settings)
    await crawl.sleep(0.5)
    crawl.close(crawler)
    errors = (await done).errors + (await crawl.run(**settings)).errors
    # Each backoff has a random part, which the log gives to a hundredth of a second.
    drawn = [float(wait) for wait in re.findall(r"Backing off: .* waits (\S+) s", caplog.text)]
    assert len(drawn) == 2
    assert rests(site.hits) == pytest.approx(drawn, abs=0.01)
    assert len(errors) == 1


@ensureDeferred
async def test_every_request_resumes_under_the_hold(site, crawl, tmp_path):
    """The line comes back whole and as it was, and none of it leaves before the hold ends."""
    site.behave = script(Reply(200, {"Retry-After": "600"}, 0.05, "\n".join(site.pages("a", 5))))
    crawler, done = crawl.start([site.url("a", "/")], JOBDIR=str(tmp_path))
    await crawl.until(lambda: crawl.stat(crawler, "scheduler/dequeued") == 6)
    crawl.close(crawler)
    first = await done
    await crawl.sleep(100)
    second = await crawl.run(JOBDIR=str(tmp_path))
    assert sorted(first.pages[1:] + second.pages) == site.pages("a", 5)
    assert rests(site.hits)[0] == about(600)
    assert not any(response.request.dont_filter for response in second.responses)


@ensureDeferred
async def test_a_resume_does_not_repeat_polite_delay(site, crawl, clock, tmp_path):
    """A delay that ran out between the runs is not waited again."""
    crawler, done = crawl.start(
        [Request(site.url("a", "/"), meta={"polite_delay": 3000})], JOBDIR=str(tmp_path)
    )
    await crawl.until(lambda: crawl.parked(crawler))
    crawl.close(crawler)
    await done
    await crawl.sleep(3600)
    resumed_at = clock.monotonic()
    assert (await crawl.run(JOBDIR=str(tmp_path))).pages == [site.url("a", "/")]
    assert site.hits[0].start == about(resumed_at)


@pytest.fixture
def saved(tmp_path):
    """The state file of a process that held two keys, and was killed."""
    store = MemoryStore(Clock(), tmp_path)
    for key in ("a", "b{"):
        store.edit(key, lambda state, now: impose_hold(state, 100, now))
    return tmp_path / STATE_FILE


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text,
        lambda text: text.rstrip(),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: BOM_UTF8 + text,
        lambda text: BOM_UTF8 + b"\n" + text,
        lambda text: text + text[:30],
        lambda text: text + b"\0" * 30,
    ],
    ids=["killed", "no newline", "CRLF", "BOM", "BOM line", "torn", "NULs"],
)
def test_holds_outlive_a_kill_and_an_editor(saved, spoil):
    """Every whole record is read, and records that are added later are readable too."""
    saved.write_bytes(spoil(saved.read_bytes()))
    MemoryStore(Clock(), saved.parent).edit("c", lambda state, now: impose_hold(state, 100, now))
    store = MemoryStore(Clock(), saved.parent)
    assert [store.peek(key).hold.until for key in ("a", "b{", "c")] == [100] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"format": 99}', "in format 99.*Upgrade"), ("rubbish\n", "Line 3 .*damaged")],
)
def test_unreadable_state_is_refused_and_left_alone(saved, line, message):
    """Each record has a format version, and a newer or damaged one stops the crawl."""
    text = saved.read_text()
    assert json.loads(text.splitlines()[0])["format"] == 4
    saved.write_text(text + line)
    with pytest.raises(FormatError, match=message):
        MemoryStore(Clock(), saved.parent)
    assert saved.read_text() == text + line


@ensureDeferred
async def test_a_learned_rate_is_saved_and_stale_state_is_not(saved):
    """A day later, only the key with a learned rate is remembered."""
    store = MemoryStore(clock := Clock(), saved.parent)
    store.edit("a", lambda state, _: state._replace(limit=Limit(429, low=0.5, high=1, rise_time=9)))
    await store.close()
    clock.advance(86400)
    store = MemoryStore(clock, saved.parent)
    assert (store.peek("a").limit.interval, store.peek("b{")) == (2, None)


def test_a_hold_binds_although_it_cannot_be_saved(tmp_path, caplog):
    """A failed write is a warning, and never an error in the response's way."""
    store = MemoryStore(Clock(), tmp_path / "gone")
    store.edit("a", lambda state, now: impose_hold(state, 100, now))
    assert store.peek("a").hold.until == 100
    assert "could not be saved" in caplog.text
