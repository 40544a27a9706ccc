"""A proxy that is itself at fault is set aside, and no request ever goes around the pool."""

import pytest

from tests.support.fleet import Fleet


def test_a_dead_pool_is_probed_early(monkeypatch):
    """With no other exit left, a proxy is tried again after a second and not after lock_base."""
    fleet = Fleet(monkeypatch, 1, POLITE_PROXIES=["p.test:1"])
    fleet[0].gate.exits.set_aside(fleet.config.keys.default, "p.test:1", "refused", 0)
    fleet[0].send()
    fleet.run(5)
    assert fleet.starts() == pytest.approx([1], abs=0.1)
