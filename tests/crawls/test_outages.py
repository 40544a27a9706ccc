"""A site that is down is probed, waited for, and at last given up."""

import re
from itertools import pairwise

import pytest
from pytest_twisted import ensureDeferred

from tests.support.servers import free_port
from tests.support.site import Reply, about
from tests.support.world import DROPPED, TIMEOUT, UNREACHABLE, Outcome, World

OK = Outcome()


@pytest.mark.parametrize("failure", [Reply(502), Reply(hang_up=True)], ids=["502", "reset"])
@ensureDeferred
async def test_an_outage_loses_no_page(site, crawl, failure):
    """Nine failures in a row are one outage, and cost no page both of its tries."""
    site.behave = lambda _: failure if 1 < len(site.hits) <= 10 else Reply()
    spider = await crawl.run(site.pages("a", 10), RETRY_TIMES=1)
    assert sorted(spider.pages) == site.pages("a", 10)
    assert spider.stats["polite/outage/count"] == 1


@pytest.mark.parametrize("fault", ["refused", "timeout", "dns"])
@ensureDeferred
async def test_every_kind_of_silence_counts(site, crawl, fault):
    """A host that refuses, hangs or has no address is given up, and every page is reported."""
    from twisted.internet import reactor
    from twisted.internet._resolver import GAIResolver

    site.behave = lambda _: Reply(latency=3600)
    if fault == "dns":
        reactor.installNameResolver(GAIResolver(reactor, getaddrinfo=lambda *_: []))
    port = free_port() if fault == "refused" else site.ports[0]
    urls = [f"http://{fault}.test:{port}/{n}" for n in range(30)]
    spider = await crawl.run(urls)
    assert sorted(failure.request.url for failure in spider.failures) == sorted(urls)
    assert spider.stats["polite/throttled/reason_count/give_up_after"] >= 20


@pytest.mark.parametrize("status", [TIMEOUT, 408, 502, 504, 507, 522])
def test_three_urls_failing_in_a_row_open_the_breaker(status):
    """The site gets one probe after each doubling hold, and one more lane for each success."""
    world = World(
        [OK, *[Outcome(status)] * 8, Outcome(took=1)], POLITE_MAX_LOAD=0, POLITE_BACKOFF_BASE=100
    )
    world.send(0).send(1, at=1).send(2, at=2).send(3, at=3).send_many(12, at=3.3)
    gaps = [later - earlier for earlier, later in pairwise(world.run().starts[3:16])]
    assert gaps == about([0.5, 1, 2, 4, 8, 16, 1, 0, 1, 0, 0, 0])
    assert world.events == [*["hold"] * 4, "outage", "hold", "hold", "recovery"]


@pytest.mark.parametrize("status", [403, 404, 501])
def test_a_working_servers_errors_are_no_outage(status):
    """A run of pages that are missing, forbidden or unsupported holds nothing."""
    assert World([Outcome(status)]).send_many(5).run().starts == about([0] * 5)


def test_a_probe_has_the_fewest_tries():
    """Requests that have failed before are not spent on probes."""
    world = World([Outcome(502)] * 4 + [OK]).send(0).send(1)
    for page in range(2, 12):
        world.send(page, tries=int(page < 9), at=1)
    assert [flight.tries for flight in world.run().flights[2:5]] == [0, 0, 0]


@pytest.mark.parametrize(("first", "held"), [(10, 5), (60, 20)], ids=["early", "late"])
def test_a_run_of_broken_pages_costs_little(first, held):
    """Probes from elsewhere in the line keep thirty broken pages from passing for an outage."""
    world = World(lambda flight: Outcome(500 if 0 <= flight.page - first < 30 else 200))
    world.send_many(100).run()
    assert (len(world.flights), world.refusals) == (70 + 30 * 3, [])
    assert max(flight.start for flight in world.flights if not flight.tries) < held


@pytest.mark.parametrize(("first", "limit", "sent"), [(OK, 900, 19), (Outcome(TIMEOUT), 60, 10)])
def test_a_dead_host_is_given_up(first, limit, sent):
    """After give_up_after, or a minute if it never answered, all that wait are refused at once.

    The page of the last probe is not waiting then. It spends its own tries on later probes.
    """
    world = World([first, Outcome(UNREACHABLE)], CONCURRENT_REQUESTS_PER_DOMAIN=1)
    assert [flight.tries for flight in world.send_many(50).run().flights] == [0] * sent + [1, 2]
    assert [refusal.at for refusal in world.refusals] == pytest.approx(
        [limit] * (49 - (first is OK)), abs=2
    )
    assert {refusal.error.reason for refusal in world.refusals} == {"give_up_after"}
    assert len(world.endings) == 50


