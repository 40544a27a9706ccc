"""Reads the hours that name an entry of `during`, as in "Mon-Fri 08:00-18:00 Europe/Berlin"."""

from __future__ import annotations

import re
from contextlib import suppress
from difflib import get_close_matches
from zoneinfo import ZoneInfo, available_timezones

from scrapy_polite.errors import SettingError
from scrapy_polite.policy.hours import DAY, Hours

MAX_LENGTH = 200
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DASH = re.compile(r" ?[\N{EN DASH}\N{EM DASH}-] ?")
_PARTS = re.compile(r"([a-z ,-]*?),? ?(?:([0-9]{1,2}:[0-9]{2})-([0-9]{1,2}:[0-9]{2}))?")
_EXAMPLE = 'as in "Mon-Fri 08:00-18:00 Europe/Berlin" or "23:30-01:00 UTC"'


def read_hours(name: str, text: str) -> Hours:
    """Return the hours as a hold. Either the days or the times may be left out."""
    try:
        return _hours(text)
    except ValueError as error:
        raise SettingError(f"{name} cannot be read: {error}") from None


def _hours(text: str) -> Hours:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    when, _, zone = " ".join(text.split()).rpartition(" ")
    if re.search(r"^[0-9]|,", zone) or any(_find_day(day) is not None for day in _DASH.split(zone)):
        raise ValueError(f"it must end with a time zone, {_EXAMPLE}")
    if not (when and (parts := _PARTS.fullmatch(_DASH.sub("-", when.lower())))):
        raise ValueError(f"it must have days or times, and then a time zone, {_EXAMPLE}")
    start, end = (_minute(parts[2]), _minute(parts[3])) if parts[2] else (0, DAY)
    if start in (end, DAY):
        raise ValueError("it must begin before 24:00, and end at another time")
    return Hours(text, _days(parts[1]), start, (end - start) % DAY or DAY, _zone(zone), None)


def _minute(time: str) -> int:
    hour, minute = map(int, time.split(":"))
    if minute > 59 or 60 * hour + minute > DAY:
        raise ValueError(f"{time} is not a time of day from 00:00 to 24:00")
    return 60 * hour + minute


def _days(text: str) -> frozenset[int]:
    days: set[int] = set()
    for run in text.replace(",", " ").split() or ["mon-sun"]:
        ends = [day for day in map(_find_day, run.split("-")) if day is not None]
        if len(ends) != run.count("-") + 1 or len(ends) > 2:
            raise ValueError(f'"{run}" is not a day such as "Sat", or days such as "Mon-Fri"')
        days.update((ends[0] + n) % 7 for n in range((ends[-1] - ends[0]) % 7 + 1))
    return frozenset(days)


def _find_day(word: str) -> int | None:
    found = (n for n, day in enumerate(_DAYS) if len(word) > 1 and day.startswith(word.lower()))
    return next(found, None)


def _zone(name: str) -> ZoneInfo:
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    known = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() in known:
        return ZoneInfo(known[name.lower()])
    # No zone is suggested for an offset, since Etc/GMT+2 is two hours *behind* UTC.
    places = [zone for zone in known if "/" in zone and not zone.startswith("etc/")]
    in_place = [zone for zone in places if zone.endswith(f"/{name.lower()}")]
    nearest = sorted(in_place) or get_close_matches(name.lower(), places, n=1, cutoff=0.8)
    hint = f"Did you mean {known[nearest[0]]}?" if nearest else "Name one such as Europe/Berlin."
    raise ValueError(f"there is no time zone {name!r}. {hint}")
