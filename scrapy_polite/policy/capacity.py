"""Finds the load that a site can spare, for ``max_load: "auto"``.

The aim is that the site's other visitors wait at most 10% longer because of us. All that we can
see is our own time to the first byte, so the question is whether that rises with our load.

    START  The first request goes alone and the next two together. The load then rises to the
           project's concurrency within a round or two, as it would be without us.
    LOW    A short *spell* at a third of the load, which shows the site's latency without us.
    HIGH   A spell at the load, which is compared with the LOW spell just before it.

    START  --START_ROUNDS pass, or fewer if latency is up---->  LOW
    START  --crowded requests are far slower than lone ones-->  LOW, at a much lower load
    LOW    --its time is up---------------------------------->  HIGH, after a comparison
    LOW    --its latency is far from `scale`----------------->  LOW, on a new scale
    HIGH   --its time is up---------------------------------->  LOW
    HIGH   --the latency jumps------------------------------->  LOW, at half of the load

This is *extremum seeking*. No spell is compared with a remembered minimum, which a lucky answer or
heavier pages would spoil for good. A comparison measures the *harm*, which is how much longer the
visitors wait, and moves the load in one of two ways:

- Usually it *nudges* the load up or down. The noisier the comparisons are, the smaller the nudge,
  so noise averages out instead of deciding anything.
- After a fall, and in a new run, the load *grows* by half for each comparison that shows no harm.

Failures and holds change nothing here, and nor do times taken while our own process was busy.

A request never queues behind itself, so one at a time shows nothing of the harm that it does. A
high spell therefore has at least two in flight. A load below that is reached by making high spells
rare. Loads are percentages: 100 is one request in flight all of the time.
"""

from __future__ import annotations

from math import exp, expm1, inf, log, sqrt
from operator import add
from typing import Literal, NamedTuple

from scrapy_polite.policy.answers import Answer
from scrapy_polite.policy.rule import Rule

# The least load of all, and the least of a high spell.
FLOOR, MIN_HIGH, ONE_IN_FLIGHT = 50.0, 200.0, 100.0
LOW_FRACTION = 1 / 3
# A low spell lasts this many response times, each of which counts as at least MIN_ROUND seconds.
# A high spell lasts 1 / LOW_FRACTION times as long.
LOW_ROUNDS, MIN_ROUND = 7, 0.05
MIN_SAMPLES = 8
MIN_HIGH_SHARE, MAX_HIGH_SHARE = 0.02, 1 / (1 + LOW_FRACTION)  # of the time
# How much a high spell may add to the visitors' wait. It is below the aim of 10%, since a load
# that wanders does more harm above its mean than it saves below.
TARGET_HARM = 0.07
# Each success of the start adds this much to the load, which so grows fourfold in each round.
START_STEP = 300.0
# The start lasts for this many rounds of requests at its load.
START_ROUNDS = 24
GROWTH = 1.5
# The harm is averaged over this many comparisons, or the longer number at a load under MIN_HIGH.
MEMORY, LONG_MEMORY = 8, 40
# How far the load wanders with noise, and the limits on what one comparison may add to it.
WANDER, MAX_GAIN, MAX_RISE = 0.02, 2.0, 1.2
# A jump is this much on the squashed scale of `_sample`, about 40%, and this many times the noise.
MIN_JUMP, JUMP_DEVIATIONS, RECENT_WEIGHT = 0.24, 3.0, 1 / 12
MAX_LAG = 0.25  # of the latency


class Spell(NamedTuple):
    """Sums over the requests that left during one spell."""

    began: float = 0.0
    samples: int = 0
    total: float = 0.0  # of the squashed latencies
    squares: float = 0.0
    busy: float = 0.0  # the latencies themselves
    lag: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.samples

    @property
    def latency(self) -> float:
        return self.busy / self.samples

    @property
    def variance(self) -> float:
        return max(self.squares / self.samples - self.mean**2, 0.0)

    @property
    def is_loop_busy(self) -> bool:
        """Whether our own process was so slow that these times say little about the site."""
        return self.lag > MAX_LAG * self.busy

    def load_until(self, ended: float) -> float:
        """The load that its requests really made."""
        return ONE_IN_FLIGHT * self.busy / max(ended - self.began, MIN_ROUND)

    def joined(self, other: Spell) -> Spell:
        return Spell._make([self.began, *map(add, self[1:], other[1:])])


