"""Parks waiting requests, so that they hold up neither other hosts nor shutdown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from scrapy import Request
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import CancelledError, Deferred

from scrapy_polite._scrapy import Engine
from scrapy_polite.clock import Alarm, Clock, after

T = TypeVar("T")


class WaitingRoom:
    def __init__(self, engine: Engine, clock: Clock, most_parked: float) -> None:
        self._engine = engine
        self._clock = clock
        self._most_parked = most_parked
        self._parked: set[Request] = set()
        self._asleep: dict[Request, tuple[Deferred[None], float]] = {}
        self._shelves: dict[str, set[Request]] = {}
        self._wanting_place: dict[Request, Deferred[None]] = {}
        self._offer = Alarm(clock, self._offer_places)
        self._uncapped: set[Request] = set()
        self.shelved = 0

    def __len__(self) -> int:
        return len(self._parked)

    def freed_places(self) -> int:
        # A request that waits only for a place has a claim on it before any in the scheduler.
        uncapped = len(self._uncapped)
        capped = len(self._parked) - len(self._wanting_place) - uncapped
        return int(min(capped, self._most_parked)) + uncapped

    async def park(self, request: Request, until: Deferred[T]) -> T:
        """Give the request's CONCURRENT_REQUESTS place back while it waits."""
        self._parked.add(request)
        self.place_freed()
        self._engine.wake()
        # In a callback, since asyncio resumes us only after the engine may have filled the place.
        return await maybe_deferred_to_future(until.addBoth(self._unpark, request))

    async def sleep(self, request: Request, seconds: float) -> float:
        """Return the seconds that are left, which are 0 unless the sleep was cut short."""
        timer, ends = after(self._clock, seconds), self._clock.seconds() + seconds
        self._asleep[request] = timer, ends
        try:
            await self.park(request, timer)
        except CancelledError:
            if request in self._asleep:
                raise  # its caller cancelled the download
            return max(ends - self._clock.seconds(), 0.0)
        finally:
            self._asleep.pop(request, None)
        return 0.0

    async def shelve(self, request: Request, key: str, seconds: float, *, is_capped: bool) -> None:
        """Sleep without keeping the spider open."""
        shelf = self._shelves.setdefault(key, set())
        shelf.add(request)
        if not is_capped:
            self._uncapped.add(request)
        self.shelved += 1
        try:
            await self.sleep(request, seconds)
        finally:
            self.shelved -= 1
            shelf.discard(request)
            if not shelf:
                del self._shelves[key]

    def has_shelf(self, key: str) -> bool:
        return key in self._shelves

    def clear_shelf(self, key: str) -> None:
        for request in list(self._shelves.get(key, ())):
            self._wake(request)

    def cut_short(self, last_moment: Callable[[Request], float]) -> None:
        """Wake each request that would sleep past its last moment."""
        for request, (_, ends) in list(self._asleep.items()):
            if ends > last_moment(request):
                self._wake(request)
        while self._wanting_place:
            self._give_place()

    async def regain_place(self, request: Request) -> None:
        """Wait for one of CONCURRENT_REQUESTS, where there is no gate to count them."""
        if self._wanting_place or self._unparked() > self._engine.concurrency:
            turn = self._wanting_place[request] = Deferred[Any]()
            await self.park(request, turn)

    def place_freed(self) -> None:
        if self._wanting_place:
            self._offer.ring_within(0)

    def close(self) -> None:
        self._offer.cancel()

    def _wake(self, request: Request) -> None:
        if sleep := self._asleep.pop(request, None):
            sleep[0].cancel()

    def _unpark(self, result: Any, request: Request) -> Any:
        self._parked.discard(request)
        self._uncapped.discard(request)
        return result

    def _unparked(self) -> int:
        return self._engine.active - len(self._parked)

    def _offer_places(self) -> None:
        while self._wanting_place and self._unparked() < self._engine.concurrency:
            self._give_place()

    def _give_place(self) -> None:
        self._wanting_place.pop(next(iter(self._wanting_place))).callback(None)
