"""Which key a request draws on, and the rule of that key."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from scrapy_polite.config import values
from scrapy_polite.config.proxies import Exit, read_pool
from scrapy_polite.errors import SettingError
from scrapy_polite.policy.capacity import FLOOR
from scrapy_polite.policy.lockout import DIRECT
from scrapy_polite.policy.rule import Rule

LOCK_BASE_WITH_POOL = 120.0
CACHED_ROUTES = 4096

# Each field of a key's rule: the setting that gives it for all keys, and its reader.
RULE_FIELDS: dict[str, tuple[str | None, Callable[[str, Any], Any]]] = {
    "interval": ("DOWNLOAD_DELAY", values.seconds),
    "rate": (None, values.interval_of_rate),
    "max_load": ("POLITE_MAX_LOAD", values.load),
    "concurrency": (None, partial(values.whole_number, least=1)),
    "extra_rest": ("POLITE_EXTRA_REST", values.seconds),
    "max_delay": ("POLITE_MAX_DELAY", values.seconds),
    "overload_pause": ("POLITE_OVERLOAD_PAUSE", values.seconds),
    "max_hold": ("POLITE_MAX_HOLD", values.seconds_or_off),
    "give_up_after": ("POLITE_GIVE_UP_AFTER", values.seconds_or_off),
    "max_wait": (None, values.seconds_or_off),
    "proxies": ("POLITE_PROXIES", read_pool),
    "lock_base": ("POLITE_LOCK_BASE", values.seconds_or_off),
    "lock_max": ("POLITE_LOCK_MAX", values.seconds),
    "canary": ("POLITE_CANARY", values.boolean),
}


class Given(NamedTuple):
    """A value, and the place in the settings that it came from."""

    value: Any
    source: str


Layer = dict[str, Given]


@dataclass(frozen=True, eq=False)
class Terms:
    """All that the settings say of a key. Keys that no setting names share one."""

    rule: Rule
    pool: Mapping[str, Exit]
    exits: tuple[str, ...]  # their names, or just "direct" if that can be locked out
    given: Layer


class Route(NamedTuple):
    key: str
    terms: Terms
    slot: str  # what Scrapy would call the slot: the host, unless the user chose one
    slot_delay: float  # what DOWNLOAD_SLOTS asks for that slot


def is_set_by_user(settings: BaseSettings, name: str) -> bool:
    return (settings.getpriority(name) or 0) > SETTINGS_PRIORITIES["default"]


class Keys:
    """The rules that the settings give. `route` is called for every request, so it is cached."""

    def __init__(self, settings: BaseSettings) -> None:
        self._shared = _shared_layer(settings)
        self._rules = {
            key: _rule_layer(f"POLITE_KEYS[{key!r}]", rule)
            for key, rule in values.mapping("POLITE_KEYS", settings["POLITE_KEYS"]).items()
        }
        self._slots = {
            slot: _slot_layer(f"DOWNLOAD_SLOTS[{slot!r}]", entry)
            for slot, entry in values.mapping("DOWNLOAD_SLOTS", settings["DOWNLOAD_SLOTS"]).items()
        }
        self._hosts = {key.lower(): key for key in self._rules}
        # The longest pattern is taken to be the most specific.
        self._patterns = [
            (re.compile(translate(key.lower())), key)
            for key in sorted(self._rules, key=len, reverse=True)
            if "*" in key
        ]
        self._terms: dict[tuple[str | None, str | None], Terms] = {}
        self.default = self._terms_of(None, None)
        self.route = lru_cache(CACHED_ROUTES)(self._route)

    def key_of(self, host: str) -> str:
        """The key that a host draws on, unless a request names another."""
        if host in self._hosts:
            return self._hosts[host]
        return next((key for pattern, key in self._patterns if pattern.match(host)), host)

    def terms(self, key: str) -> Terms:
        return self._terms_of(key, key)

    def all_terms(self) -> Iterator[Terms]:
        yield self.default
        yield from map(self.terms, {*self._rules, *self._slots})

    def _route(self, host: str, named: str | None = None, slot: str | None = None) -> Route:
        key = named or slot or self.key_of(host)
        slot = slot or host
        delay = self._slots.get(slot, {}).get("interval")
        terms = self._terms_of(key, key if key in self._slots else slot)
        return Route(key, terms, slot, delay.value if delay else 0.0)

    def _terms_of(self, key: str | None, slot: str | None) -> Terms:
        key = key if key in self._rules else None
        slot = slot if slot in self._slots else None
        if (key, slot) not in self._terms:
            given = {**self._shared, **self._rules.get(key or "", {})}
            from_slot = dict(self._slots.get(slot or "", {}))
            # A slot's values replace the crawl's, but of two that name the key the gentler wins.
            own = self._rules.get(key or "", {})
            for field, gentler in (("interval", max), ("concurrency", min)):
                if field in own and field in from_slot:
                    from_slot[field] = gentler(from_slot[field], own[field], key=itemgetter(0))
            self._terms[key, slot] = _terms({**given, **from_slot})
        return self._terms[key, slot]


def _terms(given: Layer) -> Terms:
    fields = {name: value for name, (value, _) in given.items()}
    pool = {exit.name: exit for exit in fields.pop("proxies", ())}
    if fields.get("max_load") == values.AUTO:
        fields.update(max_load=FLOOR, finds_load=True)
    rule = Rule(**fields)
    if pool and "lock_base" not in fields:
        rule = replace(rule, lock_base=LOCK_BASE_WITH_POOL)
    return Terms(rule, pool, tuple(pool) or ((DIRECT,) if rule.lock_base else ()), given)


def _shared_layer(settings: BaseSettings) -> Layer:
    layer = {
        field: Given(read(name, settings[name]), name)
        for field, (name, read) in RULE_FIELDS.items()
        if name and name in settings and (name.startswith("POLITE_") or settings[name])
    }
    per_ip = is_set_by_user(settings, "CONCURRENT_REQUESTS_PER_IP")
    name = "CONCURRENT_REQUESTS_PER_IP"
    if not (per_ip and settings.getint(name)):
        name = "CONCURRENT_REQUESTS_PER_DOMAIN"
    layer["concurrency"] = Given(values.whole_number(name, settings[name], least=1), name)
    # Scrapy's own default is to jitter, which nobody asked for.
    if is_set_by_user(settings, name := "DOWNLOAD_DELAY_JITTER"):
        layer["jitter"] = Given(values.number(name, settings[name], "a number, 0 or more"), name)
    elif is_set_by_user(settings, name := "RANDOMIZE_DOWNLOAD_DELAY"):
        layer["jitter"] = Given(0.5 * settings.getbool(name), name)
    return layer


def _rule_layer(where: str, rule: Any) -> Layer:
    layer = {}
    for field, value in values.mapping(where, rule).items():
        values.check_known(f"a field of {where}", field, RULE_FIELDS)
        source = f"{where}[{field!r}]"
        layer[field] = Given(RULE_FIELDS[field][1](source, value), source)
    if "rate" in layer:
        if "interval" in layer:
            raise SettingError(f"{where} gives both interval and rate, but only one is allowed")
        layer["interval"] = layer.pop("rate")
    return layer


def _slot_layer(where: str, entry: Any) -> Layer:
    readers: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
        "delay": ("interval", values.seconds),
        "concurrency": ("concurrency", lambda name, value: values.whole_number(name, value, 1)),
        "randomize_delay": ("jitter", lambda _, value: 0.5 * bool(value)),
        "jitter": ("jitter", lambda name, value: values.number(name, value, "0 or more")),
    }
    entry = values.mapping(where, entry)
    return {
        field: Given(read(f"{where}[{name!r}]", entry[name]), f"{where}[{name!r}]")
        for name, (field, read) in readers.items()
        if name in entry
    }
