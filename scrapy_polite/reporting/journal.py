"""The one place that the rest of the package reports to."""

from __future__ import annotations

import logging
import shlex
from typing import Protocol

from scrapy import Request
from scrapy.crawler import Crawler

from scrapy_polite import signals
from scrapy_polite._util.clock import Clock
from scrapy_polite.config import meta
from scrapy_polite.config.keys import Keys
from scrapy_polite.errors import Throttled
from scrapy_polite.policy.answers import ERRORS, Answer, Kind
from scrapy_polite.policy.capacity import ONE_IN_FLIGHT
from scrapy_polite.policy.settling import Notice
from scrapy_polite.policy.state import Hold, KeyState
from scrapy_polite.reporting.advice import Advice
from scrapy_polite.reporting.batched import Batched
from scrapy_polite.reporting.census import Census, SnapshotSource
from scrapy_polite.reporting.endings import Endings
from scrapy_polite.reporting.failures.recorder import Failure, Recorder
from scrapy_polite.reporting.findings import Findings
from scrapy_polite.reporting.tally import Tallies, describe_load
from scrapy_polite.reporting.text import cause_of, duration, printable, rate, time_in
from scrapy_polite.reporting.timeline import Timelines
from scrapy_polite.reporting.volume import MAX_THROTTLED_LINES, Volume

logger = logging.getLogger("scrapy_polite")

_GIVE_UP_REASONS = {
    "max_hold": "it needs a wait of %(seconds).0f s, which is past max_hold",
    "crawl-delay": "its robots.txt asks for a delay of %(seconds).0f s, which is past max_hold",
    "give_up_after": "it has been down for too long; the next probe is in %(seconds).0f s",
}
# From here on, a time of day says more than a number of seconds.
LONG_WAIT = 60.0
_FINE = Kind.FINE


class Meter(Protocol):
    """`metrics.Metrics`, which can be imported only with its extra."""

    def answered(self, key: str, answer: Answer) -> None: ...
    def waited(self, key: str, cause: str, seconds: float) -> None: ...
    def held(self, key: str, cause: str) -> None: ...
    def look(self, source: SnapshotSource, census: Census) -> None: ...
    async def close(self) -> None: ...


