"""Ordinary things that go wrong. Each class is one kind, and draws its details from the seed."""

from __future__ import annotations

from math import inf
from random import Random

from benchmarks.simulation.limiters import FixedWindow, Limiter, SlidingWindow
from benchmarks.twins.world import HOST, Hit, Mishap, Reply

Replies = tuple[Reply, ...]

DROPPED = Reply(error="dropped")
NO_CONNECTION = Reply(error="no connection")
NO_SUCH_NAME = Reply(error="no such name")


def named(reply: Reply) -> str:
    return reply.error or " ".join([str(reply.status), *reply.headers])


class Nothing(Mishap):
    """The site is healthy."""


class Stray(Mishap):
    """A small share of the requests fail, whatever the pace."""

    passes = False  # one page can be unlucky three times
    failures: Replies = (Reply(500), Reply(502), Reply(503), Reply(429), DROPPED)

    def draw(self, random: Random) -> None:
        self.share, self.failure = random.choice([0.005, 0.02, 0.05]), random.choice(self.failures)
        self.told = f"{self.share:.1%} {named(self.failure)}"
        if self.job.shape == "chain":  # the whole job waits for each backoff
            self.price = 3 * self.share * self.job.pages

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        return self.failure if self.luck(hit).random() < self.share else Reply()


class Chance(Stray):
    """Many requests are refused whatever the pace, as where all clients share one allowance."""

    shapes = ("list", "tree")

    def draw(self, random: Random) -> None:
        self.share, wait = random.choice([0.05, 0.1, 0.15]), random.choice([0, 0, 1])
        self.failure = Reply(429, {"Retry-After": str(wait)} if wait else {})
        self.told = f"{self.share:.0%} {named(self.failure)}"
        waits = wait * self.share * self.job.pages
        self.price = waits + (self.clean + waits) / 2 + 10  # it may try a slower pace for a while


class DeadPages(Mishap):
    """A few pages always fail."""

    shapes: tuple[str, ...] = ("list", "tree")
    failures: Replies = (*map(Reply, (404, 403, 500, 502, 503, 429)), DROPPED)

    def draw(self, random: Random) -> None:
        count = max(round(self.job.pages * random.choice([0.005, 0.02, 0.05])), 1)
        self.dead = set(random.sample(self.job.leaves(), count))
        self.failure = random.choice(self.failures)
        self.told = f"{count} of {named(self.failure)}"

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        return self.failure if hit.page in self.dead else Reply()


class DeadPagesWithWait(DeadPages):
    """The few pages that always fail also state a wait, as all of Varnish's own errors do."""

    failures = tuple(Reply(status, {"Retry-After": "5"}) for status in (403, 405, 429, 503))

    def draw(self, random: Random) -> None:
        super().draw(random)
        self.price = 3 * 5 * len(self.dead)


class ClosedPort(DeadPages):
    """A few links lead to a port of the same host on which nothing listens."""

    failures = (NO_CONNECTION,)

    def draw(self, random: Random) -> None:
        super().draw(random)
        self.price = 10

    def url(self, page: int) -> str:
        return f"{HOST}:8080/page/{page}" if page in self.dead else super().url(page)


class Outage(Mishap):
    """Every request fails for a while."""

    failures: Replies = (Reply(502), Reply(503), DROPPED, NO_CONNECTION)
    lasts: float

    def draw(self, random: Random) -> None:
        self.after = int(self.job.pages * random.uniform(0.2, 0.6))
        self.lasts, self.failure = random.choice([3, 15, 45]), random.choice(self.failures)
        self.price = 2 * self.lasts  # holds that double can overshoot by as much again
        self.most_failures = 2 * self.job.settings["CONCURRENT_REQUESTS"] + 20
        self.told = f"{named(self.failure)} for {self.lasts} s"

    def is_on(self, hit: Hit, hits: list[Hit]) -> bool:
        return len(hits) > self.after and hit.at < hits[self.after].at + self.lasts

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        return self.failure if self.is_on(hit, hits) else Reply()


class OutageAtStart(Outage):
    """The site is already down when the crawl asks for its only start URL."""

    shapes = ("tree", "chain")
    failures = (Reply(502), Reply(503), NO_CONNECTION, NO_SUCH_NAME)

    def draw(self, random: Random) -> None:
        super().draw(random)
        self.after = 0


