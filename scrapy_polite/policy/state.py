"""Everything that is known about one key. Times are on the store's clock."""

from __future__ import annotations

from typing import NamedTuple

from scrapy_polite.policy.allowances import Allowance
from scrapy_polite.policy.bandwidth import Traffic
from scrapy_polite.policy.breaker import Breaker
from scrapy_polite.policy.capacity import MIN_HIGH, Capacity
from scrapy_polite.policy.limit import Limit
from scrapy_polite.policy.lockout import Exits
from scrapy_polite.policy.overrides import Override
from scrapy_polite.policy.quota import Window

KEEP_FOR = 3600.0
# A rate or a load takes time to find, so it is worth keeping from one run to the next. So is the
# knowledge that a key was given up.
KEEP_LEARNED_FOR = 30 * 86400.0


class Lane(NamedTuple):
    """A request in flight. It is a lease, so that a killed worker's lane frees itself."""

    id: str
    worker: str
    departed: float
    expires: float
    unstated: int = 0  # other requests that ended meanwhile without stating the quota
    is_stalled: bool = False  # it has hung for so long that it no longer counts as load
    in_flight: int = 1  # the key's requests at its departure, with this one
    waits_until: float = 0.0  # its headers state a wait, and its body is yet to come
    charged: float = 0.0  # the bytes that it has been charged, under a bandwidth


class Turn(NamedTuple):
    """A worker's reserved place among those that wait for the key."""

    worker: str
    expires: float


class Hold(NamedTuple):
    until: float = 0.0
    cause: str = ""
    status: int = 0
    stated: float = 0.0  # the seconds of the hold that the site asked for

    @property
    def is_own_quota(self) -> bool:
        """Whether it is for the quota in the key's rule, which no answer has stated."""
        return self.cause == "quota" and not self.status


class Pace(NamedTuple):
    """Seconds from one departure to the next, and the limit that sets them."""

    seconds: float = 0.0
    cause: str = ""


class Word(NamedTuple):
    """What one port has said, while it is put aside. See `recall`."""

    port: str | None = None
    hold: Hold = Hold()
    quota: tuple[Window, ...] = ()

    @property
    def ends(self) -> float:
        return max([self.hold.until, *(window.resets_at for window in self.quota)])


class KeyState(NamedTuple):
    born: float = (
        0.0  # when the state began; it differs if a store has lost the key and begun again
    )
    departed: float = 0.0
    spacing: Pace = Pace()  # the gap that is owed after that departure
    lanes: tuple[Lane, ...] = ()
    rests: tuple[float, ...] = ()  # when each resting lane is free, in order
    latency: float = 0.0  # smoothed
    pace: Pace = Pace()  # the steady pace, with load counted and holds left out
    turns: tuple[Turn, ...] = ()
    capacity: Capacity = Capacity()
    hold: Hold = Hold()
    breaker: Breaker = Breaker()
    limit: Limit = Limit()
    quota: tuple[Window, ...] = ()
    allowances: tuple[Allowance, ...] = ()  # for the rates that the site states with no count
    spent: tuple[Allowance, ...] = ()  # for the quota in the key's rule
    traffic: Traffic = Traffic()
    exits: Exits = Exits()
    overrides: tuple[Override, ...] = ()
    port: str | None = None  # that set the hold, or else last answered; "" for the default ports
    aside: tuple[Word, ...] = ()
    revision: int = 0  # counts a shared store's writes, to tell when it fell back to a snapshot

    @property
    def probe_position(self) -> float | None:
        """Where in the queue, from 0 to 1, to take the next request from. None for its head."""
        opening = self.breaker.opening
        is_plain_limit = self.hold.stated and self.hold.status < 500 and opening.holds == 1
        return None if is_plain_limit else self.breaker.probe_position

    @property
    def quiet_at(self) -> float:
        """From then on, forgetting the state cannot make a request early."""
        return max(
            self.born,
            self.departed + self.spacing.seconds,
            self.hold.until,
            self.traffic.paid_at,
            *self.rests,
            *(lane.expires for lane in self.lanes),
            *(turn.expires for turn in self.turns),
            *(window.resets_at for window in self.quota),
            *(
                batch.expires
                for each in (*self.allowances, *self.spent)
                for batch in each.spent[-1:]
            ),
            *(word.ends for word in self.aside),
            *(override.until for override in self.overrides),
            *(lockout.until for lockout in self.exits.lockouts),
        )

    @property
    def has_learned(self) -> bool:
        found = self.capacity
        return bool(self.limit.high or found.limit or found.load > MIN_HIGH)

    @property
    def expires_at(self) -> float:
        is_worth_keeping = self.has_learned or self.breaker.opening.gave_up_at is not None
        return self.quiet_at + (KEEP_LEARNED_FOR if is_worth_keeping else KEEP_FOR)


def longer(first: Hold, second: Hold) -> Hold:
    return second if second.until > first.until else first
