"""Finds the rate that a site accepts but does not state, from refusals that are due to our pace.

A *cycle* is a run of accepted requests and the refusals that end it, up to the next success.
It brackets the limit: the pace that was refused is too fast. The site accepted the cycle's average
pace, with its holds counted in, so its limit is at least that.

1. Note. The first refusals may be a stray or an outage, so they only start the count.
2. Search. After each cycle the *goal* is just slower than the refused pace. The key sets out
   midway between the average and the goal, and halves the distance after each *stage*: a run
   long enough for the limiter to have objected. Each refusal narrows the bracket.
3. Cruise. The key stays at the goal for as long as its *patience*.
4. Speed up. It then goes past the goal, twice as far after each stage. A refusal of the first small
   steps sends it back to the goal, and a later one starts a search. Either makes it more patient.

A cycle whose refusals last long is handed to `bans`, which searches from below. A limit that 503s
have taught may have been a bad minute instead, so it is *retested*: the key drops it for a while,
and takes it up again only if the 503s come back. All is forgotten when going faster meets no limit.

Paces are seconds between departures, so the larger one is the slower.
"""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

from scrapy_polite.policy import bans
from scrapy_polite.policy.answers import BLOCKING_STATUSES, Answer
from scrapy_polite.policy.bans import Climb
from scrapy_polite.policy.rule import Rule

# How far the goal stays from a refused pace: room for jitter, at a cost that is hard to notice.
MARGIN = 1.05
# A search that is this near its goal has arrived.
NEAR = 1.02
# Less than the margin, so that a probe nears the refused pace before it passes it.
FIRST_STEP = 1.04
# Paces within this ratio count as the same limit. It covers a probe's first two steps.
SAME_LIMIT = 1.1
# The longest of the usual windows. Refusals that last longer are more likely an outage.
MAX_MEMORY = 60.0
# A limiter counts whole requests, so a stage proves nothing until it has sent a few, and until
# its pace has gained more than one on the pace before.
MIN_STAGE, MIN_GAIN = 4, 2
# A pace is trusted after this many requests, if they also span several of the limiter's windows.
CALM_REQUESTS, CALM_MEMORIES = 100, 4
PATIENCE_GROWTH = 4
# Patience stops growing at the longer of these. A probe costs up to three refusals, which is
# under 0.5% of that many requests, and five minutes is soon enough to find a raised limit.
MAX_PATIENCE_REQUESTS, MAX_PATIENCE = 800, 300.0
# Keeps the holds that probes earn under 5% of the time, where a site asks for long ones.
PATIENCE_PER_HOLD = 20
# A large bucket hides a fast pace for long, so a limit that has stood is probed in slower stages.
STAGES_PER_PATIENCE = 16
# A retest comes after this long with no refusal, and each further one eight times as late.
RETEST_AFTER, RETEST_GROWTH, MIN_CALM = 45.0, 8, 5
# It is passed once this many of the limit's seconds, and this many requests, were let through.
RETEST_SECONDS, RETEST_REQUESTS = 120.0, 30
# No crawl sends faster than this, so a floor below it is none.
MIN_INTERVAL = 0.001
# A run that lasted this many times as long as the 503s that ended it was not ended by a limit.
OUTAGE_AFTER = 3
# A cycle that spans the ends of two fixed windows can show up to this many times their rate.
MAX_FLATTERY = 2
MAX_GOALS_REFUSED = 2
# A gap this many times the expected one was not of our making: the crawl had nothing to send.
IDLE_GAP = 2


