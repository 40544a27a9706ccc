"""max_load "auto" uses what a site can spare, and gets out of its visitors' way."""

from statistics import median

import pytest

from benchmarks.simulation.capacity import DEFAULTS, Run, Site, short_job
from benchmarks.simulation.policy_loop import configured


def crawl(site, seconds=240, config=DEFAULTS):
    """The rate, and how many times as long the visitors wait."""
    outcome = Run(site, config, 0, seconds).outcome()
    return outcome.rate, outcome.wait / Run(site, None, 0, seconds).outcome().wait


def test_a_large_site_is_used():
    """Eight in flight would give 28 pages a second."""
    rate, slowdown = crawl(Site(24, 0.2))
    assert rate > 20
    assert slowdown < 1.02


@pytest.mark.parametrize("site", [Site(1, 0.3), Site(2, 0.4), Site(4, 0.6, shares=True)], ids=str)
def test_a_small_site_is_spared(site):
    """Its visitors wait little longer than at a fixed 50, and the crawl is no slower."""
    (rate, slowdown), at_fifty = (
        crawl(site, 1200),
        crawl(site, 1200, configured(POLITE_MAX_LOAD=50)),
    )
    assert slowdown < at_fifty[1] + 0.12
    assert rate >= 0.95 * at_fifty[0]


@pytest.mark.parametrize("seed", range(4, 8))
def test_noise_is_not_taken_for_harm(seed):
    """Latencies that vary widely must not keep it near 50, which gives 2 pages a second here."""
    site = Site(16, 0.6, spread=1, shares=True)
    assert Run(site, DEFAULTS, seed).outcome().rate > 6


def test_it_gives_way_to_a_crowd_and_comes_back():
    """A fixed load that suits the quiet hours would double the visitors' wait."""
    site = Site(8, 0.2, rush=0.75, work=0.1)
    rate, slowdown = crawl(site, 120)
    assert rate > 12
    assert slowdown < 1.25 < 2 < crawl(site, 120, configured(POLITE_MAX_LOAD=800))[1]


@pytest.mark.parametrize(("pages", "at_most"), [(50, 1.25), (200, 1.15), (1000, 1.2)])
def test_a_short_job_on_a_large_site_is_near_stocks_speed(pages, at_most):
    """The start reaches the project's concurrency in its third round."""
    assert median(short_job(Site(24, 0.2), pages, seed)[0] for seed in range(5)) < at_most


def test_a_short_job_spares_a_small_site():
    """Stock Scrapy makes its visitors wait five times as long."""
    assert median(short_job(Site(2, 0.4), 200, seed)[1] for seed in range(9)) < 1.5
