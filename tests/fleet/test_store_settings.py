"""Which store a crawl uses, and what it says when it cannot."""

import logging
import socket
import ssl
import sys
import threading
import traceback
from contextlib import suppress
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from pytest_twisted import ensureDeferred
from redis import Sentinel
from scrapy.settings import Settings

from scrapy_polite import Throttle
from scrapy_polite.errors import SettingError
from scrapy_polite.stores.redis import Connection
from tests.support.site import Reply
from tests.support.workers import TIME_LIMIT

# Put together, so that no line of source in a traceback shows it.
SECRET = "hunter" + "2"
REDIS_SCHEDULER = {
    "SCHEDULER": "scrapy_redis.scheduler.Scheduler",
    "DUPEFILTER_CLASS": "scrapy_redis.dupefilter.RFPDupeFilter",
}

# scrapy-redis makes calls that redis-py and Scrapy have deprecated.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*retry_on_timeout:DeprecationWarning",
    "ignore:.*(scrapy_redis|'spider' argument):scrapy.exceptions.ScrapyDeprecationWarning",
)


def refusal(settings):
    with pytest.raises(SettingError) as caught, Throttle.from_settings(settings, "k") as throttle:
        throttle.next_free_in()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{}/x@127.0.0.1:1/0",
        "redis://{}/x@127.0.0.1:1/0",
        "redis://{}#x@127.0.0.1:1/0",
        "redis://{}?x@127.0.0.1:1/0",
        "redis://user:{}",
        "redis://:{}@127.0.0.1:port/0",
        "redis://:{}@127.0.0.1:1/first",
        "redis://:{}@[::1:1/0",
        "redis://127.0.0.1:1/0?pasword={}",
        "redis:/:{}@127.0.0.1:1",
        "reddis://:{}@127.0.0.1:1",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    """The error names the setting and the right form, and no traceback shows the password."""
    url = url.format(SECRET)
    message = refusal({"POLITE_STORE": url})
    assert "POLITE_STORE" in message
    assert "redis://" in message
    assert "REDIS_URL" in refusal({**REDIS_SCHEDULER, "REDIS_URL": url})


@pytest.mark.parametrize("url", ["sqlite:///", "sqlite://file.db", "file.db"])
def test_a_bad_file_url_is_refused(url):
    """The error shows the right form."""
    assert "sqlite:///PATH" in refusal({"POLITE_STORE": url})


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    """The error names the file, which keeps its content."""
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database " * 20)
    assert str(notes) in refusal({"POLITE_STORE": f"sqlite:///{notes}"})
    assert notes.read_text() == "not a database " * 20


@ensureDeferred
async def test_a_missing_extra_stops_the_crawl_at_start(site, crawl, monkeypatch):
    """Without the redis package the error says what to install."""
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(SettingError, match=r"install scrapy-polite\[redis\]"):
        await crawl.run(site.pages("a", 1), POLITE_STORE="redis://127.0.0.1:1/0")


@pytest.mark.parametrize("url", ["redis://:{secret}@{place}/0", "redis://{place}/0"])
@ensureDeferred
async def test_a_refused_login_closes_the_crawl(site, crawl, redis_server, caplog, url):
    """A wrong or missing password is not waited out as if it were an outage, and is not shown."""
    caplog.set_level(logging.DEBUG)
    redis_server.client.config_set("requirepass", "another")
    url = url.format(secret=SECRET, place=f"127.0.0.1:{redis_server.port}")
    spider = await crawl.run(site.pages("a", 1), POLITE_STORE=url)
    assert spider.stats["finish_reason"] == "polite_store_unreachable"
    assert "check its login" in caplog.text
    assert "check its login" in refusal({"POLITE_STORE": url})
    assert SECRET not in caplog.text
    assert not site.hits


