"""Programs rely on these names and defaults. Add to them, and never change or remove one."""

import inspect
from dataclasses import asdict, fields

import pytest
from scrapy.exceptions import IgnoreRequest
from scrapy.settings import Settings

import scrapy_polite
from scrapy_polite import Throttle, Throttled, Verdict, get_retry_request, signals
from scrapy_polite.config import SETTINGS, Config, meta
from scrapy_polite.config.rules import RULE_FIELDS


def words(text):
    return sorted(text.split())


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_the_packages_names():
    """Each can be imported from the top."""
    assert sorted(scrapy_polite.__all__) == words(
        "Addon BackoffRetryMiddleware Scheduler Throttle ThrottleMiddleware Throttled Verdict "
        "get_retry_request signals"
    )
    assert all(getattr(scrapy_polite, name) for name in [*scrapy_polite.__all__, "RedisScheduler"])


def test_the_names_in_settings_and_meta():
    """Settings, rule fields and meta keys."""
    assert sorted(name.removeprefix("POLITE_") for name in SETTINGS) == words(
        "BACKOFF_BASE BACKOFF_FACTOR BACKOFF_JITTER BACKOFF_MAX CANARY ENABLED EXTRA_REST "
        "FAILURES_FILE GIVE_UP_AFTER GROUP_BY KEYS LEASE LOCK_BASE LOCK_MAX MAX_DELAY MAX_HOLD "
        "MAX_LOAD MAX_PARKED METRICS_PORT OBSERVE_ONLY OVERLOAD_HTTP_CODES OVERLOAD_PAUSE PROXIES "
        "REPLAY_FILE REPORT_FILE SHUTDOWN_GRACE STORE STORE_PREFIX"
    )
    assert sorted(RULE_FIELDS) == words(
        "bandwidth canary concurrency during extra_rest give_up_after interval lock_base lock_max "
        "max_delay max_hold max_load max_wait overload_pause per proxies quota rate"
    )
    assert (meta.KEY, meta.DELAY, meta.BYPASS) == ("polite_key", "polite_delay", "polite_bypass")


def test_the_defaults():
    """What a project gets that sets nothing."""
    config = Config.from_settings(Settings())
    rule, backoff = config.keys.default.rule, config.backoff
    assert (backoff.base, backoff.factor, backoff.max, backoff.jitter) == (1, 2, 120, "additive")
    assert asdict(rule) == {
        "interval": 0,
        "quota": (),
        "bandwidth": None,
        "during": (),
        "usual": None,
        "jitter": 0,
        "concurrency": 8,
        "max_load": 100,  # where "auto" starts
        "load_ceiling": None,
        "extra_rest": 0,
        "max_delay": 120,
        "overload_pause": None,  # "auto"
        "max_hold": 7200,
        "give_up_after": 900,
        "max_wait": None,
        "lock_base": None,
        "lock_max": 3600,
        "canary": None,
        "finds_load": True,
    }
    assert config.overload_codes == {429, 500, 503}
    assert (config.lease, config.max_parked, config.shutdown_grace) == (30, 5000, None)
    assert (config.store, config.store_prefix) == (None, "polite:")
    with_pool = Config.from_settings(Settings({"POLITE_PROXIES": ["proxy.test:1"]}))
    assert with_pool.keys.default.rule.lock_base == 120


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (get_retry_request, "request spider reason wait options"),
        (Verdict, "kind wait"),
        (Throttled, "key reason retry_in"),
        (Throttle.from_settings, "settings key"),
        (Throttle.from_crawler, "crawler key"),
        (Throttle.available, "self exit"),
        (Throttle.hold, "self seconds"),
        (Throttle.forget, "self"),
        (Throttle.set, "self seconds fields"),
        (Throttle.unset, "self"),
        (Throttle.locked_out, "self"),
        (Throttle.next_free_in, "self"),
        (Throttle.will_pause_till, "self"),
    ],
)
def test_the_arguments(function, expected):
    """Callers may pass any of them by name."""
    assert parameters(function) == expected.split()


def test_throttled_is_not_dropped_silently():
    """Scrapy says nothing of an IgnoreRequest."""
    assert not issubclass(Throttled, IgnoreRequest)


def test_the_signals():
    """Five signals, each with one record."""
    assert sorted(signals.__all__) == words("Event give_up hold lockout outage recovery")
    assert sorted(field.name for field in fields(signals.Event)) == words(
        "key cause seconds status exit"
    )
