"""Prints every request of some eventful crawls on virtual time, each with its exact times."""

import random
import sys

from twisted.internet._resolver import GAIResolver
from twisted.internet.defer import ensureDeferred, gatherResults

from benchmarks.virtual_time import reactors
from benchmarks.virtual_time.machine import VirtualMachine
from tests.support import crawls, loopback
from tests.support.site import Reply, Site, come_back_in

HOSTS = [f"{name}.{domain}" for name in "abc" for domain in ("shop", "news")]


def mishap(site, hit):
    """The draws come from the generator that the package uses, so any change of order shows."""
    elsewhere = site.url(random.choice(HOSTS), f"/moved/{len(site.hits)}")
    if hit.path == "/robots.txt":
        return Reply(body="User-agent: *\nCrawl-delay: 0.2" if hit.host == "a.news" else "")
    replies = [
        Reply(500),
        come_back_in(3),
        Reply(hang_up=True),
        Reply(302, {"Location": elsewhere}),
    ]
    return random.choice([*replies, *[Reply(latency=random.random())] * 12])


async def print_trace(folder):
    rules = {"*.shop.test": {"rate": "2/s"}}
    store = {"POLITE_STORE": f"sqlite:///{folder}/polite.db"}
    frontier = {**crawls.ADDON, "SCHEDULER": "scrapy_polite.Scheduler"}
    with Site(lambda hit: mishap(site, hit)) as site:
        pages = [page for host in HOSTS for page in site.pages(host, 8)]
        for workers in ([{}], [store, store | frontier]):
            await gatherResults(
                [crawls.run(pages, POLITE_KEYS=rules, ROBOTSTXT_OBEY=True, **w) for w in workers],
                consumeErrors=True,
            )
    for hit in site.hits:
        print(hit.start, hit.end, hit.host, hit.path, hit.status)


def main(kind, seed, folder):
    reactor = reactors.install(kind)
    reactor.installNameResolver(GAIResolver(reactor, getaddrinfo=loopback.getaddrinfo))

    def begin():
        done = ensureDeferred(print_trace(folder))
        done.addErrback(lambda failure: failure.printTraceback(sys.stderr))
        done.addCallback(lambda _: reactor.stop())

    with VirtualMachine(int(seed)).running():
        reactor.callWhenRunning(begin)
        reactor.run()