class Capacity(NamedTuple):
    load: float = FLOOR
    # What keeps the load from rising: "latency", "concurrency", "busy loop", or "other" for too few
    # requests. It has nothing to do with `limit.py`.
    limit: str = ""
    phase: Literal["start", "low", "high"] = "low"
    # In the start, the lone requests and the crowded ones. Later a low spell, then a high one, then
    # the next low one.
    spells: tuple[Spell, ...] = ()
    scale: float = 0.0  # a typical latency, by which all spells in hand are squashed
    recent: float = 0.0  # the smoothed squashed latency of this high spell
    grows_to: float = 0.0  # while the load is below this, it grows and is not nudged
    variance: float = 0.0  # of one squashed latency, smoothed
    noise: float = 0.0  # the variance of one comparison's harm
    harm: float = 0.0  # what high spells add to the visitors' wait, averaged over...
    comparisons: int = 0  # ...this many, or the last few

    @property
    def high(self) -> float:
        return max(self.load, MIN_HIGH)

    @property
    def low(self) -> float:
        return max(self.load * LOW_FRACTION, FLOOR)

    @property
    def high_share(self) -> float:
        """The part of the time that is spent in high spells."""
        return max(MAX_HIGH_SHARE * (self.load - self.low) / (self.high - self.low), MIN_HIGH_SHARE)


def rule_in_force(rule: Rule, capacity: Capacity) -> Rule:
    """The rule, with the load of the current spell.

    A user who has set a long rest after each response wants no second request meanwhile.
    """
    if not rule.finds_load:
        return rule
    load = ONE_IN_FLIGHT if rule.extra_rest else MIN_HIGH
    if capacity.spells and can_measure(rule) and rule.extra_rest <= capacity.scale:
        load = round(capacity.low if capacity.phase == "low" else capacity.high, -1)
    return rule.at_load(min(load, rule.most_load))


def can_measure(rule: Rule) -> bool:
    return rule.finds_load and rule.most_load >= MIN_HIGH


def begin(latency: float, now: float) -> Capacity:
    """*latency* is that of the requests which have gone alone, and counts as one sample."""
    alone = _sample(latency, latency, 0.0)._replace(began=now)
    return Capacity(MIN_HIGH, phase="start", spells=(alone, Spell(now)), scale=latency)


def resume(capacity: Capacity, now: float) -> Capacity:
    """Go on at the load that was found, and soon try a higher one."""
    if capacity.phase == "start" or not capacity.spells:
        return capacity
    low, *later = capacity.spells
    capacity = capacity._replace(grows_to=max(capacity.grows_to, 2 * capacity.high), comparisons=0)
    if not later or capacity.load < MIN_HIGH:
        return capacity._replace(phase="low", spells=(Spell(now),))
    # The last low spell that is known serves for the first comparison.
    low = low._replace(began=now - (later[0].began - low.began))
    return capacity._replace(phase="high", spells=(low, Spell(now)), recent=low.mean)


def observe(rule: Rule, capacity: Capacity, answer: Answer, in_flight: int, now: float) -> Capacity:
    """Take in a success, which was one of *in_flight* requests as it left or as it came back."""
    timing = answer.timing
    is_site_latency = not (timing.is_from_cdn or timing.was_suspended)
    sample = _sample(answer.took, capacity.scale, timing.lag) if is_site_latency else Spell()
    if capacity.phase == "start":
        return _in_start(rule, capacity, sample, in_flight, now)
    spells = capacity.spells
    # A slow answer belongs to the spell in which it left, or short spells would look quick.
    index = len(spells) - 1
    while index >= 0 and answer.departed < spells[index].began:
        index -= 1
    if index < 0 or not is_site_latency:
        return capacity
    new = spells[index].joined(sample)
    spells = (*spells[:index], new, *spells[index + 1 :])
    if index < len(spells) - 1:
        return capacity._replace(spells=spells)
    if capacity.phase == "high":
        recent = capacity.recent + RECENT_WEIGHT * (sample.total - capacity.recent)
        return _in_high_spell(capacity._replace(spells=spells, recent=recent), now)
    return _in_low_spell(rule, capacity._replace(spells=spells), now)


def _sample(latency: float, scale: float, lag: float) -> Spell:
    """One answer, with its latency *squashed* so that neither slow nor quick answers dominate.

    That is like a logarithm for slow answers, and like the latency itself for quick ones. Near
    *scale*, a difference of 0.1 is 15% more latency.
    """
    squashed = log(latency / scale + 0.5) if scale else 0.0
    return Spell(0.0, 1, squashed, squashed**2, latency, lag)


def _rounds(spell: Spell, now: float) -> float:
    return (now - spell.began) / max(spell.latency, MIN_ROUND)


