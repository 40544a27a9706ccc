"""The failure model: an alarm, a circuit breaker and a rate curve.

1. The alarm (`alarm.py`) compares the share of first tries that fail with the key's usual share.
   A 429, a stated wait or a challenge raises it at once. So does a retry that fails when nothing
   has succeeded since its page first failed, which is all the evidence that a paged API can give.
2. The alarm opens the circuit breaker. An open breaker holds the key for doubling times, and is
   half-open after each: it lets one of the project's own requests through as a probe. A success
   closes it. While it is open, a page that fails keeps its last try.
3. The rate curve (`curve.py`) follows a breaker that keeps opening because the site refuses us.
   It is dropped when going slower is seen not to help.

Some failures can only be the site's: no connection, a 429, a stated wait, a challenge. The breaker
waits those out for `give_up_after`, and then gives the key up.

Any other failure may be the page's own. So may a *streak*: five pages in a row that get the same
403, or a temporary redirect to the same place. The breaker then probes elsewhere in the queue
before it holds at all, and waits only as long as its *patience*. Once that is spent, such failures
no longer open it, and each page gets Scrapy's tries and ends with its real answer. If
the queue is saved, the key is first given up once, so that a later run can try its pages.

The same rules hold for a key around other keys, and for our own line to the network. Their "pages"
are the keys within them.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from scrapy_polite.policy.alarm import Alarm
from scrapy_polite.policy.answers import BLOCKING_STATUSES, FAILURES, Answer, Kind, Source
from scrapy_polite.policy.backoff import exponential
from scrapy_polite.policy.curve import Curve
from scrapy_polite.policy.rule import Rule

# Most outages are a restart, and are over within a minute. So that is the least patience, all that
# a name which has never answered gets, and the time between the probes of a key that is given up.
MINUTE = 60.0
# A site that answers 429 is up, and its window may be an hour long. By default this many times
# give_up_after is two hours.
RATE_LIMIT_FACTOR = 8
# Forbidden pages and redirects are common, so it takes this many in a row to suspect the site.
STREAK = 5
# Half of a site's pages may be forbidden, so this many probes go before a block earns a hold.
LOOKS_IN_A_BLOCK = 3
# This many successes in a row renew the patience.
CALM = 30
# Keeps a key's state small. With this many suspects, every page counts as one.
MAX_SUSPECTS = 30
# The usual share of failures among keys that have never served us, since dead names are common.
NEW_KEYS_THAT_FAIL = 0.5


class Opening(NamedTuple):
    """What has happened since the breaker opened."""

    since: float | None = None  # None while the breaker is closed
    failures: int = 0  # the one that opened it, and the probes since
    holds: int = 0
    held: float = 0.0  # from `since` to the end of the latest hold
    is_refusal: bool = False  # the latest failure is one by which sites enforce a rate limit
    is_explicit: bool = False  # that failure said so in so many words
    has_canary_failed: bool = False
    gave_up_at: float | None = None


class Breaker(NamedTuple):
    """One key's record of failures. `observe` is the only function that changes it."""

    alarm: Alarm = Alarm()
    opening: Opening = Opening()
    curve: Curve = Curve()
    has_answered: bool = False  # with any status
    has_served: bool = False  # with a page
    suspects: tuple[int, ...] = ()  # the pages that have first failed since the last success
    streak: int = 0  # its length, which stays 0 if the site has been like this from the start
    streak_of: int = 0  # the status, or the negated place of the redirects
    judged_at: float = 0.0  # answers to requests that left before then are old news
    waited: float = 0.0  # the patience that earlier openings have used
    is_patience_spent: bool = False
    calm: int = 0  # successes in a row, counted until the patience is renewed

    @property
    def is_open(self) -> bool:
        return self.opening.since is not None

    @property
    def is_blocked(self) -> bool:
        return self.is_open and self.streak == STREAK

    @property
    def down_since(self) -> float | None:
        """A site counts as down once it is held, and a probe has failed too."""
        return self.opening.since if self.opening.holds and self.opening.failures > 1 else None

    @property
    def probe_position(self) -> float | None:
        """Where in the queue, from 0 to 1, to take the next probe from. None for no such place.

        Broken pages come in runs, so each probe comes from a new place. The multiples of the
        golden ratio spread those places most evenly. In a block, every other hold is followed by
        the newest request instead, since that may be the login that ends the block.
        """
        failures = self.opening.failures
        if not self.is_open or (self.is_blocked and self.opening.holds % 2):
            return None
        return float(failures * (1 + 5**0.5) / 2 % 1)


HEALTHY = Breaker(has_answered=True, has_served=True)


class Ruling(NamedTuple):
    """What follows from one answer."""

    hold: float | None = None  # the flat part of the hold that it earns
    keeps_try: bool = False  # the request is to go again, even if this was its last try
    wants_canary: bool = False
    finding: str = ""  # a conclusion for the log


