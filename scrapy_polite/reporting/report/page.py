"""Fills in the page. It shows keys and counts, and never a URL, a header or an exit."""

from __future__ import annotations

from base64 import b64encode
from datetime import datetime, timezone
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from scrapy_polite.config import Config
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import Pace
from scrapy_polite.reporting.report import charts
from scrapy_polite.reporting.tally import Tallies, Tally, describe_load
from scrapy_polite.reporting.text import duration, printable, rate
from scrapy_polite.reporting.timeline import Timelines

ROWS = 30
CHARTS = 6
# Fewer requests make no rate. A lone one would be drawn as always in flight.
MIN_CHARTED = 5
# The causes of a limit in plain words, since a site's owner has not read our docs.
_LIMITS = {
    "load": "the site's response time",
    "interval": "the crawler's own setting",
    "quota": "a quota",
    "learned": "learned from refusals",
    "crawl-delay": "robots.txt",
}


def render(
    config: Config, tallies: Tallies, began: float, ended: float, facts: dict[str, object]
) -> str:
    timelines = tallies.timelines or Timelines()
    sections = []
    for key in [key for key in tallies.busiest(ROWS) if key in timelines][:CHARTS]:
        rule, tally = config.keys.terms(key).rule, tallies[key]
        if timelines[key].requests >= MIN_CHARTED:
            most_in_flight = None if rule.finds_load or not rule.max_load else rule.max_load / 100
            chart = b64encode(charts.draw(timelines[key], most_in_flight, began)).decode()
            sections.append(
                {"key": key, "tally": tally, "rule": _promise(rule, tally), "chart": chart}
            )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        duration=duration, printable=printable, limit=_limit, number="{:,}".format
    )
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        facts,
        began=_utc(began),
        ended=_utc(ended),
        lasted=ended - began,
        total=tallies.total(),
        rows=[(key, tallies[key]) for key in tallies.that_mattered(ROWS)],
        how_many=tallies.how_many().replace("key", "site"),
        is_observed=tallies.is_observed,
        is_partial=len(tallies) > ROWS,
        sections=sections,
    )


def _utc(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, timezone.utc):%Y-%m-%d %H:%M:%S}"


def _limit(pace: Pace) -> str:
    return f"{rate(pace.seconds)}, {_LIMITS.get(pace.cause, pace.cause)}" if pace.seconds else "-"


def _promise(rule: Rule, tally: Tally) -> str:
    lanes = rule.most_lanes
    parts = ["one request at a time" if lanes == 1 else f"up to {lanes} requests at once"]
    if rule.finds_load:
        found = describe_load(tally.capacity.load, tally.capacity.limit)
        last = f", which was last {found}" if tally.capacity.spells else ""
        parts.append(f"only what the site's response times show that it can spare{last}")
    elif rule.max_load:
        parts.append(f"a mean of at most {rule.max_load / 100:g} in flight")
    if rule.interval:
        parts.append(f"a rate of at most {rate(rule.interval)}")
    parts += [f"at most {limit} requests in {duration(seconds)}" for limit, seconds in rule.quota]
    if rule.extra_rest:
        parts.append(f"an extra rest of {duration(rule.extra_rest)} after each response")
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if parts[1:] else parts[0]
