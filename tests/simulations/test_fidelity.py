"""The loops that run the policy alone give the figures that the real engine gives."""

import pytest

from benchmarks.simulation import engine
from benchmarks.simulation.hidden_limits import limited_site
from benchmarks.simulation.policy_loop import Crawl
from benchmarks.simulation.site import Site
from tests.support.crawls import finish


@pytest.mark.parametrize(
    ("make_site", "seconds"),
    [(lambda: Site(latency=0.5), 60), (lambda: limited_site("bucket, burst 5", 1), 600)],
    ids=["clean", "limited"],
)
def test_the_policy_loop_agrees_with_the_engine(make_site, seconds):
    real = finish(engine.crawl(make_site(), seconds=seconds)).tally()
    alone = Crawl(make_site()).run(seconds)
    assert alone.accepted == pytest.approx(real.accepted, rel=0.05)
    assert alone.refused == pytest.approx(real.refused, abs=3)