def observe(
    rule: Rule, breaker: Breaker, answer: Answer, born: float, usual_gap: float, now: float
) -> tuple[Breaker, Ruling]:
    """Take in one answer. The key was first met at *born*, and *usual_gap* is its steady pace."""
    reading = answer.reading
    breaker = breaker._replace(has_answered=breaker.has_answered or bool(reading.status))
    is_evidence = not reading.is_handled or reading.status == 429 or bool(reading.hints.wait)
    is_failure = is_evidence and reading.kind in FAILURES and not answer.was_outlived
    mark = _mark_of_streak(rule, answer) if is_evidence else 0
    is_in_streak = breaker.streak > 0 and mark == breaker.streak_of
    if answer.departed < breaker.judged_at:
        if not (breaker.is_open and (is_failure or (is_in_streak and breaker.is_blocked))):
            return breaker, Ruling()
        breaker = _with_suspect(breaker, answer)
        return breaker, Ruling(keeps_try=_keeps_try(rule, breaker, answer))

    if is_in_streak:
        breaker = breaker._replace(streak=min(breaker.streak + (not answer.tries), STREAK))
        is_failure = breaker.streak == STREAK
    elif mark:
        breaker = breaker._replace(streak=int(breaker.has_served), streak_of=mark)
    if not breaker.is_open and (is_failure or reading.status):
        is_accepted = not is_failure and reading.kind is not Kind.REFUSED
        curve = breaker.curve.after_request(answer.departed, usual_gap, is_accepted=is_accepted)
        breaker = breaker._replace(curve=curve)

    if is_failure:
        return _after_failure(rule, breaker, answer, born, now)
    # Where the streak's redirects lead may be a maintenance notice, which says nothing of the other
    # pages. And a retry that is redirected has yet to reach the URL that failed.
    may_be_notice = breaker.streak > 0 and breaker.streak_of == -answer.came_from
    is_on_its_way = answer.tries > 0 and 300 <= reading.status < 400
    if is_in_streak or may_be_notice or is_on_its_way or not reading.status:
        return breaker, Ruling()
    if not mark:
        is_page = reading.kind is Kind.FINE and answer.source is not Source.ROBOTS
        breaker = breaker._replace(streak=0, streak_of=0, has_served=breaker.has_served or is_page)
    return _after_success(rule, breaker, answer, usual_gap)


def give_up_limit(rule: Rule, has_answered: bool) -> float:
    """How long something may stay down before it is given up."""
    if rule.give_up_after is None:
        return inf
    return rule.give_up_after if has_answered else min(rule.give_up_after, MINUTE)


def _after_success(
    rule: Rule, breaker: Breaker, answer: Answer, usual_gap: float
) -> tuple[Breaker, Ruling]:
    if breaker.is_open:
        breaker, finding = _close(rule, breaker, answer, usual_gap)
    else:
        alarm = breaker.alarm.after_success()
        if breaker.curve.is_testing:  # or a limit's refusals would creep into the usual share
            alarm = alarm._replace(usual=breaker.alarm.usual)
        breaker, finding = breaker._replace(alarm=alarm), ""
    breaker = breaker._replace(suspects=(), calm=breaker.calm + 1)
    # A retry's success shows that waiting helps here, so it renews the patience too.
    is_renewed = breaker.calm >= CALM or (answer.tries > 0 and not breaker.streak_of)
    if answer.source is Source.CANARY:  # the site is up, so the pages are at fault
        breaker = breaker._replace(is_patience_spent=True)
    elif is_renewed or not (breaker.waited or breaker.is_patience_spent):
        breaker = breaker._replace(waited=0.0, is_patience_spent=False, calm=0)
    return breaker, Ruling(finding=finding)


def _close(rule: Rule, breaker: Breaker, answer: Answer, usual_gap: float) -> tuple[Breaker, str]:
    """Close the breaker, and decide what its opening has taught the alarm and the curve."""
    alarm, opening, curve, finding = breaker.alarm, breaker.opening, breaker.curve, ""
    # A site that has its own way to say "too fast" means something else by any other failure.
    is_unrelated = curve.is_explicit and not opening.is_explicit
    if not opening.is_refusal or is_unrelated or (alarm.ignores_pace and not opening.holds):
        alarm = alarm.reset(harmless=alarm.unjudged)
    elif curve.is_in_vain(opening.held if opening.holds <= 1 else 0.0):
        alarm, curve, finding = alarm.after_slowing_in_vain(), Curve(), "chance"
    else:
        alarm = alarm.reset(harmless=min(alarm.unjudged, 1))
        curve = curve.after_cycle(
            rule, opening.held, answer.departed, usual_gap, is_explicit=opening.is_explicit
        )
    # A long ban is the curve's to avoid, and must not use up the patience for the next one.
    held = min(opening.held, MINUTE) if opening.is_refusal else opening.held
    waited = breaker.waited + (0.0 if opening.is_explicit else held)
    return breaker._replace(alarm=alarm, opening=Opening(), curve=curve, waited=waited), finding


