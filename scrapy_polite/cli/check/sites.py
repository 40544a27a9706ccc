"""What a spider's class says of the sites that it crawls, and whether its rules cover them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from scrapy import Spider
from scrapy.settings import BaseSettings

from scrapy_polite.config import Config, names
from scrapy_polite.config.patterns import Patterns
from scrapy_polite.config.rules import Rules
from scrapy_polite.config.set_up import Finding
from scrapy_polite.policy.rule import WAITS
from scrapy_polite.reporting.text import printable

# A URL, an email address or a bare domain. Those in Scrapy's default and template reach no one.
_CONTACT = re.compile(r"https?://\w|\w\.[a-z]{2,}\b(?!/[0-9])")
_NOBODYS = re.compile(r"\S*(?:scrapy\.org|yourdomain\.com)")


def hosts_of(spider: type[Spider]) -> list[str]:
    """The hosts of its start_urls, and each of its allowed_domains that has no start URL."""
    starts, domains = (_hosts_in(spider, name) for name in ("start_urls", "allowed_domains"))
    return sorted(starts | {d for d in domains if not any(_is_within(s, d) for s in starts)})


def shared_hosts(spiders: Mapping[str, type[Spider]]) -> list[dict[str, Any]]:
    """The hosts that several spiders crawl, with the most shared first."""
    by_host: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(spiders):
        for host in hosts_of(spiders[name]):
            by_host[host].append(name)
    ranked = sorted(by_host.items(), key=lambda entry: (-len(entry[1]), entry[0]))
    return [{"host": host, "spiders": users} for host, users in ranked if len(users) > 1]


def missed_rules(spider: type[Spider], config: Config) -> Iterator[Finding]:
    """A rule names one host, and the usual slip is to leave out its "www"."""
    rules = config.keys.rules
    for host in sorted(_hosts_in(spider, "start_urls")) if config.keys.group_by != "domain" else ():
        rule = rules.named(names.Name(host.removeprefix("www.")))
        if rule and not rules.of_host(host):
            change = f'Name it "{printable(host)}", or set POLITE_GROUP_BY = "domain".'
            problem = f"The rule {printable(rule)} does not bind {printable(host)}."
            yield Finding(problem, change, "POLITE_KEYS")


def dropped_rules(spider: type[Spider], own: Rules, project: Rules) -> Iterator[Finding]:
    """A dropped limit is an error, unless the spider is known to crawl only other sites."""
    for rule in project:
        kept = own.named(name := names.parse(rule))
        limits, own_limits = project.limits_of(rule), own.limits_of(kept) if kept else {}
        lost = sorted(limits.keys() - own_limits.keys())
        looser = [f for f, value in own_limits.items() if _is_looser(f, value, limits.get(f))]
        if lost or looser:
            verb, fields = "drops" if lost else "loosens", ", ".join(lost or looser)
            yield Finding(
                f"The spider's own POLITE_KEYS {verb} the project's "
                f"{fields.replace('interval', 'rate')} for {printable(rule)}.",
                "It replaces the project's whole dict. Import that from settings.py, and write "
                "{..., **POLITE_KEYS}, or move the spider's rules there.",
                "POLITE_KEYS",
                is_fatal=bool(lost) and _may_crawl(spider, name.host),
            )


def missing_contact(spider: type[Spider], settings: BaseSettings) -> Iterator[Finding]:
    headers = {str(k).lower(): v for k, v in settings.getdict("DEFAULT_REQUEST_HEADERS").items()}
    agent = headers.get("user-agent") or getattr(spider, "user_agent", None)
    said = f"{agent or settings['USER_AGENT']} {headers.get('from')}".lower()
    if not _CONTACT.search(_NOBODYS.sub("", said)):
        yield Finding(
            "USER_AGENT names no way to reach you, so a site's owner can only block the crawl.",
            'Add a URL or an email address, as in "shopbot (+https://your.example/contact)".',
            "USER_AGENT",
        )


def _is_looser(field: str, own: object, projects: object) -> bool:
    if not (isinstance(own, int | float) and isinstance(projects, int | float)):
        return False
    return own < projects if field in WAITS else own > projects


def _may_crawl(spider: type[Spider], host: str) -> bool:
    """A name that is no host may be a key that the spider's requests name."""
    if not ((hosts := hosts_of(spider)) and names.looks_like_a_host(host)):
        return True
    pattern, domains = Patterns([names.Name(host)]), map(names.domain_of, hosts)
    return names.domain_of(host) in domains or any(any(pattern.matching(h)) for h in hosts)


def _hosts_in(spider: type[Spider], attribute: str) -> set[str]:
    texts = getattr(spider, attribute, ())
    hosts = (names.parse(str(t)).host for t in (texts if isinstance(texts, list | tuple) else ()))
    return {host for host in hosts if names.looks_like_a_host(host)}


def _is_within(host: str, domain: str) -> bool:
    return f".{host}".endswith(f".{domain}")
