"""Brings the key states that earlier releases saved into today's format."""

from __future__ import annotations

from typing import Any

from scrapy_polite.policy.curve import MARGIN, MIN_STEPS


def from_format_1_or_2(record: dict[str, Any]) -> None:
    """Those formats have `health`, `evidence`, `learning` and `trial` where 3 has `breaker`."""
    health, learning = record.pop("health", {}), record.pop("learning", {})
    has_answered = health.get("answered", False)
    # Format 1 kept no evidence, and named only the latest page that failed.
    failed = [health["failed_page"]] if "failed_page" in health else []
    format_1 = {"has_succeeded": has_answered, "pages": failed}
    evidence = record.pop("evidence", format_1 if record["format"] == 1 else {})
    breaker = record["breaker"] = {
        "has_answered": has_answered,
        "has_served": evidence.get("has_succeeded", False),
        "suspects": evidence.get("pages", []),
        "judged_at": health.get("incident_at", 0),
    }
    if "down_since" in health:
        breaker["opening"] = {
            "since": health["down_since"],
            "failures": 2 + health.get("probes", 0),
            "holds": health.get("holds", health.get("incidents", 1)),
            "gave_up_at": health.get("gave_up_at"),
        }
    interval = learning.get("interval") or learning.get("goal", 0)
    if interval := max(interval, record.pop("trial", {}).get("interval", 0)):
        # The curve sets out from the learned pace, in the narrowest bracket, and soon retests it.
        breaker["curve"] = {
            "low": 1 / interval,
            "high": 1 / interval / MARGIN,
            "rise_time": MIN_STEPS * interval,
            "is_explicit": learning.get("taught_by") == 429,
            "sent": 1,
            "accepted": 1,
            "departed": record.get("departed", 1),
        }