class Block(Outage):
    """Every page is refused for a while, with a status that Scrapy does not retry."""

    shapes = ("list",)
    may_lose = 5  # those go on to the project, so that it can log in again
    failures = tuple(Reply(status) for status in (402, 403, 420, 509, 999))


class StatedWait(Outage):
    """The site asks once for a pause. The refusal's body may come well after its headers."""

    failures = (Reply(429), Reply(503), Reply(429, body_takes=2))

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        if not self.is_on(hit, hits):
            return Reply()
        left = int(hits[self.after].at + self.lasts - hit.at) + 1
        status, body_takes = self.failure.status, self.failure.body_takes
        return Reply(status, {"Retry-After": str(left)}, body_takes=body_takes)


class HiddenLimit(Mishap):
    """A token bucket, with a bare refusal and at most half of the rate that stock would reach."""

    shapes = ("list", "tree")
    tokens: float

    def draw(self, random: Random) -> None:
        self.rate = min(random.choice([2, 5, 20]), self.job.pages / self.clean / 2)
        self.tokens = self.burst = random.choice([2, 5, 20])
        self.status, self.filled_at = random.choice([429, 429, 503]), 0.0
        self.price = 1.3 * self.job.pages / self.rate
        self.most_failures = 60
        self.told = f"{self.status} past {self.rate:.1f}/s, burst {self.burst}"

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        self.tokens = min(self.tokens + (hit.at - self.filled_at) * self.rate, self.burst)
        self.filled_at = hit.at
        if self.tokens < 1:
            return Reply(self.status)
        self.tokens -= 1
        return Reply()


class ConnectionLimit(Mishap):
    """The site refuses a request while a few of ours are in flight."""

    shapes = ("list", "tree")

    def draw(self, random: Random) -> None:
        concurrency = self.job.settings["CONCURRENT_REQUESTS"]
        self.most, self.status = random.choice([1, 2, 3]), random.choice([429, 503])
        self.price, self.most_failures = 1.3 * self.clean * concurrency / self.most, 60
        self.told = f"{self.status} past {self.most} at once"
        self._served: list[Hit] = []

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        self._served = [other for other in self._served if other.answered_at > hit.at]
        if len(self._served) >= self.most:
            return Reply(self.status)
        self._served.append(hit)
        return Reply()


