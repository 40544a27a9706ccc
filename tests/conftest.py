import os
from itertools import count

import pytest
from hypothesis import settings

from tests.support import crawls, loopback, timers
from tests.support.servers import RedisServer
from tests.support.site import Site
from tests.support.workers import Worker

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "reactor: crawls in this process, so runs on both reactors")
    # On a resume, Scrapy 2.14 opens disk queues and drops the empty ones unclosed.
    config.addinivalue_line(
        "filterwarnings", "ignore:unclosed file.*requests.queue:ResourceWarning"
    )
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "crawl" in item.fixturenames:
            item.add_marker("reactor")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
    return report


@pytest.fixture
def site():
    """Answers 200 until a test sets ``site.behave``."""
    with Site() as site:
        yield site


@pytest.fixture
def crawl():
    """The ``crawls`` module, with every name resolved to loopback and leaked timers caught."""
    from twisted.internet import reactor
    from twisted.internet._resolver import GAIResolver

    reactor.installNameResolver(GAIResolver(reactor, getaddrinfo=loopback.getaddrinfo))
    yield crawls
    assert not timers.cancel_leaked()


@pytest.fixture
def worker(tmp_path):
    """Starts a crawl in a process of its own."""
    workers, numbers = [], count()

    def start(requests=(), **settings):
        workers.append(Worker(tmp_path / f"worker-{next(numbers)}", list(requests), settings))
        return workers[-1]

    yield start
    for started in workers:
        started.kill()


@pytest.fixture
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()
