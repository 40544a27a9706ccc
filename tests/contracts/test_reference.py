"""The reference pages say what the code does."""

import re
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_type_hints

from scrapy.settings import Settings

from scrapy_polite import config, signals
from scrapy_polite.config import meta
from scrapy_polite.config.rules import RULE_FIELDS
from scrapy_polite.gate.notices import Notice

ROOT = Path(__file__).parents[2]
SOURCE = "\n".join(path.read_text("utf-8") for path in (ROOT / "scrapy_polite").rglob("*.py"))
EVENTS = set(get_args(get_type_hints(Notice)["event"])) - {"finding"}  # which is only logged


def section(page, heading):
    text = (ROOT / "docs" / "reference" / f"{page}.md").read_text("utf-8")
    return text.split(f"# {heading}\n")[1].split("\n## ")[0]


def rows(page, heading):
    """From the name that begins each row of a section's tables to the cell after it."""
    found = re.findall(r"^\| `([^`]+)` \|([^|]*)\|", section(page, heading), re.MULTILINE)
    return {name: cell.strip(" `") for name, cell in found}


def quoted(page, heading):
    return re.findall(r"`([^`]+)`", section(page, heading))


def in_force(settings):
    read = config.Config.from_settings(Settings(settings))
    return {**vars(read), "keys": (read.keys.default.rule, read.keys.default.exits)}


def test_every_setting_is_listed_with_its_default():
    """The page names exactly our settings, and setting each to its default changes nothing."""
    listed = rows("settings", "Settings and meta keys")
    assert listed.keys() == config.SETTINGS
    assert in_force(listed) == in_force({})


def test_every_rule_field_is_listed_with_its_setting():
    """Each field of a rule has a row, or is named like the setting that it replaces."""
    alike = {field for field, (name, _) in RULE_FIELDS.items() if name == f"POLITE_{field.upper()}"}
    assert rows("settings", "Rule fields").keys() == RULE_FIELDS.keys() - alike
    assert alike <= set(quoted("settings", "Rule fields"))


def test_every_meta_key_and_spider_attribute_is_listed():
    """The page names the public meta keys, and what the code looks up on a spider."""
    keys = {v for v in vars(meta).values() if isinstance(v, str) and v.startswith("polite_")}
    assert rows("settings", "Meta keys").keys() == keys
    attributes = {
        meta.KEY,
        meta.IDEMPOTENT,
        *re.findall(r'getattr\([\w.]*spider, "(polite_\w+)"', SOURCE),
    }
    assert rows("settings", "Spider attributes").keys() == attributes


def test_every_stat_is_listed():
    """Each polite/ name in the source has a row, and each row is in the source."""
    names = set(re.findall(r'"(polite/[^"]+)"', SOURCE)) - {"polite/{event}/count"}
    names |= {f"polite/{event}/count" for event in EVENTS}
    listed = {re.sub("<.*>", "*", name) for name in quoted("stats", "Stats") if "/" in name}
    assert listed == {re.sub("{.*}", "*", name) for name in names}
    for word in [*quoted("stats", "Causes"), *quoted("stats", "Outcomes")]:
        assert f'"{word}"' in SOURCE


def test_every_signal_is_listed():
    """Each kind of notice has a signal and a row, and so has each field of the event."""
    assert rows("stats", "Signals").keys() == set(signals.__all__) - {"Event"} == set(EVENTS)
    assert quoted("stats", "Event") == [field.name for field in fields(signals.Event)]
