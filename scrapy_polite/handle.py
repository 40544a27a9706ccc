"""Looks at one key, or steers it, from a running crawler or from outside one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from scrapy.crawler import Crawler
from scrapy.settings import BaseSettings, Settings
from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred, succeed

from scrapy_polite._util.clock import Alarm
from scrapy_polite._util.machine import machine
from scrapy_polite.config import Config, mode, overrides, values
from scrapy_polite.config.keys import Keys
from scrapy_polite.config.proxies import name_in_pool
from scrapy_polite.crawl.runtime import Runtime
from scrapy_polite.errors import SettingError
from scrapy_polite.policy import settling, turns
from scrapy_polite.policy.lockout import DIRECT
from scrapy_polite.policy.nesting import Nest
from scrapy_polite.policy.overrides import FOREVER, running
from scrapy_polite.policy.recall import with_words
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores import open_from_outside
from scrapy_polite.stores.base import Change
from scrapy_polite.stores.swapping import Swapper

# A callback that waited for an absent store for good would keep the crawl from closing.
STORE_TIMEOUT = 5.0


class _Handle(ABC):
    """The methods of both handles. Each describes a change, which `_apply` gives to the store."""

    key: str
    _keys: Keys

    def locked_out(self) -> Any:
        """A dict from each exit that is locked out of the key to the seconds that are left."""
        return self._read(partial(_lockouts, self._nest.owner))

    def available(self, exit: str | Mapping[str, str] = DIRECT) -> Any:
        """Whether an exit, given by its name or as in the pool, is free of any lockout."""
        name = name_in_pool(exit, self._keys.terms(self.key).pool)
        owner = self._nest.owner
        return self._read(lambda states, now: name not in _lockouts(owner, states, now))

    def next_free_in(self) -> Any:
        """The seconds until every limit allows the next request."""
        rules, exits = self._nest.rules, self._keys.terms(self.key).exits

        def read(states: Sequence[KeyState], now: float) -> float:
            each = zip(rules, states, strict=True)
            outlooks = (turns.outlook(rule, state, now, exits) for rule, state in each)
            return max(now, *(free_at for free_at, _, _ in outlooks)) - now

        return self._read(read)

    def will_pause_till(self) -> Any:
        """When the running hold ends, in epoch seconds, or None if there is none."""
        rules = self._nest.rules

        def read(states: Sequence[KeyState], now: float) -> float | None:
            each = zip(rules, (with_words(state, None, now) for state in states), strict=True)
            until = max(turns.current_hold(rule, state, now).until for rule, state in each)
            return until if until > now else None

        return self._read(read)

    def hold(self, seconds: float | str) -> Any:
        """Stop the key for that long, which may be a time such as "10m". A longer hold stays."""
        length = values.length_of_time("The length of a hold", seconds)
        return self._edit(lambda state, now: settling.impose_hold(state, length, now))

    def forget(self) -> Any:
        """Drop the key's hold, quota, lockouts, outage and learned rate."""
        # A host without a rule leaves its refusals to its group, which therefore forgets too.
        return self._edit(lambda state, _: settling.forget(state), levels=self._nest.owner + 1)

    def set(self, *, seconds: float | str | None = None, **fields: Any) -> Any:
        """Change fields of the key's rule on every worker, for that long or until `unset`."""
        changes, rule = overrides.read(fields), self._nest.rules[0]
        length = (
            FOREVER if seconds is None else values.length_of_time("The time for a change", seconds)
        )
        changed = {change.field for change in changes}

        def edit(state: KeyState, now: float) -> KeyState:
            kept = [each for each in running(state.overrides, now) if each.field not in changed]
            added = [each._replace(until=min(now + length, FOREVER)) for each in changes]
            return turns.with_overrides(rule, state, kept + added, now)

        return self._edit(edit)

    def unset(self) -> Any:
        """Go back to the rule that the settings give."""
        rule = self._nest.rules[0]
        return self._edit(lambda state, now: turns.with_overrides(rule, state, (), now))

    @abstractmethod
    def _apply(self, change: Change[Any]) -> Any: ...

    @property
    def _nest(self) -> Nest:
        return self._keys.nest(self._keys.route_of_key(self.key))

    def _read(self, read: Callable[[Sequence[KeyState], float], Any]) -> Any:
        return self._apply(lambda states, now: (states, read(states, now)))

    def _edit(self, edit: Callable[[KeyState, float], KeyState], levels: int = 1) -> Any:
        """Edit that many of the states, from the key's own outward."""
        return self._apply(
            lambda states, now: ([*(edit(s, now) for s in states[:levels]), *states[levels:]], None)
        )


def _lockouts(owner: int, states: Sequence[KeyState], now: float) -> dict[str, float]:
    return {name: end - now for name, end in states[owner].exits.locked(now).items()}


class Throttle(_Handle):
    """One key in a shared store, in a project's memory, or in the JOBDIR of a stopped crawl.

    Each call blocks, so inside a crawl use :meth:`from_crawler`. A call raises
    ``ConnectionError`` if the store is unreachable.
    """

    def __init__(self, swapper: Swapper, key: str, keys: Keys) -> None:
        self.key = key
        self._swapper = swapper
        self._keys = keys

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

    def close(self) -> None:
        self._swapper.backend.close()

    def __enter__(self) -> Throttle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _apply(self, change: Change[Any]) -> Any:
        return self._swapper.apply([(self._nest.keys, change)])[0]


class CrawlerThrottle(_Handle):
    """:class:`Throttle` for a running crawl. A change takes effect unawaited too."""

    def __init__(self, crawler: Crawler, key: str) -> None:
        self._crawler = crawler
        self._given_key = key

    # Looked up on first use: a spider can make its handle before the settings are final.
    @cached_property
    def _keys(self) -> Keys:  # type: ignore[override]
        settings = self._crawler.settings
        return (
            Runtime.of(self._crawler).config.keys if mode.is_in_charge(settings) else Keys(settings)
        )

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        return self._keys.key_of(self._given_key)

    def _apply(self, change: Change[Any]) -> Awaitable[Any]:
        keys = self._nest.keys
        if not mode.is_in_charge(self._crawler.settings):  # so every key is free, and stays so
            _, value = change([KeyState()] * len(keys), machine().time())
            return maybe_deferred_to_future(succeed(value))
        runtime = Runtime.of(self._crawler)
        if (store := runtime.store) is None:
            raise SettingError("Throttle.from_crawler needs a running ThrottleMiddleware")
        if store.is_closed:
            raise ConnectionError("The crawl has closed its store. Use Throttle.from_settings.")
        result = Deferred[Any]()
        late = f"The store {store.name} has not answered in {STORE_TIMEOUT:g} s"
        alarm = Alarm(runtime.clock, lambda: result.errback(ConnectionError(late)))

        def applied(value: object) -> None:
            alarm.cancel()
            for key in keys if runtime.crawl else ():
                runtime.attach().gate.changed(key)
            if not result.called:
                result.callback(value)

        alarm.ring_within(STORE_TIMEOUT)
        store.update(keys, change, applied)
        return maybe_deferred_to_future(result)
