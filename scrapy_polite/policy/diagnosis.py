"""Says whose failure it is: the page's, the exit's, the site's, our pace's, or chance.

Only the site and our pace justify slowing other requests, and each is shown by a comparison.

- A *run* is the failures since the key's last success. On a site with no known flaws we are
  careful: the first overload earns a hold, and two pages in a row are an outage.
- Once a run has ended in a success, the site is known to have flaws, and a failure or two earn no
  hold. A longer run puts the site in *doubt*, and the next request is a probe: if possible the
  *canary*, a page that lately answered well. If the probe fails too, the site is down. If the
  canary succeeds, it has *vouched* for the site, and the next run may be twice as long.
- A *score* watches the share of fresh pages that fail. Each failure adds 1, and each success takes
  a little off, so it stays near 0 up to a share of about 5% and climbs beyond 9%. The failures of
  a score that has drained were *strays*. The more strays a site has shown, the higher its score
  may go before the share counts as large.
- A refusal is put down to our pace only if that pace is faster than one the site has accepted.
- A 429 straight after the success that ended a hold may be a strict limit, or the next of many
  pages that always answer 429. So the next hold is followed by a *control*: a few probes with no
  learned gap between them. A limit would refuse one of those.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from scrapy_polite.policy.answers import BLOCKING_STATUSES, FAILURES, Answer, Kind
from scrapy_polite.policy.learning import Learning
from scrapy_polite.policy.rule import Rule

# How many pages in a row may fail, or be refused, before the site is in doubt.
FAILURES_TO_DOUBT, REFUSALS_TO_DOUBT = 2, 5
MAX_VOUCHED = 3
SCORE_PER_SUCCESS = 0.1
# Three failures among eight requests pass the first limit. At a share of 5%, chance passes the
# highest limit less than once in 25,000 requests, and a share of 30% does so within about 30.
FIRST_SCORE_LIMIT, LIMIT_PER_STRAY, MAX_STRAYS = 2.5, 2.0, 2
# After this many successes in a row, the site counts as flawless again.
CALM_REQUESTS = 2000
MAX_PAGES_IN_RUN = 16
MIN_TEST = 10
# A limiter that had room for one request after a hold has none for this many after the next.
CONTROL_LENGTH = 4
CONTROL_FAILED = -1
# How often an exit that has worked may fail, each time after another exit's success.
MAX_SUSPICIONS = 2

_NONE, _ERRORS, _OVERLOADS = range(3)


class Blame(Enum):
    NOBODY = auto()  # it is no failure
    UNKNOWN = auto()  # the evidence is not in
    PAGE = auto()
    CHANCE = auto()
    SHARE = auto()  # the site fails a large share of all requests
    PACE = auto()
    SITE = auto()  # it is down
    BLOCK = auto()  # it refuses us everything


class Diagnosis(NamedTuple):
    blame: Blame = Blame.NOBODY
    holds: bool = False  # whether the whole key is to be held
    unlearns: bool = False  # whether the learned pace rests on failures that were not its fault


class Evidence(NamedTuple):
    """What one key's answers have shown. The module's docstring explains the words."""

    has_succeeded: bool = False
    run: int = 0
    pages: tuple[int, ...] = ()  # those that first failed in this run
    last_page: int = 0
    last_status: int = 0
    doubted_at: float | None = None
    vouched: int = 0  # how often, since the last success of a real page
    flaws: int = _NONE  # the worst kind of failure that a success has followed
    worst_in_run: int = _NONE
    score: float = 0.0
    strays: int = 0
    on_test: int = 0  # the successes that would show a 503 at a learned pace to have been a stray
    is_beyond_pace: bool = False  # slowing down has been seen not to end its 503s
    calm: int = 0  # successes since the last failure, while the site has flaws
    control: int = 0  # the successes that a control still needs, or CONTROL_FAILED

    @property
    def is_in_control(self) -> bool:
        return 0 < self.control < CONTROL_LENGTH


FLAWLESS = Evidence(has_succeeded=True)
NO_FAILURE = Diagnosis()


def diagnose(
    rule: Rule, evidence: Evidence, learning: Learning, is_down: bool, answer: Answer, now: float
) -> tuple[Evidence, Diagnosis]:
    """Answers that were in flight when the latest hold began are not passed here."""
    kind, status, *_ = answer.reading
    if kind in FAILURES:
        return _after_failure(evidence, learning, is_down, answer, now)
    if not status:
        return evidence, NO_FAILURE
    # With lockouts, a refusal is the exit's or the page's, and `lockout` compares those two.
    if kind is Kind.REFUSED and status in BLOCKING_STATUSES and rule.lock_base is None:
        return _after_refusal(evidence, is_down, answer, now)
    if evidence == FLAWLESS:
        return evidence, NO_FAILURE
    if evidence.control == CONTROL_LENGTH and learning.was_shut_out:
        evidence = evidence._replace(control=0)  # a control could earn another ban
    after = _after_success(evidence, answer, is_down)
    if after.is_in_control:
        return after._replace(doubted_at=now), NO_FAILURE
    if evidence.control == 1:
        return after._replace(vouched=MAX_VOUCHED), Diagnosis(unlearns=True)
    were_pages = answer.is_canary and evidence.vouched > 0 and not is_down
    were_strays = after.strays > evidence.strays and learning.taught_by != 429
    unlearns = were_strays or (were_pages and evidence.last_status == learning.taught_by)
    return after, Diagnosis(unlearns=unlearns and not learning.climb.burst)


def is_exit_at_fault(has_worked: bool, suspicions: int) -> bool:
    """*suspicions* counts its failures since its last success where another exit succeeded."""
    return suspicions >= (MAX_SUSPICIONS if has_worked else 1)


def _after_success(evidence: Evidence, answer: Answer, is_down: bool) -> Evidence:
    if evidence.calm >= CALM_REQUESTS:
        return FLAWLESS
    # After a 503 the canary says little, since the refusal itself may have made room for it.
    is_telling = answer.is_canary and (evidence.last_status != 503 or evidence.is_beyond_pace)
    score = max(evidence.score - (2 if is_telling else SCORE_PER_SUCCESS), 0.0)
    has_drained = evidence.score > 0 and score < 1e-9 and not answer.is_canary
    # A probe from elsewhere in the queue vouches too: the failures may be a run of dead pages.
    vouches = answer.is_canary or (is_down and evidence.last_status >= 500)
    # A limiter lets any request through after a long enough hold, so that clears no page.
    vouches = vouches and not (is_down and evidence.last_status == 429)
    # A long outage says nothing of how the site behaves while it is up.
    flaws = max(evidence.flaws, evidence.worst_in_run if evidence.run <= 3 else _NONE)
    return Evidence(
        has_succeeded=True,
        vouched=min(evidence.vouched + 1, MAX_VOUCHED) if vouches else 0,
        flaws=flaws,
        score=0.0 if has_drained else score,
        strays=min(evidence.strays + (has_drained or evidence.on_test == 1), MAX_STRAYS),
        on_test=max(evidence.on_test - 1, 0),
        is_beyond_pace=evidence.is_beyond_pace and not has_drained,
        calm=evidence.calm + 1 if flaws else 0,
        control=evidence.control - (evidence.control > 0),
    )


def _after_refusal(
    evidence: Evidence, is_down: bool, answer: Answer, now: float
) -> tuple[Evidence, Diagnosis]:
    """Forbidden pages are common, so only the canary can show that we are blocked."""
    if evidence.last_status != answer.reading.status:
        evidence, is_down = _without_run(evidence), False
    if is_down or (answer.is_canary and evidence.doubted_at is not None):
        return _counted(evidence, answer, True), Diagnosis(Blame.BLOCK, holds=True)
    evidence = _counted(evidence, answer, not answer.tries)
    is_long = evidence.run >= REFUSALS_TO_DOUBT << evidence.vouched
    is_in_doubt = is_long and answer.has_canary and evidence.has_succeeded
    return evidence._replace(doubted_at=now if is_in_doubt else None), Diagnosis(Blame.PAGE)


def _after_failure(
    evidence: Evidence, learning: Learning, is_down: bool, answer: Answer, now: float
) -> tuple[Evidence, Diagnosis]:
    reading = answer.reading
    if evidence.is_in_control:  # it was faster than the learned pace, so it teaches no pace
        evidence = evidence._replace(control=CONTROL_FAILED, doubted_at=None)
        return _counted(evidence, answer, True), Diagnosis(Blame.UNKNOWN, holds=True)
    if evidence.last_status in BLOCKING_STATUSES and not evidence.worst_in_run and not is_down:
        evidence = _without_run(evidence)
    # It failed before the key's last success, and now it fails again.
    fails_again = bool(answer.tries and evidence.has_succeeded) and (
        answer.page not in evidence.pages
    )
    # Where a refusal begins a long lockout, the next request fails whichever page it is.
    if reading.is_rate_limit and learning.climb.burst:
        fails_again = False
    # On a site with a known limit, even a retry's 429 is more likely the limiter's than the page's.
    may_be_the_limit = reading.is_rate_limit and learning.taught_by == 429 and learning.interval > 0
    if answer.was_outlived or (fails_again and not answer.has_canary):
        return evidence, Diagnosis(Blame.PAGE, holds=may_be_the_limit)

    # A site that only says "slow down" does so for any page, so one page makes a run too.
    was_on_test = evidence.on_test > 0
    is_news = answer.page != evidence.last_page or not evidence.run or reading.is_rate_limit
    was_probe = evidence.doubted_at is not None and answer.departed >= evidence.doubted_at
    severity = _OVERLOADS if reading.kind in (Kind.OVERLOADED, Kind.BROKEN) else _ERRORS
    evidence = _counted(evidence, answer, is_news, is_first_failure=not fails_again)
    evidence = evidence._replace(
        worst_in_run=max(evidence.worst_in_run, severity), calm=0, on_test=0
    )
    if answer.is_canary:  # so it is not only dead pages that fail
        evidence = evidence._replace(is_beyond_pace=False)
    if is_down or (was_probe and (is_news or answer.is_canary)):
        return evidence, Diagnosis(Blame.SITE, holds=True)

    if reading.status == learning.taught_by and learning.is_slower_than_accepted:
        if not reading.is_rate_limit:
            evidence = evidence._replace(strays=MAX_STRAYS, is_beyond_pace=True)
        holds = reading.is_rate_limit or bool(evidence.score)
        return evidence, Diagnosis(Blame.CHANCE, holds, unlearns=True)
    if fails_again or evidence.vouched:
        holds = may_be_the_limit or (reading.is_rate_limit and not fails_again)
        return _doubting(evidence, now), Diagnosis(Blame.PAGE, holds)
    # Where slowing down has ended a site's 503s, each further one is taken at its word.
    is_learned_limit = reading.status == learning.taught_by and learning.interval > 0
    is_taken_at_its_word = reading.is_rate_limit or bool(reading.hints.wait)
    is_strict = is_learned_limit and not evidence.strays
    is_suspicious = is_strict and learning.has_slowed_in_vain and evidence.run == 1
    if is_suspicious and not (was_on_test or is_taken_at_its_word):
        # No hold, for a limiter would refuse again at this pace, and sooner than it did this time.
        return evidence._replace(on_test=learning.accepted + MIN_TEST), Diagnosis(Blame.UNKNOWN)
    is_straight_after_hold = evidence.run == learning.accepted == 1 and not learning.climb.burst
    if reading.is_rate_limit and is_straight_after_hold and not evidence.control:
        evidence = evidence._replace(control=CONTROL_LENGTH)
    is_first_of_its_kind = severity > evidence.flaws
    if is_taken_at_its_word or is_first_of_its_kind or is_strict:
        return _carefully(evidence, answer, is_news)
    return _by_share(_doubting(evidence, now), answer, is_news, now)


def _carefully(evidence: Evidence, answer: Answer, is_news: bool) -> tuple[Evidence, Diagnosis]:
    reading = answer.reading
    if evidence.run >= FAILURES_TO_DOUBT:
        return evidence, Diagnosis(Blame.SITE, holds=True)
    if reading.kind is not Kind.OVERLOADED:
        return evidence, Diagnosis(Blame.UNKNOWN, holds=reading.kind is Kind.BROKEN and is_news)
    return evidence, Diagnosis(Blame.PACE, holds=True)


def _by_share(
    evidence: Evidence, answer: Answer, is_news: bool, now: float
) -> tuple[Evidence, Diagnosis]:
    if not is_news or evidence.run > FAILURES_TO_DOUBT:  # the probe will judge a longer run
        return evidence, Diagnosis(Blame.CHANCE)
    limit = FIRST_SCORE_LIMIT + LIMIT_PER_STRAY * evidence.strays
    is_second_refusal = evidence.run > 1 and answer.reading.kind is Kind.OVERLOADED
    if evidence.score + 1 < limit and not (is_second_refusal and not evidence.strays):
        return evidence._replace(score=evidence.score + 1), Diagnosis(Blame.CHANCE)
    if answer.reading.kind is Kind.OVERLOADED and not evidence.is_beyond_pace:
        # With no strays, the next 503s are taken at their word, and need no score.
        evidence = evidence._replace(score=limit if evidence.strays else 0.0)
        return evidence, Diagnosis(Blame.PACE, holds=True)
    if answer.has_canary:  # a large share of the pages may simply be dead
        return evidence._replace(score=limit, doubted_at=now), Diagnosis(Blame.UNKNOWN)
    return evidence._replace(score=limit - 2), Diagnosis(Blame.SHARE, holds=True)


def _doubting(evidence: Evidence, now: float) -> Evidence:
    is_long = evidence.run >= FAILURES_TO_DOUBT << evidence.vouched
    return (
        evidence._replace(doubted_at=now) if is_long and evidence.doubted_at is None else evidence
    )


def _counted(
    evidence: Evidence, answer: Answer, is_news: bool, *, is_first_failure: bool = False
) -> Evidence:
    pages = evidence.pages
    if is_first_failure and answer.page not in pages and len(pages) < MAX_PAGES_IN_RUN:
        pages = (*pages, answer.page)
    return evidence._replace(
        run=evidence.run + is_news,
        pages=pages,
        last_page=answer.page,
        last_status=answer.reading.status,
    )


def _without_run(evidence: Evidence) -> Evidence:
    return evidence._replace(run=0, pages=(), doubted_at=None, worst_in_run=_NONE)
