"""Looks at one key, or steers it, from a running crawler or from outside one."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from scrapy.crawler import Crawler
from scrapy.settings import BaseSettings, Settings
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred, succeed

from scrapy_polite._util.clock import Alarm
from scrapy_polite.config import Config, mode, overrides, values
from scrapy_polite.config.keys import Keys
from scrapy_polite.config.proxies import name_in_pool
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.errors import SettingError
from scrapy_polite.policy import settling, turns
from scrapy_polite.policy.lockout import DIRECT
from scrapy_polite.policy.overrides import FOREVER, running
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores import open_from_outside
from scrapy_polite.stores.base import Change
from scrapy_polite.stores.swapping import Swapper

T = TypeVar("T")

# A callback that waited for an absent store for good would keep the crawl from closing.
STORE_TIMEOUT = 5.0


class Throttle:
    """One key in a shared store, or in the JOBDIR of a stopped crawl.

    Each call blocks, so inside a crawl use :meth:`from_crawler`. A call raises
    ``ConnectionError`` if the store is unreachable.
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
        backend, key = open_from_outside(settings, config), config.keys.key_of(key)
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

    def hold(self, seconds: float | str) -> None:
        """Stop the key for that long, which may be a time such as "10m". A longer hold stays."""
        self._apply(self._changes.hold(seconds))

    def forget(self) -> None:
        """Drop the key's hold, quota, lockouts, outage and learned rate."""
        self._apply(self._changes.forget())

    def set(self, *, seconds: float | str | None = None, **fields: Any) -> None:
        """Change fields of the key's rule on every worker, for that long or until `unset`."""
        self._apply(self._changes.set(fields, seconds))

    def unset(self) -> None:
        """Go back to the rule that the settings give."""
        self._apply(self._changes.unset())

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
    """:class:`Throttle` for a running crawl. A change takes effect unawaited too."""

    def __init__(self, crawler: Crawler, key: str) -> None:
        self._crawler = crawler
        self._given_key = key

    # Looked up on first use: a spider can make its handle before the settings are final.

    @cached_property
    def _keys(self) -> Keys:
        settings = self._crawler.settings
        return (
            Runtime.of(self._crawler).config.keys if mode.is_in_charge(settings) else Keys(settings)
        )

    @cached_property
    def key(self) -> str:
        return self._keys.key_of(self._given_key)

    @property
    def _changes(self) -> _Changes:
        return _Changes(self._keys, self.key)

    def locked_out(self) -> Awaitable[dict[str, float]]:
        return self._apply(self._changes.locked_out())

    def available(self, exit: str | Mapping[str, str] = DIRECT) -> Awaitable[bool]:
        return self._apply(self._changes.available(exit))

    def next_free_in(self) -> Awaitable[float]:
        return self._apply(self._changes.next_free_in())

    def will_pause_till(self) -> Awaitable[float | None]:
        return self._apply(self._changes.will_pause_till())

    def hold(self, seconds: float | str) -> Awaitable[None]:
        return self._apply(self._changes.hold(seconds))

    def forget(self) -> Awaitable[None]:
        return self._apply(self._changes.forget())

    def set(self, *, seconds: float | str | None = None, **fields: Any) -> Awaitable[None]:
        return self._apply(self._changes.set(fields, seconds))

    def unset(self) -> Awaitable[None]:
        return self._apply(self._changes.unset())

    def _apply(self, change: Change[T]) -> Awaitable[T]:
        if not mode.is_in_charge(self._crawler.settings):  # so every key is free, and stays so
            _, value = change([KeyState()] * len(self._changes.nest.keys), time.time())
            return maybe_deferred_to_future(succeed(value))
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
            return max(now, *(free_at for free_at, _, _ in outlooks)) - now

        return _reading(read)

    def will_pause_till(self) -> Change[float | None]:
        return _reading(
            lambda states, now: max(
                (s.hold.until for s in states if s.hold.until > now), default=None
            )
        )

    def hold(self, length: float | str) -> Change[None]:
        seconds = values.length_of_time("The length of a hold", length)
        return lambda states, now: (
            (settling.impose_hold(states[0], seconds, now), *states[1:]),
            None,
        )

    def forget(self) -> Change[None]:
        """A host without a rule leaves its refusals to its group, which therefore forgets too."""
        own = self.nest.owner + 1
        return lambda states, _: ((*map(settling.forget, states[:own]), *states[own:]), None)

    def set(self, fields: Mapping[str, Any], length: float | str | None) -> Change[None]:
        changes, rule = overrides.read(fields), self.nest.rules[0]
        seconds = (
            FOREVER if length is None else values.length_of_time("The time for a change", length)
        )
        changed = {change.field for change in changes}

        def change(states: Sequence[KeyState], now: float) -> tuple[Sequence[KeyState], None]:
            kept = [each for each in running(states[0].overrides, now) if each.field not in changed]
            added = [each._replace(until=min(now + seconds, FOREVER)) for each in changes]
            return (turns.with_overrides(rule, states[0], kept + added, now), *states[1:]), None

        return change

    def unset(self) -> Change[None]:
        rule = self.nest.rules[0]
        return lambda states, now: (
            (turns.with_overrides(rule, states[0], (), now), *states[1:]),
            None,
        )

    def _locked(self, states: Sequence[KeyState], now: float) -> dict[str, float]:
        return states[self.nest.owner].exits.locked(now)


def _reading(read: Callable[[Sequence[KeyState], float], T]) -> Change[T]:
    return lambda states, now: (states, read(states, now))
