"""The Throttle handle looks at one key, and steers it."""

import time

import pytest
from scrapy.settings import Settings

from scrapy_polite import Throttle
from scrapy_polite.errors import SettingError
from tests.support.fleet import KEY
from tests.support.servers import free_port


def test_a_host_stands_for_its_pattern(tmp_path):
    """A handle from settings alone finds the key that a host draws on."""
    settings = {"POLITE_STORE": f"sqlite:///{tmp_path}/db", "POLITE_KEYS": {"*.test": {}}}
    with Throttle.from_settings(settings, "a.test") as throttle:
        throttle.hold(600)
    with Throttle.from_settings(Settings(settings), "*.test") as throttle:
        assert throttle.will_pause_till() == pytest.approx(time.time() + 600, abs=30)
        with pytest.raises(SettingError, match="length of a hold"):
            throttle.hold(float("nan"))


def test_it_says_when_it_has_no_store():
    """The memory store and an absent Redis are errors, and never read as a free key."""
    with pytest.raises(SettingError, match="Set POLITE_STORE"):
        Throttle.from_settings({}, KEY)
    settings = {"POLITE_STORE": f"redis://127.0.0.1:{free_port()}/0"}
    with Throttle.from_settings(settings, KEY) as throttle, pytest.raises(ConnectionError):
        throttle.next_free_in()