class Learning(NamedTuple):
    """What refusals have taught about one key. Times and paces are seconds."""

    interval: float = 0.0  # the learned floor between departures; 0 is none
    goal: float = 0.0  # the interval to cruise at
    average: float = 0.0  # the pace that the site accepted over the last cycle
    memory: float = 0.0  # how long the limiter has been seen to remember requests
    patience: float = 0.0  # how long to cruise before speeding up
    taught_by: int = 0  # the status of the refusals; 0 if that is not known
    best_average: float = 0.0  # the fastest of the averages
    best_stage: float = 0.0  # the fastest pace that has lasted a stage
    first_run: int = 0  # how many requests were accepted before the key first slowed down
    goals_refused: int = 0  # cycles in a row that ended at the goal itself
    retests: int = 0
    retested_goal: float = 0.0
    climb: Climb = Climb()
    # The cycle under way. Its lengths run from departure to departure, without idle time.
    accepted: int = 0
    accepted_in_stage: int = 0
    accepted_for: float = 0.0  # from its first request to its first refusal
    refused_for: float = 0.0  # from then to its latest refusal
    status: int = 0  # of that refusal; 0 until there is one
    hold: float = 0.0  # about how long that refusal stops the key
    stated: float = 0.0  # how much of that the site asked for
    departed: float | None = None  # of the latest request counted; None if never refused

    @property
    def is_slower_than_accepted(self) -> bool:
        """If so, a refusal at this pace is not that of the limit which the key has learned."""
        return not self.climb.burst and 0 < self.best_average * MAX_FLATTERY <= self.interval

    @property
    def was_shut_out(self) -> bool:
        """Whether this cycle's refusals are a ban, or the rest of a long window."""
        # Holds double, so it is the last refusal that shows how long we were shut out for at least.
        is_long = max(self.refused_for, self.stated) >= bans.MIN_BAN
        # The lockout before was long, so this one may be short only by where in a window it began.
        return is_long or bool(self.refused_for and self.memory == MAX_MEMORY and not self.goal)

    @property
    def has_slowed_in_vain(self) -> bool:
        """A limiter lets more through when we slow down, and soon stops refusing the goal."""
        is_followed = self.interval == self.goal and self.goals_refused >= MAX_GOALS_REFUSED
        is_slower = 0 < self.best_stage * SAME_LIMIT**2 < self.interval
        return (
            is_followed
            or is_slower
            or (self.accepted < self.first_run and self.interval >= self.goal)
        )


def is_hidden_limit(learning: Learning, answer: Answer) -> bool:
    """Whether a refusal that is not the page's fault can teach a pace."""
    _, status, hints, _ = answer.reading
    is_known_by_429 = learning.taught_by == 429 and (
        learning.goal or learning.accepted < CALM_REQUESTS
    )
    if status != 429 and (is_known_by_429 or learning.status == 429):
        return False  # this site has its own way to say that we are too fast
    is_refusal = status in (429, 503) or (status in BLOCKING_STATUSES and not hints.wait)
    return is_refusal and hints.remaining != 0


def adopt(interval: float, status: int, now: float) -> Learning:
    """Cruise at a pace that a trial has shown to end the refusals."""
    return Learning(interval, interval, interval, taught_by=status, departed=now)


def observe(rule: Rule, learning: Learning, answer: Answer, *, is_refusal: bool) -> Learning:
    """Take in a success, or a refusal of a hidden limit.

    Only departure times are used, as they are nearest to when the limiter counted.
    """
    if learning.departed is None and not is_refusal:
        return learning

    # Lanes answer in any order, so a departure may be earlier than the one counted before it.
    previous = answer.departed if learning.departed is None else learning.departed
    departed = max(answer.departed, previous)
    gap = departed - previous
    usual_gap = max(learning.interval, rule.interval, answer.took + rule.rest_after(answer.took))
    busy = min(gap, IDLE_GAP * (usual_gap + learning.hold))

    if is_refusal:
        return _count_refusal(rule, learning._replace(departed=departed), answer, busy)
    if learning.status:
        return _conclude(rule, learning, learning.refused_for + busy)._replace(
            accepted=1,
            accepted_in_stage=0,
            accepted_for=0.0,
            refused_for=0.0,
            status=0,
            hold=0.0,
            stated=0.0,
            departed=departed,
        )
    # A request that something else held back does not put the interval to the test.
    is_test = gap < IDLE_GAP * learning.interval
    learning = learning._replace(
        accepted=learning.accepted + 1,
        accepted_in_stage=learning.accepted_in_stage + is_test,
        accepted_for=learning.accepted_for + busy,
        departed=departed,
    )
    if learning.climb.burst:
        return _climb(learning) if is_test else learning
    if learning.goal and learning.taught_by != 429 and (retested := _retest(learning)):
        return retested
    return _speed_up(learning) if is_test and _is_stage_over(rule, learning) else learning


