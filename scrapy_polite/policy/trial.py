"""Finds out whether a small share of 503s is chance, by slowing down a little for a while.

A site that refuses 5% of our requests may have a limit that we are 5% over. If so, its 503s end at
the pace that it has been accepting. If they go on, the next trial waits four times as long.
"""

from __future__ import annotations

from typing import NamedTuple

from scrapy_polite.policy.learning import MARGIN

FIRST_SAMPLE = 8
# A trial is long enough for chance to bring this many 503s, and is lost at the other number.
EXPECTED_BY_CHANCE, LOST_AT = 12, 3


class Trial(NamedTuple):
    interval: float = 0.0  # the slower pace, while a trial runs
    failures: int = 0
    successes: int = 0  # counted only from the first failure
    length: int = 0  # how many successes win the running trial
    lost: int = 0


def after_stray(trial: Trial, pace: float) -> Trial:
    """*pace* is the key's seconds between departures."""
    failures = trial.failures + 1
    if trial.interval:
        return (
            Trial(lost=trial.lost + 1) if failures >= LOST_AT else trial._replace(failures=failures)
        )
    if failures < FIRST_SAMPLE * 4**trial.lost or not trial.successes:
        return trial._replace(failures=failures)
    per_failure = trial.successes / failures
    interval = pace * (1 + 1 / per_failure) * MARGIN
    return Trial(interval, length=round(EXPECTED_BY_CHANCE * per_failure), lost=trial.lost)


def after_success(trial: Trial) -> tuple[Trial, float]:
    """Also returns the pace to keep if the trial is won, or else 0."""
    if trial.interval and trial.successes + 1 >= trial.length:
        return Trial(), trial.interval
    is_counting = trial.failures or trial.interval
    return (trial._replace(successes=trial.successes + 1) if is_counting else trial), 0.0
