"""Locks an exit out of one key after a refusal, unless it is the page that is forbidden."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scrapy_polite.policy.answers import Answer, Kind
from scrapy_polite.policy.backoff import exponential
from scrapy_polite.policy.rule import Rule

DIRECT = "direct"
# Keeps a key's state small under a pool of thousands.
MAX_GOOD_EXITS = 64


class Lockout(NamedTuple):
    exit: str
    since: float
    until: float
    strikes: int
    page: int | None = None  # the page that it was refused, if its answer before that was good


class Exits(NamedTuple):
    lockouts: tuple[Lockout, ...] = ()
    good: tuple[str, ...] = ()  # their latest answer was a success
    pardoned: tuple[str, ...] = ()  # refused a forbidden page; good again at the key's next success

    def locked(self, now: float) -> dict[str, float]:
        """Each exit that is locked out, and until when."""
        return {lockout.exit: lockout.until for lockout in self.lockouts if lockout.until > now}

    def free(self, exits: Sequence[str], now: float) -> Sequence[str]:
        locked = self.locked(now)
        return [exit for exit in exits if exit not in locked] if locked else exits

    def first_free_at(self, exits: Sequence[str], now: float) -> float:
        locked = self.locked(now)
        return min((locked.get(exit, 0) for exit in exits), default=0) if locked else 0


def is_refusal(answer: Answer) -> bool:
    kind, status, *_ = answer.reading
    return kind is Kind.REFUSED or (status in (403, 429) and kind is Kind.OVERLOADED)


def observe(rule: Rule, record: Exits, answer: Answer, now: float) -> Exits:
    exit = answer.exit
    assert exit is not None
    assert rule.lock_base is not None
    own = next((lockout for lockout in record.lockouts if lockout.exit == exit), None)
    if own and answer.departed < own.since:
        return record  # it was in flight when the lockout began
    others = tuple(lockout for lockout in record.lockouts if lockout is not own)
    if answer.reading.kind in (Kind.FINE, Kind.RETRYABLE):
        good = (*_without(record.good, exit, *record.pardoned), *_without(record.pardoned, exit))
        return Exits(others, (*good, exit)[-MAX_GOOD_EXITS:])
    if not is_refusal(answer):
        return record

    may_be_the_page = answer.reading.kind is Kind.REFUSED and exit in record.good
    good = _without(record.good, exit)
    witness = next((other for other in others if other.page == answer.page), None)
    if may_be_the_page and witness:
        lockouts = tuple(other for other in others if other is not witness)
        return Exits(lockouts, good, (*record.pardoned, witness.exit, exit))

    strikes = own.strikes if own else 0
    length = exponential(rule.lock_base, 2, strikes, max(rule.lock_max, rule.lock_base))
    began = Lockout(exit, now, now + length, strikes + 1, answer.page if may_be_the_page else None)
    return Exits((*others, began), good, _without(record.pardoned, exit))


def _without(exits: Iterable[str], *unwanted: str) -> tuple[str, ...]:
    return tuple(exit for exit in exits if exit not in unwanted)
