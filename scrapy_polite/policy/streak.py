"""Notices a block: a site that was serving pages now turns every page away in the same way.

Each such answer has a *mark*. That is its error status, if Scrapy would not retry that status, or a
negative number for the place that its temporary redirect leads to. Forbidden pages and redirects
are common, so only `BLOCK_LENGTH` first tries in a row with one mark are failures to the breaker.
"""

from __future__ import annotations

from typing import NamedTuple

from scrapy_polite.policy.answers import Answer

BLOCK_LENGTH = 5


class Streak(NamedTuple):
    """The latest run of answers with one mark. The breaker shows it each response."""

    mark: int = 0
    length: int = 0
    since: float = 0.0  # the departure of its first request

    def is_block_of(self, answer: Answer) -> bool:
        return self.length == BLOCK_LENGTH and answer.reading.mark == self.mark

    def after(self, answer: Answer) -> Streak:
        mark = answer.reading.mark
        if mark and mark == self.mark:
            return self._replace(length=min(self.length + answer.is_first_try, BLOCK_LENGTH))
        # Pages take longer than refusals, so "in a row" has to go by the order of departure.
        if answer.departed <= self.since or self.is_at_its_target(answer):
            return self
        return Streak(mark, 1, answer.departed) if mark else Streak()

    def is_at_its_target(self, answer: Answer) -> bool:
        """Whether the answer is from the place that the redirects lead to, such as a login page."""
        return bool(self.mark) and answer.came_from == self.mark
