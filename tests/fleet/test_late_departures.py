"""A request that a stall or a slow Redis makes late must not end up close to the next one."""

from itertools import count, cycle, pairwise

import pytest
from scrapy import signals

from tests.support.crawls import PAIR
from tests.support.site import TURNS, about
from tests.support.world import Outcome, World

INTERVAL = 0.1
# A request that leaves up to 5 ms late is not reported to the store.
SHORTEST_GAP = INTERVAL - 0.005
# Each answer takes longer than the interval, so the default load soon opens a second lane.
SLOW = Outcome(took=0.15)
STALLS = [0, 0, 0.07, 0, 0, 0.13, 0, 0.25]


def stall_before_transfers(worker, clock, stalls):
    """The loop is busy for each of these times in turn, once a request has got its lane."""
    stalls = iter(stalls)

    def stall(**_):
        clock.sleep(next(stalls, 0))

    worker.crawler.signals.connect(stall, signals.request_reached_downloader, weak=False)


@pytest.mark.parametrize("trouble", ["none", "varying round trips", "stalls", "late transfers"])
def test_a_distant_redis_makes_no_request_early(start_fleet, clock, trouble):
    """A near worker and two far ones keep one interval between them."""
    fleet = start_fleet(3, trips=[None, 0.02, 0.02], DOWNLOAD_DELAY=INTERVAL)
    fleet.behave = lambda _: SLOW
    if trouble == "late transfers":
        for worker in fleet.workers:
            stall_before_transfers(worker, clock, cycle(STALLS))
    fleet.send_each(12)
    for stall in STALLS * 30:
        fleet.run(0.07)
        if trouble == "stalls":
            clock.sleep(stall)
        elif trouble == "varying round trips":
            fleet[1].cable.round_trip = fleet[2].cable.round_trip = 0.02 + stall
        if len(fleet.flights) == 36:
            break
    assert sorted(flight.page for flight in fleet.flights) == list(range(1, 37))
    assert fleet.most_in_flight > 1
    assert min(fleet.gaps) >= SHORTEST_GAP


def test_a_request_that_a_peer_has_overtaken_asks_again(start_fleet):
    """Its lane's reply takes 0.15 s, and the peer's turn comes meanwhile."""
    fleet = start_fleet(2, DOWNLOAD_DELAY=INTERVAL, POLITE_MAX_LOAD=0)
    fleet.send_each(2)
    fleet.run(1)
    fleet[0].send_pages(1)
    fleet.run(1)
    fleet[0].cable.round_trip = 0.3
    fleet[0].send_pages(1)
    fleet.run(0.16)
    fleet[0].cable.round_trip = 0.0002
    fleet[1].send_pages(3)
    fleet.run(3)
    assert len(fleet.flights) == 9
    assert min(fleet.gaps) >= SHORTEST_GAP


@pytest.mark.parametrize(
    "settings", [{"POLITE_MAX_LOAD": 0, "DOWNLOAD_DELAY": 5}, {"POLITE_MAX_LOAD": 100}]
)
def test_a_late_request_that_harms_no_gap_keeps_its_turn(start_fleet, clock, settings):
    """The store hears of it in time, or its key has only the one lane."""
    fleet = start_fleet(1, **{"DOWNLOAD_DELAY": 0.2, **settings})
    stall_before_transfers(fleet[0], clock, [0, 0, 0.1])
    fleet.send_each(4)
    fleet.run(20)
    interval = settings.get("DOWNLOAD_DELAY", 0.2)
    assert fleet.gaps[1:] == about([interval + 0.1, interval])


@pytest.mark.parametrize("stall", [0.05, 3])
def test_a_loop_that_is_always_busy_still_sends(start_fleet, clock, stall):
    """Each request is late for every lane that it gets, until it is given enough slack."""
    fleet = start_fleet(1, DOWNLOAD_DELAY=INTERVAL, POLITE_MAX_LOAD=0)
    stall_before_transfers(fleet[0], clock, cycle([stall]))
    fleet.send_each(3)
    fleet.run(100)
    assert len(fleet.flights) == 3
    assert min(fleet.gaps) >= SHORTEST_GAP


def test_a_hold_that_was_set_during_a_stall_binds(start_fleet, clock):
    fleet = start_fleet(1)
    stalls = count()

    def stall(**_):
        if not next(stalls):
            clock.sleep(1)
            fleet.handle().hold(60)

    fleet[0].crawler.signals.connect(stall, signals.request_reached_downloader)
    fleet.send_each(1)
    fleet.run(70)
    assert fleet.starts == about([61])


class OneKey:
    """Requests that get their key only in a middleware all wait at the gate itself."""

    def process_request(self, request):
        request.meta["polite_key"] = "one"


def test_a_crawl_by_itself_keeps_its_interval_after_a_stall(clock):
    """The next request gets its lane before the late one has left, and so has to ask again."""
    world = World(
        [SLOW],
        DOWNLOAD_DELAY=INTERVAL,
        POLITE_MAX_LOAD=0,
        DOWNLOADER_MIDDLEWARES={**PAIR, OneKey: 100},
    )
    for page in range(10):
        world.send(page, f"host{page}")
    # The first stall makes a lane and the second stall fall due in one turn of the loop.
    world.at(0.35, clock.sleep, 0.12).at(0.461, clock.sleep, 0.3)
    assert len(world.run().flights) == 10
    assert min(b - a for a, b in pairwise(world.starts)) >= INTERVAL - TURNS
