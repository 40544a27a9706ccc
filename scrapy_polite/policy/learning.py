"""Finds the rate that a site accepts but does not state, from its 429s and 503s alone.

A *cycle* is a run of accepted requests and the refusals that end it, up to the next success.
It brackets the limit: the pace that was refused is too fast, and the cycle's average pace, with
its holds counted in, is one that the site has borne.

1. Note. The first refusals may be a stray or an outage, so they only start the count.
2. Search. After each cycle the *goal* is just slower than the refused pace. The key sets out
   midway between the average and the goal, and halves the distance after each *stage*: a run
   long enough for the limiter to have objected. Each refusal narrows the bracket.
3. Cruise. The key stays at the goal for as long as its *patience*. Once that has gone well for a
   while, one cycle of refusals is again only noted.
4. Probe. It then goes past the goal, twice as far after each stage. A refusal of the first small
   steps sends it back to the goal, and a later one starts a search. Either makes it more patient.

All is forgotten when a probe meets no limit, or when slowing down keeps making the average worse,
since refusals that come at any rate are not a limit.

Paces are seconds between departures, so the larger one is the slower.
"""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

from scrapy_polite.policy.answers import Answer, Kind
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
# A search, or a lowered limit, makes the average worse once or twice. Chance keeps doing so.
MAX_SETBACKS = 2
# No crawl sends faster than this, so a floor below it is none.
MIN_INTERVAL = 0.001
# A gap this many times the expected one was not of our making: the crawl had nothing to send.
IDLE_GAP = 2


class Learning(NamedTuple):
    """What refusals have taught about one key. Times and paces are seconds."""

    interval: float = 0.0  # the learned floor between departures; 0 is none
    goal: float = 0.0  # the interval to cruise at
    average: float = 0.0  # the pace that the site bore over the last cycle
    memory: float = 0.0  # how long the limiter has been seen to remember requests
    patience: float = 0.0  # how long to cruise before a probe
    setbacks: int = 0  # cycles with a worse average than the one before, since the last probe
    excused: int = 0  # cycles that were only noted, since the last probe
    # The cycle under way. Its lengths run from departure to departure, without idle time.
    accepted: int = 0
    accepted_in_stage: int = 0
    accepted_for: float = 0.0  # from its first request to its first refusal
    refused_for: float = 0.0  # from then to its latest refusal
    status: int = 0  # of that refusal; 0 until there is one
    hold: float = 0.0  # about how long that refusal stops the key
    departed: float | None = None  # of the latest request counted; None if never refused


def is_hidden_limit(answer: Answer) -> bool:
    kind, status, hints = answer.reading
    return kind is Kind.OVERLOADED and status in (429, 503) and hints.remaining != 0


def observe(rule: Rule, learning: Learning, answer: Answer, now: float) -> Learning:
    """Take in one answer. Answers from an incident that is already known are not passed here.

    Only departure times are used, as they are nearer than *now* to when the limiter counted.
    """
    is_fine = answer.reading.kind is Kind.FINE
    if is_fine and learning.departed is None:
        return learning
    if not is_fine and not is_hidden_limit(answer):
        return learning

    # Lanes answer in any order, so a departure may be earlier than the one counted before it.
    previous = answer.departed if learning.departed is None else learning.departed
    departed = max(answer.departed, previous)
    gap = departed - previous
    usual_gap = max(learning.interval, rule.interval, answer.took + rule.rest_after(answer.took))
    busy = min(gap, IDLE_GAP * (usual_gap + learning.hold))

    if not is_fine:
        return _count_refusal(rule, learning._replace(departed=departed), answer, busy)
    if learning.status:
        return _conclude(rule, learning, learning.refused_for + busy)._replace(
            accepted=1,
            accepted_in_stage=0,
            accepted_for=0.0,
            refused_for=0.0,
            status=0,
            hold=0.0,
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
    return _speed_up(learning) if is_test and _is_stage_over(rule, learning) else learning


def _count_refusal(rule: Rule, learning: Learning, answer: Answer, busy: float) -> Learning:
    if not learning.status:
        learning = learning._replace(accepted_for=learning.accepted_for + busy)
    else:
        learning = learning._replace(refused_for=learning.refused_for + busy)
    # Holds double, so each is as long as all those before it, and one pause more.
    doubled = rule.overload_pause + min(learning.refused_for, rule.max_delay)
    _, status, hints = answer.reading
    return learning._replace(status=status, hold=(hints.wait or doubled) + 2 * answer.took)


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
    if interval > goal:
        return learning._replace(interval=_midway(interval, goal), accepted_in_stage=0)
    interval /= FIRST_STEP if interval == goal else min(goal / interval, 2)
    if interval < MIN_INTERVAL:
        return Learning()
    return learning._replace(interval=interval, accepted_in_stage=0, setbacks=0, excused=0)


def _midway(interval: float, goal: float) -> float:
    midway = sqrt(interval * goal)
    return midway if midway > goal * NEAR else goal


def _conclude(rule: Rule, learning: Learning, held: float) -> Learning:
    """End a cycle whose refusals stopped us for *held* seconds."""
    remembered = min(held, MAX_MEMORY)
    if not learning.accepted:
        return Learning(memory=remembered)
    if learning.interval < learning.goal:
        return _after_probe(rule, learning, held)
    has_stood = learning.patience > 0 or _is_calm(learning)
    if learning.interval == learning.goal and has_stood and not learning.excused:
        return learning._replace(excused=1)
    return _after_cycle(rule, learning._replace(memory=max(learning.memory, remembered)), held)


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
        # This run may have begun late in a fixed window, and so have waited for only part of one.
        average = max(average, learning.memory / accepted)

    if accepted == 1 and before > refused:
        average = min(average, before)  # the limiter allows no burst, so the hold says nothing
    elif before and average > before * SAME_LIMIT and accepted > MIN_STAGE:
        learning = learning._replace(setbacks=learning.setbacks + 1)
        if learning.setbacks > MAX_SETBACKS:
            return Learning()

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
    return learning._replace(interval=interval, goal=goal, average=average)
