"""What the site saw: the other side's account of how polite a crawl was."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    requests: int
    seconds: float
    requests_per_second: float
    most_at_once: int
    rate_limited: int
    unavailable: int

    def __str__(self) -> str:
        return (
            f"{self.requests} requests in {self.seconds:.1f} s "
            f"({self.requests_per_second:.1f}/s, at most {self.most_at_once} at once) "
            f"and refused {self.rate_limited} with 429, {self.unavailable} with 503"
        )


class Tally:
    def __init__(self) -> None:
        self.in_flight = 0
        self._most_at_once = 0
        self._statuses: Counter[int] = Counter()
        self._first_arrival: float | None = None
        self._seconds = 0.0

    def arrived(self, now: float) -> None:
        if self._first_arrival is None:
            self._first_arrival = now
        self.in_flight += 1
        self._most_at_once = max(self._most_at_once, self.in_flight)

    def answered(self, status: int, now: float) -> None:
        assert self._first_arrival is not None
        self.in_flight -= 1
        self._statuses[status] += 1
        self._seconds = now - self._first_arrival

    def summary(self) -> Summary:
        requests = self._statuses.total()
        return Summary(
            requests=requests,
            seconds=self._seconds,
            requests_per_second=requests / self._seconds if self._seconds else 0.0,
            most_at_once=self._most_at_once,
            rate_limited=self._statuses[429],
            unavailable=self._statuses[503],
        )
