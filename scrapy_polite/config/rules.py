"""The rules that the settings give, and which of them a host or a path matches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from scrapy_polite._util.machine import machine
from scrapy_polite.config import names, values
from scrapy_polite.config.during import MAX_LENGTH, read_hours
from scrapy_polite.config.names import Name
from scrapy_polite.config.patterns import Patterns
from scrapy_polite.config.proxies import Exit, read_pool
from scrapy_polite.config.values import Per
from scrapy_polite.errors import SettingError
from scrapy_polite.policy.capacity import ONE_IN_FLIGHT
from scrapy_polite.policy.hours import WEEK, Hours, held_until
from scrapy_polite.policy.lockout import DIRECT
from scrapy_polite.policy.rule import Rule

LOCK_BASE_WITH_POOL = 120.0
AUTOTHROTTLE_TARGET = "AUTOTHROTTLE_TARGET_CONCURRENCY"

# Each field of a key's rule: the setting that gives it for all keys, and its reader.
RULE_FIELDS: dict[str, tuple[str | None, Callable[[str, Any], Any]]] = {
    "interval": ("DOWNLOAD_DELAY", values.seconds),
    "rate": (None, values.interval_of_rate),
    "quota": (None, values.quotas),
    "bandwidth": (None, values.bandwidth),
    "during": (None, lambda name, value: _during(name, value)),
    "per": (None, values.per),
    "max_load": ("POLITE_MAX_LOAD", values.load),
    "concurrency": (None, partial(values.whole_number, least=1)),
    "extra_rest": ("POLITE_EXTRA_REST", values.seconds),
    "max_delay": ("POLITE_MAX_DELAY", values.seconds),
    "overload_pause": ("POLITE_OVERLOAD_PAUSE", values.seconds_or_auto),
    "max_hold": ("POLITE_MAX_HOLD", values.seconds_or_off),
    "give_up_after": ("POLITE_GIVE_UP_AFTER", values.seconds_or_off),
    "max_wait": (None, values.seconds_or_off),
    "proxies": ("POLITE_PROXIES", read_pool),
    "lock_base": ("POLITE_LOCK_BASE", values.seconds_or_off),
    "lock_max": ("POLITE_LOCK_MAX", values.seconds),
    "canary": ("POLITE_CANARY", values.canary),
}
# Under a `per` that names a header or a meta key, each value has these limits to itself.
_FOR_EACH_VALUE = ("interval", "quota")
# A rule with one of these states a limit, which binds all of the project's processes together.
_LIMITS = {"interval", "quota", "bandwidth", "during"}
# The fields that say how hard a site is pressed. An entry of `during` may give these.
PACE_FIELDS = ("interval", "rate", "quota", "bandwidth", "concurrency", "max_load", "extra_rest")
MAX_HOURS = 50
# An inner key does not inherit these fields, since the key around it already enforces them.
_NOT_INHERITED = (*_LIMITS, "jitter", "max_load", "extra_rest", "per")


class Given(NamedTuple):
    """A value, and the place in the settings that it came from."""

    value: Any
    source: str


Layer = dict[str, Given]


@dataclass(frozen=True, eq=False, slots=True)
class Terms:
    """All that the settings say of a key. All the keys that no setting names share one Terms."""

    rule: Rule
    pool: Mapping[str, Exit]
    exits: tuple[str, ...]  # their names, or just "direct" if that can be locked out
    given: Layer


def is_set_by_user(settings: BaseSettings, name: str) -> bool:
    return (settings.getpriority(name) or 0) > SETTINGS_PRIORITIES["default"]


def limits_by_address(settings: BaseSettings) -> bool:
    name = "CONCURRENT_REQUESTS_PER_IP"
    return is_set_by_user(settings, name) and bool(settings.getint(name))


class Rules:
    """POLITE_KEYS and DOWNLOAD_SLOTS, checked. A rule is known by its name as it was written."""

    def __init__(self, settings: BaseSettings) -> None:
        self._shared = _shared_layer(settings)
        self._layers: dict[str, Layer] = {}
        self._by_name: dict[Name, str] = {}
        for written, fields in values.mapping("POLITE_KEYS", settings["POLITE_KEYS"]).items():
            rule, name = names.storable(written), names.parse(written)
            self._layers[rule] = rule_layer(f"POLITE_KEYS[{rule!r}]", fields)
            # Of two rules that spell one host, the plainer gets it. The other may be a polite_key.
            if name not in self._by_name or rule == name.text:
                self._by_name[name] = rule
        self._slots = {
            slot: _slot_layer(f"DOWNLOAD_SLOTS[{slot!r}]", entry)
            for written, entry in values.mapping(
                "DOWNLOAD_SLOTS", settings["DOWNLOAD_SLOTS"]
            ).items()
            for slot in [names.storable(written)]
        }
        self._host_patterns = Patterns(n for n in self._by_name if n.is_pattern and not n.path)
        self._paths = Patterns(name for name in self._by_name if name.path)
        self.splits = {rule: per for rule in self if (per := self._per(rule)) and per.name}
        self.with_limits = {rule for rule in self if self.limits_of(rule).keys() & _LIMITS}
        self.has_hours = any("during" in layer for layer in self._layers.values())
        self.has_inner_keys = bool(self._paths or self.splits)
        self._terms = cache(self._make_terms)
        self.inner_terms = cache(self._inner_terms)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __contains__(self, rule: str) -> bool:
        return rule in self._layers

    def named(self, name: Name) -> str | None:
        return self._by_name.get(name)

    def of_host(self, host: str) -> Name | None:
        if (name := Name(host)) in self._by_name:
            return name
        return next(self._host_patterns.matching(host), None) if self._host_patterns else None

    def of_path(self, host: str, path: str) -> Iterator[Name]:
        return self._paths.matching(host, path) if self._paths else iter(())

    def is_per_host(self, rule: str) -> bool:
        return self._per(rule) == Per("host")

    def limits_of(self, rule: str) -> dict[str, Any]:
        """The fields in which the rule says how hard its site may be pressed."""
        given = ((field, each.value) for field, each in self._layers[rule].items())
        return {field: v for field, v in given if v and field in (*PACE_FIELDS, "during")}

    def has_pool(self, rule: str) -> bool:
        return "proxies" in self._layers[rule]

    def has_slot(self, slot: str) -> bool:
        return slot in self._slots

    def slot_delay(self, slot: str) -> float:
        delay = self._slots.get(slot, {}).get("interval")
        return delay.value if delay else 0.0

    def terms(
        self, rule: str | None = None, slot: str | None = None, group: str | None = None
    ) -> Terms:
        """The terms of a site's key, or of a key that a request names. *group* is a rule too."""
        return self._terms(rule, slot if slot in self._slots else None, group)

    def all_terms(self) -> Iterator[Terms]:
        yield self.terms()
        yield from (self.terms(rule, rule) for rule in self)
        yield from (self.terms(None, slot) for slot in self._slots)

    def _per(self, rule: str) -> Per | None:
        given = self._layers[rule].get("per")
        return given.value if given else None

    def _own_layer(self, rule: str | None, is_for_value: bool = False) -> Layer:
        layer = self._layers[rule] if rule is not None else {}
        if rule not in self.splits:
            return layer
        return {k: v for k, v in layer.items() if (k in _FOR_EACH_VALUE) == is_for_value}

    def _make_terms(self, rule: str | None, slot: str | None, group: str | None) -> Terms:
        own, from_slot = self._own_layer(rule), dict(self._slots.get(slot or "", {}))
        # A slot's values replace the crawl's. Between a slot and a rule, the gentler value wins.
        for field, gentler in (("interval", max), ("concurrency", min)):
            if field in own and field in from_slot:
                from_slot[field] = gentler(from_slot[field], own[field], key=itemgetter(0))
        return _terms({**self._shared, **_inherited(self._own_layer(group)), **own, **from_slot})

    def _inner_terms(
        self, outer: Terms, rule: str | None, is_for_value: bool = False, slot: str = ""
    ) -> Terms:
        given = _inherited(outer.given)
        given["max_load"] = Given(None, "left to the key around it")
        return _terms({**given, **self._own_layer(rule, is_for_value), **self._slots.get(slot, {})})