def _in_start(
    rule: Rule, capacity: Capacity, sample: Spell, in_flight: int, now: float
) -> Capacity:
    """Rise to the project's concurrency, unless crowded requests are clearly the slower ones."""
    alone, crowded = capacity.spells
    # The first three answers are those of the request that went alone, and of the next two.
    if (alone.samples < 3 or in_flight * ONE_IN_FLIGHT <= MIN_HIGH) and rule.most_load > MIN_HIGH:
        alone = alone.joined(sample)
    else:
        crowded = crowded.joined(sample)
    load, deviations = capacity.load, 0.0
    if crowded.samples > 1 and not crowded.is_loop_busy:
        rise, variance = crowded.mean - alone.mean, _pooled(alone, crowded)
        error = sqrt(max(variance, 1e-4) * (1 / alone.samples + 1 / crowded.samples))
        deviations = (rise - MIN_JUMP) / error
        found = Capacity(load, spells=(Spell(now),), scale=crowded.latency, variance=variance)
        # One hiccup of the site delays a whole round, so it takes more answers than that.
        if deviations > JUMP_DEVIATIONS and crowded.samples >= GROWTH * MIN_SAMPLES:
            # Dividing by the rise in latency once would leave the site saturated, so it is twice.
            reached = crowded.load_until(now)
            fallen = max(reached / exp(2 * rise), FLOOR)
            grows_to = reached if fallen > MIN_HIGH else GROWTH * MIN_HIGH
            return found._replace(
                load=fallen, limit="latency", grows_to=grows_to, scale=alone.latency
            )
        rounds = START_ROUNDS if deviations < JUMP_DEVIATIONS / 2 else START_ROUNDS / 4
        if crowded.samples >= rounds * load / ONE_IN_FLIGHT:
            return found._replace(limit="concurrency", grows_to=rule.most_load)
    if deviations < 1:
        load = min(load + START_STEP, rule.most_load)
    return capacity._replace(load=load, spells=(alone, crowded))


def _pooled(first: Spell, second: Spell) -> float:
    """The variance of one squashed latency."""
    squares = first.variance * first.samples + second.variance * second.samples
    return squares / (first.samples + second.samples - 2)


def _in_high_spell(capacity: Capacity, now: float) -> Capacity:
    low, high = capacity.spells
    variance = max(capacity.variance, low.variance)
    deviation = sqrt(variance * (RECENT_WEIGHT / 2 + 1 / low.samples))
    # Each answer is another chance for noise, so a site that has shown no harm needs more.
    deviations = JUMP_DEVIATIONS + (capacity.limit != "latency")
    is_jump = capacity.recent - low.mean > max(MIN_JUMP, deviations * deviation)
    if is_jump and not high.is_loop_busy:
        load, grows_to = max(capacity.load / 2, FLOOR), max(capacity.grows_to, capacity.load)
        capacity = capacity._replace(load=load, limit="latency", grows_to=grows_to, comparisons=0)
    elif high.samples < MIN_SAMPLES or _rounds(high, now) < _high_rounds(capacity):
        return capacity
    return capacity._replace(phase="low", spells=(low, high, Spell(now)))


def _high_rounds(capacity: Capacity) -> float:
    # At the ceiling there is nothing left to find, and a jump still ends the spell at once.
    if capacity.limit == "concurrency" and capacity.harm < TARGET_HARM / 2:
        return LOW_ROUNDS / LOW_FRACTION**2
    is_brief = capacity.load < max(capacity.grows_to, MIN_HIGH)
    return LOW_ROUNDS * GROWTH if is_brief else LOW_ROUNDS / LOW_FRACTION


def _in_low_spell(rule: Rule, capacity: Capacity, now: float) -> Capacity:
    current = capacity.spells[-1]
    if current.samples < MIN_SAMPLES or _rounds(current, now) < LOW_ROUNDS:
        return capacity
    if len(capacity.spells) == 3:
        low, high, _ = capacity.spells
        capacity = _compared(rule, capacity, low, high, current.began)._replace(spells=(current,))
    if capacity.load < MIN_HIGH and capacity.load >= capacity.grows_to:
        share = capacity.high_share
        if _rounds(current, now) < _high_rounds(capacity) * (1 - share) / share:
            return capacity
    usual = current.latency
    if not capacity.scale / 2 < usual < 2 * capacity.scale:
        return capacity._replace(scale=usual, spells=(Spell(now),))
    return capacity._replace(phase="high", spells=(current, Spell(now)), recent=current.mean)


