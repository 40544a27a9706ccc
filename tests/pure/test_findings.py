"""The log names each conclusion once, and only when it has stood for a while."""

import pytest
from twisted.internet.task import Clock

from scrapy_polite.gate.notices import Notice
from scrapy_polite.reporting.findings import Findings
from scrapy_polite.reporting.log import LimitedLog


@pytest.mark.parametrize(
    ("told", "logged"),
    [
        ([("limit", 4), ("chance", 60)], ["at any pace"]),
        ([("limit", 4), ("lifted", 60)], []),
        ([("limit", 20), ("limit", 20), ("limit", 60)], ["kept to about"]),
        ([("limit", 60), ("lifted", 60), ("limit", 60)], ["kept to about", "is dropped"]),
        ([("limit", 31), ("chance", 1)], ["kept to about"]),
        ([("limit", 1)], ["kept to about"]),
        ([("challenge", 0), ("challenge", 0)], ["Waiting will not help"]),
    ],
)
def test_what_is_logged(caplog, told, logged):
    """Each finding is followed by so many seconds, and the last by the end of the crawl."""
    caplog.set_level("INFO")
    clock = Clock()
    findings = Findings(clock, LimitedLog(clock))
    for cause, seconds in told:
        findings.tell("a", Notice("finding", cause, 1.0))
        clock.advance(seconds)
        findings.log_settled()
    findings.sum_up()
    assert len(caplog.messages) == len(logged)
    assert all(words in line for words, line in zip(logged, caplog.messages, strict=True))
