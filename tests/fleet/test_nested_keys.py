"""Keys within keys, and the quota in a rule, across workers."""

from random import Random

import pytest

from tests.support.nested_keys import RULES, TARGETS, check_windows


def test_the_handle_sees_the_keys_around_its_own(start_fleet):
    """A hold on the host is a wait for the endpoint too, and is not the endpoint's to forget."""
    fleet = start_fleet(1, POLITE_KEYS={"a.test/search": {}})
    fleet.handle("a.test").hold(100)
    fleet.handle("a.test/search").forget()
    assert fleet.handle("a.test/search").next_free_in() == pytest.approx(100)


@pytest.mark.parametrize("load", ["auto", 0])
@pytest.mark.parametrize("seed", range(6))
def test_no_window_is_overdrawn_across_workers_and_restarts(start_fleet, seed, load):
    """Workers are killed at any moment and replaced. Those that live send all they were given."""
    fleet = start_fleet(3, [0, 500, -500], POLITE_KEYS=RULES, POLITE_MAX_LOAD=load)
    random, living, targets, given = Random(seed), list(fleet.workers), {}, {}
    for _ in range(16):
        worker = random.choice(living)
        if random.random() < 0.2:
            worker.kill()
            living[living.index(worker)] = fleet.add_worker()
        else:
            key, user = target = random.choice(TARGETS)
            for _ in range(random.randint(1, 4)):
                worker.send(page := fleet.new_page(), key, user=user)
                targets[page], given[page] = target, worker
        fleet.run(random.choice([0, 0.002, 0.3, 4]))
    owed = {page for page, worker in given.items() if worker in living}
    fleet.run_until(lambda: owed <= {visit.page for visit in fleet.flights})
    check_windows([(visit.start, targets[visit.page]) for visit in fleet.flights])


def test_siblings_that_ask_in_one_round_trip_keep_the_hosts_load(start_fleet):
    """The second does not take the lane of the first for one that the worker has lost."""
    fleet = start_fleet(2, POLITE_KEYS={"a.test": {"per": "meta:user"}}, POLITE_MAX_LOAD=50)
    for user in range(6):
        fleet[user % 2].send_pages(3, user=user)
    fleet.run(10)
    assert (len(fleet.flights), fleet.most_in_flight) == (18, 1)


@pytest.mark.parametrize("lead", [0.0002, 0.0007, 0.0012, 0.0017])
def test_a_sibling_that_is_asking_when_an_answer_comes_is_woken(start_fleet, lead):
    """It was told to wait for the very answer that came while its question was on its way."""
    fleet = start_fleet(1, trips=[0.001], POLITE_KEYS={"a.test": {"per": "meta:user"}})
    fleet[0].send_pages(user=0)
    fleet.run_until(lambda: fleet.flights)
    fleet.run(fleet.flights[0].end - fleet.now - lead)
    fleet[0].send_pages(user=1)
    fleet.run(1)
    assert len(fleet.flights) == 2


def test_a_store_that_is_emptied_gets_the_count_back(start_fleet):
    """A running worker puts back what it has seen spent."""
    fleet = start_fleet(1, POLITE_KEYS={"a.test": {"quota": "5/min"}})
    fleet[0].send_pages(3)
    fleet.run(1)
    fleet.redis.flushall()
    fleet[0].send_pages(5)
    fleet.run(50)
    assert len(fleet.flights) == 5


def test_a_held_inner_key_takes_no_turn_from_other_workers(start_fleet):
    """Their requests to the host go at its full pace."""
    fleet = start_fleet(2, DOWNLOAD_DELAY=1, POLITE_KEYS={"a.test/search": {}})
    fleet.handle("a.test/search").hold(100)
    fleet[0].send_pages(3, "a.test/search")
    fleet[1].send_pages(5)
    fleet.run(50)
    assert fleet.starts == pytest.approx(range(5), abs=0.1)