def test_a_given_up_key_probes_before_it_turns_new_work_away():
    """A new request waits for the next probe, which a direct download does not."""
    world = World(lambda flight: Outcome(TIMEOUT if flight.start < 100 else 200))
    world.send_many(9).send(20, at=70).send(21, at=71, is_direct=True).send(22, at=201).run()
    assert (world.refusals[-1].page, world.refusals[-1].at) == (21, about(71))
    assert [flight.page for flight in world.flights[-2:]] == [20, 22]
    assert world.starts[-2:] == about([124, 201])


def test_giving_up_can_be_switched_off():
    """With give_up_after off, every request is sent however long the site stays down."""
    world = World([Outcome(TIMEOUT)], POLITE_GIVE_UP_AFTER=0).send_many(5).run()
    assert (len(world.flights), world.refusals) == (5 * 3, [])
    assert world.starts[-1] > 600


@pytest.mark.parametrize("status", [DROPPED, UNREACHABLE, TIMEOUT])
def test_no_host_is_blamed_while_our_own_line_is_down(status):
    """With one page for each host, none is lost, and the waits between its tries double."""
    world = World(lambda flight: Outcome(status if 0.2 <= flight.start < 40 else 200, 0.1))
    for host in range(240):
        world.send(host, f"h{host}")
    assert [ending.status for ending in world.run().endings] == [200] * 240
    assert len(world.flights) <= 240 * 7
    assert world.flights[-1].start < 70


def test_a_list_of_dead_names_costs_no_more_than_the_patience():
    """They look like our own line being down, but each still ends with its real error."""
    world = World(lambda flight: Outcome(200 if flight.page < 5 else UNREACHABLE))
    for host in range(100):
        world.send(host, f"h{host}")
    assert (len(world.run().endings), world.refusals) == (100, [])
    assert world.flights[-1].start < 100 + 20


@pytest.mark.parametrize(
    ("settings", "live", "dead"),
    [
        (
            {"POLITE_GROUP_BY": "domain"},
            {"key": "www.a.test"},
            lambda n: {"key": f"gone{n}.a.test"},
        ),
        ({"POLITE_KEYS": {"a": {"per": "meta:user"}}}, {"user": "live"}, lambda n: {"user": n}),
    ],
    ids=["subdomains", "per"],
)
@pytest.mark.parametrize("status", [500, UNREACHABLE])
def test_a_dead_inner_key_stops_only_itself(settings, live, dead, status):
    """The key around it is not held."""
    world = World(lambda f: Outcome(200 if f.page < 100 else status, 0.1), **settings)
    world.send(0, **live)
    for n in range(10):
        world.send(100 + n, at=1, **dead(n % 5))
    world.send_many(30, at=1, **live).run()
    live_endings = [ending for ending in world.endings if ending.page < 100]
    assert [ending.status for ending in live_endings] == [200] * 31
    assert live_endings[-1].at < 15


@pytest.mark.parametrize("status", [502, 503, UNREACHABLE])
def test_a_site_that_is_down_at_the_start_is_waited_for(status):
    """The crawl has nothing else to show for itself."""
    world = World(lambda flight: Outcome(status if flight.start < 50 else 200)).send(0).run()
    assert [ending.status for ending in world.endings] == [200]


@pytest.mark.parametrize("status", [429, 502, UNREACHABLE])
def test_a_site_that_never_serves_is_waited_for_only_a_minute(status):
    """That is so for a 429 too, since the site may never want this client."""
    assert 60 < World([Outcome(status)]).send(0).run().endings[0].at < 70


def test_a_few_links_to_a_dead_name_get_scrapys_tries():
    """The crawl has had a success, so nothing waits a minute for them."""
    world = World(lambda flight: OK if flight.key == "a" else Outcome(UNREACHABLE))
    world.send(0).send_many(5, "dead", at=1).run()
    assert (len(world.flights), world.refusals) == (1 + 5 * 3, [])
    assert world.starts[-1] < 15


@pytest.mark.parametrize("status", [UNREACHABLE, DROPPED, TIMEOUT])
def test_a_closed_port_stops_no_other_port(status, caplog):
    """Its pages get Scrapy's tries, and the host is neither held nor slowed."""
    caplog.set_level("INFO")
    world = World(lambda flight: Outcome(status if ":" in flight.key else 200, 0.1))
    world.send(0).send_many(20, "a:8080", at=1).send_many(20, at=2).run()
    assert (len(world.flights), world.events) == (21 + 20 * 3, [])
    assert not re.search("keeps failing|block|refuses", caplog.text)


@pytest.mark.parametrize("status", [502, UNREACHABLE])
def test_a_first_request_that_takes_every_status_is_not_waited_for(status):
    """That is how `scrapy fetch` and `scrapy shell` ask, and a person is waiting for the answer."""
    assert len(World([Outcome(status)]).send(0, handle_httpstatus_all=True).run().flights) == 3
