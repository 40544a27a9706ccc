"""Brings the key states that earlier releases saved into today's format."""

from __future__ import annotations

from sys import maxsize
from typing import Any

from scrapy_polite.policy.answers import CUT_OFF
from scrapy_polite.policy.breaker import LONG_WAIT
from scrapy_polite.policy.limit import MARGIN, MIN_STEPS


def from_format_1_or_2(record: dict[str, Any]) -> None:
    """Those formats have `health`, `evidence`, `learning` and `trial` where 3 has `breaker`."""
    health, learning = record.pop("health", {}), record.pop("learning", {})
    has_answered = health.get("answered", False)
    format_1 = {"has_succeeded": has_answered}  # it kept no evidence
    evidence = record.pop("evidence", format_1 if record["format"] == 1 else {})
    breaker = record["breaker"] = {
        "has_answered": has_answered,
        "has_served": evidence.get("has_succeeded", False),
        "judged_at": health.get("incident_at", 0),
    }
    if "down_since" in health:
        breaker["opening"] = {
            "since": health["down_since"],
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
        }


def from_format_3(record: dict[str, Any]) -> None:
    """Format 3 kept the limit within the breaker, and let each hold lower the load."""
    breaker = record.setdefault("breaker", {})
    breaker["last_hold_at"] = breaker.get("judged_at", 0)
    breaker.pop("alarm", None)  # its level was on another scale
    opening, departed = breaker.get("opening", {}), record.get("departed", 0)
    if "since" in opening:
        breaker["phase"] = "open"
        opening.setdefault("held", max(departed - opening["since"], LONG_WAIT))
    elif breaker.get("is_patience_spent"):
        breaker["phase"] = "spent"
    breaker["streak"] = {"mark": breaker.get("streak_of", 0), "length": breaker.get("streak", 0)}
    if (curve := breaker.pop("curve", {})).get("high"):
        hold = record.get("hold", {})
        # It did not say how the site refuses, but the last hold was most likely for that.
        refusal = 429 if curve.get("is_explicit") else hold.get("status", CUT_OFF if hold else 503)
        record["limit"] = {
            **curve,
            "refusal": refusal,
            "borne": curve["low"],
            "most_served": maxsize,  # it did not count them, so no number of requests is too many
            "began": departed,
        }
    capacity = record.get("capacity", {})
    # A load that holds have bounded says nothing of the site, and a start had other spells.
    if "safe" in capacity or capacity.get("limit") == "overload" or capacity.get("is_starting"):
        del record["capacity"]
    elif capacity.get("is_high"):
        capacity["phase"] = "high"
