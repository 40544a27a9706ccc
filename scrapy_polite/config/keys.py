"""Which keys a request draws on.

Most requests draw on one key, that of their host. A rule with a path, or with a `per`, makes an
*inner* key, and the request then needs a turn from that key and from each key around it:

    premium                               a download_slot with a rule of its own
    api.example.com/search*#1f0c9a7be2    one for each value of a header
    api.example.com/search*               the rule with the path
    api.example.com                       the host
    example.com                           its group, under POLITE_GROUP_BY

A request waits under the name of its innermost key. A saved queue keeps only that name, so the name
has to tell all the others. Where it would not, the names are joined into one more key, as in
``*.example.com/search* & a.example.com``.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from scrapy import Request
from scrapy.settings import BaseSettings
from scrapy.utils.httpobj import urlparse_cached

from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta, names, values
from scrapy_polite.config.names import Name
from scrapy_polite.config.rules import Rules, Terms, limits_by_address
from scrapy_polite.policy.nesting import Nest

CACHED_ROUTES = 4096
MAX_ADDRESSES = 100_000
GROUPINGS = ("host", "domain", "ip")
NO_VALUE = "none"  # in place of a digest, for the requests that lack the header or the meta key
_JOIN = " & "
_VALUE_KEY = re.compile(rf"(?s)(.*)#([0-9a-f]{{10}}|{NO_VALUE})")


class Source(NamedTuple):
    """One reason for a key: a name that the request gives, its path, its host or its domain."""

    key: str
    rule: str | None
    kind: str  # "polite_key", "download_slot", "path", "host", "pattern", "subdomain" or "domain"


@dataclass(frozen=True, slots=True)
class Route:
    key: str  # the innermost
    terms: Terms  # of that key
    nest: Nest  # without the address, which `Keys.nest` adds once it is known
    all_terms: tuple[Terms, ...]  # of each key in the nest
    sources: tuple[Source, ...]
    host: str
    slot: str  # whose entry in DOWNLOAD_SLOTS applies: the host, unless the request has a slot
    slot_delay: float  # what that entry asks for


class Keys:
    """`route` is called for every request, so its steps are cached."""

    def __init__(self, settings: BaseSettings) -> None:
        self.rules = Rules(settings)
        self.default = self.rules.terms()
        implied = "ip" if limits_by_address(settings) else "host"
        grouping = settings.get("POLITE_GROUP_BY", implied)
        self.group_by: str = values.one_of("POLITE_GROUP_BY", grouping, GROUPINGS)
        self._addresses = Recent[str, Source](MAX_ADDRESSES)  # by host
        self._used: set[str | None] = set()
        # Keys that requests have named. By its name alone, such a key could pass for a host's.
        self._independent = Recent[str, Route](CACHED_ROUTES)
        self._outer_route = lru_cache(CACHED_ROUTES)(self._find_outer_route)
        self._inner_route = lru_cache(CACHED_ROUTES)(self._build)
        self._route_in_name = lru_cache(CACHED_ROUTES)(self._read_name)

    def route(self, request: Request, spider_key: object = None) -> Route:
        netloc, request_meta = urlparse_cached(request).netloc, request.meta
        named, slot = request_meta.get(meta.KEY) or spider_key, request_meta.get(meta.SLOT)
        if slot is None:
            route = self._outer_route(netloc, str(named) if named else None)
        else:
            proxy = str(request_meta.get("proxy") or "")
            route = self._outer_route(netloc, str(named) if named else None, str(slot), proxy)
        return self._with_inner_keys(route, request) if self.rules.has_inner_keys else route

    def route_of_key(self, key: str) -> Route:
        """The route of the requests that wait under this name."""
        return self._independent.get(key) or self._route_in_name(key)

    def terms(self, key: str) -> Terms:
        return self.route_of_key(key).terms

    def has_written_limit(self, key: str) -> bool:
        """Whether a rule states a limit for the key, or for a key around it."""
        return any(each.rule in self.rules.with_limits for each in self.route_of_key(key).sources)

    def key_of(self, text: str) -> str:
        """The key that a person means by a key's name, a rule's name or a host."""
        literal, name = names.storable(text), names.parse(text)
        is_a_key = literal in self._independent or _VALUE_KEY.fullmatch(text) or _JOIN in text
        if is_a_key or "@" in text or not names.looks_like_a_host(name.host):
            return literal
        rule = self.rules.named(name)
        if name.path:
            return self._source(name, name.host).key if rule else literal
        if not (rule or self.rules.of_host(name.host) or self.group_by == "domain"):
            return literal
        return next(s.key for s in self._host_sources(name.host) if s.kind != "subdomain")

    def nest(self, route: Route) -> Nest:
        if not self._addresses or route.sources[-1].kind != "host":
            return route.nest
        address = self._addresses.get(route.host)
        if address is None or address.key in route.nest.keys:
            return route.nest
        keys, rules = route.nest.keys, route.nest.rules
        # If the host has no rule of its own, its refusals hold the whole address.
        is_plain_host = len(keys) == 1 and route.sources[0].rule is None
        rule = self.rules.terms(address.rule, address.key).rule
        # The next run does not know the address at first, so the host keeps its own waits too.
        owner, keepers = int(is_plain_host) or route.nest.owner, route.nest.keepers
        return Nest((*keys, address.key), (*rules, rule), owner, (*keepers, len(keys) - 1))

    def note_address(self, host: str, address: str) -> None:
        """A host keeps its first address, since a key that kept changing would bind nothing."""
        if host not in self._addresses:
            self._addresses.put(host, source := self._host_source(address))
            self._used.add(source.rule)

    def unused_rules(self) -> list[str]:
        """Empty if the crawl has had no request, since every rule would then be listed."""
        return [rule for rule in self.rules if rule not in self._used] if self._used else []

    def _find_outer_route(
        self, netloc: str, named: str | None, slot: str = "", proxy: str = ""
    ) -> Route:
        host, slot = names.host_of(netloc), names.storable(slot)
        is_chosen = bool(slot) and self._is_chosen(slot, host, proxy)
        sources = self._host_sources(host)
        if named:
            sources = [self._named_source(names.storable(named), "polite_key")]
        elif is_chosen and slot in self.rules and any(source.rule for source in sources):
            sources.insert(0, self._named_source(slot, "download_slot"))
        elif is_chosen and not self._outranks_a_slot(host, sources):
            sources = [self._named_source(slot, "download_slot")]
        if not slot or not (is_chosen or self.rules.has_slot(slot)):
            slot = host
        route = self._build(tuple(sources), ("",) * len(sources), host, slot)
        self._used.update(source.rule for source in sources)
        if sources[-1].kind in ("polite_key", "download_slot"):
            self._independent.put(route.key, route)
        return route

    def _outranks_a_slot(self, host: str, sources: list[Source]) -> bool:
        """A rule that names the host does. So does one with a pool, or the request would leak."""
        has_pool = any(self.rules.has_pool(source.rule) for source in sources if source.rule)
        return has_pool or self.rules.named(Name(host)) is not None

    def _is_chosen(self, slot: str, host: str, proxy: str) -> bool:
        """Whether the slot is the user's name for a key, and not a plugin's name for the way there.

        scrapy-rotating-proxies names it after the proxy, and scrapy-zyte-api "zyte-api@HOST".
        That slot stays in meta through a redirect, and so may not even name this host.
        """
        if slot in self.rules:
            return slot != host
        if "@" in slot or "://" in slot:
            return False
        is_decoration = slot == host or (
            names.mentions(slot, host) and not self.rules.has_slot(slot)
        )
        return not (is_decoration or names.mentions(slot, names.parse(proxy).host))

    def _named_source(self, key: str, kind: str) -> Source:
        return Source(key, key if key in self.rules else None, kind)

    def _source(self, name: Name, host: str) -> Source:
        """The key that the rule with this name gives to a request for *host*."""
        rule = self.rules.named(name)
        assert rule is not None
        is_merged = name.is_pattern and not self.rules.is_per_host(rule)
        key = name.text if is_merged else host + name.path
        # A name that differs only in case stays as written, since stores know the key by it.
        key = rule if rule.lower() == key and not name.path else key
        return Source(key, rule, "path" if name.path else "pattern" if is_merged else "host")

    def _host_source(self, host: str) -> Source:
        name = self.rules.of_host(host)
        return self._source(name, host) if name else Source(host, None, "host")

    def _host_sources(self, host: str) -> list[Source]:
        own = self._host_source(host)
        if self.group_by != "domain" or own.kind == "pattern":
            return [own]
        if (domain := names.domain_of(host)) == host:
            return [own]
        group = self._host_source(domain)._replace(kind="domain")
        if own.rule is not None:
            return [own, group]
        # A host's own delay or outage must not hold up the rest of its domain, so it has a key too.
        return [own._replace(kind="subdomain"), group]

    def _with_inner_keys(self, outer: Route, request: Request) -> Route:
        url, host, sources = urlparse_cached(request), outer.host, outer.sources
        if url.path == "/robots.txt" and request.meta.get("dont_obey_robotstxt"):
            return outer  # every page waits for it, so no inner key's limit may keep it back
        if sources[0].kind != "polite_key":
            path = f"{url.path or '/'}{';' * bool(url.params)}{url.params}"
            name = next(
                self.rules.of_path(host, f"{path}?{url.query}" if url.query else path), None
            )
            is_slot = sources[0].kind == "download_slot"
            ruled_slot = sources[:1] if is_slot and sources[0].rule else ()
            if name and (ruled_slot or not (is_slot and name.is_pattern)):
                around = self._outer_route(url.netloc, None).sources
                sources = (*ruled_slot, of_path := self._source(name, host), *around)
                self._used.add(of_path.rule)
        digests = tuple([self._digest(source, request) for source in sources])
        if sources is outer.sources and not any(digests):
            return outer
        return self._inner_route(sources, digests, host, outer.slot)

    def _digest(self, source: Source, request: Request) -> str:
        if (per := self.rules.splits.get(source.rule or "")) is None:
            return ""
        value = (request.headers if per.place == "header" else request.meta).get(per.name)
        if value is None:
            return NO_VALUE
        return names.digest(value if isinstance(value, bytes) else ascii(str(value)).encode())

    def _build(
        self, sources: tuple[Source, ...], digests: tuple[str, ...], host: str, slot: str
    ) -> Route:
        rules, levels, firsts = self.rules, dict[str, Terms](), list[str]()
        terms, group = self.default, sources[-1].rule if sources[-1].kind == "domain" else None
        for source, digest in zip(reversed(sources), reversed(digests), strict=True):
            key = source.key
            if source.kind == "path" or (source.kind == "download_slot" and levels):
                terms = rules.inner_terms(terms, source.rule)
            elif source.kind == "subdomain":
                terms = rules.inner_terms(terms, None, False, slot if rules.has_slot(slot) else "")
            elif source.kind == "domain":
                terms = rules.terms(source.rule, key)
            else:
                terms = rules.terms(source.rule, key if rules.has_slot(key) else slot, group)
            levels[key] = terms
            if digest:
                key, terms = f"{key}#{digest}", rules.inner_terms(terms, source.rule, True)
                levels[key] = terms
            firsts.append(key)
        spans_hosts = sources[0].kind == "path" and "*" in sources[0].key.partition("/")[0]
        is_in_slot = sources[0].kind == "download_slot" and len(sources) > 1
        if spans_hosts or is_in_slot or any(digests[1:]):
            terms = levels[_JOIN.join(reversed(firsts))] = rules.inner_terms(terms, None)
        keys, all_terms = tuple(reversed(levels)), tuple(reversed(levels.values()))
        owner = keys.index(firsts[0]) if sources[0].kind == "subdomain" else 0
        nest = Nest(keys, tuple([each.rule for each in all_terms]), owner)
        if is_in_slot:  # a refusal must still hold the requests that have no slot
            nest = nest.owned_by(keys.index(firsts[-2]), keeper=keys.index(firsts[-1]))
        return Route(keys[0], terms, nest, all_terms, sources, host, slot, rules.slot_delay(slot))

    def _read_name(self, key: str) -> Route:
        """Undo `_build`. A name that `_build` cannot make is a key that requests have named."""
        parts = [_VALUE_KEY.fullmatch(part) or (part, part, "") for part in key.split(_JOIN)]
        bases, digests = [part[1] for part in parts], [part[2] for part in parts]
        readings = [
            self._read_site(bases),
            (bases[0].partition("/")[0].lower(), (self._named_source(bases[0], "polite_key"),)),
        ]
        if bases[1:] and bases[0] in self.rules:
            host, around = self._read_site(bases[1:])
            readings.append((host, (self._named_source(bases[0], "download_slot"), *around)))
        for host, sources in readings:
            padded = tuple([*digests, *[""] * len(sources)][: len(sources)])
            if (route := self._build(sources, padded, host, host)).key == key:
                return route
        return self._build((self._named_source(key, "polite_key"),), ("",), "", key)

    def _read_site(self, bases: list[str]) -> tuple[str, tuple[Source, ...]]:
        """The host and the sources, if these are the names of a site's keys."""
        path = self._path_source(bases[0])
        host = bases[1 if path and len(bases) > 1 else 0].partition("/")[0].lower()
        return host, (*([path] if path else []), *self._host_sources(host))

    def _path_source(self, key: str) -> Source | None:
        host, slash, path = key.partition("/")
        if not slash:
            return None
        own = Name(host, slash + path)
        candidates = [own] if self.rules.named(own) else self.rules.of_path(*own)
        return next((s for name in candidates if (s := self._source(name, host)).key == key), None)