def _climb(learning: Learning) -> Learning:
    climb, pace = bans.after_success(learning.climb, learning.interval, learning.accepted_in_stage)
    if pace == learning.interval:
        return learning
    if pace < MIN_INTERVAL:
        return Learning()
    return learning._replace(interval=pace, goal=pace, climb=climb, accepted_in_stage=0)


def _retest(learning: Learning) -> Learning | None:
    """Begin or pass a retest. During one, the interval is 0 and the goal is kept."""
    if not learning.interval:
        is_passed = learning.accepted >= max(RETEST_SECONDS / learning.goal, RETEST_REQUESTS)
        return Learning() if is_passed else None
    is_due = learning.accepted_for >= RETEST_AFTER * RETEST_GROWTH**learning.retests
    if not is_due or learning.accepted < MIN_CALM:
        return None
    return learning._replace(interval=0.0, retests=learning.retests + 1, accepted=1, accepted_for=0)


def _count_refusal(rule: Rule, learning: Learning, answer: Answer, busy: float) -> Learning:
    if not learning.status:
        learning = learning._replace(accepted_for=learning.accepted_for + busy)
    else:
        learning = learning._replace(refused_for=learning.refused_for + busy)
    # Holds double, so each is as long as all those before it, and one pause more.
    doubled = rule.overload_pause + min(learning.refused_for, rule.max_delay)
    _, status, hints, _ = answer.reading
    stated = hints.wait or 0.0
    return learning._replace(
        status=status, hold=(stated or doubled) + 2 * answer.took, stated=stated
    )


def _is_calm(learning: Learning) -> bool:
    requests = learning.accepted_in_stage
    lasted = requests * learning.interval
    return requests >= CALM_REQUESTS and lasted >= CALM_MEMORIES * learning.memory


def _is_stage_over(rule: Rule, learning: Learning) -> bool:
    interval, goal, requests = learning.interval, learning.goal, learning.accepted_in_stage
    lasted = requests * interval
    if interval == goal:
        return lasted >= learning.patience and _is_calm(learning)
    # The step that led here was about as large as the distance to the goal.
    gain = requests * (1 - min(interval / goal, goal / interval))
    if requests < MIN_STAGE or gain < MIN_GAIN or lasted < learning.memory:
        return False
    if interval > goal:
        # A bucket refills during a hold, and refuses nothing until that has been used up.
        return gain * interval >= rule.overload_pause
    return lasted >= learning.patience / STAGES_PER_PATIENCE


def _speed_up(learning: Learning) -> Learning:
    interval, goal = learning.interval, learning.goal
    learning = learning._replace(best_stage=min(interval, learning.best_stage or interval))
    if interval > goal:
        return learning._replace(interval=_midway(interval, goal), accepted_in_stage=0)
    interval /= FIRST_STEP if interval == goal else min(goal / interval, 2)
    if interval < MIN_INTERVAL:
        return Learning()
    return learning._replace(interval=interval, accepted_in_stage=0)


def _midway(interval: float, goal: float) -> float:
    midway = sqrt(interval * goal)
    return midway if midway > goal * NEAR else goal


def _conclude(rule: Rule, learning: Learning, held: float) -> Learning:
    """End a cycle whose refusals stopped us for *held* seconds."""
    remembered = min(held, MAX_MEMORY)
    if not learning.accepted:
        return Learning(
            memory=remembered, taught_by=learning.status if learning.status == 429 else 0
        )
    if learning.goal and not learning.interval:  # the retest has met the limit again
        goal = learning.goal
        return learning._replace(interval=goal, retested_goal=goal, taught_by=learning.status)
    if learning.was_shut_out:
        return _after_ban(rule, learning, held)
    learning = learning._replace(taught_by=learning.status)
    if learning.climb.burst:  # a refusal is cheap here after all
        average = learning.climb.safe or (learning.accepted_for + held) / learning.accepted
        learning = learning._replace(climb=Climb(), memory=MAX_MEMORY)
        return _search(rule, learning._replace(refused_for=0.0), average, learning.interval)
    if learning.interval <= learning.goal:
        at_goal = learning.interval == learning.goal > 0
        learning = learning._replace(goals_refused=(learning.goals_refused + 1) * at_goal)
    if learning.interval < learning.goal:
        return _after_probe(rule, learning, held)
    return _after_cycle(rule, learning._replace(memory=max(learning.memory, remembered)), held)


