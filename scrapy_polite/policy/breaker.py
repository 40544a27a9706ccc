"""The circuit breaker, which decides whether a key sends at all.

    CLOSED      Requests leave freely. A page that fails spends one of its tries.
    OPEN        The key is held, for doubling times. After each hold one of the project's own
                requests leaves as a probe. A page that fails keeps its last try.
    RECOVERING  Each success lets one more request be in flight.
    SPENT       The patience is spent: the pages seem to be at fault, so they are not waited for.

    CLOSED, RECOVERING  --a failure opens it, see below--------------->  OPEN
    OPEN                --a probe succeeds---------------------------->  RECOVERING
    RECOVERING          --CALM successes------------------------------>  CLOSED
    OPEN                --the patience ends--------------------------->  SPENT
    any                 --the canary succeeds------------------------->  SPENT
    SPENT               --a failure that blames the site opens it----->  OPEN
    SPENT               --CALM successes in a row, or a retry's one--->  CLOSED

Five things open it: the alarm (`alarm.py`), a block (`streak.py`), a long stated wait, a refusal
under a known limit (`limit.py`), and a retry that fails when nothing has succeeded since its first
try. The first hold is so short that nothing has to guard against a false alarm.

A page that fails both before and after a success is at fault itself, and moves nothing, unless a
limit may explain that. "Before" and "after" go by the time of departure.

`patience.py` says how long the breaker waits. A key that is given up stays OPEN, and is still
probed. The *canary* is a URL that the user says always works. A group of keys, such as a domain,
has a breaker too, whose "pages" are the keys within the group.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from scrapy_polite.policy import patience
from scrapy_polite.policy.alarm import LEAST_USUAL, Alarm
from scrapy_polite.policy.answers import Answer, Kind, Source
from scrapy_polite.policy.backoff import exponential
from scrapy_polite.policy.limit import Limit
from scrapy_polite.policy.patience import Opening
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.streak import BLOCK_LENGTH, Streak

FIRST_HOLD = 0.5
# A wait of this many seconds is no stray error, whether the site states it or the holds add up to
# it. Only then does the log speak of an outage or a block.
LONG_WAIT = 10.0
# This many successes end the states RECOVERING and SPENT.
CALM = 30
# A queue is at its end with fewer pages than this. It is also the number of ports that a key
# remembers, and of the probes that a block gets before its holds double.
FEW = 5
# The usual share of failures among inner keys that have never served us. Dead names are common.
NEW_KEYS_THAT_FAIL = 0.5

# Whose fault a failure is. "either" is waited for, but only for as long as the patience lasts.
Blame = Literal["page", "either", "site"]


class Breaker(NamedTuple):
    """One key's record of failures. `settling` has `observe` take in each answer."""

    phase: Literal["closed", "open", "recovering", "spent"] = "closed"
    alarm: Alarm = Alarm()
    streak: Streak = Streak()
    opening: Opening = Opening()
    successes: int = 0  # counted towards CALM
    last_hold_at: float = 0.0  # a request that left before then can neither hold nor close
    success_departed: float = 0.0  # when the latest success departed
    success_arrived: float = 0.0  # when a success last arrived
    ports: tuple[str, ...] = ()  # the schemes and ports on which the key has answered
    has_answered: bool = False  # with any status
    has_served: bool = False  # with a page
    served_earlier_run: bool = False

    @property
    def is_open(self) -> bool:
        return self.phase == "open"

    @property
    def is_blocked(self) -> bool:
        return self.is_open and self.streak.length == BLOCK_LENGTH

    @property
    def down_since(self) -> float | None:
        """None until a probe has failed too, and the failures have lasted."""
        opening = self.opening
        return opening.since if opening.holds > 1 and opening.held >= LONG_WAIT else None

    @property
    def most_in_flight(self) -> int | None:
        if self.is_open or not self.has_answered:
            return 1
        return self.successes + 1 if self.phase == "recovering" else None

    @property
    def probe_position(self) -> float | None:
        """Where in the queue, from 0 to 1, to take the next probe from. None for no such place.

        Broken pages come in runs, so each probe comes from a new place. The multiples of the
        golden ratio spread those places most evenly, and each opening starts them elsewhere. In a
        block, every third probe is the newest request, which may be the login that ends the block.
        """
        holds = self.opening.holds
        if not self.is_open or (self.is_blocked and holds % 3 == 2):
            return None
        return float((self.opening.since + holds * (1 + 5**0.5) / 2) % 1)


class Ruling(NamedTuple):
    """What follows from one answer."""

    is_success: bool = False
    hold: float | None = None
    keeps_try: bool = False  # the request is to go again, even if this was its last try
    was_unlucky: bool = False  # the limit excused the page, which counts against its next excuse
    wants_canary: bool = False
    finding: str = ""  # a conclusion for the log


