"""How long an open breaker waits for its key, and whether it then gives the key up.

| The latest failure                             | Is waited for       | Then                    |
|------------------------------------------------|---------------------|-------------------------|
| No connection, a stated wait, a failed canary  | `give_up_after`     | the key is given up     |
| A 429 with no wait, or a wait of 30 s or more  | eight times as long | the key is given up     |
| Any failure of a key that has never answered   | a minute            | the key is given up     |
| All else, such as a 502, a block, a challenge  | the *patience*      | pages spend their tries |

`breaker.py` applies this, and has the exceptions for a saved queue and for dead names.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from scrapy_polite.policy.answers import Answer, Kind, Source
from scrapy_polite.policy.rule import Rule

# Most outages are a restart, and are over within a minute. So that is the least patience, all that
# a name which has never answered gets, and the time between the probes of a key that is given up.
MINUTE = 60.0
# A site that answers 429 is up, and its window may be an hour long. By default this many times
# give_up_after is two hours.
RATE_LIMIT_FACTOR = 8


class Opening(NamedTuple):
    """What has happened since a breaker opened."""

    since: float = 0.0
    holds: int = 0
    held: float = 0.0  # the seconds from `since` to the end of the latest hold
    last_hold: float = 0.0
    refusal: int = 0  # the `Reading.refusal` of the latest failure
    has_canary_failed: bool = False
    gave_up_at: float | None = None


def give_up_limit(rule: Rule, has_answered: bool) -> float:
    """How long something may stay down before it is given up."""
    if rule.give_up_after is None:
        return inf
    return rule.give_up_after if has_answered else min(rule.give_up_after, MINUTE)


def blames_site(answer: Answer, has_answered: bool) -> bool:
    """Whether the failure is of a kind that a broken page does not usually cause."""
    reading = answer.reading
    if reading.hints.is_challenge or (answer.source.is_inner_key and not reading.hints.wait):
        return False
    # A robots.txt that is refused is no reason to give up pages that were never asked for.
    if reading.kind is Kind.UNREACHABLE or answer.source is Source.ROBOTS:
        return reading.kind is Kind.UNREACHABLE
    return bool(reading.hints.wait) or reading.is_rate_limit or not has_answered


def until_giving_up(rule: Rule, answer: Answer, has_answered: bool) -> float:
    """The seconds until a key whose site is to blame is given up."""
    is_brief = 0 < (answer.reading.hints.wait or 0) < MINUTE / 2
    factor = RATE_LIMIT_FACTOR if answer.reading.is_rate_limit and not is_brief else 1
    return factor * give_up_limit(rule, has_answered)


def seconds_worth_waiting(rule: Rule, has_answered: bool, crawled: float, waiting: int) -> float:
    """The patience follows what is at stake: the time crawled, and a second for each page."""
    return min(max(MINUTE, crawled, waiting), give_up_limit(rule, has_answered))
