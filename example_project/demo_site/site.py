"""How the site behaves under traffic: when it is slow, and when it says no."""

import json
import threading
import time
from dataclasses import asdict, dataclass

from demo_site import pages
from demo_site.limiter import RateLimiter
from demo_site.pages import Reply
from demo_site.tally import Summary, Tally

SECONDS_PER_PAGE = 0.02


@dataclass(frozen=True, kw_only=True)
class Options:
    recipes: int = 120
    # A little under what one polite client reaches, so that the demo shows a few 429s.
    limit: int = 75
    window: int = 5
    # Counted instead of drawn at random, so that every run has its 503.
    unavailable_every: int = 160

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            least = 0 if name == "unavailable_every" else 1
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")


class Site:
    """Answers requests. Each connection calls it from a thread of its own."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._limiter = RateLimiter(options.limit, options.window)
        self._tally = Tally()
        self._admitted = 0

    def answer(self, target: str) -> Reply:
        if target == "/stats":
            # Neither counted nor limited: looking must not change the figures.
            return Reply(200, json.dumps(asdict(self.summary())), "application/json")

        with self._lock:
            self._tally.arrived(time.monotonic())
            load = self._tally.in_flight
            reply = self._refusal()
        if reply is None:
            # Requests share one imaginary database, so each slows all the others.
            # This blocks the connection's thread only, never a crawl's loop.
            time.sleep(SECONDS_PER_PAGE * load)
            reply = pages.render(target, self._options.recipes)
        with self._lock:
            self._tally.answered(reply.status, time.monotonic())
        return reply

    def summary(self) -> Summary:
        with self._lock:
            return self._tally.summary()

    def _refusal(self) -> Reply | None:
        wait = self._limiter.spend(time.monotonic())
        if wait is not None:
            return Reply(429, "Too many requests.\n", headers={"Retry-After": str(wait)})
        self._admitted += 1
        every = self._options.unavailable_every
        if every and self._admitted % every == 0:
            # No Retry-After, as from a load balancer whose backend is restarting.
            return Reply(503, "Service unavailable.\n")
        return None
