"""Looks at one key, or steers it, from a running crawler or from outside one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from scrapy.crawler import Crawler
from scrapy.settings import BaseSettings, Settings
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred

from scrapy_polite._util.clock import Alarm
from scrapy_polite.config import Config, values
from scrapy_polite.config.keys import Keys
from scrapy_polite.config.proxies import name_in_pool
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.errors import SettingError
from scrapy_polite.policy import settling, turns
from scrapy_polite.policy.lockout import DIRECT
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores import open_backend
from scrapy_polite.stores.base import Change
from scrapy_polite.stores.swapping import Swapper

T = TypeVar("T")

# A callback that waited for an absent store for good would keep the crawl from closing.
STORE_TIMEOUT = 5.0


class Throttle:
    """One key in a shared store. Each call blocks, so inside a crawl use :meth:`from_crawler`.

    A call raises ``ConnectionError`` if the store is unreachable.
    """

    def __init__(self, swapper: Swapper, key: str, keys: Keys) -> None:
        self.key = key
        self._swapper = swapper
        self._changes = _Changes(keys, key)

    @classmethod
    def from_settings(cls, settings: BaseSettings | Mapping[str, Any], key: str) -> Throttle:
        """*key* is a key's name, or a host."""
        if not isinstance(settings, Settings):
            settings = Settings(settings if isinstance(settings, BaseSettings) else dict(settings))
        config = Config.from_settings(settings)
        backend = open_backend(settings, config)
        if backend is None:
            raise SettingError(
                "The memory store can be seen only from inside its own crawl. Set POLITE_STORE to "
                "sqlite:///PATH or redis://HOST:PORT/DB, both for the crawl and here."
            )
        key = config.keys.key_of(key)
        return cls(Swapper(backend), key, config.keys)

    @staticmethod
    def from_crawler(crawler: Crawler, key: str) -> CrawlerThrottle:
        """A handle with the same methods, each of which returns an awaitable."""
        return CrawlerThrottle(crawler, key)

    def locked_out(self) -> dict[str, float]:
        """The name of each exit that is locked out of the key, with the seconds that are left."""
        return self._apply(self._changes.locked_out())

    def available(self, exit: str | Mapping[str, str] = DIRECT) -> bool:
        """Whether an exit, given by its name or as in the pool, is free of any lockout."""
        return self._apply(self._changes.available(exit))

    def next_free_in(self) -> float:
        """Seconds until every limit allows the next request."""
        return self._apply(self._changes.next_free_in())

    def will_pause_till(self) -> float | None:
        """When the running hold ends, in epoch seconds, or None if there is none."""
        return self._apply(self._changes.will_pause_till())

    def hold(self, seconds: float) -> None:
        """Stop the key for that long. A longer hold stays."""
        self._apply(self._changes.hold(seconds))

    def forget(self) -> None:
        """Drop the key's hold, quota, lockouts, outage and learned rate."""
        self._apply(self._changes.forget())

    def close(self) -> None:
        self._swapper.backend.close()

    def __enter__(self) -> Throttle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _apply(self, change: Change[T]) -> T:
        result: T = self._swapper.apply([(self._changes.nest.keys, change)])[0]
        return result


class CrawlerThrottle:
    """:class:`Throttle` for a running crawl. A hold or a forget takes effect unawaited too."""

    def __init__(self, crawler: Crawler, key: str) -> None:
        self._crawler = crawler
        self._given_key = key

    # Looked up on first use: a spider can make its handle before the settings are final.

    @cached_property
    def key(self) -> str:
        return Runtime.of(self._crawler).config.keys.key_of(self._given_key)

    @property
    def _changes(self) -> _Changes:
        return _Changes(Runtime.of(self._crawler).config.keys, self.key)

    def locked_out(self) -> Awaitable[dict[str, float]]:
        return self._apply(self._changes.locked_out())

    def available(self, exit: str | Mapping[str, str] = DIRECT) -> Awaitable[bool]:
        return self._apply(self._changes.available(exit))

    def next_free_in(self) -> Awaitable[float]:
        return self._apply(self._changes.next_free_in())

    def will_pause_till(self) -> Awaitable[float | None]:
        return self._apply(self._changes.will_pause_till())

    def hold(self, seconds: float) -> Awaitable[None]:
        return self._apply(self._changes.hold(seconds))

    def forget(self) -> Awaitable[None]:
        return self._apply(self._changes.forget())

    def _apply(self, change: Change[T]) -> Awaitable[T]:
        runtime = Runtime.of(self._crawler)
        if (store := runtime.store) is None:
            raise SettingError("Throttle.from_crawler needs a running ThrottleMiddleware")
        if store.is_closed:
            raise ConnectionError("The crawl has closed its store. Use Throttle.from_settings.")
        result: Deferred[T] = Deferred()
        keys = self._changes.nest.keys
        late = f"The store {store.name} has not answered in {STORE_TIMEOUT:g} s"
        alarm = Alarm(runtime.clock, lambda: result.errback(ConnectionError(late)))

        def applied(value: T) -> None:
            alarm.cancel()
            for key in keys if runtime.crawl else ():
                runtime.attach().gate.changed(key)
            if not result.called:
                result.callback(value)

        alarm.ring_within(STORE_TIMEOUT)
        store.update(keys, change, applied)
        return maybe_deferred_to_future(result)


class _Changes:
    """What each method of a handle does to the states of the key and of those around it."""

    def __init__(self, keys: Keys, key: str) -> None:
        route = keys.route_of_key(key)
        self.nest = keys.nest(route)
        self._terms = route.terms

    def locked_out(self) -> Change[dict[str, float]]:
        return _reading(
            lambda states, now: {name: end - now for name, end in self._locked(states, now).items()}
        )

    def available(self, exit: str | Mapping[str, str]) -> Change[bool]:
        name = name_in_pool(exit, self._terms.pool)
        return _reading(lambda states, now: name not in self._locked(states, now))

    def next_free_in(self) -> Change[float]:
        def read(states: Sequence[KeyState], now: float) -> float:
            each = zip(self.nest.rules, states, strict=True)
            outlooks = (turns.outlook(rule, state, now, self._terms.exits) for rule, state in each)
            return max(now, *(outlook.free_at for outlook in outlooks)) - now

        return _reading(read)

    def will_pause_till(self) -> Change[float | None]:
        return _reading(
            lambda states, now: max(
                (s.hold.until for s in states if s.hold.until > now), default=None
            )
        )

    def hold(self, seconds: float) -> Change[None]:
        seconds = values.seconds("The length of a hold", seconds)
        return lambda states, now: (
            (settling.impose_hold(states[0], seconds, now), *states[1:]),
            None,
        )

    def forget(self) -> Change[None]:
        """A host without a rule leaves its refusals to its group, which therefore forgets too."""
        own = self.nest.owner + 1
        return lambda states, _: ((*map(settling.forget, states[:own]), *states[own:]), None)

    def _locked(self, states: Sequence[KeyState], now: float) -> dict[str, float]:
        return states[self.nest.owner].exits.locked(now)


def _reading(read: Callable[[Sequence[KeyState], float], T]) -> Change[T]:
    return lambda states, now: (states, read(states, now))
