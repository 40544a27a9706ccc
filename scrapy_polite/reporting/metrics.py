"""Serves a crawl's figures to Prometheus, if POLITE_METRICS_PORT is set."""

from __future__ import annotations

import logging
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from scrapy_polite._util.clock import in_thread
from scrapy_polite.config.keys import Keys
from scrapy_polite.config.values import Ports
from scrapy_polite.policy.turns import current_rule
from scrapy_polite.reporting.census import Census
from scrapy_polite.reporting.text import printable
from scrapy_polite.stores.base import Store

logger = logging.getLogger("scrapy_polite")

# The first keys to be seen keep a label each, since a counter that moved would seem to reset.
MAX_KEYS = 100
OTHERS = "(other)"
# Each metric's kind and meaning, and any label that it has besides the spider and the key.
_METRICS: dict[str, tuple[Any, ...]] = {
    "requests": (Counter, "Requests that got a response or an error."),
    "refusals": (Counter, "Answers such as 429, 503 and 403."),
    "errors": (Counter, "Other server errors, and failed transfers."),
    "response_seconds": (Counter, "Response times. Their rate is the load."),
    "waits": (Counter, "Waits, by the limit that caused them.", "cause"),
    "wait_seconds": (Counter, "The length of those waits.", "cause"),
    "holds": (Counter, "Holds that this worker's answers began.", "cause"),
    "hold_remaining_seconds": (Gauge, "What is left of the key's hold."),
    "pace_seconds": (Gauge, "The steady time between two departures."),
    "max_load_ratio": (Gauge, "The load in force: 0.5 is 50%, and 0 is off."),
    "queued_requests": (Gauge, "The requests that wait."),
}


class Metrics:
    """The journal counts events here, and the monitor sets the gauges about once a second."""

    def __init__(self, spider: str, keys: Keys) -> None:
        self._spider = spider
        self._keys = keys
        self._labels: dict[str, str] = {}
        self._server: Any = None
        self._registry = CollectorRegistry()
        self._metrics = {
            name: kind(f"polite_{name}", meaning, ("spider", "key", *more), registry=self._registry)
            for name, (kind, meaning, *more) in _METRICS.items()
        }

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

    def answered(self, key: str, took: float, *, is_refusal: bool, is_error: bool) -> None:
        self._series("requests", key).inc()
        self._series("response_seconds", key).inc(max(took, 0))
        self._series("refusals", key).inc(is_refusal)
        self._series("errors", key).inc(is_error)

    def waited(self, key: str, cause: str, seconds: float) -> None:
        self._series("waits", key, cause).inc()
        self._series("wait_seconds", key, cause).inc(max(seconds, 0))

    def held(self, key: str, cause: str) -> None:
        self._series("holds", key, cause).inc()

    def look(self, store: Store, census: Census) -> None:
        labelled = {key: n for key, n in census.by_key.items() if self._label_of(key) != OTHERS}
        self._series("queued_requests", "").set(census.total - sum(labelled.values()))
        now = store.now()
        for key in self._labels:
            self._series("queued_requests", key).set(labelled.get(key, 0))
            if state := store.peek(key):
                rule = current_rule(self._keys.terms(key).rule, state, now)
                self._series("max_load_ratio", key).set((rule.max_load or 0) / 100)
                self._series("pace_seconds", key).set(state.pace.seconds)
                self._series("hold_remaining_seconds", key).set(max(state.hold.until - now, 0))

    def _series(self, name: str, key: str, *more_labels: str) -> Any:
        return self._metrics[name].labels(self._spider, self._label_of(key), *more_labels)

    def _label_of(self, key: str) -> str:
        """The empty key, and every key that came too late for a label, are among the OTHERS."""
        if key and key not in self._labels and len(self._labels) < MAX_KEYS:
            self._labels[key] = printable(key)
        return self._labels.get(key, OTHERS)
