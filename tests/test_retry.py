from pytest_twisted import ensureDeferred

from tests.support.site import Reply


@ensureDeferred
async def test_a_failure_is_retried_until_it_succeeds(site, crawl):
    """Two 500s cost two tries, and the third answer reaches the callback."""
    site.behave = lambda _: Reply(500 if len(site.hits) < 3 else 200)
    spider = await crawl.run(site.pages("a", 1))
    assert spider.pages == site.pages("a", 1)
    assert spider.stats["retry/count"] == 2
