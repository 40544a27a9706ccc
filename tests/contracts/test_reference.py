"""The reference pages say what the code does."""

import re
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_type_hints

from scrapy.settings import Settings

from scrapy_polite import config, signals
from scrapy_polite.config import meta
from scrapy_polite.config.rules import RULE_FIELDS
from scrapy_polite.policy.settling import Notice

ROOT = Path(__file__).parents[2]
SOURCE = "\n".join(path.read_text("utf-8") for path in (ROOT / "scrapy_polite").rglob("*.py"))
EVENTS = set(get_args(get_type_hints(Notice)["event"])) - {"finding"}  # which is only logged


def rows(page, heading=""):
    """From the name that begins each row of a section's tables to the cell after it."""
    text = (ROOT / "docs" / "reference" / f"{page}.md").read_text("utf-8")
    if heading:
        text = text.split(f"# {heading}\n")[1].split("\n## ")[0]
    found = re.findall(r"^\| `([^`]+)` \|([^|]*)\|", text, re.MULTILINE)
    return {name: cell.strip(" `") for name, cell in found}


def in_force(settings):
    read = config.Config.from_settings(Settings(settings))
    return {**vars(read), "keys": (read.keys.default.rule, read.keys.default.exits)}


def test_every_setting_is_listed_with_its_default():
    """The page names exactly our settings, and setting each to its default changes nothing."""
    listed = {name: cell for name, cell in rows("settings").items() if name.startswith("POLITE_")}
    assert listed.keys() == config.SETTINGS
    assert in_force(listed) == in_force({})


def test_every_rule_field_is_listed_with_its_setting():
    """Each field of a rule has a row, whose default is the setting that it overrides."""
    listed = rows("settings", "Rule fields")
    assert listed.keys() == RULE_FIELDS.keys()
    assert all(listed[field] == name for field, (name, _) in RULE_FIELDS.items() if name)


def test_every_meta_key_and_spider_attribute_is_listed():
    """The page names the public meta keys, and what the code looks up on a spider."""
    keys = {v for v in vars(meta).values() if isinstance(v, str) and v.startswith("polite_")}
    assert rows("meta", "Meta keys").keys() == keys
    attributes = {meta.KEY, *re.findall(r'getattr\([\w.]*spider, "(polite_\w+)"', SOURCE)}
    assert rows("meta", "Spider attributes").keys() == attributes


def test_every_stat_is_listed():
    """Each polite/ name in the source has a row, and each row is in the source."""
    names = set(re.findall(r'"(polite/[^"]+)"', SOURCE)) - {"polite/{event}/count"}
    names |= {f"polite/{event}/count" for event in EVENTS}
    listed = {re.sub("<.*>", "*", name) for name in rows("stats", "Stats")}
    assert listed == {re.sub("{.*}", "*", name) for name in names}
    for word in [*rows("stats", "Causes"), *rows("stats", "Outcomes")]:
        assert f'"{word}"' in SOURCE


def test_every_signal_is_listed():
    """Each kind of notice has a signal and a row, and so has each field of the event."""
    assert rows("signals", "Signals").keys() == set(signals.__all__) - {"Event"} == set(EVENTS)
    assert list(rows("signals", "Event")) == [field.name for field in fields(signals.Event)]
