"""A sample of the twin crawls, and checks that their laws can fail. `make twins` judges many."""

from itertools import count

import pytest

from benchmarks.twins import laws, mishaps
from benchmarks.twins.trial import draw_job, try_out
from tests.support.crawls import finish


def small_trial(kind, **settings):
    """The first seed with a small job is taken, since that is quick."""
    seed = next(seed for seed in count() if draw_job(kind, seed)[0].pages <= 50)
    return finish(try_out(kind, seed, settings))


@pytest.mark.parametrize("kind", mishaps.MISHAPS, ids=lambda kind: kind.__name__)
def test_every_law_holds(kind):
    trial = small_trial(kind)
    assert trial.ours.got
    assert not trial.broken, str(trial)


@pytest.mark.parametrize(("kind", "law"), [(mishaps.StatedWait, "early"), (mishaps.Outage, "lost")])
def test_a_crawl_without_the_package_breaks_the_laws(kind, law):
    assert law in small_trial(kind, POLITE_ENABLED=False).broken


@pytest.mark.parametrize(
    ("broken", "holds"),
    [([], True), (["time"] * 2, True), (["time"] * 3, False), (["lost"], False)],
)
def test_luck_excuses_only_a_few_soft_laws(broken, holds):
    """That is among twenty situations."""
    by_seed = [[law] for law in broken] + [[]] * (20 - len(broken))
    assert laws.hold_for_a_kind(by_seed) == holds
