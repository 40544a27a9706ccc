"""Serves a crawl's figures to Prometheus, if POLITE_METRICS_PORT is set."""

from __future__ import annotations

import logging
from collections import Counter as Totals
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from scrapy_polite._util.clock import in_thread
from scrapy_polite.config.values import Ports
from scrapy_polite.policy.answers import ERRORS, Answer, Kind
from scrapy_polite.policy.capacity import rule_in_force
from scrapy_polite.reporting.census import Census, SnapshotSource
from scrapy_polite.reporting.text import printable

logger = logging.getLogger("scrapy_polite")

# The first keys to be seen keep a label each, since a counter that moved would seem to reset.
MAX_KEYS = 100
OTHERS = "(other)"


class Metrics:
    """The journal counts events here, and the monitor sets the gauges about once a second."""

    def __init__(self, spider: str) -> None:
        self._spider = spider
        self._labels: dict[str, str] = {}
        self._server: Any = None
        self._registry = registry = CollectorRegistry()

        def metric(kind: Any, name: str, meaning: str, *labels: str) -> Any:
            return kind(f"polite_{name}", meaning, ("spider", "key", *labels), registry=registry)

        self._requests = metric(Counter, "requests", "Requests that got a response or an error.")
        self._refusals = metric(Counter, "refusals", "Answers such as 429, 503 and 403.")
        self._errors = metric(Counter, "errors", "Other server errors, and failed transfers.")
        self._busy = metric(Counter, "response_seconds", "Response times. Their rate is the load.")
        self._waits = metric(Counter, "waits", "Waits, by the limit that caused them.", "cause")
        self._waited = metric(Counter, "wait_seconds", "The length of those waits.", "cause")
        self._holds = metric(Counter, "holds", "Holds that this worker's answers began.", "cause")
        self._held_for = metric(Gauge, "hold_remaining_seconds", "What is left of the key's hold.")
        self._pace = metric(Gauge, "pace_seconds", "The steady time between two departures.")
        self._load = metric(Gauge, "max_load_ratio", "The load in force: 0.5 is 50%, and 0 is off.")
        self._queue = metric(Gauge, "queued_requests", "The requests that wait.")

    def serve(self, ports: Ports) -> None:
        """A port that is taken must not cost the crawl."""
        for port in range(ports.first, ports.last + 1):
            try:
                self._server, _ = start_http_server(port, ports.address, self._registry)
            except OSError as error:
                why = error.strerror
            else:
                logger.info("Metrics are served on %s, port %d", ports.address, port)
                return
        logger.error("No metrics are served, since no port of POLITE_METRICS_PORT is free: %s", why)

    async def close(self) -> None:
        """The next crawl may want the port at once, and the server takes a moment to stop."""
        if server := self._server:
            await in_thread(server.shutdown)
            server.server_close()

    def answered(self, key: str, answer: Answer) -> None:
        kind, labels = answer.reading.kind, self._labels_of(key)
        self._requests.labels(*labels).inc()
        self._busy.labels(*labels).inc(max(answer.took, 0))
        self._refusals.labels(*labels).inc(kind in (Kind.OVERLOADED, Kind.REFUSED))
        self._errors.labels(*labels).inc(kind in (*ERRORS, Kind.RETRYABLE))

    def waited(self, key: str, cause: str, seconds: float) -> None:
        self._waits.labels(*self._labels_of(key), cause).inc()
        self._waited.labels(*self._labels_of(key), cause).inc(max(seconds, 0))

    def held(self, key: str, cause: str) -> None:
        self._holds.labels(*self._labels_of(key), cause).inc()

    def look(self, source: SnapshotSource, census: Census) -> None:
        queued = Totals({OTHERS: census.elsewhere})
        for key, count in census.by_key.items():
            queued[self._labels_of(key)[1]] += count
        for label in (OTHERS, *self._labels.values()):
            self._queue.labels(self._spider, label).set(queued[label])
        for key, label in self._labels.items():
            rule, state, now, *_ = source.of_key(key)
            if state:
                load = rule_in_force(rule, state.capacity).max_load or 0
                self._load.labels(self._spider, label).set(load / 100)
                self._pace.labels(self._spider, label).set(state.pace.seconds)
                self._held_for.labels(self._spider, label).set(max(state.hold.until - now, 0))

    def _labels_of(self, key: str) -> tuple[str, str]:
        if key and key not in self._labels and len(self._labels) < MAX_KEYS:
            self._labels[key] = printable(key)
        return self._spider, self._labels.get(key, OTHERS)