def _after_failure(
    rule: Rule, breaker: Breaker, answer: Answer, born: float, now: float
) -> tuple[Breaker, Ruling]:
    reading, was_flawless = answer.reading, breaker.alarm == Alarm()
    is_dead_page = _is_dead_page(breaker, answer)
    blames_site = _blames_site(breaker, answer, is_dead_page=is_dead_page)
    says_slow_down = blames_site and reading.kind is Kind.OVERLOADED
    breaker = _with_suspect(breaker, answer)._replace(calm=0)
    if is_dead_page and not (blames_site or _is_under_limit(breaker, answer)):
        is_news = answer.tries == 1 and not answer.source.is_inner_key
        return breaker, Ruling(finding="page" if is_news else "")

    if not breaker.is_open:
        if blames_site or not breaker.is_patience_spent:
            breaker = _open_if_alarmed(breaker, answer, now, says_slow_down=says_slow_down)
        if not breaker.is_open:
            return breaker, Ruling()
    elif _is_alone(breaker, answer):
        return breaker, Ruling()

    looks_elsewhere = breaker.opening.failures < (LOOKS_IN_A_BLOCK if breaker.is_blocked else 1)
    opening = breaker.opening._replace(
        failures=breaker.opening.failures + 1,
        # A block that ends with no wait at all was only a run of forbidden pages.
        is_refusal=_is_refusal(answer) and not (breaker.is_blocked and looks_elsewhere),
        is_explicit=reading.is_rate_limit and not breaker.alarm.ignores_pace,
        has_canary_failed=breaker.opening.has_canary_failed or answer.source is Source.CANARY,
    )
    breaker = breaker._replace(opening=opening, judged_at=now)
    is_first_overload = was_flawless and reading.kind in (Kind.OVERLOADED, Kind.BROKEN)
    is_first_overload &= not answer.source.is_inner_key
    # Under a known limit a probe proves nothing, since the refusal has just made room for it.
    is_limit = opening.is_refusal and breaker.curve.high
    if not looks_elsewhere or says_slow_down or is_first_overload or is_limit:
        return _hold(rule, breaker, answer, born, now, blames_site=blames_site)
    # Look elsewhere before holding. The pages of a streak go on to the project, so that it can log
    # in again.
    is_of_streak = breaker.is_blocked and opening.failures == 1
    return breaker, Ruling(keeps_try=not is_of_streak and _keeps_try(rule, breaker, answer))


def _open_if_alarmed(
    breaker: Breaker, answer: Answer, now: float, *, says_slow_down: bool
) -> Breaker:
    is_new_key = answer.source is Source.NEW_KEY
    if says_slow_down or _is_under_limit(breaker, answer):
        is_alarmed = True
    elif answer.tries:
        is_alarmed = not (is_new_key or _is_dead_page(breaker, answer))
    elif breaker.streak == STREAK:
        is_alarmed = True
    else:
        alarm = breaker.alarm.after_failure(NEW_KEYS_THAT_FAIL if is_new_key else 0.0)
        breaker, is_alarmed = breaker._replace(alarm=alarm), alarm.is_ringing
    return breaker._replace(opening=Opening(now)) if is_alarmed else breaker


