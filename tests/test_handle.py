"""The Throttle handle looks at one key, and steers it."""

import time

import pytest
from pytest_twisted import ensureDeferred
from scrapy import Request
from scrapy.settings import Settings

from scrapy_polite import Throttle
from scrapy_polite.errors import SettingError
from tests.support.crawls import Recorder
from tests.support.fleet import EPOCH, KEY, Fleet
from tests.support.servers import free_port
from tests.support.site import Reply


def test_it_shows_what_the_workers_did(monkeypatch):
    """Lockouts, the next free time and the hold are as the store has them, until a forget."""
    fleet = Fleet(monkeypatch, 1, POLITE_LOCK_BASE=120, DOWNLOAD_DELAY=30)
    throttle = fleet.handle()
    assert (throttle.locked_out(), throttle.available(), throttle.next_free_in()) == ({}, True, 0)
    fleet.answer = lambda _: 403
    fleet[0].send()
    fleet.run(20)
    assert throttle.locked_out() == {"direct": pytest.approx(100, abs=0.1)}
    assert not throttle.available("direct")
    assert throttle.next_free_in() == pytest.approx(100, abs=0.1)
    assert throttle.will_pause_till() is None
    throttle.hold(500)
    throttle.hold(5)
    assert throttle.will_pause_till() == pytest.approx(EPOCH + 520, abs=0.1)
    throttle.forget()
    assert (throttle.locked_out(), throttle.will_pause_till()) == ({}, None)
    assert throttle.next_free_in() == pytest.approx(10, abs=0.1)


def test_workers_notice_a_hold_and_a_forget(monkeypatch):
    """Nothing leaves after the hold, and all go on within two seconds of the forget."""
    fleet = Fleet(monkeypatch, 3, DOWNLOAD_DELAY=1)
    fleet.send_each(3)
    fleet.run(2.5)
    fleet.handle().hold(3600)
    fleet.run(100)
    assert len(fleet.visits) == 3
    fleet.handle().forget()
    fleet.run(2)
    assert len(fleet.visits) > 3
    fleet.run(8)
    assert len(fleet.visits) == 9
    assert min(fleet.gaps()) >= 1


def test_a_forget_is_noticed_although_a_renewal_saw_it_first(monkeypatch):
    """A line wakes, whichever of the worker's calls to the store brought the news."""
    fleet = Fleet(monkeypatch, 1, POLITE_MAX_LOAD=200, POLITE_LEASE=0.3)
    fleet.latency = lambda visit: 900 if visit.page == 2 else 0.01
    fleet[0].send(2)
    fleet.run(1)
    fleet.handle().hold(600)
    fleet[0].send()
    fleet.run(3.5)
    states = fleet.backend.texts
    assert "operator" in states[KEY]
    fleet.handle().forget()
    fleet.run(2)
    assert fleet[0].gate.lines[KEY].cause != "operator"


def test_a_host_stands_for_its_pattern(tmp_path):
    """A handle from settings alone finds the key that a host draws on."""
    settings = {"POLITE_STORE": f"sqlite:///{tmp_path}/db", "POLITE_KEYS": {"*.test": {}}}
    with Throttle.from_settings(settings, "a.test") as throttle:
        throttle.hold(600)
    with Throttle.from_settings(Settings(settings), "*.test") as throttle:
        assert throttle.will_pause_till() == pytest.approx(time.time() + 600, abs=30)
        with pytest.raises(SettingError, match="length of a hold"):
            throttle.hold(float("nan"))


def test_it_says_when_it_has_no_store():
    """The memory store and an absent Redis are errors, and never read as a free key."""
    with pytest.raises(SettingError, match="Set POLITE_STORE"):
        Throttle.from_settings({}, KEY)
    settings = {"POLITE_STORE": f"redis://127.0.0.1:{free_port()}/0"}
    with Throttle.from_settings(settings, KEY) as throttle, pytest.raises(ConnectionError):
        throttle.next_free_in()


@ensureDeferred
async def test_a_running_crawl_obeys_a_handle_from_settings(site, crawl, redis_server):
    """It sends nothing under an hour's hold, and finishes after a forget."""
    settings = {"POLITE_STORE": redis_server.url}
    with Throttle.from_settings(settings, KEY) as throttle:
        throttle.hold(3600)
        done = crawl.run(site.pages("a", 2), **settings)
        await crawl.until(lambda: b"turns" in redis_server.client.get(f"polite:key:{KEY}"))
        assert not site.hits
        throttle.forget()
    assert len((await done).pages) == 2


class Steering(Recorder):
    @classmethod
    def from_crawler(cls, crawler, **kwargs):
        spider = super().from_crawler(crawler, **kwargs)
        spider.throttle = Throttle.from_crawler(crawler, KEY)
        crawler.settings.set("POLITE_LOCK_BASE", 600, "spider")
        return spider

    async def failed(self, failure):
        throttle = self.throttle
        await throttle.hold(900)
        self.seen = [
            await throttle.locked_out(),
            await throttle.available(),
            await throttle.next_free_in(),
            await throttle.will_pause_till() - time.time(),
        ]
        throttle.forget()
        yield Request(failure.request.url, dont_filter=True)


@pytest.mark.parametrize("store", ["memory", "sqlite:///{}/db"])
@ensureDeferred
async def test_a_spider_steers_its_own_key(site, crawl, tmp_path, store):
    """A handle made before the settings were final sees the lockout, and its forget ends it."""
    site.behave = lambda _: Reply(403 if len(site.hits) == 1 else 200)
    spider = await crawl.run(site.pages("a", 1), Steering, POLITE_STORE=store.format(tmp_path))
    about_900 = pytest.approx(900, abs=30)
    assert spider.seen == [{"direct": pytest.approx(600, abs=30)}, False, about_900, about_900]
    assert len(spider.pages) == 1


@ensureDeferred
async def test_a_spider_never_waits_for_good(crawl, monkeypatch):
    """A call fails while the store is away, and once the crawl has closed it."""
    monkeypatch.setattr("scrapy_polite.handle.PATIENCE", 0.1)

    class Asking(Recorder):
        async def start(self):
            try:
                await Throttle.from_crawler(self.crawler, KEY).next_free_in()
            except ConnectionError as error:
                self.error = error
            return
            yield

    spider = await crawl.run(spider=Asking, POLITE_STORE=f"redis://127.0.0.1:{free_port()}/0")
    assert "has not answered" in str(spider.error)
    with pytest.raises(ConnectionError, match="from_settings"):
        Throttle.from_crawler(spider.crawler, KEY).locked_out()
