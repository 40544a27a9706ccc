"""An operator changes a key's rule through the store, and every worker follows."""

import pytest

from scrapy_polite.errors import SettingError
from tests.support.world import Outcome


def test_a_slower_rate_binds_the_next_request_and_ends_by_itself(start_fleet):
    """All workers keep it together for its time, and then go back to the settings."""
    fleet = start_fleet(3, DOWNLOAD_DELAY=1)
    fleet.send_each(10)
    fleet.run(1.5)
    fleet.handle().set(rate="6/min", seconds="30s")
    fleet.run(100)
    assert fleet.gaps[1:4] == pytest.approx([10] * 3, abs=0.1)
    assert fleet.gaps[-10:] == pytest.approx([1] * 10, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"DOWNLOAD_DELAY": 600}, {"interval": 0}),
        ({"POLITE_EXTRA_REST": 600}, {"extra_rest": 0}),
        ({"POLITE_KEYS": {"a.test": {"quota": "1/h"}}}, {"quota": "10/s,100/h"}),
    ],
)
def test_a_faster_rule_ends_the_wait_of_the_old_one(start_fleet, settings, fields):
    """The workers notice within about a second, and unset brings the old rule back."""
    fleet = start_fleet(2, **settings)
    fleet.send_each(2)
    fleet.run(5)
    fleet.handle().set(**fields)
    fleet.run(3)
    assert len(fleet.flights) == 4
    fleet.handle().unset()
    fleet.send_each(2)
    fleet.run(300)
    assert len(fleet.flights) <= 5


@pytest.mark.parametrize(
    "fields", [{"rate": "1/h"}, {"quota": "1/h"}, {"extra_rest": 600}], ids=str
)
def test_no_wait_outlives_the_change_that_caused_it(start_fleet, fields):
    """The key goes on when the change's time is up, and the handle says so beforehand."""
    fleet = start_fleet(2, DOWNLOAD_DELAY=1)
    fleet.handle().set(seconds=30, **fields)
    fleet.send_each(2)
    fleet.run(10)
    assert fleet.handle().next_free_in() == pytest.approx(20, abs=0.1)
    fleet.run(30)
    assert fleet.starts == pytest.approx([0, 30, 31, 32], abs=0.2)


def test_changes_add_up_and_outlast_a_forget(start_fleet):
    """A second set keeps the fields of the first. Neither shortens what the site has asked."""
    fleet = start_fleet(2)
    fleet.behave = lambda _: Outcome(took=1)
    fleet.handle().set(max_load=400)
    fleet.handle().set(concurrency=3)
    fleet.handle().forget()
    fleet.handle().hold("1m")
    fleet.handle().set(rate="100/s")
    fleet.send_each(10)
    fleet.run(100)
    assert (fleet.starts[0] >= 60, fleet.most_in_flight) == (True, 3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "at least one field"),
        ({"rate": "fast"}, "a rate such as"),
        ({"rat": "1/s"}, "Did you mean rate"),
        ({"rate": "1/s", "interval": 1}, "only one is allowed"),
        ({"max_load": 0.5}, "Did you mean 50"),
        ({"proxies": "ann:s3cret@p.test:1"}, "only in POLITE_KEYS"),
        ({"rate": "1/s", "seconds": "soon"}, '"10m"'),
    ],
)
def test_a_bad_change_is_refused_as_a_setting_is(start_fleet, fields, message):
    """Nothing is written."""
    fleet = start_fleet(1)
    with pytest.raises(SettingError, match=message):
        fleet.handle().set(**fields)
    assert fleet.redis.keys("polite:key:*") == []