def _hold(
    rule: Rule, breaker: Breaker, answer: Answer, born: float, now: float, *, blames_site: bool
) -> tuple[Breaker, Ruling]:
    """Hold the key once more. If its time is up, give it up, or else stop waiting for it."""
    opening, reading, pause = breaker.opening, answer.reading, rule.overload_pause
    assert opening.since is not None
    open_for, limit = now - opening.since, give_up_limit(rule, breaker.has_answered)
    is_robots = answer.source is Source.ROBOTS
    # A robots.txt that is refused is no reason to give up pages that were never asked for.
    may_give_up = (blames_site or opening.has_canary_failed) and not (is_robots and reading.status)
    if may_give_up:
        may_be_brief = reading.hints.is_challenge or 0 < (reading.hints.wait or 0) < MINUTE / 2
        factor = RATE_LIMIT_FACTOR if reading.is_rate_limit and not may_be_brief else 1
        time_left = limit * factor - open_for
    else:
        # Patience follows what is at stake: the time that is invested, and the pages that wait.
        waited = breaker.waited + min(open_for, answer.uptime)
        crawled = min(now - born, answer.uptime) - waited
        time_left = min(max(MINUTE, crawled, answer.waiting), limit) - waited

    flat = exponential(pause, 2, opening.holds, max(rule.max_delay, pause))
    is_rerun = opening.gave_up_at is not None and now - opening.gave_up_at > answer.uptime
    if time_left > 0:
        # The last probe goes when time is up, rather than a whole hold later.
        flat, keeps_try = min(flat, max(time_left, pause)), _keeps_try(rule, breaker, answer)
    elif may_give_up or (answer.is_saved and not is_rerun and reading.kind is not Kind.FINE):
        flat, opening = max(flat, min(limit, MINUTE)), opening._replace(gave_up_at=now)
        # A later run spends the tries of a site that answers, so that a saved queue can end.
        keeps_try = is_robots or (answer.is_saved and not (is_rerun and reading.status))
    elif is_robots:
        return breaker, Ruling()  # all is allowed now, and the first page has the last word
    else:
        # The pages are at fault, and so may have been for the refusals that taught the curve.
        curve = breaker.curve if breaker.curve.is_explicit else Curve()
        spent = breaker._replace(opening=Opening(), curve=curve, is_patience_spent=True)
        return spent._replace(alarm=spent.alarm.reset(harmless=0)), Ruling(finding="patience")

    opening = opening._replace(
        holds=opening.holds + 1, held=open_for + (reading.hints.wait or flat)
    )
    is_page = answer.source is Source.PAGE
    wants_canary = bool(rule.canary) and is_page and time_left > 0 and not blames_site
    return breaker._replace(opening=opening), Ruling(flat, keeps_try, wants_canary)


def _with_suspect(breaker: Breaker, answer: Answer) -> Breaker:
    if _is_dead_page(breaker, answer) or answer.page in breaker.suspects:
        return breaker
    return breaker._replace(suspects=(*breaker.suspects, answer.page)[:MAX_SUSPECTS])


def _is_dead_page(breaker: Breaker, answer: Answer) -> bool:
    """A page that fails again after the key's other pages have succeeded speaks only of itself."""
    may_be_suspect = answer.page in breaker.suspects or len(breaker.suspects) == MAX_SUSPECTS
    return answer.tries > 0 and breaker.has_served and not may_be_suspect


def _is_under_limit(breaker: Breaker, answer: Answer) -> bool:
    """On a key that is known to have a limit, any page can be refused more than once."""
    return answer.reading.is_rate_limit and breaker.curve.high > 0


def _mark_of_streak(rule: Rule, answer: Answer) -> int:
    """What the answers of one streak have in common, or 0 if this answer is of no streak."""
    kind, status, *_ = answer.reading
    # With lockouts, a refusal is the exit's or the page's, and `lockout` compares those two.
    if kind is Kind.REFUSED and status in BLOCKING_STATUSES and rule.lock_base is None:
        return status
    return -answer.reading.place if kind is Kind.FINE else 0


def _blames_site(breaker: Breaker, answer: Answer, *, is_dead_page: bool) -> bool:
    """Whether no page could have caused this failure."""
    reading = answer.reading
    if reading.hints.wait:
        return True
    if answer.source.is_inner_key:
        return False
    if reading.is_rate_limit:
        return not (is_dead_page or breaker.alarm.ignores_pace)
    is_silent = not breaker.has_answered and answer.source is not Source.ROBOTS
    return reading.kind is Kind.UNREACHABLE or is_silent


def _is_refusal(answer: Answer) -> bool:
    """Whether sites enforce their limits in this way, and no stated quota explains it."""
    kind, status, hints, *_ = answer.reading
    is_cut_off = not status and kind is not Kind.TIMED_OUT
    is_refusal = is_cut_off or hints.is_challenge or status in (429, 503, *BLOCKING_STATUSES)
    return is_refusal and hints.remaining != 0 and answer.source is not Source.NEW_KEY


def _is_alone(breaker: Breaker, answer: Answer) -> bool:
    """Whether only this page has failed, in a way that is no reason to wait for it."""
    if breaker.suspects != (answer.page,) or answer.reading.hints.wait:
        return False
    if answer.source.is_inner_key:
        return True  # that key's own breaker holds it
    if answer.source is Source.ROBOTS or answer.reading.kind is Kind.OVERLOADED:
        return False
    return answer.reading.status == 500 or not breaker.has_served


def _keeps_try(rule: Rule, breaker: Breaker, answer: Answer) -> bool:
    # With no pause, or no end to the waiting, a kept try could be sent for ever.
    is_bounded = rule.overload_pause > 0 and rule.give_up_after is not None
    is_worth_it = breaker.has_served or answer.is_saved or answer.source is Source.ROBOTS
    is_own_fault = _is_dead_page(breaker, answer) and not _is_under_limit(breaker, answer)
    is_own_fault |= _is_alone(breaker, answer)
    return breaker.is_open and is_bounded and is_worth_it and not is_own_fault
