import re
from http import HTTPStatus
from math import inf, nan

import pytest
from scrapy.settings import Settings

from scrapy_polite.config import Config
from scrapy_polite.errors import SettingError

NUMBERS = [
    "DOWNLOAD_DELAY",
    "POLITE_BACKOFF_BASE",
    "POLITE_BACKOFF_FACTOR",
    "POLITE_BACKOFF_MAX",
    "POLITE_EXTRA_REST",
    "POLITE_GIVE_UP_AFTER",
    "POLITE_MAX_DELAY",
    "POLITE_MAX_HOLD",
    "POLITE_MAX_LOAD",
    "POLITE_MAX_PARKED",
    "POLITE_OVERLOAD_PAUSE",
    "POLITE_SHUTDOWN_GRACE",
]


def read(**settings):
    return Config.from_settings(Settings(settings))


def summary(config):
    return config.keys.default.rule, config.backoff, config.max_parked, config.shutdown_grace


def test_the_defaults_are_the_documented_ones():
    """With nothing set, every limit has its public default."""
    rule, backoff, parked, grace = summary(config := read())
    assert (backoff.base, backoff.factor, backoff.max, backoff.jitter) == (1, 2, 120, "additive")
    assert (rule.interval, rule.finds_load, rule.extra_rest, rule.max_delay) == (0, True, 0, 120)
    assert (rule.overload_pause, rule.max_hold, rule.give_up_after) == (None, 7200, 900)
    assert (config.overload_codes, parked, grace) == ({429, 500, 503}, 5000, None)


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_is_read_from_a_string(name):
    """The string that -s gives has the effect that the number has."""
    assert summary(read(**{name: "7"})) == summary(read(**{name: 7})) != summary(read())


@pytest.mark.parametrize("name", NUMBERS)
def test_a_bad_number_is_refused(name):
    """The message names the setting, the value and what is allowed."""
    for value in (-1, "-1", nan, "nan", inf, "5s", True, [1]):
        with pytest.raises(SettingError, match=re.escape(f"{name} is {value!r}, but it must be ")):
            read(**{name: value})


@pytest.mark.parametrize("off", [None, 0, "0", "None", "off", ""])
def test_off_has_several_spellings(off):
    """None, 0 and their strings all switch a limit off."""
    rule = read(
        POLITE_MAX_LOAD=off, POLITE_MAX_HOLD=off, POLITE_GIVE_UP_AFTER=off
    ).keys.default.rule
    assert (rule.max_load, rule.max_hold, rule.give_up_after) == (None, None, None)


@pytest.mark.parametrize("codes", ["429,503", "[429, 503]", (429, "503"), [HTTPStatus(429), 503]])
def test_statuses_are_read_in_any_form(codes):
    """Lists of numbers, strings or HTTPStatus, and the strings of -s, give the same set."""
    assert read(POLITE_OVERLOAD_HTTP_CODES=codes).overload_codes == {429, 503}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("POLITE_MAX_LOAD", 0.5, "Did you mean 50?"),
        ("POLITE_MAXLOAD", 50, "Did you mean POLITE_MAX_LOAD?"),
        ("POLITE_BACKOFF_FACTOR", 0.5, "1 or more"),
        ("POLITE_BACKOFF_JITTER", "some", "'additive', 'full', 'none'"),
        ("POLITE_MAX_PARKED", 1.5, "a whole number"),
        ("POLITE_OVERLOAD_HTTP_CODES", "429,5xx", "a list of HTTP statuses"),
        ("RETRY_EXCEPTIONS", "no.such.Error", "'no.such.Error'"),
        ("RETRY_EXCEPTIONS", [len], "an exception class"),
        ("DOWNLOAD_SLOTS", {"a": {"delay": -1}}, "['a']['delay'] is -1"),
        ("CONCURRENT_REQUESTS_PER_DOMAIN", 0, "1 or more"),
    ],
)
def test_a_likely_mistake_is_explained(name, value, message):
    """The message names the setting, and says what was probably meant or what is allowed."""
    with pytest.raises(SettingError, match=f"{name}.*{re.escape(message)}"):
        read(**{name: value})


@pytest.mark.parametrize("rule", [{"quota": "1.000/day"}, {"rate": "10.000.000 per week"}], ids=str)
def test_a_dot_that_may_part_thousands_is_refused(rule):
    with pytest.raises(SettingError, match=r"written with 10+ or 10? for"):
        Config.from_settings(Settings({"POLITE_KEYS": {"a.test": rule}}))