class Journal:
    """Is told each event, and turns it into stats, log lines, signals and tallies."""

    def __init__(self, crawler: Crawler, clock: Clock, keys: Keys) -> None:
        self.advice = Advice(keys, clock)
        self.tallies = Tallies()
        self.volume = Volume(clock)
        self.batched = Batched(clock, self._count)
        self.endings = Endings(clock, self.release)
        self.timelines: Timelines | None = None  # only if a report is asked for
        self.recorder: Recorder | None = None
        self.metrics: Meter | None = None  # only if they are served
        self.turned_away = 0
        self.is_all_accounted_for = False
        self._crawler = crawler
        self._clock = clock
        self._findings = Findings(clock, self.volume)
        self._has_explained_403 = False

    def notice(self, key: str, notice: Notice) -> None:
        event, cause, seconds, status, exit = notice
        if event == "finding":
            self._findings.tell(key, notice)
            return
        self._count(f"polite/{event}/count")
        if event == "hold":
            self._count(f"polite/hold/cause_count/{cause}")
            if self.metrics:
                self.metrics.held(key, cause)
        if event in ("hold", "lockout", "give_up"):
            self.endings.end_if_due(key, exit)
        if event in ("hold", "give_up"):
            self._tally_hold(key, seconds)
        if self.volume.allows(event):
            _log(key, notice)
            if event in ("hold", "lockout"):
                self.endings.expect(key, exit, seconds)
        record = signals.Event(
            key=key, cause=cause, seconds=seconds, status=status or None, exit=exit
        )
        self._crawler.signals.send_catch_log(
            getattr(signals, event), event=record, spider=self._crawler.spider
        )

    def found_held(self, key: str, hold: Hold, seconds: float) -> None:
        """The key may be under a hold from an operator, another worker or an earlier run."""
        tally = self.tallies.get(key)
        if tally and tally.held_until + 1 > self._clock.seconds() + seconds:
            return
        self._tally_hold(key, seconds)
        if self.volume.allows("hold"):
            why = cause_of(hold.cause, hold.status)
            message = "%s is held for another %s, until %s (%s)"
            logger.info(message, printable(key), duration(seconds), time_in(seconds), why)
            self.endings.expect(key, None, seconds)

    def recalled(self, key: str, state: KeyState) -> None:
        """The project remembers this of the key from an earlier run."""
        left, interval = state.hold.until - self._clock.seconds(), state.breaker.curve.interval
        if left > 0:
            what = f"a hold until {time_in(left)} ({cause_of(state.hold.cause, state.hold.status)})"
        elif interval:
            what = f"a learned limit of {rate(interval)}"
        elif state.capacity.spells and state.capacity.load < ONE_IN_FLIGHT:
            what = describe_load(state.capacity.load, state.capacity.limit)
        else:
            return
        if self.volume.allows("remembered"):
            message = (
                "%s starts with %s, from an earlier run. To drop that: scrapy polite forget %s"
            )
            logger.info(message, printable(key), what, shlex.quote(printable(key)))

    def release(self, key: str) -> None:
        now = self._clock.seconds()
        if key in self.tallies:
            self.tallies[key].release(now)
        if self.timelines and key in self.timelines:
            self.timelines[key].release(now)

    def answered(self, key: str, answer: Answer, state: KeyState | None) -> None:
        """*state* is the key's once the answer is settled."""
        self.batched.add("polite/answers", 1)
        if self.metrics:
            self.metrics.answered(key, answer)
        now, took, kind = self._clock.seconds(), answer.took, answer.reading.kind
        tally = self.tallies.get(key) or self.tallies.of(key, now - took)
        tally.requests += 1
        tally.busy += took
        tally.last_at = now
        if state:
            tally.pace, tally.capacity = state.pace, state.capacity
        is_refusal = is_error = False
        if kind is not _FINE:
            is_refusal = kind in (Kind.OVERLOADED, Kind.REFUSED)
            is_error = kind in (*ERRORS, Kind.RETRYABLE)
            tally.refusals += is_refusal
            tally.errors += is_error
            if is_refusal:
                self._count("polite/refusal/count")
                self._count(f"polite/refusal/status_count/{answer.reading.status}")
        if self.timelines is not None:
            bucket = self.timelines.of(key, now - took).add(now, took, tally.pace.seconds)
            if is_refusal:
                bucket.refused_at = now
            elif is_error:
                bucket.failed_at = now

    def first_answer_refused(self, key: str, request: Request) -> None:
        if not self._has_explained_403:
            self._has_explained_403 = True
            logger.warning(
                "The very first answer from %s is a 403. That is rarely a rate limit, so waiting "
                "will not help: the site may not want this client. The User-Agent sent was: %s",
                printable(key),
                printable(meta.user_agent(request) or "(none)"),
            )

    def canary_sent(self) -> None:
        self._count("polite/canary/count")

    def robots_unreadable(self, netloc: str) -> None:
        if self.volume.allows("robots.txt"):
            message = "The robots.txt of %s keeps failing, so all pages are allowed, as in Scrapy"
            logger.warning(message, printable(netloc))

    def waited(self, key: str, cause: str, seconds: float) -> None:
        self.batched.add(f"polite/wait_count/{cause}", 1)
        self.batched.add(f"polite/wait_ms/{cause}", round(seconds * 1000))
        if self.metrics:
            self.metrics.waited(key, cause, seconds)

    def throttled(self, request: Request, error: Throttled) -> None:
        self.turned_away += 1
        self._count("polite/throttled/count")
        self._count(f"polite/throttled/reason_count/{error.reason}")
        if self.volume.allows(f"Throttled ({error.reason})", MAX_THROTTLED_LINES):
            logger.warning("Throttled: %s was %s", printable(request), error)

    def given_up(self, key: str, request: Request, failure: Failure, *, is_direct: bool) -> None:
        """The request has ended without its page, and no queue keeps it."""
        self._count("polite/failure/count")
        self._count(f"polite/failure/outcome_count/{failure.outcome}")
        self.tallies.of(key, self._clock.seconds()).given_up += 1
        if self.recorder:
            tries = meta.tries(request) + (failure.outcome != "unsent")
            self.recorder.add(key, request, failure, tries, is_direct)

    def unreadable(self, count: int) -> None:
        if count:
            self._count("polite/unreadable_headers", count)

    def exit_set_aside(self, exit: str, why: str, seconds: float) -> None:
        self._count("polite/exit_set_aside/count")
        if self.volume.allows("exit"):
            logger.warning("Exit %s is set aside for %.0f s: %s", exit, seconds, printable(why))

    def set_aside(self, request: Request | None, why: str, place: str) -> None:
        """A request was taken out of the shared queue for good. None if it cannot be read."""
        self._count("polite/set_aside/count")
        if self.volume.allows("set-aside"):
            what = printable(request or "A request")
            logger.error("%s is set aside in %s, because %s", what, place, printable(why))

    def drained(self, is_all_accounted_for: bool) -> None:
        """The crawl is closing. The flag says that each request left is saved or written down."""
        self.is_all_accounted_for = is_all_accounted_for
        self._findings.sum_up()
        self.batched.close()  # before any handler of spider_closed reads the stats

    def _tally_hold(self, key: str, seconds: float) -> None:
        now = self._clock.seconds()
        self.tallies.of(key, now).hold(now, seconds)
        if self.timelines is not None:
            self.timelines.of(key, now).hold(now, seconds)

    def _count(self, name: str, count: int = 1) -> None:
        assert self._crawler.stats
        self._crawler.stats.inc_value(name, count)


def _log(key: str, notice: Notice) -> None:
    fields = {**notice._asdict(), "key": printable(key)}
    fields["after"] = f"status {notice.status}" if notice.status else "no response"
    until = f", until {time_in(notice.seconds)}" if notice.seconds >= LONG_WAIT else ""
    if notice.event == "hold":
        message = "Holding %(key)s for %(seconds).1f s after %(after)s (%(cause)s)"
        logger.info(message + until, fields)
    elif notice.event == "outage" and notice.cause == "blocked":
        message = (
            "%(key)s is blocking us: it now answers every page alike (%(after)s). It gets only "
            "single probes, and its pages keep their last try."
        )
        logger.warning(message, fields)
    elif notice.event == "outage":
        logger.warning("%(key)s is down (%(after)s), and gets only single probes", fields)
    elif notice.event == "recovery":
        logger.info("%(key)s is back after %(seconds).0f s", fields)
    elif notice.event == "lockout":
        message = "Exit %(exit)s is locked out of %(key)s for %(seconds).0f s after %(after)s"
        logger.info(message + until, fields)
    else:
        logger.warning("Giving up on %(key)s: " + _GIVE_UP_REASONS[notice.cause], fields)