def _compared(rule: Rule, capacity: Capacity, low: Spell, high: Spell, ended: float) -> Capacity:
    """Move the load by what one pair of spells has shown."""
    reached = high.load_until(ended)
    before = max(low.load_until(high.began), ONE_IN_FLIGHT)
    if reached < 1.3 * before:  # the two spells were too much alike to compare
        return capacity._replace(limit="other")
    ceiling = rule.most_load
    if high.is_loop_busy:
        return capacity._replace(limit="busy loop")
    limit = "other" if reached < min(capacity.high, ceiling) / GROWTH else ""
    pooled = _pooled(low, high)
    variance = pooled if not capacity.variance else 0.7 * capacity.variance + 0.3 * pooled
    # Visitors queue behind all of our requests, and the difference shows only the added ones.
    factor = reached / (reached - before)
    # The measure is linear so that noise cancels out. On a rising curve, an unlucky comparison
    # would add more harm to the average than a lucky one takes off. The 1.5 undoes the squashing.
    harm = factor * 1.5 * (high.mean - low.mean)
    noise = (factor * 1.5) ** 2 * variance * (1 / low.samples + 1 / high.samples)
    memory = MEMORY if capacity.load >= MIN_HIGH else LONG_MEMORY
    comparisons = min(capacity.comparisons + 1, memory)
    if comparisons > 2:  # a busy site's latency drifts, which no single spell shows
        # One freak comparison counts as at most three deviations.
        surprise = min((harm - capacity.harm) ** 2, 9 * max(noise, capacity.noise))
        noise = max(noise, capacity.noise + (surprise - capacity.noise) / MEMORY)
    capacity = capacity._replace(
        variance=variance,
        noise=max(noise, 1e-4),
        harm=capacity.harm + (harm - capacity.harm) / comparisons,
        comparisons=comparisons,
    )
    if capacity.load < min(capacity.grows_to, ceiling):
        moved = _grown(capacity)
    else:
        moved = _nudged(capacity._replace(grows_to=0.0), harm)
    load = min(max(moved.load, FLOOR), capacity.load if limit else ceiling)
    if not limit and load >= moved.grows_to:
        limit = "latency"
    return moved._replace(load=load, limit="concurrency" if load == ceiling else limit)


def _grown(capacity: Capacity) -> Capacity:
    excess = (capacity.harm - TARGET_HARM) / sqrt(capacity.noise / capacity.comparisons)
    if excess < 0.2:  # in standard errors, so the harm is about on target or under it
        load = min(max(capacity.load, MIN_HIGH) * GROWTH, capacity.grows_to)
        return capacity._replace(load=load, comparisons=0)
    if excess < 1 and capacity.comparisons < MEMORY:
        return capacity
    load = min(
        capacity.load / GROWTH, _load_for(capacity.harm) if capacity.load <= MIN_HIGH else inf
    )
    # A crowd that made the load fall may soon be gone, so the load grows again, to a lower aim.
    grows_to = capacity.grows_to / MAX_RISE
    grows_to = grows_to if grows_to > MIN_HIGH * GROWTH else 0.0
    return capacity._replace(
        load=load, grows_to=grows_to, comparisons=0 if grows_to else capacity.comparisons
    )


def _nudged(capacity: Capacity, harm: float) -> Capacity:
    """*harm* is what the last comparison alone has shown."""
    error = sqrt(capacity.noise / capacity.comparisons)
    if capacity.load < MIN_HIGH:
        # Every high spell has the same load, so their average holds. Only harm beyond the noise
        # counts, or a noisy site would be measured too seldom ever to be cleared.
        return capacity._replace(load=min(_load_for(capacity.harm - error), 2 * capacity.load))
    if capacity.comparisons == MEMORY and capacity.harm + error / 2 < TARGET_HARM / 2:
        return capacity._replace(
            grows_to=capacity.load * GROWTH, load=capacity.load * MAX_RISE, comparisons=0
        )
    step = min(WANDER / capacity.noise, MAX_GAIN) * (TARGET_HARM - harm)
    if harm > TARGET_HARM + 3 * sqrt(capacity.noise):
        step = min(step, -log(1 + harm))
    return capacity._replace(load=capacity.load * min(max(exp(step), LOW_FRACTION), MAX_RISE))


def _load_for(harm: float) -> float:
    """The load whose high spells, of two in flight, are so rare that their harm is on target."""
    # A comparison understates large harms, since its measure is linear. This harm is an average
    # with little noise left in it, so expm1 can safely correct that.
    share = TARGET_HARM / max(expm1(harm), TARGET_HARM)
    return FLOOR + (MIN_HIGH - FLOOR) * share
