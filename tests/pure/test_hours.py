"""Reading the hours of `during`, and when they are in force."""

from datetime import datetime, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scrapy_polite.config import values
from scrapy_polite.config.during import read_hours
from scrapy_polite.config.rules import rule_layer
from scrapy_polite.errors import SettingError
from scrapy_polite.policy import hours
from scrapy_polite.policy.rule import Rule

OFFICE = "Mon-Fri 08:00-18:00 Europe/Berlin"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc).timestamp()


def during(entries):
    return rule_layer("rule", {"during": entries})["during"].value


@pytest.mark.parametrize(
    ("text", "moment", "ends"),
    [
        (OFFICE, "2026-01-05 06:59:58", None),
        (OFFICE, "2026-01-05 06:59:59", "2026-01-05 17:00"),  # a request on its way would be in it
        (OFFICE, "2026-01-05 16:59:59", "2026-01-05 17:00"),
        (OFFICE, "2026-01-05 17:00", None),
        (OFFICE, "2026-07-06 06:00", "2026-07-06 16:00"),
        (OFFICE, "2026-01-10 12:00", None),
        ("23:30-01:00 UTC", "2026-01-05 23:45", "2026-01-06 01:00"),
        ("Fri 22:00-06:00 UTC", "2026-01-10 05:00", "2026-01-10 06:00"),
        ("Fri 22:00-06:00 UTC", "2026-01-09 05:00", None),
        ("Sun 22:00-06:00 UTC", "2026-01-05 05:00", "2026-01-05 06:00"),
        ("Sat-Sun Asia/Kathmandu", "2026-01-09 18:15", "2026-01-11 18:15"),
        ("Fri-Mon UTC", "2026-01-09 00:00", "2026-01-13 00:00"),
        # The nights on which the clock goes forward and back.
        ("01:00-04:00 Europe/Berlin", "2026-03-29 00:00", "2026-03-29 02:00"),
        ("01:00-02:30 Europe/Berlin", "2026-03-29 00:00", "2026-03-29 01:00"),
        ("02:30-04:00 Europe/Berlin", "2026-03-29 01:00", "2026-03-29 02:00"),
        ("01:00-04:00 Europe/Berlin", "2026-10-24 23:00", "2026-10-25 03:00"),
        ("02:00-02:30 Europe/Berlin", "2026-10-25 01:10", "2026-10-25 01:30"),
    ],
)
def test_hours_go_by_the_clock_on_the_wall(text, moment, ends):
    assert hours.held_until(during({text: "hold"}), utc(moment)) == (utc(ends) if ends else 0)


def test_holds_that_meet_are_one():
    entries = {"22:00-24:00 UTC": "hold", "00:00-02:00 Europe/Berlin": "hold", OFFICE: {}}
    entries |= {"00:30-03:00 UTC": "HOLD", "22:30-23:00 UTC": {"rate": "1/s"}}
    assert hours.held_until(during(entries), utc("2026-01-05 22:00")) == utc("2026-01-06 03:00")


@settings(max_examples=60)
@given(
    st.sampled_from(["Europe/Berlin", "Australia/Lord_Howe", "Pacific/Chatham", "Asia/Kolkata"]),
    st.sampled_from(["", "Sun ", "Mon-Sat "]),
    st.lists(st.times().map(lambda t: f"{t:%H:%M}"), min_size=2, max_size=2, unique=True),
    st.sampled_from(["2026-03-28", "2026-04-04", "2026-10-03", "2026-10-24"]),
)
def test_nothing_changes_before_the_next_change(zone, days, times, day):
    entries, now = during({f"{days}{times[0]}-{times[1]} {zone}": "hold"}), utc(day)
    while now < utc(day) + 2 * 86400:
        change, first = hours.next_change(entries, now), hours.in_force(entries, now)
        assert change > now
        for moment in (*range(int(now), int(change), 600), change - 0.01):
            assert bool(first) == any(entries[0].covers(int(t // 60)) for t in (moment, moment + 1))
        now = change


@pytest.mark.parametrize(
    "text",
    [
        " monday - FRIDAY  8:00 \N{EN DASH} 18:00   europe/berlin ",
        "Mon,Tue, Wed-Fri, 08:00-18:00\N{NO-BREAK SPACE}Europe/Berlin",
        "Mo-Fr 08:00-18:00 Europe/Berlin",
    ],
)
def test_hours_read_as_people_type_them(text):
    assert read_hours("", text)[1:] == read_hours("", OFFICE)[1:]


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"08:00-18:00": "hold"}, "must end with a time zone"),
        ({"Mon-Fri 08:00-18:00": "hold"}, "must end with a time zone"),
        ({"08:00-18:00 Mon-Fri": "hold"}, "must end with a time zone"),
        ({"UTC": "hold"}, "days or times"),
        ({"8am-6pm UTC": "hold"}, "days or times"),
        ({"08:00-18:00 Berlin": "hold"}, "Did you mean Europe/Berlin"),
        ({"08:00-18:00 Europe/Berln": "hold"}, "Did you mean Europe/Berlin"),
        ({"08:00-18:00 GMT+2": "hold"}, "no time zone 'GMT+2'. Name one"),
        ({"08:00-18:00 Europe": "hold"}, "no time zone"),
        ({"08:00-18:00 ../etc": "hold"}, "no time zone"),
        ({"08:00-25:00 UTC": "hold"}, "25:00 is not a time"),
        ({"08:60-09:00 UTC": "hold"}, "08:60 is not a time"),
        ({"08:00-08:00 UTC": "hold"}, "end at another time"),
        ({"Mon-Frei 08:00-18:00 UTC": "hold"}, '"mon-frei" is not a day'),
        ({"x" * 10**6: "hold"}, "longer than 200"),
        ({OFFICE: "stop"}, '"hold", or fields'),
        ({OFFICE: {"rat": "1/s"}}, "Did you mean rate"),
        ({OFFICE: {"rate": 2}}, "a rate such as"),
        ({OFFICE: {"during": {}}}, "during is not a field"),
        ({"Mon-Thu UTC": "hold", "Fri-Sun UTC": "hold"}, "all week"),
        ({f"{n // 60:02}:{n % 60:02}-23:00 UTC": {} for n in range(51)}, "at most 50"),
        ([OFFICE], "must be a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hours_that_cannot_be_read_are_refused_with_the_reason(entries, words):
    with pytest.raises(SettingError) as error:
        during(entries)
    assert words in str(error.value)
    assert "rule['during']" in str(error.value)


def test_the_gentlest_value_binds():
    entries = {
        "00:00-12:00 UTC": {"rate": "1/2s", "concurrency": 4, "quota": ["9/min", "50/h"]},
        "06:00-18:00 UTC": {"interval": 1, "concurrency": 2, "max_load": 50, "bandwidth": "1 kB/s"},
    }
    quota = values.quotas("", "5/min")
    rule = Rule(interval=1.5, quota=quota, finds_load=True, during=during(entries))
    both = rule.at(utc("2026-01-05 07:00"))
    assert (both.interval, both.concurrency, both.most_load, both.bandwidth) == (2, 2, 50, 1000)
    assert both.quota == ((5, 60), (50, 3600))
    assert rule.at(utc("2026-01-05 13:00")).interval == 1.5
    assert rule.at(utc("2026-01-05 19:00")) == rule
