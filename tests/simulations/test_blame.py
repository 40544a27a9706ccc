"""Stray errors, bad minutes, bans and long windows."""

import pytest

from benchmarks.simulation import blame
from benchmarks.simulation.limiters import FixedWindow
from tests.support.crawls import finish


def test_429s_that_ignore_the_pace_stop_slowing_the_crawl():
    """The limit is dropped. With no refusal at all, these pages take 36 s."""
    assert finish(blame.refusals_at_any_pace(0.15, 1000, seed=1)).seconds < 100


@pytest.mark.parametrize("error", blame.ERRORS)
def test_random_errors_leave_most_of_the_rate(error):
    """3% of all requests fail."""
    assert blame.rate_with_strays(0.03, error, 0, 300) >= 0.85


@pytest.mark.parametrize("error", blame.ERRORS)
def test_a_bad_minute_is_backed_off_from_and_got_over(error):
    """Less is sent while 30% fail. Two minutes later, the rate is back."""
    during, after = finish(blame.bad_minute(error, seed=0))
    assert during <= 0.85
    assert after >= 0.8


def test_a_limit_is_found_beside_random_errors():
    """The 503s do not move what the 429s have taught."""
    assert blame.limit_with_strays("bucket, burst 5", 1, 429, seed=0) >= 0.8


@pytest.mark.parametrize(("ban", "hours", "status"), [(60, 1, 429), (600, 4, 429), (60, 1, 0)])
def test_a_limit_with_bans_is_found_from_below(ban, hours, status):
    """Most of the limit is used, at the price of a few bans."""
    used, bans = blame.banning("fixed window, 10 s", 0.5, ban, hours, 0, status)
    assert used >= 0.7
    assert bans <= 9


@pytest.mark.parametrize(("limit", "window"), [(100, 900), (300, 3600)])
def test_a_long_window_loses_nothing(limit, window):
    """Its lockouts outlast give_up_after, but a site that says "slow down" is not down."""
    limiter = FixedWindow(limit / window, window)
    lost, is_given_up, _ = finish(blame.long_window(limiter, 3 * limit, 0))
    assert (lost, is_given_up) == (0, False)
