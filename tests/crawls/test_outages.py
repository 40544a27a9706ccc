"""A site that is down is probed, waited for, and at last given up."""

import pytest
from pytest_twisted import ensureDeferred

from tests.support.servers import free_port
from tests.support.site import Reply, about
from tests.support.world import DROPPED, TIMEOUT, UNREACHABLE, Outcome, World

OK = Outcome()


@pytest.mark.parametrize("failure", [Reply(502), Reply(hang_up=True)], ids=["502", "reset"])
@ensureDeferred
async def test_an_outage_loses_no_page(site, crawl, failure):
    """Four failures in a row are one outage, and cost no page both of its tries."""
    site.behave = lambda _: failure if len(site.hits) <= 4 else Reply()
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
def test_two_urls_failing_in_a_row_are_an_outage(status):
    """The site gets one probe after each doubling hold, and all lanes again once it answers."""
    world = World([OK, *[Outcome(status)] * 4, Outcome(took=1)], POLITE_MAX_LOAD=0)
    world.send(0).send(1, at=1).send(2, at=2)
    for page in range(3, 9):
        world.send(page, at=3)
    first_tries = [flight.start for flight in world.run().flights if not flight.tries]
    assert first_tries == about([0, 1, 2, 7, 17, 37, 38, 38, 38])
    assert world.starts[6:] == about([38] * len(world.starts[6:]))
    assert world.events == ["outage", "hold", "hold", "hold", "recovery"]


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


@pytest.mark.parametrize(("first", "held"), [(10, 5), (60, 60)], ids=["early", "late"])
def test_a_run_of_broken_pages_costs_little(first, held):
    """Probes from elsewhere in the line keep thirty broken pages from passing for an outage.

    Late in the crawl most probes meet a broken page too, so the run costs the whole patience.
    """
    world = World(lambda flight: Outcome(500 if 0 <= flight.page - first < 30 else 200))
    world.send_many(100).run()
    assert (len(world.flights), world.refusals) == (70 + 30 * 3, [])
    assert max(flight.start for flight in world.flights if not flight.tries) == about(held)


@pytest.mark.parametrize(
    ("first", "limit", "sent", "refused"), [(OK, 900, 15, 48), (Outcome(TIMEOUT), 60, 6, 49)]
)
def test_a_dead_host_is_given_up(first, limit, sent, refused):
    """After give_up_after, or a minute if it never answered, all that wait are refused at once.

    The page of the last probe is not waiting then. It spends its own tries on later probes.
    """
    world = World([first, Outcome(UNREACHABLE)]).send_many(50).run()
    assert [flight.tries for flight in world.flights] == [0] * sent + [1, 2]
    assert [refusal.at for refusal in world.refusals] == about([limit] * refused)
    assert {refusal.error.reason for refusal in world.refusals} == {"give_up_after"}
    assert len(world.endings) == 50


def test_a_given_up_key_probes_before_it_turns_new_work_away():
    """A new request waits for the next probe, which a direct download does not."""
    world = World(lambda flight: Outcome(TIMEOUT if flight.start < 100 else 200))
    world.send_many(9).send(20, at=70).send(21, at=71, is_direct=True).send(22, at=201).run()
    assert (world.refusals[-1].page, world.refusals[-1].at) == (21, about(71))
    assert [flight.page for flight in world.flights[-2:]] == [20, 22]
    assert world.starts[-2:] == about([140, 201])


def test_giving_up_can_be_switched_off():
    """With give_up_after off, every request is sent however long the site stays down."""
    world = World([Outcome(TIMEOUT)], POLITE_GIVE_UP_AFTER=0).send_many(5).run()
    assert (len(world.flights), world.refusals) == (5 * 3, [])
    assert world.starts[-1] > 900


@pytest.mark.parametrize("status", [DROPPED, UNREACHABLE, TIMEOUT])
def test_no_host_is_blamed_while_our_own_line_is_down(status):
    """With one page for each host, none is lost, and about one probe leaves each second."""
    world = World(lambda flight: Outcome(status if 0.2 <= flight.start < 40 else 200, 0.1))
    for host in range(240):
        world.send(host, f"h{host}")
    assert [ending.status for ending in world.run().endings] == [200] * 240
    assert len(world.flights) <= 240 + 2 * 16 + 45
    assert world.flights[-1].start < 45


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