def _after_ban(rule: Rule, learning: Learning, held: float) -> Learning:
    accepted, lasted = learning.accepted, learning.accepted_for
    if learning.status != 429 and not learning.climb.burst and lasted > OUTAGE_AFTER * held:
        return learning  # no limiter takes so long to object, so the site was simply down
    if learning.climb.burst:
        average = (lasted + held) / accepted
        climb, pace = bans.after_ban(learning.climb, learning.interval, average, held)
    else:
        refused = max(learning.interval or lasted / accepted, MIN_INTERVAL)
        climb, pace = bans.begin(refused, accepted, lasted, held)
    pace = min(pace, rule.max_delay)
    return Learning(pace, pace, taught_by=learning.status, climb=climb)


def _after_probe(rule: Rule, learning: Learning, held: float) -> Learning:
    most = max(MAX_PATIENCE, MAX_PATIENCE_REQUESTS * learning.interval)
    waited = max(learning.patience, CALM_REQUESTS * learning.goal, CALM_MEMORIES * learning.memory)
    patience = max(min(waited * PATIENCE_GROWTH, most), PATIENCE_PER_HOLD * min(held, MAX_MEMORY))
    learning = learning._replace(patience=patience)
    if learning.goal < learning.interval * SAME_LIMIT:
        return learning._replace(interval=learning.goal)
    average = min((learning.accepted_for + held) / learning.accepted, learning.average)
    return _search(rule, learning, average, learning.interval)


def _after_cycle(rule: Rule, learning: Learning, held: float) -> Learning:
    accepted, before = learning.accepted, learning.average
    refused = learning.interval or learning.accepted_for / accepted
    average = (learning.accepted_for + held) / accepted
    if not learning.interval:
        learning = learning._replace(first_run=accepted)
        # This run may have begun late in a fixed window, and so have waited for only part of one.
        average = max(average, learning.memory / accepted)

    if accepted == 1 and before > refused:
        average = min(average, before)  # the limiter allows no burst, so the hold says nothing
    if learning.patience and learning.refused_for:
        # A limit that had stood has been lowered, so its old averages are no measure.
        learning = learning._replace(best_average=0.0)
    if refused > MAX_FLATTERY * learning.retested_goal:
        learning = learning._replace(retests=0)  # this is a new limit

    if refused > before * SAME_LIMIT:
        learning = learning._replace(patience=0.0)  # the limit has moved, and may move back
    elif learning.patience and learning.accepted_in_stage == accepted - 1:
        # A search has failed at its first stage after a probe. If the site bore no more than it
        # did before, then a burst allowance made the probe look good, and the limit is the same.
        faster, slower = sorted((average, before))
        if slower < faster * SAME_LIMIT:
            refused = max(refused, faster * NEAR / MARGIN)
    return _search(rule, learning, average, refused)


def _search(rule: Rule, learning: Learning, average: float, refused: float) -> Learning:
    too_fast = refused
    # A probe's run was mostly a cruise, and a run that fits in the lanes may be a single volley.
    is_telling = learning.interval >= learning.goal and learning.accepted > rule.lanes
    if learning.refused_for and is_telling:
        # Refusals that outlast a hold mean a slow window, for which the run was too much even
        # when spread up to the last of them. But 503s may be an outage, so they move no goal.
        too_fast = max(refused, (learning.accepted_for + learning.refused_for) / learning.accepted)
        if learning.status == 429:
            refused = too_fast
    goal = min(max(refused, MIN_INTERVAL) * MARGIN, rule.max_delay)
    interval = min(_midway(average, max(too_fast * MARGIN, goal)), rule.max_delay)
    best = min(average, learning.best_average or average)
    return learning._replace(interval=interval, goal=goal, average=average, best_average=best)
