"""Finds a limit from below, where going over it shuts us out for a long time.

The key starts at a pace that is surely slow enough, and speeds up a step after each stage. A ban
sends it back to the last pace that was safe, and the next step goes only halfway to the banned one.
When those two are close it stays put, for so long that one more ban would cost little.

Paces are seconds between departures, so the larger one is the slower.
"""

from __future__ import annotations

from math import sqrt
from typing import NamedTuple

# Refusals that go on for this long are a ban, or the rest of a long window.
MIN_BAN = 30.0
# The longest of the usual windows. The first pace would suit a limiter that has one.
USUAL_WINDOW = 63.0
# No ban slows the key by more than this factor, since the climb back takes time too.
MAX_SLOWDOWN = 16
# A burst of this many is taken for a window's worth, and the first pace is then not capped.
MIN_WINDOW_BURST = 10
# The first step is small, since the first pace is just right for a window of a minute.
FIRST_STEP, STEP = 1.1, 1.4
CLOSE_ENOUGH = 1.19
# A stay lasts this many bans, which keeps the cost of further ones near 2%.
STAY_PER_BAN = 50


class Climb(NamedTuple):
    burst: int = 0  # about how many requests the limiter lets through at once; 0 with no climb
    safe: float = 0.0  # the fastest pace that has lasted a stage; 0 until one has
    banned: float = 0.0  # the slowest pace that has earned a ban since the last stay
    price: float = 0.0  # how long a ban lasts


def begin(refused: float, accepted: int, lasted: float, price: float) -> tuple[Climb, float]:
    """The first ban came after *accepted* requests in *lasted* seconds, at the pace *refused*."""
    burst = max(min(accepted, round(USUAL_WINDOW / refused)), 1)
    pace = max(max(lasted, USUAL_WINDOW) / accepted, refused * FIRST_STEP**2)
    return Climb(burst, 0.0, refused, price), (
        pace if burst >= MIN_WINDOW_BURST else min(pace, refused * MAX_SLOWDOWN)
    )


def after_ban(climb: Climb, pace: float, average: float, price: float) -> tuple[Climb, float]:
    """*average* is the pace since the ban before, with this ban counted in."""
    climb = climb._replace(banned=pace, price=price)
    if climb.safe > pace:
        return climb, climb.safe
    if climb.safe:  # a bucket can hide a pace that is a little too fast for many stages
        return climb._replace(safe=pace * CLOSE_ENOUGH), pace * CLOSE_ENOUGH
    return climb, min(max(average, pace * STEP), pace * MAX_SLOWDOWN)


def after_success(climb: Climb, pace: float, requests: int) -> tuple[Climb, float]:
    """*requests* have been accepted at this pace. Returns the same pace until its stage is over."""
    # A fixed window can let two bursts through in a row. A bucket hides a pace that is 10% too
    # fast for ten bursts, but few buckets hold more than a usual window's worth.
    is_long_enough = requests >= 10 * climb.burst or requests * pace >= USUAL_WINDOW
    if requests < 2 * climb.burst + 4 or not is_long_enough:
        return climb, pace
    if pace > climb.banned * CLOSE_ENOUGH * 1.001:
        step = STEP if climb.safe else FIRST_STEP
        return climb._replace(safe=pace), max(pace / step, sqrt(pace * climb.banned))
    if requests * pace < STAY_PER_BAN * climb.price:
        return climb, pace
    return climb._replace(safe=pace, banned=0.0), pace / FIRST_STEP  # the limit may have risen