def _inherited(layer: Layer) -> Layer:
    return {field: value for field, value in layer.items() if field not in _NOT_INHERITED}


def rule_attributes(field: str, value: Any) -> dict[str, Any]:
    if field == "max_load":
        finds_load = value == values.AUTO
        return {"max_load": ONE_IN_FLIGHT if finds_load else value, "finds_load": finds_load}
    return {} if field == "per" else {field: value}


def _terms(given: Layer) -> Terms:
    fields: dict[str, Any] = {}
    for field, (value, _) in given.items():
        fields.update(rule_attributes(field, value))
    pool = {exit.name: exit for exit in fields.pop("proxies", ())}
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
    name = f"CONCURRENT_REQUESTS_PER_{'IP' if limits_by_address(settings) else 'DOMAIN'}"
    layer["concurrency"] = Given(values.whole_number(name, settings[name], least=1), name)
    layer.setdefault("max_load", Given(values.AUTO, "default"))
    # A project presses no site harder than it did under AutoThrottle.
    if (
        settings.getbool("AUTOTHROTTLE_ENABLED")
        and (target := settings.getfloat(AUTOTHROTTLE_TARGET)) > 0
    ):
        layer["load_ceiling"] = Given(100 * target, AUTOTHROTTLE_TARGET)
    # Scrapy's own default is to jitter, which nobody asked for.
    if is_set_by_user(settings, name := "DOWNLOAD_DELAY_JITTER"):
        layer["jitter"] = Given(values.number(name, settings[name], "a number, 0 or more"), name)
    elif is_set_by_user(settings, name := "RANDOMIZE_DOWNLOAD_DELAY"):
        layer["jitter"] = Given(0.5 * settings.getbool(name), name)
    return layer


def rule_layer(where: str, rule: Any) -> Layer:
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


def _during(name: str, value: Any) -> tuple[Hours, ...]:
    entries, during = values.mapping(name, value), []
    if len(entries) > MAX_HOURS:
        raise SettingError(
            f"{name} has {len(entries)} entries, but at most {MAX_HOURS} are allowed"
        )
    for text, entry in entries.items():
        hours = read_hours(where := f"{name}[{text[:MAX_LENGTH]!r}]", text)
        if isinstance(entry, Mapping):
            for field in entry:
                values.check_known(f"a field of {where}", str(field), PACE_FIELDS)
            given = ((field, each.value) for field, each in rule_layer(where, entry).items())
            hours = hours._replace(
                fields=tuple(e for e in given if e[1] not in (None, values.AUTO))
            )
        elif str(entry).strip().lower() != "hold":
            raise SettingError.bad_value(where, entry, '"hold", or fields as in {"rate": "1/2s"}')
        effect = "hold" if hours.fields is None else " ".join(f"{k}={v}" for k, v in entry.items())
        during.append(hours._replace(shown=f"{text} ({effect})"))
    now = machine().time()
    if held_until(tuple(during), now) >= now + 60 * (WEEK - 1):
        raise SettingError(f"{name} holds the key all week, so the crawl would never end")
    return tuple(during)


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
