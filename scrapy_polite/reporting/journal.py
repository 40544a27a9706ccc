"""The one place that the rest of the package reports to."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from logging import ERROR, INFO, WARNING, getLogger
from math import inf
from typing import TYPE_CHECKING

from scrapy import Request
from scrapy.crawler import Crawler

from scrapy_polite import signals
from scrapy_polite._util.clock import Clock
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta
from scrapy_polite.config.keys import Keys
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.notices import Notice
from scrapy_polite.policy.answers import ERRORS, Answer, Kind
from scrapy_polite.policy.capacity import MIN_HIGH, ONE_IN_FLIGHT
from scrapy_polite.policy.state import Hold, KeyState
from scrapy_polite.reporting.advice import Advice
from scrapy_polite.reporting.failures.recorder import Failure, Recorder
from scrapy_polite.reporting.failures.replay import Replay
from scrapy_polite.reporting.findings import Findings
from scrapy_polite.reporting.holds import Holds
from scrapy_polite.reporting.log import LimitedLog
from scrapy_polite.reporting.minutes import Minutes
from scrapy_polite.reporting.tally import MAX_KEYS, REFUSALS, Tallies, describe_load
from scrapy_polite.reporting.text import cause_of, duration, printable, rate, time_in

if TYPE_CHECKING:  # at run time, this module can be imported only with its extra
    from scrapy_polite.reporting.metrics import Metrics

logger = getLogger("scrapy_polite")

# For a wait of this many seconds or more, the log also gives the time of day at which it ends.
LONG_WAIT = 60.0
# `Throttled` lines come by the thousand when a key is given up, and all say the same.
MAX_THROTTLED_LINES = 20
# These waits are the project's own usual pace, and so do not make a run count as slowed.
_USUAL_WAITS = ("load", "interval", "bandwidth", "concurrency", "backoff")
# The line of a notice, by its event. Where its cause matters too, that follows after a slash.
_LINES = {
    "hold": (INFO, "Holding %(key)s for %(seconds).1f s after %(after)s (%(cause)s)%(until)s"),
    "outage": (
        WARNING,
        "%(key)s keeps failing (%(after)s), so it gets only single probes until a page succeeds",
    ),
    "outage/blocked": (
        WARNING,
        "%(key)s now answers every page alike (%(after)s), which may be a block. It gets only "
        "single probes, and its pages keep their last try.",
    ),
    "recovery": (INFO, "%(key)s is back after %(seconds).0f s"),
    "lockout": (
        INFO,
        "Exit %(exit)s is locked out of %(key)s for %(seconds).0f s after %(after)s%(until)s",
    ),
    "give_up/max_hold": (
        WARNING,
        "Giving up on %(key)s: it needs a wait of %(seconds).0f s, which is past max_hold",
    ),
    "give_up/crawl-delay": (
        WARNING,
        "Giving up on %(key)s: its robots.txt asks for a delay of %(seconds).0f s, which is past "
        "max_hold",
    ),
    "give_up/give_up_after": (
        WARNING,
        "Giving up on %(key)s: it has failed for too long; the next probe is in %(seconds).0f s",
    ),
}


class Journal:
    """Turns each event of one crawl into stats, log lines, signals and tallies.

    The gate, the schedulers and the parts of the crawl call it. The reporter adds the recorder,
    the replay, the metrics and the minutes, if the settings ask for them.
    """

    def __init__(self, crawler: Crawler, clock: Clock, keys: Keys) -> None:
        self.tallies = Tallies()
        self.log = LimitedLog(clock)
        self.advice = Advice(keys, clock, self.log)
        self.holds = Holds(clock, self.tallies)
        self.findings = Findings(clock, self.log)
        self.recorder: Recorder | None = None
        self.replay: Replay | None = None
        self.metrics: Metrics | None = None
        self.minutes: Minutes | None = None
        self.turned_away = 0
        self.waiting = 0  # requests, as of the monitor's last look or of closing
        self.has_good_page = False  # one that a callback or a pipeline can use
        self.is_all_accounted_for = False
        self._crawler = crawler
        self._clock = clock
        self._has_explained_403 = False
        self._waited_until = Recent[str, float](MAX_KEYS)

    def notice(self, key: str, notice: Notice) -> None:
        event, cause, seconds, status, exit = notice
        if event == "finding":
            self.findings.tell(key, notice)
            return
        self._count(f"polite/{event}/count")
        if event == "hold":
            self._count(f"polite/hold/cause_count/{cause}")
            if self.metrics:
                self.metrics.held(key, cause)
        # The last hold may have ended since the monitor looked, and its line must come first.
        self.holds.end_if_due(key, exit)
        is_logged = self._log_notice(key, notice)
        if event in ("hold", "lockout", "give_up"):
            why = cause_of(cause, status)
            self.holds.begin(key, exit, seconds, why, is_logged=is_logged and event != "give_up")
        record = signals.Event(
            key=key, cause=cause, seconds=seconds, status=status or None, exit=exit
        )
        self._crawler.signals.send_catch_log(
            getattr(signals, event), event=record, spider=self._crawler.spider
        )

    def found_held(self, key: str, hold: Hold, seconds: float) -> None:
        """The key is held, perhaps by an operator, another worker or an earlier run."""
        # A hold that is nearly over, or that adds little to a known one, is not worth a line.
        if seconds > max(self.holds.seconds_left(key), 0) + 1:
            self.holds.end_if_due(key, None)
            message = "%s is held for another %s, until %s (%s)"
            when = duration(seconds), time_in(seconds)
            why = cause_of(hold.cause, hold.status)
            is_logged = self.log.write("hold", INFO, message, printable(key), *when, why)
            self.holds.begin(key, None, seconds, why, is_logged=is_logged)

    def recalled(self, key: str, state: KeyState, now: float) -> None:
        """The project remembers this state of the key from an earlier run."""
        left, interval = state.hold.until - now, state.limit.interval
        if left > 0 and not state.hold.is_own_quota:
            what = f"a hold until {time_in(left)} ({cause_of(state.hold.cause, state.hold.status)})"
        elif interval:
            what = f"a learned limit of {rate(interval)}"
        elif state.capacity.spells and state.capacity.load < ONE_IN_FLIGHT:
            what = describe_load(state.capacity.load, state.capacity.limit)
        else:
            return
        message = "%s starts with %s, from an earlier run. To drop that: scrapy polite forget %s"
        name = printable(key)
        self.log.write("remembered", INFO, message, name, what, shlex.quote(name))

    def answered(
        self, key: str, answer: Answer, state: KeyState | None, sites: Iterable[str] = ()
    ) -> None:
        """*state* is the key's, once the answer is settled. *sites* are its host and all keys."""
        now, took = self._clock.seconds(), answer.took
        is_refusal = answer.reading.kind in REFUSALS
        is_error = answer.reading.kind in (*ERRORS, Kind.RETRYABLE)
        self._count("polite/answers")
        if is_refusal:
            self._count("polite/refusal/count")
            self._count(f"polite/refusal/status_count/{answer.reading.status}")
        tally = self.tallies.of(key, now - took)
        tally.requests += 1
        tally.refusals += is_refusal
        tally.errors += is_error
        tally.busy += took
        tally.last_at = now
        if state:
            tally.pace, tally.capacity = state.pace, state.capacity
        if timeline := self.tallies.timeline_of(key, now - took):
            timeline.add(now, took, tally.pace.seconds, is_refusal=is_refusal, is_error=is_error)
        if self.minutes:
            self.minutes.count(sites, answer.departed, is_refusal)
        if self.metrics:
            self.metrics.answered(key, took, is_refusal=is_refusal, is_error=is_error)

    def page_unusable(self, key: str, why: str) -> None:
        """A page has come to nothing, perhaps in a way that is no failure, such as a 404."""
        tally = self.tallies.of(key, self._clock.seconds())
        tally.last_failure = tally.last_failure or why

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
        message = "The robots.txt of %s keeps failing, so all pages are allowed until it comes"
        self.log.write("robots.txt", WARNING, message, printable(netloc))

    def waited(self, key: str, cause: str, seconds: float) -> None:
        """A key's requests wait together, so each counts only from the end of the wait before."""
        if cause != "backoff":
            now = self._clock.seconds()
            seconds = min(seconds, now - self._waited_until.get(key, 0.0))
            self._waited_until.put(key, now)
        if cause not in _USUAL_WAITS or (cause == "load" and self._is_struggling(key)):
            slowdowns = self.tallies.of(key, self._clock.seconds()).slowdowns
            why = "slow site" if cause == "load" else cause
            slowdowns[why] = slowdowns.get(why, 0.0) + seconds
        self._count(f"polite/wait_count/{cause}")
        self._count(f"polite/wait_ms/{cause}", round(seconds * 1000))
        if self.metrics:
            self.metrics.waited(key, cause, seconds)

    def throttled(self, request: Request, error: Throttled) -> None:
        self.turned_away += 1
        self._count("polite/throttled/count")
        self._count(f"polite/throttled/reason_count/{error.reason}")
        kind, message = f"Throttled ({error.reason})", "Throttled: %s was %s"
        self.log.write(kind, WARNING, message, printable(request), error, most=MAX_THROTTLED_LINES)

    def given_up(self, key: str, request: Request, failure: Failure, *, is_direct: bool) -> None:
        """The request has ended without its page, and no queue keeps it."""
        self._count("polite/failure/count")
        self._count(f"polite/failure/outcome_count/{failure.outcome}")
        tally = self.tallies.of(key, self._clock.seconds())
        tally.given_up += 1
        if failure.outcome != "unsent":
            tally.last_failure = failure.reason
        if self.recorder:
            self.recorder.add(key, request, failure, is_direct=is_direct)

    def unreadable(self, count: int) -> None:
        """This many rate-limit headers, or delays in a robots.txt, could not be read."""
        if count:
            self._count("polite/unreadable_headers", count)

    def exit_set_aside(self, exit: str, why: str, seconds: float) -> None:
        self._count("polite/exit_set_aside/count")
        message = "Exit %s is set aside for %.0f s: %s"
        self.log.write("exit", WARNING, message, exit, seconds, printable(why))

    def set_aside(self, request: Request | None, why: str, place: str) -> None:
        """A request was taken out of the shared queue for good. It is None if it cannot be read."""
        self._count("polite/set_aside/count")
        message, what = "%s is set aside in %s, because %s", printable(request or "A request")
        self.log.write("set-aside", ERROR, message, what, place, printable(why))

    def left_given_up(self, key: str, hold: Hold) -> None:
        """The crawl is closing, and the key is given up, perhaps since an earlier run."""
        tally = self.tallies.of(key, self._clock.seconds())
        tally.is_given_up = True
        tally.longest_hold = inf, cause_of(hold.cause or "no exit", hold.status)

    def drained(self, waiting: int, is_all_accounted_for: bool) -> None:
        """The crawl is closing. The flag says that each request left is saved or written down."""
        self.waiting, self.is_all_accounted_for = waiting, is_all_accounted_for
        if self.replay:
            self.replay.stop()
        self.findings.sum_up()

    def _is_struggling(self, key: str) -> bool:
        """Whether the site slows down under as little as two requests at a time."""
        tally = self.tallies.get(key)
        return bool(tally and tally.capacity.limit == "latency" and tally.capacity.load < MIN_HIGH)

    def _log_notice(self, key: str, notice: Notice) -> bool:
        level, message = _LINES.get(f"{notice.event}/{notice.cause}") or _LINES[notice.event]
        fields = {
            **notice._asdict(),
            "key": printable(key),
            "after": f"status {notice.status}" if notice.status else "no response",
            "until": f", until {time_in(notice.seconds)}" if notice.seconds >= LONG_WAIT else "",
        }
        return self.log.write(notice.event, level, message, fields)

    def _count(self, name: str, count: int = 1) -> None:
        assert self._crawler.stats
        self._crawler.stats.inc_value(name, count)
