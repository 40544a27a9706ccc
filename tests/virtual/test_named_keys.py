"""POLITE_KEYS gives a budget of its own to a name or to a pattern of hosts."""

import pytest

from tests.support.fleet import Fleet


def test_a_rate_binds_the_fleet(monkeypatch):
    """A rate of 100/min is one departure every 0.6 s, from all workers together."""
    fleet = Fleet(monkeypatch, 3, POLITE_KEYS={"*.test": {"rate": "100/min"}})
    fleet.send_each(4)
    fleet.run(10)
    assert fleet.gaps() == pytest.approx([0.61] * 11, abs=0.01)
