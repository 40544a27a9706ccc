"""A request that draws on several keys: it leaves when all allow it, and each takes its share.

Quotas, refusals and what they teach go to one key, the *owner*, which is usually the innermost.
Any other failure goes to every key. The innermost sees a page fail, and each further key sees the
key within it fail, so a dead inner key stops only itself. A wait that comes with such a failure
holds the outermost, which stands for the site. Every key counts the request against its own rule,
and the store changes all of their states in one step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from scrapy_polite.hints import Hints
from scrapy_polite.policy import allowances, overrides, settling, turns
from scrapy_polite.policy.answers import FAILURES, Answer, Kind, Reading, Source
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.settling import Settlement
from scrapy_polite.policy.state import KeyState, Lane
from scrapy_polite.policy.turns import Ask, GiveUp, Go, Wait


@dataclass(frozen=True, slots=True)
class Nest:
    """The keys of one request, from the innermost. Most have a single key."""

    keys: tuple[str, ...]
    rules: tuple[Rule, ...]
    owner: int = 0
    keepers: tuple[int, ...] = ()  # the levels that also keep a stated wait which holds another

    def owned_by(self, owner: int, keeper: int) -> Nest:
        """The owner locks exits out, so it does that by the innermost rule, which has the pool."""
        rules, inner = list(self.rules), self.rules[0]
        rules[owner] = replace(rules[owner], lock_base=inner.lock_base, lock_max=inner.lock_max)
        return Nest(self.keys, tuple(rules), owner, (keeper,))

    def overridden(self, states: Sequence[KeyState | None], now: float) -> Nest:
        rules = (
            overrides.apply(rule, state.overrides, now) if state else rule
            for rule, state in zip(self.rules, states, strict=True)
        )
        return replace(self, rules=tuple(rules))


def depart(
    nest: Nest,
    states: Sequence[KeyState],
    ask: Ask,
    held: Sequence[Sequence[Lane]] | None,
    now: float,
) -> tuple[Sequence[KeyState], Go | Wait | GiveUp]:
    """Take a lane of every key, or of none.

    *states* are those of the nest, and then any that only a floor binds. *held* is the worker's
    lanes on each key of the nest, if the store is shared.
    """
    if len(nest.keys) == 1:
        return turns.depart(nest.rules[0], states, replace(ask, held=held[0]) if held else ask, now)
    after, replies = _ask_each(nest, states, ask, held, now)
    if stops := [reply for reply in replies if not isinstance(reply, Go)]:
        # Only the key that binds notes the wait. A turn on any other would hold up its siblings.
        stop = max(stops, key=lambda stop: inf if isinstance(stop, GiveUp) else stop.turn_in)
        return [*states[: stop.level], after[stop.level], *states[stop.level + 1 :]], stop
    goes = [reply for reply in replies if isinstance(reply, Go)]
    if (departed := max(go.departed for go in goes)) > min(go.departed for go in goes):
        after, _ = _ask_each(nest, states, replace(ask, not_before=departed), held, now)
    return after, Go(
        departed,
        max(go.pace for go in goes),
        goes[nest.owner].exit,
        max(go.spacing for go in goes),
        any(go.is_overridden for go in goes),
        any(go.spends_quota for go in goes),
    )


def _ask_each(
    nest: Nest,
    states: Sequence[KeyState],
    ask: Ask,
    held: Sequence[Sequence[Lane]] | None,
    now: float,
) -> tuple[list[KeyState], list[Go | Wait | GiveUp]]:
    after: list[KeyState] = []
    replies: list[Go | Wait | GiveUp] = []
    for level, rule in enumerate(nest.rules):
        own = slice(level, None if level == len(nest.keys) - 1 else level + 1)
        own_ask = replace(
            ask,
            floors=ask.floors[own],
            exits=ask.exits if level == nest.owner else (),
            held=held[level] if held else None,
        )
        changed, reply = turns.depart(rule, states[own], own_ask, now)
        after += changed
        replies.append(reply if isinstance(reply, Go) else reply._replace(level=level))
    return after, replies


def settle(
    nest: Nest, states: Sequence[KeyState], answer: Answer, now: float, exits: Sequence[str]
) -> tuple[Sequence[KeyState], Sequence[Settlement]]:
    """Returns each key's new state, and what each made of the answer."""
    if len(nest.keys) == 1:
        state, settlement = settling.settle(nest.rules[0], states[0], answer, now, exits)
        return (state,), (settlement,)
    settled, hints = [], answer.reading.hints
    for level, (rule, state) in enumerate(zip(nest.rules, states, strict=True)):
        is_owner, is_site = level == nest.owner, level == len(states) - 1
        reading = _share(answer.reading, is_owner, is_site)
        own = replace(answer, reading=reading, exit=answer.exit if is_owner else None)
        if not is_owner and (hints.quotas or hints.rates):
            own = replace(own, has_other_quota=True)
        if level and _is_outage(answer.reading):
            own = _of_inner_key(own, states[level - 1])
        if answer.was_sent and all(lane.id != answer.lane for lane in state.lanes):
            # The key is an address that only this answer has told, so it counts the request now.
            spent = allowances.spend(rule.at(now).quota, state.spent, now)
            state = turns.note_departure(state, answer.departed)._replace(spent=spent)
        settled.append(settling.settle(rule, state, own, now, exits))
    after = [state for state, _ in settled]
    for level in nest.keepers if hints.wait else ():
        after[level] = after[level]._replace(hold=max(state.hold for state in after[level:]))
    return after, [settlement for _, settlement in settled]


def _of_inner_key(answer: Answer, state: KeyState) -> Answer:
    """A failure as the key around the inner key sees it. *state* is the inner key's, before it."""
    has_served = state.breaker.has_served
    # All the failures of an inner key that is already failing count as retries of one page.
    is_failing = state.breaker.alarm.level > 0 or state.breaker.phase in ("open", "spent")
    return replace(
        answer,
        failed_at=min(answer.failed_at, answer.departed if is_failing else inf),
        source=Source.KEY if has_served else Source.NEW_KEY,
        is_saved=answer.is_saved and has_served,  # or dead names would get a live site given up
    )


def joint_settlement(nest: Nest, settlements: Sequence[Settlement]) -> Settlement:
    """What becomes of the request."""
    return settlements[nest.owner]._replace(
        keeps_try=any(each.keeps_try for each in settlements),
        was_unlucky=any(each.was_unlucky for each in settlements),
        wants_canary=any(each.wants_canary for each in settlements),
    )


def _is_outage(reading: Reading) -> bool:
    return reading.kind in FAILURES and not reading.is_rate_limit


def _share(reading: Reading, is_owner: bool, is_site: bool) -> Reading:
    kind, status, hints, *_ = reading
    if _is_outage(reading):
        quotas = hints if is_owner else Hints()
        return reading._replace(
            hints=quotas._replace(retry_after=hints.retry_after if is_site else None)
        )
    # To any other key than the owner, a refusal shows only that the site is up.
    is_refusal = kind in (Kind.OVERLOADED, Kind.REFUSED)
    return reading if is_owner else Reading(Kind.RETRYABLE if is_refusal else kind, status)
