"""Fifty endless sites, each with a limit of its own, and all with outages and bad habits."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil, inf
from random import Random

from benchmarks.chaos.records import Limits, Visit
from benchmarks.harness.site import Hit, Reply

HOSTS = 50
OVERLOAD_PAUSE = 0.5
# Each host keeps about this many pages linked and not yet asked for.
BACKLOG = 12
HIDDEN_BURST = 3
RESET_CHANCE, JUNK_CHANCE, ASK_TO_WAIT_CHANCE = 0.02, 0.1, 0.08
GONE_EVERY, BROKEN_EVERY = 37, 53
# None of these states a wait or a quota.
JUNK = (
    {"Retry-After": "soon"},
    {"Retry-After": "-5"},
    {"Retry-After": "NaN"},
    {"Retry-After": ""},
    {"Retry-After": "Wed, 99 Foo 2015 25:61:61 GMT"},
    {"Retry-After": "\xff\xfe"},
    {"RateLimit": '"unclosed;r=;t='},
    {"RateLimit-Policy": ";;;" * 300},
    {"X-RateLimit-Remaining": "many", "X-RateLimit-Reset": "never"},
    {"Date": "yesterday"},
)


def draw_limits(random: Random, hosts: int = HOSTS) -> dict[str, Limits]:
    """The kinds take turns, so that every seed has them all."""
    kinds: dict[str, Callable[[], Limits]] = {
        "interval": lambda: Limits(interval=random.choice([0.2, 0.5, 1])),
        "load": lambda: Limits(max_load=random.choice([10, 25, 50, 150])),
        "robots": lambda: Limits(crawl_delay=random.choice([0.3, 0.5, 1])),
        "quota": lambda: Limits(
            max_load=random.choice([50, 300]), quota=(random.randint(8, 15), random.randint(2, 5))
        ),
        "retry": lambda: Limits(max_load=random.choice([50, 300]), asks_to_wait=True),
        "hidden": lambda: Limits(hidden_rate=random.choice([1, 2, 3])),
    }
    names = [list(kinds)[n % len(kinds)] for n in range(hosts)]
    return {f"{name}{n}": kinds[name]() for n, name in enumerate(names)}


class Host:
    """Answers one host's requests, in the site's thread, and keeps the record of them."""

    def __init__(self, limits: Limits, random: Random, seconds: float) -> None:
        self._limits = limits
        self._random = random
        self._latency = random.uniform(0.05, 0.15) * limits.lanes
        self._outages = _draw_outages(random, seconds)
        self._first_hit = inf
        self._seen: list[tuple[Hit, Visit]] = []
        self._links: dict[str, tuple[str, ...]] = {}
        self._unasked: set[str] = set()
        self._pages = 0
        self._window, self._window_ends, self._spent = 0, 0.0, 0
        self._tokens, self._refilled = float(HIDDEN_BURST), 0.0

    def answer(self, hit: Hit) -> Reply:
        url, stamps = f"http://{hit.headers['host']}{hit.path}", hit.headers
        visit = Visit(url, stamps["x-worker"], float(stamps["x-left"]), hit.start, inf)
        self._seen.append((hit, visit))
        self._first_hit = min(self._first_hit, hit.start)
        reply = self._outage(hit.start) or self._refusal(visit) or self._page(visit)
        reply.latency = self._latency * self._random.uniform(0.5, 1.5)
        if visit.window is not None:
            reply.headers.update(self._quota_headers(hit.start))
        if not reply.headers and self._random.random() < JUNK_CHANCE:
            reply.headers.update(self._random.choice(JUNK))
        if self._random.random() < RESET_CHANCE:
            reply.hang_up, visit.wait, visit.links = True, 0.0, ()
        return reply

    def visits(self) -> list[Visit]:
        for hit, visit in self._seen:
            visit.end, visit.status = hit.end or hit.start, hit.status
        return [visit for _, visit in self._seen]

    def _outage(self, now: float) -> Reply | None:
        for start, end, status in self._outages:
            if start <= now - self._first_hit < end:
                return Reply(status, hang_up=not status)
        return None

    def _refusal(self, visit: Visit) -> Reply | None:
        limits, now = self._limits, visit.start
        if limits.quota:
            if now >= self._window_ends:
                self._window, self._spent = self._window + 1, 0
                self._window_ends = now + limits.quota[1]
            visit.window, self._spent = self._window, self._spent + 1
            if self._spent > limits.quota[0]:
                return Reply(429)
        if limits.hidden_rate:
            earned = (now - self._refilled) * limits.hidden_rate
            self._tokens, self._refilled = min(self._tokens + earned, HIDDEN_BURST), now
            if self._tokens < 1:
                # A bare 429 for a page that has failed before may be that page's own fault.
                failed_before = any(
                    v.url == visit.url and h.status != 200 for h, v in self._seen[:-1]
                )
                visit.wait = 0.0 if failed_before else OVERLOAD_PAUSE
                return Reply(429)
            self._tokens -= 1
        if limits.asks_to_wait and self._random.random() < ASK_TO_WAIT_CHANCE:
            visit.wait = self._random.randint(2, 8)
            return Reply(self._random.choice([429, 503]), {"Retry-After": str(visit.wait)})
        return None

    def _quota_headers(self, now: float) -> dict[str, str]:
        assert self._limits.quota
        left, reset = max(self._limits.quota[0] - self._spent, 0), ceil(self._window_ends - now)
        if self._window % 2:
            return {"RateLimit": f'"default";r={left};t={reset}'}
        return {"X-RateLimit-Remaining": str(left), "X-RateLimit-Reset": str(reset)}

    def _page(self, visit: Visit) -> Reply:
        if visit.is_robots:
            delay = self._limits.crawl_delay
            return Reply(body=f"User-agent: *\nCrawl-delay: {delay}\n" if delay else "")
        self._unasked.discard(visit.url)
        base, _, number = visit.url.rpartition("/")
        if int(number) % GONE_EVERY == GONE_EVERY - 1:
            return Reply(404)
        if int(number) % BROKEN_EVERY == BROKEN_EVERY - 1:
            return Reply(500)
        if visit.url not in self._links:
            # Only one page links to each, so that no second link can cover up a lost one.
            count = max(BACKLOG - len(self._unasked), 1)
            self._links[visit.url] = tuple(f"{base}/{self._pages + n + 1}" for n in range(count))
            self._pages += count
            self._unasked.update(self._links[visit.url])
        visit.links = self._links[visit.url]
        return Reply(body="\n".join([*visit.links, f"{base}/0"]))


def _draw_outages(random: Random, seconds: float) -> list[tuple[float, float, int]]:
    """Each one's start, end and status, about one in two minutes. At status 0 the host hangs up."""
    outages, start = [], random.expovariate(1 / 120)
    while start < seconds:
        end = start + random.uniform(2, 15)
        outages.append((start, end, random.choice([0, 500, 502, 503])))
        start = end + random.expovariate(1 / 120)
    return outages