@ensureDeferred
async def test_a_right_password_is_used_and_not_shown(site, crawl, redis_server, caplog):
    """A percent-encoded password gets in, and the log names the store without it."""
    caplog.set_level(logging.DEBUG)
    redis_server.client.config_set("requirepass", f"{SECRET}/@")
    url = f"redis://:{SECRET}%2F%40@127.0.0.1:{redis_server.port}/0"
    spider = await crawl.run(site.pages("a", 1), POLITE_STORE=url)
    assert len(spider.pages) == 1
    assert redis_server.url in caplog.text
    assert SECRET not in caplog.text + str(spider.stats)


@pytest.mark.parametrize("form", ["url", "host", "params"])
def test_the_default_store_is_the_schedulers_redis(redis_server, form):
    """Each way to tell scrapy-redis where its server is tells the throttle too."""
    place = {"host": "127.0.0.1", "port": redis_server.port}
    settings = {
        "url": {"REDIS_URL": redis_server.url},
        "host": {"REDIS_HOST": place["host"], "REDIS_PORT": str(place["port"])},
        "params": {"REDIS_PARAMS": {**place, "decode_responses": True}},
    }[form]
    with Throttle.from_settings({**REDIS_SCHEDULER, **settings}, "a.test") as throttle:
        throttle.hold(60)
    with Throttle.from_settings({**REDIS_SCHEDULER, **settings}, "a.test") as throttle:
        assert throttle.will_pause_till()
    assert redis_server.client.keys() == [b"polite:key:a.test"]


@pytest.mark.parametrize(("store", "keys"), [(None, [b"polite:key:a.test"]), ("memory", [])])
@ensureDeferred
async def test_a_scrapy_redis_crawl_shares_by_default(site, crawl, redis_server, store, keys):
    """Under scrapy-redis's scheduler the state is in its Redis, unless POLITE_STORE is set."""
    settings = {**REDIS_SCHEDULER, "REDIS_URL": redis_server.url, "POLITE_STORE": store}
    site.behave = lambda _: Reply(latency=1)
    crawler, done = crawl.start(site.pages("a", 2), **settings)
    await crawl.until(lambda: site.hits)
    scheduler = crawl.scheduler(crawler)
    assert len((await done).pages) == 2
    scheduler.server.connection_pool.disconnect()
    assert redis_server.client.keys("polite:key:*") == keys


@pytest.mark.parametrize(("query", "timeout"), [("", 2), ("?socket_timeout=45", 45)])
def test_a_urls_own_timeout_is_honoured(query, timeout):
    """Without one it is ours, and not the half minute of scrapy-redis."""
    url = f"redis://127.0.0.1:1/0{query}"
    for link in Connection.from_url(url), Connection.from_settings(Settings({"REDIS_URL": url})):
        assert link.client.get_connection_kwargs()["socket_timeout"] == timeout


def test_a_sentinel_set_up_is_named_by_its_service():
    """Its pool gets our options too, though we did not build it."""

    def primary(**_):
        return Sentinel([("127.0.0.1", 1)]).master_for("jobs", db=3, decode_responses=True)

    link = Connection.from_settings(Settings({"REDIS_PARAMS": {"redis_cls": primary}}))
    assert link.name == "redis+sentinel://jobs/3"
    assert link.client.get_connection_kwargs()["decode_responses"] is False


def test_an_untrusted_certificate_is_a_setting_error(tmp_path):
    """No wait would mend it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=a")
    years = datetime(2020, 1, 1), datetime(2100, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    (pem := tmp_path / "own.pem").write_bytes(
        certificate.sign(key, SHA256()).public_bytes(Encoding.PEM)
        + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    def shake_hands():
        with suppress(OSError):
            server.accept()

    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as server:
        threading.Thread(target=shake_hands, daemon=True).start()
        timeouts = f"socket_timeout={TIME_LIMIT}&socket_connect_timeout={TIME_LIMIT}"
        url = f"rediss://127.0.0.1:{server.getsockname()[1]}/0?{timeouts}"
        assert "is not trusted" in refusal({"POLITE_STORE": url})