def observe(
    rule: Rule, breaker: Breaker, limit: Limit, answer: Answer, born: float, now: float
) -> tuple[Breaker, Ruling]:
    """Take in one answer. The key was first met at *born*."""
    reading = answer.reading
    if reading.is_heard and answer.port not in breaker.ports:
        breaker = breaker._replace(has_answered=True, ports=(*breaker.ports, answer.port)[-FEW:])
    left_before_hold = answer.departed < breaker.last_hold_at
    if reading.status and breaker.has_served and not (reading.is_failure or left_before_hold):
        breaker = breaker._replace(streak=breaker.streak.after(answer))
    if reading.is_failure or breaker.streak.is_block_of(answer):
        return _after_failure(rule, breaker, limit, answer, born, now)
    # An answer that may yet turn out to be part of a block is no success.
    may_be_block = reading.mark == breaker.streak.mark and breaker.streak.length > 1
    is_forbidden = reading.mark > 0 and not breaker.is_open  # a status, and not a redirect
    if (
        not reading.status
        or may_be_block
        or is_forbidden
        or breaker.streak.is_at_its_target(answer)
    ):
        return breaker, Ruling()
    breaker = breaker._replace(
        success_departed=max(breaker.success_departed, answer.departed), success_arrived=now
    )
    return breaker if left_before_hold else _after_success(breaker, answer), Ruling(is_success=True)


def _after_success(breaker: Breaker, answer: Answer) -> Breaker:
    reading, phase, successes = answer.reading, breaker.phase, breaker.successes + 1
    if breaker.is_open:
        # Whether refusals are harmless is for the limit to find out.
        harmless = 0 if breaker.opening.refusal else breaker.alarm.recent_failures
        alarm, phase, successes = breaker.alarm.reset(harmless), "recovering", 1
    else:
        alarm = breaker.alarm.after_success()
    if answer.source is Source.CANARY:  # the site is up, so the pages are at fault
        phase = "spent"
    elif successes >= CALM or (phase == "spent" and not answer.is_first_try and not reading.mark):
        phase = "closed"
    is_page = reading.kind is Kind.FINE and not reading.mark and answer.source is not Source.ROBOTS
    return breaker._replace(
        phase=phase,
        alarm=alarm,
        opening=Opening(),
        successes=0 if phase == "closed" else successes,
        has_served=breaker.has_served or is_page,
    )


def _after_failure(
    rule: Rule, breaker: Breaker, limit: Limit, answer: Answer, born: float, now: float
) -> tuple[Breaker, Ruling]:
    blame = _blame(breaker, limit, answer)
    if blame == "page":
        is_worth_logging = answer.tries == 1 and not answer.source.is_inner_key
        return breaker, Ruling(finding="page" if is_worth_logging else "")
    # A page that failed before a success gets this far only if the limit has excused it.
    is_excused = answer.failed_at < breaker.success_departed
    was_unlucky = is_excused and not breaker.is_open
    left_after_hold = answer.departed >= breaker.last_hold_at
    if left_after_hold and not breaker.is_open:
        breaker = _open_if_alarmed(breaker, limit, answer, blame, now)
    if left_after_hold and breaker.is_open:
        breaker, ruling = _hold_or_give_up(rule, breaker, limit, answer, blame, born, now)
    else:
        ruling = Ruling(keeps_try=breaker.is_open or is_excused)
    keeps_try = ruling.keeps_try and _may_keep_try(rule, breaker, answer, now)
    return breaker, ruling._replace(keeps_try=keeps_try, was_unlucky=was_unlucky)


def _blame(breaker: Breaker, limit: Limit, answer: Answer) -> Blame:
    # Failing to connect speaks only of one scheme and port, and this key answers on others.
    if breaker.ports and answer.port not in breaker.ports:
        return "page"
    if answer.failed_at < breaker.success_departed:  # it fails on both sides of a success
        return "either" if limit.excuses(answer) else "page"
    # One of the last few pages, which first failed beside a success, may well be broken itself.
    if answer.failed_at < breaker.success_arrived and answer.waiting < FEW:
        return "either"
    return "site" if patience.blames_site(answer, breaker.has_answered) else "either"


def _open_if_alarmed(
    breaker: Breaker, limit: Limit, answer: Answer, blame: Blame, now: float
) -> Breaker:
    """Show the failure to the alarm, and open the breaker if the alarm rings."""
    reading, alarm = answer.reading, breaker.alarm
    if breaker.phase == "spent" and blame != "site":
        return breaker._replace(successes=0)
    if answer.is_first_try:
        is_new_key = answer.source is Source.NEW_KEY
        alarm = alarm.after_failure(NEW_KEYS_THAT_FAIL if is_new_key else LEAST_USUAL)
        rings = alarm.is_ringing
    else:
        # Nothing has succeeded since this page first failed, which is all that a paged API can
        # show. But an inner key has its own breaker, and a 500 beside a success is a broken page.
        is_broken = reading.status == 500 and answer.failed_at < breaker.success_arrived
        rings = not (answer.source.is_inner_key or is_broken)
    rings |= (reading.hints.wait or 0) >= LONG_WAIT or limit.explains(reading)
    # A slow failure, such as a timeout, opens nothing if a later request has succeeded.
    if breaker.streak.is_block_of(answer) or (
        rings and answer.departed >= breaker.success_departed
    ):
        return breaker._replace(phase="open", alarm=alarm, opening=Opening(now), successes=0)
    return breaker._replace(alarm=alarm)


