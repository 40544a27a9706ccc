"""What a run takes over from a key's state that an earlier run has left.

A state keeps facts: what the site said or showed, what was sent, and what an operator set. But it
also has waits that came from the earlier run's settings, and those are worked out again. And the
site that spoke may be another server, on another port of the host. Its word is then *put aside*,
and binds again as soon as a run has a request for that port.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from scrapy_polite.policy import allowances, turns
from scrapy_polite.policy.allowances import Allowance
from scrapy_polite.policy.breaker import Breaker
from scrapy_polite.policy.overrides import FOREVER
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.settling import forget
from scrapy_polite.policy.state import Hold, KeyState, Pace, Word, longer

# A departure may be booked a little ahead. One this far ahead shows that the clock was set back.
SET_BACK = 60.0


class Run(NamedTuple):
    """One crawl, as far as it concerns one key."""

    began: float  # on the store's clock; 0 once the crawl has sent a request of its own
    ports: Collection[str] = ()  # of its requests so far
    obeys_robots: bool = True
    skips_holds: bool = False  # a person has asked for one page, to see the site's own answer


def take_over(rule: Rule, saved: KeyState, run: Run, now: float) -> KeyState:
    """The state as it binds this run. It is the same object if nothing differs."""
    state, is_earlier = saved, saved.departed < run.began
    is_operators = state.hold.cause == "operator"
    if is_earlier and run.skips_holds:
        state = _put_aside(state, None if is_operators else state.port, now)
    elif is_earlier and run.ports and state.port not in (None, *run.ports):
        site = state._replace(hold=Hold()) if is_operators else state
        aside = _put_aside(site, state.port, now).aside
        state = forget(state)._replace(aside=aside, hold=state.hold if is_operators else Hold())
    if state.aside and not run.skips_holds:
        state = with_words(state, run.ports, now)
    if is_earlier:
        state = _under(turns.current_rule(rule, state, now), state, run, now)
    return saved if state == saved else state


def with_words(state: KeyState, ports: Collection[str] | None, now: float) -> KeyState:
    """Bring back what these ports have said, or all ports if they are None."""
    aside = []
    for word in state.aside:
        if ports is None or word.port in (None, *ports):
            port = word.port if word.hold.until >= state.hold.until else state.port
            hold, quota = longer(state.hold, word.hold), (*state.quota, *word.quota)
            state = state._replace(port=port, hold=hold, quota=quota)
        elif word.ends > now:
            aside.append(word)
    return state._replace(aside=tuple(aside))


def _put_aside(state: KeyState, port: str | None, now: float) -> KeyState:
    word = Word(port, Hold() if state.hold.is_own_quota else state.hold, state.quota)
    aside = (*state.aside, word) if word.ends > now else state.aside
    return state._replace(hold=Hold(), quota=(), aside=aside)


def _under(rule: Rule, state: KeyState, run: Run, now: float) -> KeyState:
    """Cut each wait that the settings gave to what today's settings can ask for."""
    hold, spacing = state.hold, state.spacing
    if hold.is_own_quota:
        owed = turns.quota_hold(rule, state, now) if rule.quota else Hold()
        hold = hold if owed.until == hold.until else owed
    elif hold.cause == "crawl-delay" and not run.obeys_robots:
        hold = Hold()
    elif hold.cause != "operator" and not hold.stated:
        longest = max(rule.max_delay, rule.overload_pause or 0) + rule.extra_rest
        hold = hold._replace(until=_cut(hold.until, run.began + longest))
    if not (spacing.cause == "crawl-delay" and run.obeys_robots):
        spacing = Pace()  # the rule's own interval is still counted from the last departure
    rests = tuple(_cut(until, run.began + rule.rest_after(state.latency)) for until in state.rests)
    pace = turns.steady_pace(rule, spacing, state.latency, state.traffic.mean_size)
    return state._replace(hold=hold, spacing=spacing, rests=rests, pace=pace)


def _cut(until: float, latest: float) -> float:
    """A wait that is under a second too long stays as it is.

    The run's beginning is only an estimate, and each new estimate would otherwise cause a write.
    """
    return latest if until > latest + 1 else until


def for_a_later_run(state: KeyState) -> KeyState:
    """Keep what was learned and what binds. The next run judges the site's health afresh."""
    fresh = Breaker(served_earlier_run=state.breaker.has_served or state.breaker.served_earlier_run)
    return state._replace(lanes=(), turns=(), overrides=(), breaker=fresh)


def as_of(saved: KeyState, now: float) -> KeyState:
    """If the clock has been set back, every wait counts as if the last request had just left."""
    if (ahead := saved.departed - now) < SET_BACK:
        return saved

    def moved(record: NamedTuple, *times: str) -> Any:
        return record._replace(**{name: getattr(record, name) - ahead for name in times})

    def word(said: Any) -> Any:
        quota = tuple(moved(window, "resets_at", "stated_at") for window in said.quota)
        return said._replace(hold=moved(said.hold, "until"), quota=quota)

    def counts(counted: tuple[Allowance, ...]) -> tuple[Allowance, ...]:
        return tuple(
            each._replace(spent=tuple(moved(batch, "expires") for batch in each.spent))
            for each in counted
        )

    lockouts = tuple(moved(lockout, "since", "until") for lockout in saved.exits.lockouts)
    state: KeyState = word(for_a_later_run(saved))
    return state._replace(
        departed=now,
        rests=tuple(until - ahead for until in saved.rests),
        limit=moved(saved.limit, "began", "departed"),
        aside=tuple(map(word, saved.aside)),
        allowances=counts(saved.allowances),
        spent=counts(saved.spent),
        traffic=moved(saved.traffic, "at", "paid_at") if saved.traffic.at else saved.traffic,
        exits=saved.exits._replace(lockouts=lockouts),
        overrides=tuple(o if o.until >= FOREVER else moved(o, "until") for o in saved.overrides),
    )


def merged(ours: KeyState, base: KeyState, theirs: KeyState, now: float) -> KeyState:
    """Join two copies of a state that have each changed since they were *base*.

    The lanes and the turns stay theirs, since those belong to the store that is to get the result.
    """
    is_ours_later = ours != base and ours.departed >= theirs.departed and not theirs.lanes
    holders = [each for each in (ours, theirs) if each.hold != base.hold] or [theirs]
    holder = max(holders, key=lambda each: each.hold.until)
    later = ours if is_ours_later else theirs
    # If the two holds came from different ports, the shorter hold is put aside for its own port.
    outlasted = (Word(each.port, each.hold, each.quota) for each in holders)
    others = (word for word in outlasted if word.port != holder.port and word.ends > now)
    words = dict.fromkeys((*ours.aside, *theirs.aside, *others))
    # A word that either copy has brought back is in that copy's hold, and is no longer aside.
    aside = (w for w in words if w not in base.aside or (w in ours.aside and w in theirs.aside))
    return later._replace(
        born=theirs.born,
        departed=max(ours.departed, theirs.departed),
        lanes=theirs.lanes,
        turns=theirs.turns,
        hold=holder.hold,
        port=holder.port if holder.hold.until > now else later.port,
        aside=tuple(aside),
        spent=allowances.fuller(ours.spent, theirs.spent, now),
        overrides=theirs.overrides if ours.overrides == base.overrides else ours.overrides,
    )
