"""Makes a running crawl's records from what its journal knows."""

from __future__ import annotations

import json
from typing import Any

from scrapy.crawler import Crawler

from scrapy_polite._util.clock import Clock
from scrapy_polite._util.machine import machine
from scrapy_polite._util.processes import own_process
from scrapy_polite.reporting.journal import Journal
from scrapy_polite.reporting.minutes import Minutes
from scrapy_polite.reporting.runs import ALIVE, FORMAT, KEEP_FOR, OTHERS, RUN, hour_name
from scrapy_polite.reporting.tally import Tally
from scrapy_polite.reporting.text import printable
from scrapy_polite.stores.records import BEAT_EVERY, Record, RecordWriter

MAX_KEYS = 50
# A record is rewritten when the run has grown older by a tenth, and at least this often.
MAX_REST = 10.0


class RunRecord:
    """The monitor has it written as the run goes, and the reporter at the end."""

    def __init__(
        self, crawler: Crawler, clock: Clock, journal: Journal, writer: RecordWriter
    ) -> None:
        self._crawler = crawler
        self._clock = clock
        self._journal = journal
        self._writer = writer
        self._minutes = journal.minutes = Minutes()
        self._id = machine().unique_name(6)
        self._started, self._began = machine().time(), clock.seconds()
        self._hour = hour_name(self._started)
        self._due_at = 0.0
        self.has_opened = False
        writer.heartbeat = Record(ALIVE + self._id, own_process(), 3 * BEAT_EVERY)

    def write_if_due(self) -> None:
        if self._clock.seconds() >= self._due_at:
            self.write()

    def write(self, reason: str | None = None) -> None:
        now, journal, stats = self._clock.seconds(), self._journal, self._crawler.stats
        assert stats
        self._due_at = now + min((now - self._began) / 10, MAX_REST)
        minutes, has_all_minutes = self._minutes.busiest()
        run = {
            "format": FORMAT,
            "spider": printable(getattr(self._crawler.spider, "name", "")),
            "started": round(self._started, 3),
            "written": round(machine().time(), 3),
            "seconds": round(now - self._began, 1),
            "reason": None if reason is None else printable(reason),
            "has_opened": self.has_opened,
            "got_only_failures": bool(journal.tallies) and not journal.has_good_page,
            "items": stats.get_value("item_scraped_count", 0),
            "waiting": journal.waiting,
            "keys": self._keys(),
            "minutes": {printable(site): rows for site, rows in minutes.items()},
            "has_all_minutes": has_all_minutes,
        }
        self._put(run)
        # The machine's clock may be set back, and an hour that is over must not be written again.
        if (hour := hour_name(machine().time())) > self._hour:
            self._hour = hour
            self._minutes.clear()
            self._put(run | {"minutes": {}, "has_all_minutes": True})

    def _put(self, run: dict[str, Any]) -> None:
        text = json.dumps(run, separators=(",", ":"))
        self._writer.put(Record(f"{RUN}{self._hour}:{self._id}", text, KEEP_FOR))

    def _keys(self) -> list[dict[str, Any]]:
        tallies, holds = self._journal.tallies, self._journal.holds
        listed = tallies.that_mattered(MAX_KEYS)
        rows = [_row(key, tallies[key], holds.seconds_so_far(key)) for key in listed]
        if len(listed) < len(tallies):
            rows.append(_row(OTHERS, tallies.total(but_for=listed), 0.0))
        return rows


def _row(key: str, tally: Tally, running_hold: float) -> dict[str, Any]:
    held, waited = tally.held_for + running_hold, sum(tally.slowdowns.values())
    cause = tally.longest_hold[1]
    if waited > 2 * held and not tally.is_given_up:
        cause = max(tally.slowdowns, key=tally.slowdowns.__getitem__)
    return {
        "key": printable(key),
        "requests": tally.requests,
        "refusals": tally.refusals,
        "errors": tally.errors,
        "failed": tally.given_up,
        "given_up": tally.is_given_up,
        "held_seconds": round(held, 1),
        "slowed_seconds": round(max(held, waited), 1),
        "cause": cause or None,
        "failure": tally.last_failure or None,
    }
