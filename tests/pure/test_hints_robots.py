"""Crawl-delay and Request-rate, by example."""

import json
from pathlib import Path

import pytest

from scrapy_polite.hints import RobotsDelays
from scrapy_polite.hints._robots import MAX_REMEMBERED_AGENTS, MAX_ROBOTS_BYTES, MAX_VALUE_LENGTH

CASES = json.loads((Path(__file__).parents[1] / "cases" / "robots.json").read_text("utf-8"))


def parse(*lines):
    return RobotsDelays.parse("\n".join(lines).encode())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.parametrize("spell", [str, str.upper])
def test_cases(case, spell):
    """Each sample file asks for its delay, in any letter case."""
    assert parse(spell(case["robots"])).delay_for(case["user_agent"]) == case["expect_delay"]


@pytest.mark.parametrize(
    ("line", "delay"),
    [
        ("Crawl-delay: 1m30s", 90),
        ("Crawl-delay: 500 ms", 0.5),
        ("Crawl delay 5", 5),
        ("\tCrawl-delay:\t5\t", 5),
        ("Crawl-delay: 9\nCrawl-delay: 2", 9),
        ("Request-rate: 10/min", 6),
        ("Request-rate: 2 / 1 hour", 1800),
        ("Request-rate: 1/1.5s", 1.5),
        ("Request-rate: 1/10s 0800-1700\nRequest-rate: 1/2s 1700-0800", 10),
        ("Request-rate: 1/2\nCrawl-delay: 3", 3),
    ],
)
def test_spellings(line, delay):
    """Every spelling is read, and the slowest line of a group holds."""
    robots = parse("User-agent: *", line)
    assert (robots.delay_for("heronbot"), robots.unreadable) == (delay, 0)


@pytest.mark.parametrize(
    "line",
    [
        "Crawl-delay:",
        "Crawl-delay: slow",
        "Crawl-delay: 1e999",
        "Crawl-delay: " + "1s" * MAX_VALUE_LENGTH,
        "Request-rate: 5",
        "Request-rate: 5/0",
        "Request-rate: 1/2/3",
    ],
    ids=lambda line: line[:32],
)
def test_unreadable(line):
    """A malformed or overlong value is counted, and does not hide a good one."""
    robots = parse("User-agent: *", "Crawl-delay: 4", line)
    assert (robots.delay_for("heronbot"), robots.unreadable) == (4, 1)


def test_repeated_group():
    """Groups that name the same agent are merged, and the slowest holds."""
    robots = parse(
        "User-agent: heronbot*\nCrawl-delay: 8",
        "User-agent: HeronBot\nCrawl-delay: 2",
        "User-agent: heronbot\nDisallow: /",
    )
    assert robots.delay_for("heronbot/2") == 8


def test_truth():
    """A file is true only if it states a delay for someone."""
    assert parse("User-agent: otterbot", "Crawl-delay: 1")
    assert not parse("User-agent: *", "Disallow: /", "Crawl-delay: never")
    assert not parse("Crawl-delay: 1")
    assert not parse()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_encodings(encoding):
    """Neither a byte order mark nor a stray byte hides a delay."""
    body = "User-agent: * # café\nCrawl-delay: 3".encode(encoding)
    assert RobotsDelays.parse(body).delay_for("heronbot") == 3


def test_size_limit():
    """A file is read up to the limit, without the line that the limit cuts, and counted."""
    head, tail = b"User-agent: *\n#", b"\nCrawl-delay: 3\nCrawl-delay: 12"
    body = head.ljust(MAX_ROBOTS_BYTES - len(tail)) + tail
    whole, cut = RobotsDelays.parse(body), RobotsDelays.parse(body + b"0")
    assert (whole.delay_for("heronbot"), whole.unreadable) == (12, 0)
    assert (cut.delay_for("heronbot"), cut.unreadable) == (3, 1)


def test_stacked_agents():
    """Thousands of stacked agents all share the slowest of thousands of delays."""
    agents = [f"User-agent: bot{n}x" for n in range(10_000)]
    robots = parse(*agents, *(f"Crawl-delay: {n}" for n in range(10_000)))
    assert robots.delay_for("bot0x") == robots.delay_for("bot9999x") == 9999


def test_rotating_agents():
    """Ever new user agents get the right answer without all being remembered."""
    robots = parse("User-agent: heronbot", "Crawl-delay: 2")
    first_matcher = robots._matcher
    for n in range(3 * MAX_REMEMBERED_AGENTS):
        assert robots.delay_for(f"heronbot/{n}") == 2
    assert len(robots._answers) <= MAX_REMEMBERED_AGENTS
    assert robots._matcher is not first_matcher
