import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrapy_polite.policy.backoff import Backoff


def test_the_wait_doubles_up_to_its_cap():
    """The default waits are 1, 2, 4 and so on, and stop at 120."""
    assert [Backoff().wait(n, 0) for n in range(9)] == [1, 2, 4, 8, 16, 32, 64, 120, 120]


@pytest.mark.parametrize(("jitter", "wait"), [("additive", 11.5), ("full", 5), ("none", 11)])
def test_jitter_never_touches_the_download_delay(jitter, wait):
    """Additive jitter adds a part of the base, full jitter scales the power, and none is none."""
    assert Backoff(base=2, jitter=jitter, download_delay=3).wait(2, 0.25) == wait


@given(st.integers(0, 10**400), st.floats(0, 1e6), st.floats(1, 1e300), st.floats(0, 1))
def test_no_try_count_overflows(failure, base, factor, random_draw):
    """Any count and factor give a wait between the base and the cap plus the jitter."""
    assert (
        min(base, 120) <= Backoff(base=base, factor=factor).wait(failure, random_draw) <= 120 + base
    )
