"""What a crawl has left undone at its end: unsent requests, and sites that have shut it out."""

from __future__ import annotations

import logging
import shlex

from scrapy import Request

from scrapy_polite import stores
from scrapy_polite._util.recent import Recent
from scrapy_polite.crawl.core import Core, Part
from scrapy_polite.errors import Throttled
from scrapy_polite.gate.prospects import Prospect
from scrapy_polite.policy.answers import Answer
from scrapy_polite.reporting.failures.recorder import Failure
from scrapy_polite.reporting.text import counted, printable, time_in

logger = logging.getLogger("scrapy_polite")

MAX_KEYS, NAMED_KEYS = 1000, 3
# A site that was serving pages, and fails this many first tries at the end, has shut us out.
SHUT_OUT = 20
_LEFT = Failure("unsent", "closing", None, "it was still in the queue, which is not saved")

_SHUT_OUT = (
    "%s was serving pages, but at least its last %d have failed. If that is expected, as in a scan "
    "past the last id, have the spider handle their status with handle_httpstatus_list."
)


class Leftovers(Part):
    """Is told of each answer, and of the keys that are given up. `Crawl` calls `account`."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.given_up = Recent[str, None](MAX_KEYS)
        self.has_crawl_succeeded = False  # with any page, even from the cache
        self._has_turned_away_pages = False  # of a site that has answered
        # By key, when the first tries departed that have failed since its latest success.
        self._failures = Recent[str, list[float]](MAX_KEYS)

    def has_left_a_working_site(self) -> bool:
        is_given_up = any(
            self._gate.prospects.of(key).is_given_up
            for key, failed in self._failures.items()
            if failed
        )
        return self._has_turned_away_pages or is_given_up or bool(self._shut_out())

    def note_answer(self, key: str, answer: Answer) -> None:
        reading, failures = answer.reading, self._failures.get(key, [])
        is_error = reading.status >= 400 and not reading.is_handled
        if not (is_error or reading.is_failure or reading.mark > 0):
            if failures and reading.status:
                failures[:] = [departed for departed in failures if departed >= answer.departed]
        elif answer.is_first_try and (state := self._gate.store.peek(key)):
            # A slow failure is not the site's last word, if a later request has succeeded.
            is_latest = not reading.is_failure or answer.departed >= state.breaker.success_departed
            if state.breaker.has_served and is_latest:
                self._failures.put(key, [*failures, answer.departed][-SHUT_OUT:])

    def note_turned_away(self, error: Throttled) -> None:
        """A name that has never answered is more likely a dead link than a harvest cut short."""
        state = self._gate.store.peek(self._gate.prospects.binding(error.key)[0])
        is_alive = state and (state.breaker.has_answered or state.breaker.served_earlier_run)
        if is_alive or error.reason in ("no_exit", "max_hold"):
            self._has_turned_away_pages = True

    def account(self) -> None:
        """Warn of the unsent requests, and record those that the scheduler is about to lose."""
        context = self._context
        saved, unsaved = self._count()
        if parts := self._describe(saved, unsaved):
            total = saved + unsaved + context.journal.turned_away
            were = f"{counted(total, 'request')} {'was' if total == 1 else 'were'}"
            logger.warning("%s left unsent. %s", were, " ".join(parts + self._given_up_keys()))
        for key in self._shut_out()[:NAMED_KEYS]:
            logger.warning(_SHUT_OUT, printable(key), SHUT_OUT)
        is_lost = not (context.is_queue_saved or context.is_queue_shared)
        left = self._list_unsaved() if unsaved and is_lost and context.journal.recorder else []
        for request in left:
            context.journal.given_up(context.key_of(request), request, _LEFT, is_direct=False)
        for key in self._given_up_prospects():
            context.journal.left_given_up(key, self._gate.prospects.hold_of(key))
        context.journal.drained(
            saved + unsaved - len(left), len(left) >= unsaved and not context.is_queue_shared
        )

    def _shut_out(self) -> list[str]:
        return [key for key, failures in self._failures.items() if len(failures) == SHUT_OUT]

    def _list_unsaved(self) -> list[Request]:
        frontier = self._context.frontier
        return self._engine.empty_queue() if frontier is None else frontier.unsaved()

    def _count(self) -> tuple[int, int]:
        """How many of the scheduler's requests are saved, and how many are not."""
        context, engine = self._context, self._engine
        if context.frontier is not None:
            unsaved = context.frontier.unsaved_count()
            return max(len(context.frontier) - unsaved, 0), unsaved
        unsaved = engine.queue_length(in_memory_only=context.is_queue_saved)
        # scrapy-redis's own scheduler would block on Redis to count what is saved there.
        return 0 if context.is_queue_shared else engine.queue_length() - unsaved, unsaved

    def _describe(self, saved: int, unsaved: int) -> list[str]:
        context, parts = self._context, []
        if saved and context.is_queue_shared:
            parts.append(f"In Redis, for the other workers or the next run: {saved}.")
        elif saved:
            parts.append(f"Saved in JOBDIR for the next run: {saved}.")
        if unsaved and context.is_queue_saved:
            parts.append(f"Not saved, since they cannot be serialized: {unsaved}.")
        elif unsaved:
            parts.append(f"Not saved, since {context.saving_setting} is not set: {unsaved}.")
        if context.journal.turned_away:
            parts.append(f"Failed with Throttled: {context.journal.turned_away}.")
        return parts

    def _given_up_prospects(self) -> dict[str, Prospect]:
        found = map(self._gate.prospects.binding, self.given_up)
        return {key: prospect for key, prospect in found if prospect.is_given_up}

    def _given_up_keys(self) -> list[str]:
        found = self._given_up_prospects()
        parts = [
            f"{printable(key)} is given up until {time_in(prospect.free_in)} ({prospect.cause})."
            for key, prospect in found.items()
        ]
        if (more := len(parts) - NAMED_KEYS) > 0:
            parts[NAMED_KEYS:] = [f"So {'is' if more == 1 else 'are'} {counted(more, 'more key')}."]
        is_shared = stores.is_shared(self._context.crawler.settings, self._context.config)
        for key, prospect in found.items():
            state = self._gate.store.peek(key)
            if prospect.cause == "max_hold" and state and not state.hold.is_own_quota:
                command = f"scrapy polite forget {shlex.quote(printable(key))}"
                if (jobdir := self._context.crawler.settings["JOBDIR"]) and not is_shared:
                    command += f", and again with -s JOBDIR={shlex.quote(str(jobdir))}"
                return [*parts, f"If the site no longer asks for that wait: {command}"]
        return parts