class DeadNames(Mishap):
    """In a list of many sites, a long run of names no longer exist."""

    shapes = ("list",)

    def draw(self, random: Random) -> None:
        first = int(self.job.pages * random.uniform(0.1, 0.3))
        self.dead, self.price = set(range(first, first + self.job.pages // 2)), 15

    def url(self, page: int) -> str:
        return f"http://site-{page}.test/page/{page}"

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        return NO_SUCH_NAME if hit.page in self.dead else Reply()


class RedirectThatActs(Mishap):
    """Some URLs start a job and redirect to its result, which is not ready when first asked."""

    shapes = ("list",)

    def draw(self, random: Random) -> None:
        self.acting = set(random.sample(self.job.leaves(), 3))
        self.status, self.price = random.choice([302, 303, 307]), 10
        self.told = str(self.status)

    def is_action(self, hit: Hit) -> bool:
        return hit.page in self.acting and "/page/" in hit.url

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        if self.is_action(hit):
            return Reply(self.status, {"Location": f"{HOST}/job-{len(hits)}/{hit.page}"})
        return Reply(503 if "/job-" in hit.url and not hit.tries else 200)


class HealthyRedirects(Mishap):
    """After the first few, every page redirects to one viewer, or by way of one cookie check."""

    shapes = ("list",)

    def draw(self, random: Random) -> None:
        self.told = random.choice(["viewer", "cookie check"])
        self.price = 0.02 * self.job.pages

    def is_action(self, hit: Hit) -> bool:
        return hit.url == self.url(hit.page)

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        if "/check?" in hit.url:
            return Reply(302, {"Location": f"{HOST}/page/{hit.page}?checked=/{hit.page}"})
        if hit.page < 5 or not self.is_action(hit):
            return Reply()
        place = "view?id=" if self.told == "viewer" else "check?back=/page"
        return Reply(302, {"Location": f"{HOST}/{place}/{hit.page}"})


class Maintenance(Outage):
    """Every page redirects to one notice for a while."""

    shapes = ("list",)
    may_lose = 1  # its callback gets the notice, before anything is known to be wrong
    failures = (Reply(302, {"Location": f"{HOST}/notice/0"}),)

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        return Reply(is_page=False) if "/notice/" in hit.url else super().reply(hit, hits)


class Wall(Outage):
    """Partway through, the site refuses every page for good."""

    shapes: tuple[str, ...] = ("list",)
    passes, is_final = False, True
    failures: Replies = (Reply(402), Reply(403), Reply(451), Reply(999))

    def draw(self, random: Random) -> None:
        super().draw(random)
        self.lasts, self.price, self.told = inf, 1000, named(self.failure)
        self.most_failures = inf


class StuckPage(Wall):
    """One page of a paged API always asks for a short wait, so the rest cannot be reached."""

    shapes = ("chain",)
    failures = (Reply(429, {"Retry-After": "2"}), Reply(503, {"Retry-After": "1"}))


class LoginWall(Outage):
    """For a while every page redirects to a login page, which is told the way back."""

    shapes = ("list",)
    may_lose = 5  # those go on to the project, so that it can log in again
    failures = (Reply(302),)

    def draw(self, random: Random) -> None:
        super().draw(random)
        self.most_failures += self.job.settings["CONCURRENT_REQUESTS"]

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        if "/login?" in hit.url:
            return Reply(is_page=False)
        location = {"Location": f"{HOST}/login?next=/page/{hit.page}"}
        return Reply(302, location) if self.is_on(hit, hits) else Reply()


class Restarts(Outage):
    """A rolling deployment takes the site down for a few seconds, three times."""

    def draw(self, random: Random) -> None:
        super().draw(random)
        self.lasts, self.every = random.choice([2, 5]), random.choice([20, 40])
        self.price, self.most_failures = 3 * (3 * self.lasts + 4 * self.job.latency), inf
        self.passes = False  # a page that meets two of them looks broken itself
        self.told = f"{named(self.failure)} for {self.lasts} s in each {self.every} s"

    def is_on(self, hit: Hit, hits: list[Hit]) -> bool:
        since = hit.at - hits[self.after].at if len(hits) > self.after else inf
        return since < 3 * self.every and since % self.every < self.lasts


class ForbiddenSection(DeadPages):
    """A tenth of the pages, all in a row, are for members only or are broken."""

    shapes = ("list",)
    failures = (Reply(403), Reply(451), Reply(500), Reply(503))

    def draw(self, random: Random) -> None:
        super().draw(random)
        first = int(self.job.pages * random.uniform(0.1, 0.6))
        self.dead = set(range(first, first + self.job.pages // 10))
        self.price = len(self.dead) * (0.5 + 3 * self.job.latency) / 3
        self.told = f"{len(self.dead)} of {named(self.failure)}"


class WindowLimit(Mishap):
    """So many requests in each ten seconds, with a bare 429 for any more."""

    shapes = ("list", "tree")

    def draw(self, random: Random) -> None:
        rate = min(random.choice([2, 5]), self.job.pages / self.clean / 2)
        self._limiter: Limiter = (FixedWindow if random.random() < 0.5 else SlidingWindow)(rate, 10)
        self.price, self.most_failures = 1.5 * self.job.pages / rate + 20, 90
        self.told = f"{type(self._limiter).__name__} of {rate:.1f}/s"

    def reply(self, hit: Hit, hits: list[Hit]) -> Reply:
        return Reply(429 if self._limiter.admit(hit.at) else 200)


MISHAPS: list[type[Mishap]] = [
    Nothing,
    Stray,
    Chance,
    DeadPages,
    DeadPagesWithWait,
    ClosedPort,
    DeadNames,
    Outage,
    OutageAtStart,
    Block,
    StatedWait,
    HiddenLimit,
    ConnectionLimit,
    RedirectThatActs,
    HealthyRedirects,
    Maintenance,
    Wall,
    StuckPage,
    LoginWall,
    Restarts,
    ForbiddenSection,
    WindowLimit,
]
