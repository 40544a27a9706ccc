import pytest
from pytest_twisted import ensureDeferred

from tests.support.servers import free_port
from tests.support.site import Reply


@pytest.mark.parametrize("failure", [Reply(502), Reply(hang_up=True)], ids=["502", "reset"])
@ensureDeferred
async def test_an_outage_loses_no_page(site, crawl, failure):
    """Four failures in a row are one outage, and cost no page both of its tries."""
    site.behave = lambda _: failure if len(site.hits) <= 4 else Reply()
    spider = await crawl.run(site.pages("a", 10), RETRY_TIMES=1, POLITE_BACKOFF_BASE=0.5)
    assert sorted(spider.pages) == site.pages("a", 10)
    assert spider.stats["polite/outage/count"] == 1


@pytest.mark.parametrize("fault", ["refused", "timeout", "dns"])
@ensureDeferred
async def test_every_kind_of_silence_counts(site, crawl, fault):
    """A host that refuses, hangs or has no address is given up, and every page is reported."""
    from twisted.internet import reactor
    from twisted.internet._resolver import GAIResolver

    site.behave = lambda _: Reply(latency=60)
    if fault == "dns":
        reactor.installNameResolver(GAIResolver(reactor, getaddrinfo=lambda *_: []))
    port = free_port() if fault == "refused" else site.ports[0]
    urls = [f"http://{fault}.test:{port}/{n}" for n in range(30)]
    spider = await crawl.run(urls, POLITE_GIVE_UP_AFTER=0.3, DOWNLOAD_TIMEOUT=0.05)
    assert sorted(failure.request.url for failure in spider.failures) == sorted(urls)
    assert spider.stats["polite/throttled/reason_count/give_up_after"] >= 20