def _hold_or_give_up(
    rule: Rule,
    breaker: Breaker,
    limit: Limit,
    answer: Answer,
    blame: Blame,
    born: float,
    now: float,
) -> tuple[Breaker, Ruling]:
    """Hold the key once more. If its time is up, give it up, or else stop waiting for it."""
    opening, reading, has_answered = breaker.opening, answer.reading, breaker.has_answered
    if answer.source is Source.CANARY:
        opening = opening._replace(has_canary_failed=True)
    is_down, open_for = blame == "site" or opening.has_canary_failed, now - opening.since
    if is_down:
        time_left = patience.until_giving_up(rule, answer, has_answered) - open_for
    else:
        # A 500 is most often the page's own, so a long crawl buys it no more time.
        crawled = (
            0 if reading.status == 500 else min(opening.since - born, answer.uptime - open_for)
        )
        worth = patience.seconds_worth_waiting(rule, has_answered, crawled, answer.waiting)
        # Under a known limit, the refusals may well last as long as the last ones did.
        time_left = max(worth, 2 * limit.held) - min(open_for, answer.uptime)

    hold, keeps_try = _next_hold(rule, breaker, limit, answer, time_left), True
    if time_left <= 0:
        is_rerun = opening.gave_up_at is not None and now - opening.gave_up_at > answer.uptime
        # Where the pages may be at fault but the queue is saved, the key is given up all the same,
        # so that one more run can try them. Redirected pages are not kept: they have an answer.
        if not (is_down or (answer.is_saved and not is_rerun and reading.mark >= 0)):
            return _out_of_patience(breaker, answer)
        hold = max(hold, min(patience.give_up_limit(rule, has_answered), patience.MINUTE))
        opening = opening._replace(gave_up_at=now)
        # If the site still answers with errors in that run, its pages spend their tries.
        is_for_later = answer.is_saved and not (is_rerun and reading.status)
        keeps_try = is_for_later or answer.source is Source.ROBOTS
    elif not (has_answered or _is_expected(breaker, answer)) and open_for >= answer.waiting:
        # A host that has never answered is probably dead. It is held a second for each page only.
        return breaker, Ruling()

    # A block that is over within moments was only a run of forbidden pages.
    is_refusal = breaker.has_served and (reading.is_failure or open_for >= LONG_WAIT)
    refusal = reading.refusal if is_refusal and answer.source is not Source.NEW_KEY else 0
    opening = opening._replace(
        holds=opening.holds + 1, held=open_for + hold, last_hold=hold, refusal=refusal
    )
    wants_canary = bool(rule.canary) and answer.source is Source.PAGE and blame != "site"
    ruling = Ruling(hold=hold, keeps_try=keeps_try, wants_canary=wants_canary and time_left > 0)
    return breaker._replace(opening=opening, last_hold_at=now), ruling


def _next_hold(
    rule: Rule, breaker: Breaker, limit: Limit, answer: Answer, time_left: float
) -> float:
    """Holds double. A stated wait is doubled too, and is never shortened."""
    stated = answer.reading.hints.wait or 0.0
    pause = FIRST_HOLD if rule.overload_pause is None else rule.overload_pause
    # Under a known limit, the first hold is a good part of what the last refusals took.
    first = stated or (pause and max(pause, limit.held / 3))
    # Half of a site's pages may be forbidden, so a block gets a few probes before holds double.
    hold = exponential(
        first,
        2,
        max(breaker.opening.holds - (FEW if breaker.is_blocked else 0), 0),
        max(rule.max_delay, pause),
    )
    if time_left > 0:  # the last probe goes when time is up, rather than a whole hold later
        hold = min(hold, max(time_left, pause))
    return max(hold, stated)


def _out_of_patience(breaker: Breaker, answer: Answer) -> tuple[Breaker, Ruling]:
    if answer.source is Source.ROBOTS:
        # Scrapy now allows every page. The breaker stays open, so the first page is a probe.
        return breaker, Ruling()
    spent = breaker._replace(phase="spent", alarm=breaker.alarm.reset(0), opening=Opening())
    return spent, Ruling(finding="patience")


def _is_expected(breaker: Breaker, answer: Answer) -> bool:
    """Whether a key that has served no page in this run is worth waiting for all the same."""
    return breaker.served_earlier_run or answer.is_saved or answer.is_vital


def _may_keep_try(rule: Rule, breaker: Breaker, answer: Answer, now: float) -> bool:
    # With no pause, or no end to the waiting, a kept try could be sent for ever.
    if rule.overload_pause == 0 or rule.give_up_after is None:
        return False
    if breaker.has_served or answer.is_saved or answer.source is Source.ROBOTS:
        return True
    # A site that refuses us from the start may never want this client.
    return _is_expected(breaker, answer) and now - breaker.opening.since < patience.MINUTE
