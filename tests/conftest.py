import gc
import os
from inspect import iscoroutinefunction, signature
from itertools import count

import pytest
from hypothesis import settings
from pytest_twisted import blockon
from scrapy.cmdline import execute
from twisted.internet._resolver import GAIResolver
from twisted.internet.defer import ensureDeferred

from benchmarks.virtual_time import reactors
from benchmarks.virtual_time.machine import VirtualMachine
from scrapy_polite.stores.memory import budgets_of_the_process
from tests.support import crawls, loopback, timers
from tests.support.fleet import Fleet
from tests.support.servers import RedisServer, release_ports
from tests.support.site import Site
from tests.support.virtual_redis import VirtualRedis
from tests.support.workers import Worker

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """pytest-twisted then finds its reactor installed, and runs that."""
    reactor = reactors.install(config.getoption("reactor"))
    reactor.installNameResolver(GAIResolver(reactor, getaddrinfo=loopback.getaddrinfo))
    config.addinivalue_line("markers", "wall_clock: needs another process, so time is real")
    config.addinivalue_line("markers", "reactor: crawls in this process, so runs on both reactors")
    # On a resume, Scrapy 2.14 opens disk queues and drops the empty ones unclosed.
    config.addinivalue_line(
        "filterwarnings", "ignore:unclosed file.*requests.queue:ResourceWarning"
    )
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def pytest_collection_finish():
    """At its defaults, the garbage collector takes a good part of the time of so many crawls."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"crawl", "start_fleet"} & set(item.fixturenames):
            item.add_marker("reactor")
        if "worker" in item.fixturenames:
            item.add_marker("wall_clock")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """pytest-twisted would call a plain test inside the reactor, where it could not wait for it."""
    test = pyfuncitem.obj
    if iscoroutinefunction(test):
        return None
    test(**{name: pyfuncitem.funcargs[name] for name in signature(test).parameters})
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def clock(request):
    """The test's virtual machine, or None on the wall clock. A leaked timer fails the test."""
    from twisted.internet import reactor

    resolver = reactor.nameResolver
    if request.node.get_closest_marker("wall_clock"):
        yield None
        _let_the_loop_run()
    else:
        # The reactor stopped in the middle of a turn, and still goes by the last test's clock.
        with VirtualMachine().running():
            _let_the_loop_run()
        with VirtualMachine().running() as machine:
            yield machine
            _let_the_loop_run()
    leaked = timers.cancel_all()
    reactor.installNameResolver(resolver)
    release_ports()
    assert not leaked


def _let_the_loop_run():
    blockon(ensureDeferred(crawls.settle()))


@pytest.fixture
def site():
    """Answers 200 until a test sets ``site.behave``."""
    with Site() as site:
        yield site


@pytest.fixture
def crawl():
    """The ``crawls`` module."""
    return crawls


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Makes the working folder a Scrapy project, and gives the path of its memory."""
    (tmp_path / "scrapy.cfg").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRAPY_SETTINGS_MODULE", "")
    return tmp_path / ".scrapy" / "polite.sqlite"


@pytest.fixture
def polite(capsys):
    """Runs the command on the test's clock. As in a new process, it knows only what files say."""

    def run(*arguments):
        budgets_of_the_process.cache_clear()
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            execute(["scrapy", "polite", *arguments])
        printed = capsys.readouterr()
        assert ended.value.code == 0, printed
        return printed.out

    return run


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
def start_fleet(redis_server, virtual_redis):
    """Opens crawls in this process that share one Redis."""
    fleets = []

    def start(size, skews=(), trips=(), **settings):
        fleets.append(Fleet(redis_server, virtual_redis, size, skews, trips, **settings))
        return fleets[-1]

    yield start
    for started in fleets:
        started.close()


@pytest.fixture
def redis_server(tmp_path_factory, virtual_redis):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture
def virtual_redis(clock, monkeypatch):
    """Puts every Redis of the test on its virtual clock, if it has one."""
    return clock and VirtualRedis(clock, monkeypatch)
