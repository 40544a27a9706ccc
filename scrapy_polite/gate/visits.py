"""What this crawl has asked of each key so far, which decides what it takes over from others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from scrapy_polite._util.recent import Recent
from scrapy_polite.policy.recall import Run, take_over
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState
from scrapy_polite.stores.base import Store

# A key that has dropped out is bound by all that its state says, whichever port said it.
MAX_KEYS = 10_000
CLOCK_ROUNDING = 1e-5


@dataclass(slots=True)
class _Visit:
    ports: tuple[str, ...] = ()
    has_sent: bool = False


class Visits:
    """The crawl notes each request's port. The forecasts and the lanes ask what binds the run."""

    def __init__(
        self,
        store: Store,
        uptime: Callable[[], float],
        run: Run,
        on_recall: Callable[[str, KeyState, float], None],
    ) -> None:
        """*run* has the fields that are the same for every key."""
        self._store = store
        self._uptime = uptime
        self._run = run
        self._on_recall = on_recall
        self._visits = Recent[str, _Visit](MAX_KEYS)

    def note(self, key: str, port: str) -> None:
        if port not in (visit := self._visit(key)).ports:
            visit.ports += (port,)

    def note_sent(self, key: str) -> None:
        self._visit(key).has_sent = True

    def run_of(self, key: str) -> Run:
        visit = self._visits.get(key) or _Visit()
        began = 0.0 if visit.has_sent else self._store.now() - self._uptime() + CLOCK_ROUNDING
        return Run(began, visit.ports, self._run.obeys_robots, self._run.skips_holds)

    def state_for(self, key: str, name: str, rule: Rule) -> KeyState | None:
        """The state of *name*, which is *key* or a key around it, as it binds this crawl."""
        state, visit = self._store.peek(name), self._visits.get(key)
        if state is None or (visit and visit.has_sent and not state.aside):
            return state
        now = self._store.now()
        state = take_over(rule, state, self.run_of(key), now)
        if self._store.take_recalled(name):
            self._on_recall(name, state, now)
        return state

    def _visit(self, key: str) -> _Visit:
        if key not in self._visits:
            self._visits.put(key, _Visit())
        return self._visits[key]
