import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.virtual import TIMEOUT, Outcome, World

OK = Outcome()


@pytest.mark.parametrize(("status", "tries"), [(429, 0), (503, 2), (502, 1), (403, 0), (200, 0)])
def test_retry_after_holds_the_key_on_any_try(status, tries):
    """Whatever the status and the try, the key's other requests wait as long as was asked."""
    world = World([Outcome(status, retry_after=40), OK]).send(0, tries=tries).send(1)
    assert world.run().starts == [0, 40]


def test_a_later_answer_never_shortens_a_hold():
    """Neither a success nor a shorter wait, from requests in flight, ends a stated wait."""
    outcomes = [OK, Outcome(429, 1, 100), Outcome(429, 2, 1), Outcome(200, 3), OK]
    world = World(outcomes, POLITE_MAX_LOAD=0).send_many(4).send(4, at=4).run()
    assert world.starts[-1] >= 101


class Quota:
    """A fixed window of a minute, whose answers take varying times."""

    def __init__(self, limit, latencies):
        self.limit, self.latencies = limit, latencies
        self.counts = {}

    def __call__(self, flight):
        took = self.latencies[flight.page % len(self.latencies)]
        window = int(flight.start // 60)
        count = self.counts[window] = self.counts.get(window, 0) + 1
        quota = max(self.limit - count, 0), 60 * (window + 1) - flight.start
        return Outcome(200 if count <= self.limit else 429, took, quota=quota)


@given(st.integers(1, 12), st.lists(st.floats(0.01, 1), min_size=1, max_size=7))
def test_a_quota_is_used_in_full_with_no_refusal(limit, latencies):
    """With eight in flight and answers out of order, each window gets exactly its quota."""
    site = Quota(limit, latencies)
    World(site, POLITE_MAX_LOAD=0).send_many(4 * limit).run()
    assert list(site.counts.values()) == [limit] * 4


def test_a_request_that_ends_with_no_statement_still_counts():
    """The site counted it after it wrote a slower answer, whose last request is thus gone."""
    outcomes = [Outcome(quota=(2, 60)), Outcome(took=2, quota=(1, 60)), Outcome(TIMEOUT, 1), OK]
    assert World(outcomes, POLITE_MAX_LOAD=0).send_many(4).run().starts == [0, 0, 0, 62]
